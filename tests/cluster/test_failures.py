"""Why a job is stuck, why it failed, and whether it is tried again."""

import itertools

import pytest

from tao_airflow_sandbox import images
from tao_airflow_sandbox.binaries import KUBERNETES_MINOR
from tests.support.tao import HELD, least_privileged_kubeconfig
from tests.support.tiers import extended
from tests.support.waiting import eventually

RESUMING = f"cd {{results_dir}}; if [ -e checkpoint ]; then echo resumed; else touch checkpoint; {HELD}; fi"
SECRET_REF = {"name": "X", "valueFrom": {"secretKeyRef": {"name": "absent-secret", "key": "x"}}}
STUCK = {
    "MissingServiceAccount": ({"service_account": "absent-account"}, "absent-account"),
    "MissingClaim": ({"volumes": [{"claim": "absent-claim", "mount_path": "/data"}]}, "absent-claim"),
    "MissingSecret": (
        {"pod_overlay": {"spec": {"containers": [{"name": "tao", "env": [SECRET_REF]}]}}},
        "absent-secret",
    ),
    "ImagePull": ({"image": "sandbox.local/absent:1"}, "sandbox.local/absent:1"),
}


def attempts(tao, job_id):
    runs = [tao.store.attempt(job_id)]
    while runs[-1].retried_by:
        runs.append(tao.store.attempt(runs[-1].retried_by))
    return runs


@pytest.mark.parametrize("reason", ["ImagePull", *map(extended, sorted(STUCK.keys() - {"ImagePull"}))])
def test_a_stuck_job_says_why_and_is_deleted_at_its_start_timeout(tao, reason):
    fields, evidence = STUCK[reason]
    job_id = tao.launch(**fields)
    status = eventually(lambda: (status := tao.status(job_id))["reason"] == reason and status, interval=0.5)
    assert status["state"] == "PENDING"
    assert evidence in status["message"]
    assert status["suggestion"]

    tao.store.update_attempt(job_id, lambda run: run.job.update(start_timeout=2))
    watcher = tao.watch(job_id)
    outcome = watcher.result().outcome
    assert (outcome.state, outcome.reason) == ("ERROR", "StartTimeout")
    assert evidence in outcome.message
    assert f"PENDING {reason}" in watcher.log
    assert tao.space.get("jobs") == tao.space.get("pods") == []


@pytest.mark.extended
def test_a_job_held_up_by_a_quota_starts_when_it_is_lifted(tao):
    tao.space.apply(
        {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "q"}, "spec": {"hard": {"pods": 1}}}
    )
    eventually(lambda: tao.space.get("resourcequota", "q")["status"].get("used"))
    tao.wait_for_pods(tao.launch(HELD), "Running")  # A probe's pod could still count against the quota.
    watcher = tao.watch(tao.submit_past_gate())
    watcher.wait_for("PENDING QuotaExceeded: FailedCreate: exceeded quota: q")
    tao.release()
    assert watcher.result().outcome.state == "COMPLETE"


@pytest.mark.extended
def test_a_pod_that_fits_no_node_is_stuck_but_one_that_waits_for_gpus_is_queued(tao, tmp_path, monkeypatch):
    tao.space.sandbox.kubectl("delete", "clusterrolebinding", f"tao-airflow-capacity-{tao.space.name}")
    blind = least_privileged_kubeconfig(tao.space.sandbox, tao.space.name, tmp_path / "blind", namespace_only=True)
    monkeypatch.setenv("KUBECONFIG", str(blind))
    # Before 1.34 the scheduler says the same of a node that is too small and of one that is busy.
    can_tell = KUBERNETES_MINOR >= 34
    limits = {"start_timeout": 8} | ({} if can_tell else {"queue_timeout": 8})
    too_big = tao.watch(tao.submit(gpu_count=12, **limits)).result().outcome
    assert too_big.reason == ("StartTimeout" if can_tell else "QueueTimeout")
    assert "Insufficient nvidia.com/gpu" in too_big.message

    for _ in range(2):
        tao.wait_for_pods(tao.submit(HELD, gpu_count=8), "Running")
    queued = tao.watch(tao.submit(queue_timeout=10, start_timeout=8)).result().outcome
    assert queued.reason == "QueueTimeout"
    assert "Insufficient nvidia.com/gpu" in queued.message
    assert len(tao.space.get("jobs")) == 2


def test_what_cannot_heal_fails_at_once(tao):
    misnamed = {"spec": {"initContainers": [{"name": "first", "image": "sandbox.local/Not_Valid:1"}]}}
    assert tao.run(pod_overlay=misnamed)["reason"] == "InvalidImageName"
    tao.space.sandbox.kubectl("label", "namespace", tao.space.name, "pod-security.kubernetes.io/enforce=restricted")
    refused = tao.run()
    assert (refused["state"], refused["reason"]) == ("ERROR", "PodRefused")
    assert "violates PodSecurity" in refused["message"]
    tao.assert_clean()


