"""Kueue's and Volcano's words are taken from their sources."""

import pytest
from msgspec.structs import replace

from tao_airflow.engine.diagnosis.assessment import decide
from tao_airflow.engine.diagnosis.suspension import has_run_unseen
from tao_airflow.engine.planning import Plan
from tao_airflow.engine.preflight.queues import quota_checks
from tao_airflow.scheduling.capacity.demand import demand_of
from tao_airflow.settings import Settings
from tao_airflow.state.attempt_parts import JobFacts
from tao_airflow.state.outcome import Wait
from tao_airflow.state.pod_facts import PodFacts
from tao_airflow.state.record import timestamp
from tao_airflow.state.sites import ClusterRef
from tao_airflow.state.snapshot import JobSnapshot
from tao_airflow.training.usage import time_spent
from tests.support import builders
from tests.support.snapshots import NOW, ended, event, job, pod, running, tao_job

RESUMED = {"type": "Suspended", "status": "False", "lastTransitionTime": timestamp(NOW - 10)}
TOO_LARGE = "insufficient quota for nvidia.com/gpu in flavor a, current podset request (8) > maximum capacity (4)"
BUSY = "insufficient unused quota for nvidia.com/gpu in flavor b, 2 more needed"
MOUNT = Wait("stuck", "FailedMount", 'configmap "absent" not found', "Create it.")


def workload(*conditions, active=True, **status):
    held = [dict(zip(("type", "status", "reason", "message"), each, strict=True)) for each in conditions]
    return {"metadata": {"name": "w"}, "spec": {"active": active}, "status": {"conditions": held, **status}}


def attempt_of(the_job, **fields):
    return replace(Plan(the_job, ClusterRef(), "tao").first_attempt("key", requested_at=NOW - 200), **fields)


def finding(snapshot, known=None, **fields):
    the_job = tao_job(**{"queue": {"kueue": "team"}} | fields)
    return decide(attempt_of(the_job, **known or {}), the_job, snapshot, NOW, autoscaled=False)


def queued(item, **known):
    return finding(JobSnapshot(job(suspend=True), queued_as=[item]), known)


@pytest.mark.parametrize(
    ("message", "kind", "has_remedy"),
    [
        (BUSY, "queue", False),
        (f"{TOO_LARGE}, {BUSY}", "queue", False),
        ("ClusterQueue gpus is inactive", "queue", True),
        (TOO_LARGE, "stuck", True),
        ("resource memory unavailable in ClusterQueue", "stuck", True),
        ("ClusterQueue gpus doesn't exist", "stuck", True),
        ("flavor a doesn't match node affinity", "stuck", True),
        ("workload namespace doesn't match ClusterQueue selector", "stuck", True),
    ],
)
def test_only_a_wait_that_cannot_end_by_itself_is_stuck(message, kind, has_remedy):
    wait = queued(workload(("QuotaReserved", "False", "Pending", message)))
    assert (wait.kind, wait.needs_help, message in wait.message) == (kind, has_remedy, True)


def test_a_deactivated_workload_says_how_to_reactivate_it():
    wait = queued(workload(("Evicted", "True", "Deactivated", "The workload is deactivated"), active=False))
    assert (wait.kind, wait.reason) == ("stuck", "Deactivated")
    assert "kubectl patch workload w" in wait.suggestion


def test_an_admitted_job_is_not_said_to_wait_for_admission():
    wait = queued(workload(("QuotaReserved", "True", "", ""), ("Admitted", "True", "", "")))
    assert wait.message == "In Kueue queue team. It has been admitted."


@pytest.mark.parametrize(
    ("count", "obstacle", "reason"),
    [(2, MOUNT, "Queued"), (3, MOUNT, "PodsReadyTimeout"), (9, Wait("queue", "WaitingForResources", ""), "Queued")],
)
def test_requeues_without_end_are_ended_unless_only_a_node_is_lacking(count, obstacle, reason):
    item = workload(("Evicted", "True", "PodsReadyTimeout", ""), requeueState={"count": count})
    assert queued(item, obstacle=obstacle).reason == reason


@pytest.mark.parametrize("condition", [RESUMED, "Suspended"])
def test_the_pods_of_a_suspension_do_not_make_a_resumed_job_run(condition):
    gone, saving = pod(ended(143, stopped=True), deleted=-30), pod(running(), rank=1, deleted=-30)
    assert finding(JobSnapshot(job(condition), [saving], [gone]), num_nodes=2).reason == "Starting"


@pytest.mark.parametrize(("limit", "kind"), [("8", "queue"), ("7", "stuck")])
def test_a_quota_is_waited_for_if_the_job_would_fit_it(limit, kind):
    figures = ", ".join(
        f"{name}: requests.nvidia.com/gpu={n}" for name, n in (("requested", 4), ("used", 6), ("limited", limit))
    )
    refusal = event(job(), "FailedCreate", f'Error creating: pods "a" is forbidden: exceeded quota: team, {figures}')
    wait = finding(JobSnapshot(job(), events=[refusal]), num_nodes=2, queue=None)
    assert (wait.reason, wait.kind) == ("QuotaExceeded", kind)


