"""Real torchrun on two sandbox nodes, with PyTorch's CPU build and the gloo backend."""

import re
import shutil
from pathlib import Path

import pytest

from tao_airflow.engine import launching
from tao_airflow_sandbox import binaries
from tests.support.conda_jobs import on_two_nodes_with
from tests.support.waiting import eventually

pytestmark = pytest.mark.timeout(900)
TORCHRUN = (
    "python3 -m torch.distributed.run --nnodes $NNODES --nproc_per_node 1 --node_rank $NODE_RANK "
    "--master_addr $MASTER_ADDR --master_port $MASTER_PORT /data/ddp.py"
)
# Stands for a fault that an NCCL setting cures. It hangs the probe before the slow import of PyTorch.
HANGING_PYTHON = """#!/bin/sh
case "$* $NCCL_P2P_DISABLE" in *nccl_probe.py*" ") echo NCCL_PROBE_HUNG; exit 1 ;; esac
exec {python} "$@"
"""


@pytest.fixture
def job(tao):
    for script in ("ddp.py", "long_run.py"):
        shutil.copy(Path(__file__).with_name(script), tao.space.volume)
    return on_two_nodes_with("torch")


def last_lines(tao, job_id):
    return [
        [line for line in tao.logs(job_id, "--rank", rank).splitlines() if line.startswith(("starting", "finished"))]
        for rank in "01"
    ]


@pytest.mark.extended
def test_both_ranks_end_with_the_same_weights_and_an_evicted_run_resumes(tao, job):
    tao.configure(nccl_probe_timeout=600)  # Importing PyTorch beside the other tests can take the usual two minutes.
    hang = tao.space.volume / "bin" / "python3"
    hang.parent.mkdir()
    hang.write_text(HANGING_PYTHON.format(python=binaries.prefix("torch") / "bin" / "python3"))
    hang.chmod(0o755)
    result = tao.cli("submit", tao.file(f"echo P2P=$NCCL_P2P_DISABLE; {TORCHRUN}", **job), "--wait")
    job_id = result.stdout.strip()

    assert "NCCL probe: passed over gloo" in result.stderr
    assert tao.logs(job_id).count("P2P=1") == 2
    first, second = last_lines(tao, job_id)
    assert first == second
    assert (first[0], "below 0.01 is True" in first[1]) == ("starting at step 0", True)
    assert {pod.node for pod in tao.store.attempt(job_id).pods.values()} == {"gpu-1", "gpu-2"}

    result = tao.cli("submit", tao.file(f"PAUSE=1 {TORCHRUN}", **job))
    assert "passed earlier on these nodes with this image, with NCCL_P2P_DISABLE=1" in result.stderr
    watcher = tao.watch(job_id := result.stdout.strip())
    for rank in (0, 1):
        watcher.wait_for(f"[rank {rank}] paused", 240)
    tao.evict(tao.pods(job_id)[1])

    assert (watcher.result(300).outcome.state, watcher.result().number) == ("COMPLETE", 2)
    evicted = tao.status(job_id, "--exact")
    assert (evicted["reason"], evicted["rank"]) == ("Evicted", 1)
    first, second = last_lines(tao, job_id)
    assert first == second
    assert (first[0], "below 0.01 is True" in first[1]) == ("starting at step 11", True)
    assert tao.status(job_id)["checkpoint"].endswith("/model_latest.pth")


def test_a_probe_that_always_hangs_fails_the_job_before_it_takes_its_gpus(tao, job):
    tao.configure(nccl_probe_timeout=0.01)
    job["env_vars"] |= {"NCCL_SOCKET_IFNAME": "ib0", "NCCL_IB_DISABLE": "0", "NCCL_MNNVL_ENABLE": "0"}
    status = tao.json("submit", tao.file(TORCHRUN, **job), code=1)

    assert (status["reason"], status["err_class"], status["backend_ref"]) == ("NcclProbeFailed", "ERR_INFRA", None)
    assert status["message"].endswith("Tried: the job's own settings (hung); NCCL_P2P_DISABLE=1 (hung).")
    assert "NetworkPolicy" in status["suggestion"]
    assert "29500" in status["suggestion"]
    tao.assert_clean()


@pytest.mark.xfail(binaries.KUBERNETES_MINOR < 31, reason="Elastic jobs take Kubernetes 1.31.", run=False)
@pytest.mark.extended
def test_an_elastic_job_starts_small_grows_outlives_a_node_and_names_the_rank_that_hangs(tao, job):
    volume, on_second_node = tao.space.volume, {"kubernetes.io/hostname": "gpu-2"}

    def trains_on(world, attempt_id):
        """Returns once it has made a step with so many workers."""
        steps = volume / "steps"
        steps.write_text("")
        eventually(lambda: f" {attempt_id} {world} " in steps.read_text(), 400, f"a step on {world} nodes")

    holder = tao.launch("sleep 9000", gpu_count=8, node_selector=on_second_node, grace_period=0)
    tao.wait_for_pods(holder, "Running")
    fields = job | {"min_nodes": 1, "gpu_count": 8, "nccl_probe": False, "checkpoint": "last.pt"}
    job_id = tao.launch("torchrun --nproc_per_node 1 /data/long_run.py /data", **fields)
    watcher = tao.watch(job_id)
    trains_on(1, job_id)
    [first] = tao.pods(job_id)

    tao.cli("cancel", holder)
    trains_on(2, job_id)
    waiter = tao.start(launching.launch, tao.open("sleep 9000", gpu_count=8, grace_period=0))
    waiter.wait_for("Position 1 in the queue")
    tao.evict(next(pod for pod in tao.pods(job_id) if pod["spec"]["nodeName"] == "gpu-2"))
    trains_on(1, job_id)
    tao.wait_for_pods(waiter.result().id, "Running")  # It had waited, so it gets the node first.
    tao.cli("cancel", waiter.result().id)
    trains_on(2, job_id)

    (volume / "hang-1").touch()
    eventually(lambda: not (volume / "hang-1").exists(), what="the second worker to hang")
    stacks = eventually(lambda: (found := tao.json("stacks", job_id))["odd_rank"] and found, what="rank 0 to wait")
    assert re.fullmatch(
        r"Rank 1 \(worker 1\) differs from the rest, at /data/long_run.py:\d+ in hang.", stacks["summary"]
    )
    (volume / "finish").touch()

    assert (watcher.result(300).id, watcher.result().outcome.state) == (job_id, "COMPLETE")
    assert first["metadata"]["name"] in watcher.result().pods
    assert "Rank 1 on gpu-2 was lost (EvictionByEvictionAPI). The job goes on." in watcher.log
    assert len(watcher.result().archive.streams) == 3
    assert tao.logs(job_id).count("finished") == 2
    assert 0 < tao.status(job_id)["goodput"] < 1
    assert tao.json("queue") == []
    tao.assert_clean()