@pytest.mark.extended
def test_a_suspended_job_waits_and_both_of_its_pods_are_kept(tao):
    job_id = tao.submit(RESUMING)
    watcher = tao.watch(job_id)
    watcher.wait_for("started")
    tao.space.kubectl("patch", "job", job_id, "--type=merge", "-p", '{"spec": {"suspend": true}}')
    watcher.wait_for("PENDING Suspended")
    eventually(lambda: not tao.pods(job_id))
    tao.space.kubectl("patch", "job", job_id, "--type=merge", "-p", '{"spec": {"suspend": false}}')

    assert (watcher.result().id, watcher.result().outcome.state) == (job_id, "COMPLETE")
    assert [line for line in tao.logs(job_id).splitlines() if line != "Terminated"] == ["started", "resumed"]


def test_a_program_error_is_explained_and_never_retried(tao):
    status = tao.run(["python3", "-c", "open('/data/labels.json')"], image=images.TRAINER, infra_retries=3)
    assert (status["err_class"], status["reason"], status["attempt"]) == ("ERR_PROGRAM", "MissingFile", 1)
    assert (status["rank"], status["exit_code"]) == (0, 1)
    assert status["node"].startswith("gpu-")
    assert "/data/labels.json" in status["message"]
    assert status["suggestion"]
    record = tao.store.record(status["id"])
    assert (record.terminal_state, record.err_class) == ("ERROR", "ERR_PROGRAM")
    assert "/data/labels.json" in record.transitions[-1].message


def test_an_oom_kill_is_rerun_only_with_more_memory(tao):
    hungry = {"command": ["python3", "-c", "x = b'x' * (150 << 20); print('fits')"], "image": images.TRAINER}
    killed = tao.run(**hungry, memory="100Mi", infra_retries=3)
    assert (killed["err_class"], killed["reason"], killed["attempt"]) == ("ERR_INFRA", "OOMKilled", 1)

    job_id = tao.submit(**hungry, memory="64Mi", max_memory="240Mi")
    assert tao.watch(job_id).result().outcome.state == "COMPLETE"
    assert [run.job["memory"] for run in attempts(tao, job_id)] == ["64Mi", "128Mi", "240Mi"]


def test_an_evicted_job_resumes_in_a_new_attempt_until_its_retries_are_spent(tao):
    job_id = tao.submit(f"trap 'exit 0' TERM; {RESUMING}", infra_retries=1, gpu_count=4)
    watcher = tao.watch(job_id)
    watcher.wait_for("started")
    tao.evict(tao.pods(job_id)[0])
    assert watcher.result().outcome.state == "COMPLETE"

    first, second = attempts(tao, job_id)
    assert (first.outcome.reason, tao.store.record(first.id).err_class) == ("Evicted", "ERR_INFRA")
    assert (tao.store.record(second.id).retry_of, second.results_dir) == (first.id, first.results_dir)
    assert (tao.status(job_id)["id"], tao.logs(job_id)) == (second.id, "resumed\n")
    assert tao.status(job_id, "--exact")["state"] == "ERROR"
    held = sum(pod.ended_at - pod.placed_at for run in (first, second) for pod in run.pods.values())
    assert tao.status(job_id)["gpu_hours"] == pytest.approx(4 * held / 3600, abs=1e-6)

    spent = tao.submit(HELD, infra_retries=0)
    tao.evict(tao.wait_for_pods(spent, "Running")[0])
    eventually(lambda: not tao.pods(spent))
    assert [(run.id, run.outcome.reason) for run in [tao.watch(spent).result()]] == [(spent, "Evicted")]


@pytest.mark.extended
def test_preemption_is_named(tao):
    name = f"urgent-{tao.space.name}"
    tao.space.sandbox.kubectl("create", "priorityclass", name, "--value=1000")
    on_one_node = {"gpu_count": 8, "node_selector": {"kubernetes.io/hostname": "gpu-1"}}
    watcher = tao.watch(tao.submit(HELD, infra_retries=0, **on_one_node))
    watcher.wait_for("started")
    tao.submit(**on_one_node, pod_overlay={"spec": {"priorityClassName": name}})
    outcome = watcher.result().outcome
    assert (outcome.reason, outcome.err_class, outcome.retriable) == ("Preempted", "ERR_INFRA", True)


