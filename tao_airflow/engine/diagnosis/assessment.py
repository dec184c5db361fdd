"""From what the cluster shows to an outcome, a reason to wait, or the news that all is running."""

import copy
import random
from contextlib import suppress

import msgspec

from tao_airflow.engine.diagnosis.elastic import has_quorum, is_gone, with_departures
from tao_airflow.engine.diagnosis.failure import diagnose
from tao_airflow.engine.diagnosis.pod_rules import POD_RULES
from tao_airflow.engine.diagnosis.queues import is_deactivated, never_gets_ready
from tao_airflow.engine.diagnosis.suspension import ended_by_suspension, split_by_suspension, without_suspended_pods
from tao_airflow.engine.diagnosis.waiting import why_waiting
from tao_airflow.job.documents.nested import Json
from tao_airflow.job.model import TaoJob
from tao_airflow.pod.facts import condition, current_ranks, facts_of, is_on_lost_node, resumed_at, update_pod_facts
from tao_airflow.settings import Settings
from tao_airflow.state import labels
from tao_airflow.state.attempt import Attempt, Role
from tao_airflow.state.outcome import Outcome, Wait, canceled
from tao_airflow.state.pod_facts import PodFacts
from tao_airflow.state.reasons import Reason
from tao_airflow.state.snapshot import JobSnapshot
from tao_airflow.training.usage import seconds_running

_PULL_DENIED_GRACE_SECONDS = 60.0
# Events of Cluster Autoscaler and Karpenter. They would remove the job's other nodes as soon as it left them.
_NODE_IS_COMING = ("TriggeredScaleUp", "Nominated")
_NEW_NODE_SECONDS = 1800.0


def failure_of(snapshot: JobSnapshot) -> str:
    """What the Job's own status says went wrong, which outlives its pods."""
    failed = condition(snapshot.job, "Failed", "FailureTarget") if snapshot.job else None
    return f"{failed.get('reason', 'Failed')}: {failed.get('message', '')}" if failed else ""


def decide(
    attempt: Attempt, job: TaoJob, snapshot: JobSnapshot, now: float, *, autoscaled: bool
) -> Outcome | Wait | None:
    """What the snapshot means for the attempt: it has ended, it waits, or (None) it runs. A wait can time out."""
    seen = copy.copy(attempt)
    seen.pods = with_departures(job, update_pod_facts(attempt.pods, snapshot, now), snapshot)
    if isinstance(finding := assess(job, snapshot, seen.pods, autoscaled=autoscaled), Outcome):
        return finding
    is_only_run = attempt.runs_once and attempt.role == Role.JOB and _all_ran(job, current_ranks(attempt.pods))
    if is_only_run and snapshot.job and (outcome := ended_by_suspension(snapshot.job, current_ranks(seen.pods))):
        return outcome
    seen.set_wait(finding, now)
    if finding and (outcome := never_gets_ready(snapshot, seen.obstacle)):
        return outcome
    return due[1] if (due := expiry(job, seen, now)) and due[0] <= now else finding


def assess(job: TaoJob, snapshot: JobSnapshot, pods: dict[str, PodFacts], *, autoscaled: bool) -> Outcome | Wait | None:
    ranks = current_ranks(pods)
    # The main container decides: an injected sidecar can keep the pod, and so the Job, running for ever.
    manifest = snapshot.job
    has_succeeded = sum(facts.exit_code == 0 for facts in ranks) == job.num_nodes
    is_done = has_succeeded or bool(manifest and condition(manifest, "Complete", "SuccessCriteriaMet"))
    if job.is_elastic and (is_done or any(facts.exit_code == 0 and not facts.rank for facts in ranks)):
        return _after_first_pod(job, ranks, snapshot)
    if is_done:
        return _complete(ranks)
    notes = manifest["metadata"].get("annotations", {}) if manifest else {}
    if why := notes.get(labels.STOPPED):
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(notes.get(labels.OUTCOME, ""), type=Outcome)
        reason, _, message = why.partition(": ")
        return canceled(Reason(reason), message)
    if failure := failure_of(snapshot):
        return diagnose(job, ranks, failure)
    crashed = any(facts.exit_code and not facts.deleted_at and not facts.stopped for facts in ranks)
    if manifest is None or "deletionTimestamp" in manifest["metadata"]:
        return diagnose(job, ranks, "") if crashed else _vanished()
    if split := split_by_suspension(
        manifest, ranks, will_resume=bool(job.kueue_queue) and not is_deactivated(snapshot)
    ):
        return split
    snapshot = without_suspended_pods(snapshot)
    if job.is_elastic and not manifest["spec"].get("suspend"):
        return _assess_elastic(job, snapshot, ranks, autoscaled=autoscaled)
    if not manifest["spec"].get("suspend") and not manifest["spec"].get("backoffLimit"):
        has_lost_pod = any(is_on_lost_node(pod) or _failed_in_place(pod) for pod in snapshot.pods)
        if crashed or has_lost_pod or _has_lost_a_rank(job, manifest, ranks):
            return diagnose(job, ranks, "")
        if any(_is_ending(facts_of(pod)) for pod in (*snapshot.pods, *snapshot.gone_pods)) and _all_ran(job, ranks):
            return None  # Only the Job controller knows whether this pod's end counts.
    return why_waiting(job, snapshot, autoscaled=autoscaled)


def _assess_elastic(
    job: TaoJob, snapshot: JobSnapshot, ranks: list[PodFacts], *, autoscaled: bool
) -> Outcome | Wait | None:
    """The pods that it can do without are no longer among `ranks`."""
    if any(is_gone(pod) or (pod.ended_at and pod.exit_code != 0) for pod in ranks):
        return diagnose(job, ranks, "")
    if has_quorum(job, ranks):
        return None
    size = snapshot.job["spec"].get("parallelism", job.num_nodes) if snapshot.job else job.num_nodes
    return why_waiting(job.model_copy(update={"num_nodes": size}), snapshot, autoscaled=autoscaled)


