"""What every backend of the store must do: a folder, MinIO, the Cloud Storage emulator and Azurite."""

import hashlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tao_airflow import TaoClient
from tao_airflow.state.attempt_parts import LogStream
from tao_airflow.state.code import Code
from tao_airflow.state.log_cursor import Cursor
from tao_airflow.state.record import TERMINAL
from tao_airflow.store.guarantees import missing_guarantee
from tao_airflow.store.store import Store
from tests.support.stored_jobs import add_job, mark, opened


@pytest.fixture(params=["folder", "minio", "gcs", "azurite"])
def store(request, tmp_path, monkeypatch):
    if request.param == "folder":
        return Store(str(tmp_path))
    cloud = request.getfixturevalue(request.param)
    monkeypatch.setenv("AIRFLOW_CONN_RECORDS", cloud.connection())
    return Store(f"{cloud.scheme}://records@{cloud.bucket()}/team é+1/tao")


def race(work, count=8):
    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(work, range(count)))


def test_racing_writers_lose_no_transition_and_one_terminal_state_stands(store):
    job_id = opened(store).id
    race(lambda n: [mark(store, job_id, "RUNNING", f"{n}.{turn}") for turn in range(3)])
    verdicts = {record.terminal_state for record in race(lambda n: mark(store, job_id, TERMINAL[n % 3]))}
    record = mark(store, job_id, "RUNNING", "too late")

    assert verdicts == {record.terminal_state} == {record.transitions[-1].state}
    assert len(record.transitions) == 1 + 8 * 3 + 1


def test_an_id_never_overwrites_another_and_the_same_key_finds_its_own(store):
    first = race(lambda n: opened(store, requested_at=n))
    assert len({(run.id, run.requested_at) for run in first}) == 1
    assert opened(store, key="another", id=first[0].id) is None
    assert store.ids() == store.active_ids() == [first[0].id]


def test_one_of_the_writers_of_a_segment_wins(store):
    archive = store.archive(opened(store).id, LogStream("pod", "tao", 0))
    won = race(lambda n: archive.append(1, Cursor(lines=n), b"%d\n" % n))
    assert won.count(True) == 1
    assert archive.end() == (1, Cursor(lines=won.index(True)))
    assert archive.tail(1, 5) == b"%d\n" % won.index(True)


def test_preflight_finds_no_guarantee_missing(store):
    assert [missing_guarantee(store), missing_guarantee(store)] == ["", ""]


def test_a_folder_lists_its_own_files_and_is_deleted_without_its_namesakes(store):
    backend, names = store.backend, [f"{number}.json" for number in range(7)]
    for key in (*(f"runs/a/{name}" for name in names), "runs/a/.draft", "runs/a/logs/1", "runs/a2/kept"):
        assert backend.create(key, b"")
    assert (backend.names("runs/a"), backend.read("runs/a/logs/1")) == (names, b"")
    backend.delete_folder("runs/a")
    backend.delete("runs/a/0.json")
    assert (backend.names("runs/a"), backend.read("runs/a/logs/1"), backend.names("runs/a2")) == ([], None, ["kept"])


def test_an_old_job_is_measured_and_leaves_no_file(store, monkeypatch):
    monkeypatch.setattr("tao_airflow.context.Store", lambda _: store)
    code = Code(hashlib.sha256(b"code").hexdigest(), 4)
    add_job(store, "new", dag_id=None, logs=[[b"kept\n"]])
    add_job(store, "old", dag_id=None, ago=48, logs=[[b"x" * 50_000, b"y" * 50_000]], epochs=3, code=code)
    store.update_record("old", lambda record: setattr(record, "image", "other"))  # Leaves a lock.
    store.code.put(code, b"code")
    store.code.add_user(code, "old")

    planned = TaoClient().gc(older_than="1d", dry_run=True)
    assert [(each.subject[:4], each.bytes // 10_000 or each.bytes) for each in planned] == [("old", 10), ("code", 4)]
    assert (TaoClient().gc(older_than="1d"), store.ids()) == (planned, ["new"])
    left = [f"{top}/{name}" for top in ("jobs", "runs", "code", "deleting") for name in store.backend.sizes(top)]
    assert [key for key in left if "new" not in key] == []


def test_the_stores_clock_can_be_read_and_leaves_nothing_behind(store):
    before = time.time()
    assert before - 60 < store.backend._stamp() < time.time() + 60
    assert store.backend.names("probes") == []