def test_a_gpu_fault_is_retried_away_from_its_node(tao):
    fault = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
    job_id = tao.submit(
        f"cd {{results_dir}}; [ -e once ] || {{ touch once; echo '{fault}'; exit 1; }}", infra_retries=1
    )
    assert tao.watch(job_id).result().outcome.state == "COMPLETE"

    first, second = attempts(tao, job_id)
    assert first.outcome.reason == "GpuFault"
    assert second.avoidance.own_nodes == [first.outcome.node]
    assert first.outcome.node not in [pod.node for pod in second.pods.values()]


@pytest.mark.extended
def test_a_pod_that_the_kubelet_cannot_admit_is_an_infrastructure_failure(tao):
    on_one_node = {"gpu_count": 8, "pod_overlay": {"spec": {"nodeName": "gpu-1"}}}
    tao.wait_for_pods(tao.submit(HELD, **on_one_node), "Running")
    status = tao.status(tao.watch(tao.submit_past_gate(infra_retries=0, **on_one_node)).result().id)
    assert (status["reason"], status["err_class"], status["node"]) == ("AdmissionError", "ERR_INFRA", "gpu-1")
    assert "nvidia.com/gpu" in status["message"]


@pytest.mark.extended
@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_lost_node_is_named_and_its_pod_does_not_hold_up_the_next_attempt(tao, is_deleted):
    sandbox = tao.space.sandbox
    at_once = {
        "key": "node.kubernetes.io/unreachable",
        "operator": "Exists",
        "effect": "NoExecute",
        "tolerationSeconds": 0,
    }
    writes = "while sleep 0.1; do echo $TAO_JOB_ID >>/data/writers; done &"
    tolerations = [at_once | {"tolerationSeconds": 3600 * is_deleted}]
    job_id = tao.submit(f"{writes} sleep 1; {RESUMING}", infra_retries=1, grace_period=1, tolerations=tolerations)
    watcher = tao.watch(job_id)
    watcher.wait_for("started")
    node = tao.pods(job_id)[0]["spec"]["nodeName"]
    sandbox.stop_kubelet(node)
    try:
        if is_deleted:
            tao.space.kubectl("delete", "pod", tao.pods(job_id)[0]["metadata"]["name"], "--force", "--wait=false")
        assert watcher.result(300).outcome.state == "COMPLETE"
    finally:
        sandbox.start_kubelet(node)
        eventually(lambda: not sandbox.kubectl("get", "node", node, "-o", "jsonpath={.spec.taints}"), 120)

    first, second = attempts(tao, job_id)
    assert (first.outcome.reason, first.outcome.node, second.avoidance.own_nodes) == ("NodeLost", node, [node])
    writers = (tao.space.volume / "writers").read_text().split()
    assert [writer for writer, _ in itertools.groupby(writers)] == [first.id, second.id]
    seen, marker = tao.logs(job_id, "--exact").splitlines()
    assert (seen, "may be incomplete" in marker) == ("started", True)


def test_run_timeout_holds_with_nobody_watching(tao):
    job_id = tao.submit(HELD, run_timeout=8)
    tao.wait_for_pods(job_id, "Failed")
    status = tao.status(job_id)
    assert (status["state"], status["reason"], status["err_class"]) == ("ERROR", "RunTimeout", "ERR_PROGRAM")


@pytest.mark.extended
def test_stall_timeout_ends_a_silent_job_and_spares_a_talking_one_and_a_progress_bar(tao):
    steps = "for i in $(seq 25); do echo step $i; sleep 0.3; done"
    bar = "for i in $(seq 30); do printf '\\r%s/30' $i; sleep 0.3; done"
    status = tao.run(f"{steps}; {bar}; sleep 600", stall_timeout=5, infra_retries=0)
    assert (status["state"], status["reason"]) == ("ERROR", "StallTimeout")
    assert "step 25\n" + "".join(f"\r{n}/30" for n in range(1, 31)) in tao.logs(status["id"])
    assert tao.space.get("pods") == []


def test_an_old_driver_is_found_in_the_pod_before_the_command_starts(tao):
    smi = tao.space.volume / "nvidia-smi"
    smi.write_text("#!/bin/sh\necho '| NVIDIA-SMI 570.9   Driver Version: 570.9.01   CUDA Version: 12.8 |'\n")
    smi.chmod(0o755)
    on_path = {"env_vars": {"PATH": "/data:/bin"}}
    stated = tao.run("echo ran", min_driver_version="570.10", **on_path)
    assert (stated["reason"], stated["err_class"]) == ("OldDriver", "ERR_INFRA")
    assert "ran" not in tao.logs(stated["id"]).split()

    by_default = tao.run("echo ran", **on_path)
    assert by_default["state"] == "COMPLETE"
    assert tao.logs(by_default["id"]).count("warning") == 2