def test_a_finished_rank_ends_the_attempt_only_if_a_suspension_came_after_it():
    def reason(manifest, finished_at, **more):
        snapshot = JobSnapshot(manifest, [pod(running()), pod(ended(0, finished_at), rank=1)], **more)
        return getattr(finding(snapshot, num_nodes=2), "reason", None)

    assert (reason(job(suspend=True), -20), reason(job(RESUMED), -20)) == ("Preempted", "Preempted")
    assert (reason(job(), -20), reason(job(RESUMED), -5)) == (None, None)
    assert reason(job(suspend=True), -20, queued_as=[workload(active=False)]) == "Deactivated"


@pytest.mark.parametrize(
    ("was_suspended", "saw_pods", "steps", "is_suspended", "unseen"),
    [
        (True, False, 1, False, False),
        (True, False, 2, True, True),
        (True, False, 3, False, True),
        (True, True, 2, False, False),  # Kueue has restored the pod template, and then resumed the Job.
        (False, True, 2, True, False),
        (False, True, 4, False, True),
        (False, False, 1, True, True),
    ],
)
def test_the_generation_tells_of_a_run_that_nobody_saw(was_suspended, saw_pods, steps, is_suspended, unseen):
    pods = {"a": PodFacts("a", 0)} if saw_pods else {}
    manifest = job(suspend=is_suspended) | {"metadata": {"generation": 1 + steps}}
    attempt = attempt_of(tao_job(), seen=JobFacts(generation=1, suspended=was_suspended), pods=pods)
    assert has_run_unseen(attempt, manifest) == unseen


def test_run_timeout_and_the_time_spent_leave_suspensions_out():
    first = PodFacts("first", 0, created_at=1, placed_at=NOW - 190, started_at=NOW - 180, ended_at=NOW - 130)
    snapshot, known = JobSnapshot(job(), [pod(running())]), {"pods": {"first": first}}
    assert finding(snapshot, known, run_timeout=111) is None
    assert finding(snapshot, known, run_timeout=110).reason == "RunTimeout"
    pods = {"first": first, "second": PodFacts("second", 0, placed_at=NOW - 60, started_at=NOW - 60)}
    assert time_spent(attempt_of(tao_job(), pods=pods), NOW) == {"waiting": 80, "starting": 10, "running": 110}


@pytest.mark.parametrize("told_by", ["condition", "event"])
def test_an_older_volcanos_eviction_is_a_preemption(told_by):
    not_ready = [{"type": "Ready", "status": "False", "reason": "Evict"}] if told_by == "condition" else []
    victim = pod(ended(143, stopped=True), deleted=-5, conditions=not_ready)
    events = [event(victim, "Evict", "Pod is evicted, because of preempt")] if told_by == "event" else []
    assert finding(JobSnapshot(job("Failed"), [victim], events=events), queue={"volcano": "a"}).reason == "Preempted"


@pytest.mark.parametrize(
    ("spec", "quota", "statuses"),
    [
        ({}, {"nominalQuota": 8}, []),
        ({}, {"nominalQuota": "7"}, ["failed"]),
        ({"cohortName": "all"}, {"nominalQuota": 0}, []),
        ({"cohort": "all"}, {"nominalQuota": 4, "borrowingLimit": 3}, ["failed"]),
        ({}, {"name": "cpu", "nominalQuota": 1}, ["warning"]),
    ],
)
def test_a_cluster_queue_counts_with_what_it_may_borrow(spec, quota, statuses):
    groups = [{"flavors": [{"resources": [{"name": builders.GPU} | quota]}]}]
    cluster_queue = {"metadata": {"name": "gpus"}, "spec": spec | {"resourceGroups": groups}}
    checks = quota_checks(cluster_queue, demand_of(builders.job(2, 4), builders.GPU))
    assert [check.status for check in checks] == statuses


def test_kueues_priority_label_is_lifted_from_the_overlay_to_the_job():
    label = {"kueue.x-k8s.io/priority-class": "urgent"}
    the_job = tao_job(queue={"kueue": "team"}, pod_overlay={"metadata": {"labels": label}})
    manifest = Plan(the_job, ClusterRef(), "tao").preview(Settings()).job
    assert label.items() <= manifest["metadata"]["labels"].items()


@pytest.mark.parametrize(("infra_retries", "reason"), [(0, "Preempted"), (1, "Queued")])
def test_a_suspension_ends_a_running_job_only_if_that_may_not_run_twice(infra_retries, reason):
    stopped = PodFacts("a", 0, "gpu-1", placed_at=NOW - 90, started_at=NOW - 80, deleted_at=NOW - 20)
    snapshot = JobSnapshot(job(suspend=True), queued_as=[workload(("QuotaReserved", "False", "Pending", BUSY))])
    assert finding(snapshot, {"pods": {"a": stopped}}, infra_retries=infra_retries).reason == reason
    unstarted = replace(stopped, started_at=None)
    assert finding(snapshot, {"pods": {"a": unstarted}}, infra_retries=infra_retries).reason == "Queued"
