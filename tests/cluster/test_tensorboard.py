"""The real TensorBoard, over event files that its own library wrote."""

import json
import signal

import httpx
import psutil
import pytest
from tensorboard.summary import Writer

from tests.support.waiting import eventually

# The test writes to the volume, and the job takes that into its results.
FOLLOW = 'until [ -e /data/release ]; do cp -r /data/logs "$TAO_RESULTS_ROOT"; sleep 0.5; done'


class Board:
    def __init__(self, tao, *ids):
        self.process = tao.spawn("tensorboard", *ids, "--port", "0", "--json")
        text = ""
        while not text.endswith("\n}\n"):
            text += (line := self.process.stdout.readline())
            assert line, self.process.stderr.read()
        self.answer = json.loads(text)

    def await_losses(self, run, expected):
        def losses():
            url = f"{self.answer['url']}data/plugin/scalars/scalars"
            reply = httpx.get(url, params={"run": run, "tag": "loss"}, trust_env=False)
            return reply.is_success and [value for _, _, value in reply.json()]

        eventually(lambda: losses() == expected, 90, f"the losses {expected} of {run}")


def write(writer, step, loss):
    writer.add_scalar("loss", loss, step)
    writer.flush()


def readers(tao):
    return [pod for pod in tao.space.get("pods") if "results-reader" in pod["metadata"]["name"]]


@pytest.mark.extended
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGHUP])
def test_it_shows_an_ended_job_in_a_bucket_follows_a_running_one_and_leaves_nothing(tao, minio, monkeypatch, stop):
    monkeypatch.setenv("AIRFLOW_CONN_LAKE", minio.connection(f"http://{tao.space.sandbox.expose(minio.port)}"))
    monkeypatch.setenv("TMPDIR", str(scratch := tao.folder / "scratch"))
    scratch.mkdir()
    write(writer := Writer(str(tao.space.volume / "logs/run 1")), 0, 3.0)
    in_bucket = {"results_root": f"s3://{minio.bucket()}/runs", "s3_conn_id": "lake"}
    running = tao.submit(f'echo weights >"$TAO_RESULTS_ROOT/model.pt"; {FOLLOW}')
    ended = tao.run('cp -r /data/logs "$TAO_RESULTS_ROOT"', **in_bucket)["id"]

    board = Board(tao, ended, running)
    assert [list(job.values()) for job in board.answer["jobs"]] == [[ended, 1, False], [running, 1, True]]
    write(writer, 1, 2.0)
    board.await_losses(f"{running}/logs/run 1", [3.0, 2.0])
    board.await_losses(f"{ended}/logs/run 1", [3.0])
    assert not list(scratch.rglob("*.pt"))
    processes = [own := psutil.Process(board.process.pid), *own.children(recursive=True)]
    addresses = {each.laddr.ip for one in processes for each in one.net_connections() if each.status == "LISTEN"}
    assert {"127.0.0.1"} <= addresses <= {"127.0.0.1", "::1"}

    board.process.send_signal(stop)
    assert (board.process.wait(60), board.process.stdout.read()) == (0, "")
    assert (readers(tao), list(scratch.glob("tao-*")), psutil.wait_procs(processes[1:], 30)[1]) == ([], [], [])
    tao.cli("cancel", running)
    tao.assert_clean()


@pytest.mark.extended
def test_it_waits_for_the_first_events_in_a_bucket_and_outlives_its_pod(tao, minio, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_LAKE", minio.connection(f"http://{tao.space.sandbox.expose(minio.port)}"))
    (tao.space.volume / "logs").mkdir()
    watcher = tao.watch(job_id := tao.submit(FOLLOW, results_root=f"s3://{minio.bucket()}/runs", s3_conn_id="lake"))
    board = Board(tao, job_id)
    assert board.answer["jobs"] == [{"id": job_id, "event_files": 0, "updating": True}]
    write(writer := Writer(str(tao.space.volume / "logs")), 0, 3.0)
    board.await_losses(f"{job_id}/logs", [3.0])
    tao.evict(*readers(tao))
    write(writer, 1, 2.0)
    board.await_losses(f"{job_id}/logs", [3.0, 2.0])
    tao.release()
    watcher.result()
    eventually(lambda: not readers(tao), what="the pod to go with the job")
    tao.assert_clean()
    assert board.process.poll() is None


@pytest.mark.extended
def test_a_job_without_event_files_is_told_where_to_write_them(tao):
    process = tao.spawn("tensorboard", tao.run("true")["id"], "--port", "0")
    out, errors = process.communicate(timeout=90)
    assert (process.returncode, out, "no event files" in errors, "TAO_RESULTS_ROOT" in errors) == (1, "", True, True)
    tao.assert_clean()