def _after_first_pod(job: TaoJob, ranks: list[PodFacts], snapshot: JobSnapshot) -> Outcome | None:
    """torchrun exits 0 there only when all workers have. The other pods may still be uploading."""
    if any(pod.started_at and not pod.ended_at for pod in ranks) and not any(map(is_on_lost_node, snapshot.pods)):
        return None
    unsaved = [pod for pod in ranks if pod.note == Reason.UPLOAD_FAILED]
    return diagnose(job, unsaved, "") if unsaved else _complete([pod for pod in ranks if pod.exit_code == 0])


def _complete(ranks: list[PodFacts]) -> Outcome:
    if not (doubtful := next((pod for pod in ranks if pod.detail), None)):
        return Outcome("COMPLETE", Reason.COMPLETED, "The command exited 0.")
    where = f" on rank {doubtful.rank}" if len(ranks) > 1 else ""
    return Outcome(
        "COMPLETE",
        Reason.COMPLETED,
        f"The command exited 0. Warning: the work may not be done, since{where} {doubtful.detail.rstrip('.')}.",
        "Check the results. Start the script with `set -eo pipefail` to have any failure in it fail the job.",
    )


def _has_lost_a_rank(job: TaoJob, manifest: Json, ranks: list[PodFacts]) -> bool:
    """The Job would tell only after that pod's end, while its peers, which it may need in order to save, train on."""
    if job.queue or resumed_at(manifest) or not _all_ran(job, ranks):
        return False
    may_yet_succeed = job.num_nodes == 1 or any(pod.exit_code == 0 for pod in ranks)
    return any(pod.deleted_at and (pod.exit_code or not may_yet_succeed) for pod in ranks)


def _failed_in_place(pod: Json) -> bool:
    """The kubelet has ended it, as at its deadline or under memory pressure."""
    return pod["status"].get("phase") == "Failed" and "deletionTimestamp" not in pod["metadata"]


def _is_ending(facts: PodFacts) -> bool:
    return bool(facts.deleted_at or facts.exit_code)


def _all_ran(job: TaoJob, ranks: list[PodFacts]) -> bool:
    return sum(facts.started_at is not None for facts in ranks) == job.num_nodes


def _vanished() -> Outcome:
    return Outcome(
        "UNKNOWN",
        Reason.VANISHED,
        "The Job was deleted by someone else before it had finished.",
        "Look at the results folder, and run the job again if need be. To stop a job, use `tao-airflow cancel`.",
    )


def expiry(job: TaoJob, attempt: Attempt, now: float) -> tuple[float, Outcome] | None:
    """When the present wait or run must end, and how."""
    wait, was_resumed = attempt.wait, len(attempt.pods) > job.num_nodes or attempt.seen.unseen_seconds
    if not wait and job.run_timeout and job.kueue_queue and was_resumed:  # A pod's own deadline begins anew.
        left = job.run_timeout - seconds_running(attempt.pods.values(), now) - attempt.seen.unseen_seconds
        message = f"Its runs between suspensions add up to more than run_timeout ({job.run_timeout} s)."
        return now + left, Outcome("ERROR", Reason.RUN_TIMEOUT, message, POD_RULES[0].remedy, "ERR_PROGRAM")
    if wait and wait.kind == "queue" and job.queue_timeout and attempt.waiting_since:
        return attempt.waiting_since + job.queue_timeout, queue_timeout(job.queue_timeout, wait.message)
    if wait and wait.kind == "stuck":
        limit = (
            min(job.start_timeout, _PULL_DENIED_GRACE_SECONDS)
            if wait.reason == Reason.IMAGE_PULL_DENIED
            else job.start_timeout
        )
        outcome = Outcome(
            "ERROR",
            Reason.START_TIMEOUT,
            f"The job did not start within {limit:g} s. {wait.reason}: {wait.message}",
            wait.suggestion,
            err_class="ERR_INFRA",
            retriable=wait.reason == Reason.IMAGE_PULL,
        )
        return attempt.wait_changed_at + limit, outcome
    return None


def queue_timeout(seconds: float, waiting_for: str) -> Outcome:
    message = f"No GPUs came free within queue_timeout ({seconds:g} s). {waiting_for}"
    return Outcome(
        "ERROR", Reason.QUEUE_TIMEOUT, message, "Raise `queue_timeout`, or ask for less.", err_class="ERR_INFRA"
    )


def gang_release_time(job: TaoJob, attempt: Attempt, snapshot: JobSnapshot, settings: Settings) -> float | None:
    """When a partly placed job gives its GPUs back. Each picks another moment, so that only one does."""
    if not attempt.wait or attempt.wait.reason != Reason.PARTLY_PLACED:
        return None
    # Its pending pods are what makes an autoscaler add nodes.
    seconds = job.start_timeout / 2 if settings.autoscaled else settings.gang_timeout
    seconds = min(seconds, job.start_timeout / 2)
    unplaced = {pod["metadata"]["uid"] for pod in snapshot.pods if not pod["spec"].get("nodeName")}
    if any(event["reason"] in _NODE_IS_COMING and event["about"] in unplaced for event in snapshot.events):
        seconds = max(seconds, _NEW_NODE_SECONDS)
    return attempt.wait_changed_at + seconds * random.Random(f"{attempt.id}{attempt.wait_changed_at}").uniform(0.5, 1.5)
