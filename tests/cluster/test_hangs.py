"""Stacks from real Python processes in real pods."""

import pytest

from tao_airflow_sandbox import images
from tests.support.waiting import eventually

# The second rank of the first attempt hangs in C, with the GIL held, and the first goes on printing.
PROGRAM = """
import ctypes, json, os, pathlib, time

def load_batch():
    while True:
        ctypes.PyDLL(None).sleep(1000)

def wait_for_peers():
    while True:
        print("heartbeat")
        time.sleep(0.5)

saved = pathlib.Path(os.environ["TAO_RESULTS_ROOT"], "last.pt")
with open(os.environ["TAO_METRICS_FILE"], "a") as metrics:
    print(json.dumps({"step": 2 if "TAO_RESUME_FROM" in os.environ else 1}), file=metrics)
if "TAO_RESUME_FROM" not in os.environ:
    print("trained")
    while not os.path.exists("/data/release"):
        with open(os.environ["TAO_METRICS_FILE"], "a") as metrics:
            print(json.dumps({"epoch": int(time.time())}), file=metrics)
        time.sleep(0.5)
    saved.write_text("weights")
    load_batch() if os.environ["NODE_RANK"] == "1" else wait_for_peers()
"""


def test_a_hang_is_caught_with_its_stacks_and_retried_from_its_checkpoint(tao):
    (tao.space.volume / "program.py").write_text(PROGRAM)
    (tao.space.volume / "sitecustomize.py").write_text("print('the job keeps its own sitecustomize')")
    fields = {"num_nodes": 3, "nccl_probe": False, "checkpoint": "last.pt", "env_vars": {"PYTHONPATH": "/data"}}
    first = tao.launch("python3 /data/program.py", image=images.TRAINER, progress_timeout=20, **fields)
    watcher = tao.watch(first)
    for rank in range(3):
        watcher.wait_for(f"[rank {rank}] trained")
    tao.release()

    def once_hung():
        """Before that, rank 1 may differ by being the first or the last to see the release."""
        found = tao.json("stacks", first)
        return found["groups"][0]["frames"][0] == "/data/program.py:6 in load_batch" and found

    live = eventually(once_hung, what="rank 1 to hang")
    assert (live["live"], live["odd_rank"]) == (True, 1)
    last = watcher.result()

    hung = tao.status(first, "--exact")
    assert (hung["reason"], hung["rank"], last.number, last.outcome.state) == ("ProgressTimeout", 1, 2, "COMPLETE")
    assert "Rank 1 differs from the rest, at /data/program.py:6 in load_batch." in hung["message"]
    log = tao.logs(first, "--exact", "--rank", "0")
    assert log.startswith("the job keeps its own sitecustomize")
    assert "tao: stacks: Ranks 0, 2:" in log
    assert tao.json("stacks", first, "--exact")["live"] is False
    assert all(stream.whole for stream in tao.store.attempt(first).archive.streams.values())
    assert tao.status(first)["goodput_seconds"]["hanging"] >= 20
    tao.assert_clean()


@pytest.mark.extended
def test_stacks_say_why_there_are_none_and_are_taken_before_a_run_timeout(tao):
    waits = "import time; print('started'); time.sleep(900)"
    isolated = tao.launch(["python3", "-I", "-u", "-c", waits], image=images.TRAINER)
    timed = tao.watch(tao.launch(["python3", "-c", waits], image=images.TRAINER, run_timeout=30))
    eventually(lambda: "started" in tao.logs(isolated))
    assert "did not load the hook" in tao.cli("stacks", isolated, code=1).stdout
    assert tao.json("cancel", isolated)["state"] == "CANCELED"
    assert "no stacks were taken" in tao.cli("stacks", isolated, code=1).stderr

    assert timed.result().outcome.reason == "RunTimeout"
    assert "tao: stacks: It is at <string>:1 in <module>." in tao.logs(timed.result().id)


def test_a_job_without_a_timeout_is_ended_once_it_shows_no_sign_of_life(tao):
    command = ["python3", "-c", "import threading; threading.Event().wait()"]
    hasty = {"name": "tao", "env": [{"name": "TAO_RUN_STILL", "value": "3"}, {"name": "TAO_RUN_TICK", "value": "1"}]}
    status = tao.run(command, image=images.TRAINER, pod_overlay={"spec": {"containers": [hasty]}}, infra_retries=0)
    assert (status["reason"], "no sign of life" in status["message"]) == ("StallTimeout", True)
    assert "threading.py" in tao.json("stacks", status["id"])["text"]
