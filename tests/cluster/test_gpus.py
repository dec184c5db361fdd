"""Simulated GPUs in real pods."""

SIMULATED = {"PATH": "/opt/simulated-gpus:/bin", "SIMULATED_GPUS": "/data/gpus"}


def test_a_job_leaves_a_faulty_gpus_node_and_gives_idle_ones_back(tao):
    (tao.space.volume / "gpus").write_text("utilization.gpu=0\n1:gpu_recovery_action=Reset")
    fields = {"gpu_count": 2, "env_vars": SIMULATED, "idle_timeout": 5, "grace_period": 1}
    job_id = tao.submit("echo working; sleep 600", **fields)
    tao.wait_for_pods(job_id, "Failed")
    (tao.space.volume / "gpus").write_text("utilization.gpu=0")
    last = tao.watch(job_id).result()
    first = tao.store.attempt(job_id).outcome
    assert (first.reason, last.outcome.reason, last.number) == ("GpuFault", "IdleGpus", 2)
    assert first.node not in [pod.node for pod in last.pods.values()]
    assert tao.status(last.id)["gpus"]["utilization"] == 0
    assert "gpus " not in tao.logs(last.id)
