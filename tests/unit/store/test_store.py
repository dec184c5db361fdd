import json
import shutil
from pathlib import Path

import msgspec
import pytest
from click.testing import CliRunner

from tao_airflow.cli import main
from tao_airflow.engine.preflight.store import check_store
from tao_airflow.errors import InvalidInput, TaoError
from tao_airflow.settings import Settings
from tao_airflow.store.blames import read_blames
from tao_airflow.store.store import Store
from tests.support.stored_jobs import mark, opened

SAMPLES = Path(__file__).parents[2] / "samples"
REQUIRED = {"schema_version", "redacted", "id", "platform", "backend_ref", "image", "network_arch", "action"}
REQUIRED |= {"results_dir", "storage_tier", "submitted_at", "transitions", "terminal_state"}


@pytest.mark.parametrize("job_id", ["../store", "a/b", "", ".hidden", None, "x" * 300])
def test_an_id_cannot_name_another_file(tmp_path, job_id):
    with pytest.raises(InvalidInput, match="is not a job id"):
        Store(str(tmp_path)).record(job_id)


def test_stored_blames_open_whole(tmp_path):
    shutil.copy(SAMPLES / "nodes-1.json", tmp_path / "nodes.json")
    blames = read_blames(Store(str(tmp_path)), 1790000001)
    assert msgspec.to_builtins(blames) == json.loads((SAMPLES / "nodes-1.json").read_text())
    assert blames.avoided(["https://other-address.example.org", "6f1c"]) == ["gpu-7"]


def test_a_record_has_exactly_nvidias_fields(tmp_path):
    job_id = opened(Store(str(tmp_path))).id
    path = tmp_path / "jobs" / f"{job_id}.json"
    assert json.loads(path.read_text()).keys() == REQUIRED
    mark(Store(str(tmp_path)), job_id, "COMPLETE")
    assert json.loads(path.read_text()).keys() == REQUIRED | {"terminal_write_by"}


def test_a_newer_or_damaged_file_is_named_and_left_alone(tmp_path):
    store = Store(str(tmp_path))
    path = tmp_path / "runs" / opened(store).id / "run.json"
    for content, complaint in [('{"format_version": 2}', "Upgrade tao-airflow"), ('{"id": ', "is damaged")]:
        path.write_text(content)
        with pytest.raises(TaoError, match=complaint):
            store.update_attempt(path.parent.name, lambda run: None)
        assert path.read_text() == content


def test_a_store_of_format_1_opens_whole(tmp_path, monkeypatch):
    monkeypatch.setenv("TAO_STATE_DIR", str(shutil.copytree(SAMPLES / "store-1", tmp_path / "store")))

    def cli(*arguments):
        return CliRunner().invoke(main, arguments, catch_exceptions=False)

    ours, theirs = json.loads(cli("list", "--json").stdout)
    assert (ours["state"], ours["progress"]["epoch"], ours["gpu_count"]) == ("COMPLETE", 5, 2)
    assert ours["checkpoint"] == f"{ours['results_dir']}/train/dino_model_latest.pth"
    assert len(cli("logs", ours["id"]).stdout.splitlines()) == 10
    assert (theirs["id"], theirs["state"]) == ("classification_pyt-Train-0a1b2c", "RUNNING")
    assert json.loads(cli("status", theirs["id"], "--json").stdout) == theirs
    assert "another tool" in cli("cancel", theirs["id"]).stderr


@pytest.mark.parametrize(
    ("executor", "vouched", "status"),
    [
        ("LocalExecutor", False, "passed"),
        ("LocalExecutor,CeleryExecutor", False, "failed"),
        ("CeleryExecutor", True, "passed"),
    ],
)
def test_preflight_fails_a_local_folder_under_a_distributed_executor(tmp_path, monkeypatch, executor, vouched, status):
    monkeypatch.setenv("AIRFLOW__CORE__EXECUTOR", executor)
    assert [check.status for check in check_store(Store(str(tmp_path)), Settings(store_is_shared=vouched))] == [status]


def test_preflight_warns_of_a_local_folder_in_a_pod(tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW__CORE__EXECUTOR", "LocalExecutor")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    assert [check.status for check in check_store(Store(str(tmp_path)), Settings())] == ["warning"]


def test_an_id_that_a_racing_opener_takes_between_two_reads_is_still_ours(tmp_path, monkeypatch):
    store = Store(str(tmp_path))
    read = store.backend.read

    def overtaken(key):
        data = read(key)
        opened(Store(str(tmp_path)))
        return data

    monkeypatch.setattr(store.backend, "read", overtaken)
    assert opened(store).id == opened(Store(str(tmp_path))).id


@pytest.mark.parametrize("damage", [b"{", b'{"value": "no list"}'])
def test_an_expendable_file_that_is_damaged_reads_as_empty_and_starts_again(tmp_path, damage):
    store = Store(str(tmp_path))
    (tmp_path / "numbers.json").write_bytes(damage)
    assert store.read_expendable("numbers", list[int]) == []
    assert store.update_expendable("numbers", list[int], lambda known: [*known, 1]) == [1]
    assert store.read_json("numbers") == [1]
