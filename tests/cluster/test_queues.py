"""Kueue and Volcano cannot be installed on the sandbox, so a stand-in and these tests play their controllers' part."""

import json

import pytest

from tests.support.builders import quota
from tests.support.kueue import Kueue, install_definitions, put
from tests.support.tao import HELD
from tests.support.waiting import eventually

pytestmark = pytest.mark.xdist_group("queues")
FIRST_TIME = f"touch saved-$NODE_RANK; trap 'exit 1' TERM; {HELD}"
RESUMING = f"cd {{results_dir}}; if [ -e saved-$NODE_RANK ]; then echo resumed; else {FIRST_TIME}; fi"
TWO_RANKS = {"num_nodes": 2, "nccl_probe": False}
TEAM = {"queue": {"kueue": "team"}}


@pytest.fixture(scope="module", autouse=True)
def _definitions(sandbox):
    install_definitions(sandbox)


@pytest.fixture
def kueue(tao):
    stand_in = Kueue(tao.space)
    stand_in.add_queue("team", 8)
    yield stand_in
    stand_in.close()


def watch_until_started(tao, job_id):
    watcher = tao.watch(job_id)
    for rank in (0, 1):
        watcher.wait_for(f"[rank {rank}] started")
    return watcher


def test_preflight_refuses_what_a_queue_could_never_admit(tao, kueue):
    def refusal(**fields):
        return tao.cli("submit", tao.file(**fields), code=1).stderr

    kueue.add_queue("held", inactive="ClusterQueueIsInactive")
    kueue.add_queue("large", 64)
    put(tao.space, "Queue", "closed", state="Closed")
    assert "LocalQueue absent does not exist" in refusal(queue={"kueue": "absent"})
    assert "LocalQueue held admits nothing. ClusterQueueIsInactive" in refusal(queue={"kueue": "held"})
    assert "needs 16 nvidia.com/gpu, and ClusterQueue" in refusal(**TEAM, gpu_count=8, **TWO_RANKS)
    assert "WorkloadPriorityClass absent does not exist" in refusal(**TEAM, priority_class="absent")
    assert "can never start" in refusal(queue={"kueue": "large"}, gpu_count=9)
    assert "Queue closed is Closed" in refusal(queue={"volcano": "closed"})
    kueue.manages_all = True
    assert "admits none that names no queue" in refusal()
    assert tao.json("list") == []

    assert tao.json("capacity", tao.file(**TEAM))["verdict"] == "unknown"
    uncovered = tao.cli("submit", tao.file(**TEAM, memory="1Gi", start_timeout=3), "--wait", code=1).stderr
    assert "has no quota for memory" in uncovered
    assert "Inadmissible: Kueue queue team cannot admit it. Pending: resource memory unavailable" in uncovered


def test_a_default_queue_admits_preempts_and_admits_again_within_one_attempt(tao, kueue):
    kueue.add_queue("default")
    kueue.holds = True
    put(tao.space, "WorkloadPriorityClass", "urgent")
    job_id = tao.submit(RESUMING, priority_class="urgent", **TWO_RANKS)
    job, watcher = tao.space.get("job", job_id), tao.watch(job_id)
    assert job["metadata"]["labels"]["kueue.x-k8s.io/priority-class"] == "urgent"
    assert "priorityClassName" not in job["spec"]["template"]["spec"]
    watcher.wait_for("PENDING Queued: In Kueue queue default. Pending: insufficient unused quota")
    assert "insufficient unused quota" in tao.status(job_id)["message"]

    kueue.holds = False
    for rank in (0, 1):
        watcher.wait_for(f"[rank {rank}] started")
    kueue.evict(job_id)
    watcher.wait_for("default. Preempted to accommodate a workload due to prioritization in the ClusterQueue")
    assert tao.status(job_id)["state"] == "PENDING"

    kueue.holds = False
    assert (watcher.result().id, watcher.result().outcome.state) == (job_id, "COMPLETE")
    assert tao.logs(job_id).count("started") == tao.logs(job_id).count("resumed") == 2
    assert "UID" not in watcher.log


@pytest.mark.extended
def test_a_resumed_job_whose_pods_are_refused_is_not_called_running(tao, kueue):
    job_id = tao.submit(RESUMING, **TEAM, **TWO_RANKS, start_timeout=15)
    watcher = watch_until_started(tao, job_id)
    kueue.evict(job_id)
    tao.space.apply(quota({"requests.nvidia.com/gpu": 0}))
    eventually(lambda: tao.space.get("resourcequota", "team")["status"].get("used") and not tao.pods(job_id))
    kueue.holds = False
    assert watcher.result().outcome.reason == "StartTimeout"
    assert "QuotaExceeded" in watcher.result().outcome.message
    assert "RUNNING" not in watcher.log.partition("Preempted")[2]


@pytest.mark.extended
def test_pods_that_never_get_ready_end_with_their_own_cause(tao, kueue):
    absent = {"name": "absent", "configMap": {"name": "absent"}}
    mount = {"name": "tao", "volumeMounts": [{"name": "absent", "mountPath": "/absent"}]}
    job_id = tao.launch(**TEAM, pod_overlay={"spec": {"volumes": [absent], "containers": [mount]}}, grace_period=0)
    watcher = tao.watch(job_id)
    watcher.wait_for("PENDING FailedMount")
    kueue.evict(job_id, "DeactivatedDueToRequeuingLimitExceeded", "The workload is deactivated", wait=False)
    outcome = watcher.result().outcome
    assert (outcome.reason, 'configmap "absent" not found' in outcome.message) == ("PodsReadyTimeout", True)
    tao.assert_clean()


