"""Real Open MPI and MPICH on two sandbox nodes, in an image without ssh."""

import pytest

from tests.support.conda_jobs import on_two_nodes_with
from tests.support.tiers import extended
from tests.support.waiting import eventually

PROGRAM = """
import os, signal, socket, sys, time
from mpi4py import MPI

world, stopped = MPI.COMM_WORLD, []
signal.signal(signal.SIGTERM, lambda *_: stopped.append(True))
facts = socket.gethostname()[-2:], os.environ["KEY"][::-1], os.environ["PREPARED"], "TAO_RUN_MPI_TOKEN" in os.environ
everyone = world.gather(facts)
if not world.rank:
    print("ranks", everyone, "key", os.environ["KEY"], flush=True)
while not stopped and os.path.exists("/data/hold"):
    time.sleep(0.1)
if stopped:
    time.sleep(3)
    open(f"/data/saved-{world.rank}", "w").close()
world.barrier()
sys.exit(7 if world.rank == 3 and os.path.exists("/data/fail") else 0)
"""
# What a pod of another job could try: a request without the token.
STRANGER = """
import socket, sys
with socket.create_connection((sys.argv[1], 29501)) as connection:
    connection.recv(100)
    connection.sendall(b"0" * 64 + b' {"run": "touch /data/entered", "host": "%s"}\\n' % sys.argv[1].encode())
    print("answer", connection.recv(100))
"""


@pytest.fixture(params=["openmpi", extended("mpich")])
def job(request, tao, monkeypatch):
    monkeypatch.setenv("SOME_KEY", "some-credential")
    (tao.space.volume / "program.py").write_text(PROGRAM)
    fields = {"launcher": "mpi", "gpu_count": 2, "nccl_probe": False, "pre_commands": ["export PREPARED=yes"]}
    return on_two_nodes_with(request.param) | fields | {"secrets": {"KEY": "env:SOME_KEY"}}


def test_mpirun_reaches_every_pod_outlives_a_lost_one_and_fails_as_a_rank_does(tao, job):
    (hold := tao.space.volume / "hold").touch()
    watcher = tao.watch(first := tao.launch("mpirun python3 /data/program.py", **job))
    ranks = [(pod, "laitnederc-emos", "yes", False) for pod in ("-0", "-0", "-1", "-1")]
    watcher.wait_for(f"[rank 0] ranks {ranks} key ***", 240)
    answer = tao.space.kubectl(
        "exec", tao.pods(first)[0]["metadata"]["name"], "--", "python3", "-c", STRANGER, f"{first}-1.{first}"
    )
    assert (answer, (tao.space.volume / "entered").exists()) == ("answer b''\n", False)

    tao.space.kubectl("delete", "pod", tao.pods(first)[1]["metadata"]["name"], "--wait=false")
    watcher.wait_for("Starting attempt 2", 240)
    (tao.space.volume / "fail").touch()
    hold.unlink()
    last = watcher.result(240)

    lost = tao.status(first, "--exact")
    assert (lost["reason"], lost["rank"]) == ("PodDeleted", 1)
    assert (last.number, last.outcome.exit_code, last.outcome.err_class, last.outcome.node) == (
        2,
        7,
        "ERR_PROGRAM",
        None,
    )
    assert all(stream.whole for stream in last.archive.streams.values())
    tao.assert_clean()


@pytest.mark.extended
def test_a_stop_lets_every_rank_save_and_a_job_that_succeeds_ends_all_its_pods(tao, job):
    (hold := tao.space.volume / "hold").touch()
    watcher = tao.watch(job_id := tao.launch(["mpirun", "python3", "/data/program.py"], **job))
    watcher.wait_for("[rank 0] ranks", 240)
    stacks = tao.json("stacks", job_id)
    assert sorted(worker for group in stacks["groups"] for worker in group["workers"]) == [0, 1, 2, 3]
    assert tao.json("cancel", job_id)["state"] == "CANCELED"
    assert sorted(path.name for path in tao.space.volume.glob("saved-*")) == [f"saved-{rank}" for rank in range(4)]

    hold.unlink()
    assert tao.watch(tao.launch("mpirun python3 /data/program.py", **job)).result(240).outcome.state == "COMPLETE"
    eventually(lambda: all(pod["status"]["phase"] == "Succeeded" for pod in tao.space.get("pods")))
    tao.assert_clean()