@pytest.mark.extended
def test_a_flavors_toleration_lets_a_job_onto_tainted_nodes(tao, kueue):
    kueue.flavor_tolerations = [{"key": "reserved", "operator": "Exists"}]
    tao.space.kubectl("taint", "nodes", "--all", "reserved=team:NoSchedule")
    try:
        assert tao.run(**TEAM)["state"] == "COMPLETE"
    finally:
        tao.space.kubectl("taint", "nodes", "--all", "reserved-")


@pytest.mark.extended
def test_a_preemption_after_one_rank_has_finished_starts_all_ranks_again(tao, kueue):
    job_id = tao.submit("echo $NODE_RANK >>/data/runs", post_commands=[HELD], **TEAM, **TWO_RANKS)
    watcher = tao.watch(job_id)
    watcher.wait_for("Rank 1 has ended with exit code 0")
    tao.wait_for_pods(job_id, "Succeeded")
    kueue.evict(job_id, wait=False)
    watcher.wait_for("Starting attempt 2")
    tao.release()
    kueue.holds = False
    last = watcher.result()
    assert (last.outcome.state, last.number, last.earlier.retries_used) == ("COMPLETE", 2, 0)
    assert sorted((tao.space.volume / "runs").read_text().split()) == ["0", "0", "1", "1"]


@pytest.mark.extended
def test_a_run_that_nobody_watched_is_recovered_by_helpers_in_the_jobs_queue(tao, kueue):
    kueue.manages_all = True
    job_id = tao.submit(RESUMING, **TEAM, **TWO_RANKS)
    eventually(lambda: len(list(tao.space.volume.glob("results/*/saved-*"))) == 2)
    kueue.evict(job_id)
    eventually(lambda: not tao.pods(job_id))
    kueue.holds = False
    tao.wait_for_pods(job_id, "Succeeded", 2)

    assert tao.status(job_id)["state"] == "COMPLETE"
    assert tao.logs(job_id, "--rank", "0").replace("Terminated\n", "").count("started\n") == 1
    assert tao.logs(job_id).count("resumed") == 2
    assert tao.store.attempt(job_id).seen.unseen_seconds > 0
    tao.cli("delete-results", job_id, "--yes")
    roles = {job["metadata"]["labels"]["tao-airflow/role"] for job in kueue.admitted}
    assert roles == {"path-probe", "job", "log-reader", "results-remover"}


def bind(tao, pods):
    for name in (pod["metadata"]["name"] for pod in pods):
        binding = {"apiVersion": "v1", "kind": "Binding", "metadata": {"name": name}, "target": {"name": "gpu-1"}}
        tao.space.sandbox.call("POST", f"/api/v1/namespaces/{tao.space.name}/pods/{name}/binding", binding)


def test_volcano_gets_a_gang_and_its_preemption_spends_no_retry(tao):
    job_id = tao.launch(RESUMING, queue={"volcano": "team"}, **TWO_RANKS)
    (pod, other), job = tao.wait_for_pods(job_id, "Pending", 2), tao.space.get("job", job_id)
    assert job["metadata"]["annotations"]["scheduling.volcano.sh/group-min-member"] == "2"
    assert pod["spec"]["schedulerName"] == "volcano"
    assert pod["metadata"]["annotations"]["scheduling.volcano.sh/queue-name"] == "team"
    watcher, short = tao.watch(job_id), ("Unschedulable", "True", "NotEnoughResources", "2/2 tasks in gang")
    put(tao.space, "PodGroup", "g", job=job, conditions=[short], spec={"minMember": 2})
    watcher.wait_for("PENDING Queued: In Volcano queue team. NotEnoughResources: 2/2 tasks in gang")

    bind(tao, [pod, other])
    for rank in (0, 1):
        watcher.wait_for(f"[rank {rank}] started")
    disrupted = {"conditions": [{"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler"}]}
    name = pod["metadata"]["name"]
    tao.space.kubectl("patch", "pod", name, "--subresource=status", "-p", json.dumps({"status": disrupted}))
    tao.space.kubectl("delete", "pod", name, "--wait=false")
    bind(tao, tao.wait_for_pods(eventually(lambda: tao.store.attempt(job_id).retried_by), "Pending", 2))

    last = watcher.result()
    assert (last.outcome.state, last.number, last.earlier.retries_used) == ("COMPLETE", 2, 0)


def test_under_a_volcano_that_forms_no_gang_a_partly_placed_job_gives_its_gpus_back(tao):
    tao.configure(gang_timeout=2)
    holder = tao.launch(HELD, gpu_count=8, node_selector={"kubernetes.io/hostname": "gpu-2"})
    tao.wait_for_pods(holder, "Running")  # With room for both ranks, the job would resume at once.
    job_id = tao.launch(queue={"volcano": "team"}, gpu_count=8, **TWO_RANKS)
    put(tao.space, "PodGroup", "g", job=tao.space.get("job", job_id), spec={"minMember": 1})
    bind(tao, tao.wait_for_pods(job_id, "Pending", 2)[:1])
    tao.watch(job_id).wait_for("PENDING Yielded")
    eventually(lambda: not tao.pods(job_id), what="the placed rank to give its GPUs back")
    assert tao.space.get("job", job_id)["spec"]["suspend"]

    tao.release()
    tao.wait_for_pods(job_id, "Pending", 2)
