"""From what the cluster shows to a verdict, a reason to wait, or the news that all is running."""

import random

from tao_airflow.model.job import TaoJob
from tao_airflow.model.run import Outcome, PodFacts, Run, Wait
from tao_airflow.model.settings import Settings
from tao_airflow.model.sighting import Json, Sighting
from tao_airflow.rules.diagnosis import diagnose
from tao_airflow.rules.pod_facts import condition, current_ranks, facts_of, is_on_lost_node
from tao_airflow.rules.waiting import IMAGE_PULL, PARTLY_PLACED, PULL_DENIED, why_waiting

COMPLETE = Outcome("COMPLETE", "Completed", "The command exited 0.")
_PULL_DENIED_GRACE = 60.0


def failure_of(sighting: Sighting) -> str:
    """What the Job's own status says went wrong, which outlives its pods."""
    failed = condition(sighting.job, "Failed", "FailureTarget") if sighting.job else None
    return f"{failed.get('reason', 'Failed')}: {failed.get('message', '')}" if failed else ""


def assess(job: TaoJob, sighting: Sighting, pods: dict[str, PodFacts], *, autoscaled: bool) -> Outcome | Wait | None:
    ranks = current_ranks(pods)
    # The main container decides: an injected sidecar can keep the pod, and so the Job, running for ever.
    if sum(facts.exit_code == 0 for facts in ranks) == job.num_nodes:
        return COMPLETE
    manifest = sighting.job
    if manifest and condition(manifest, "Complete", "SuccessCriteriaMet"):
        return COMPLETE
    if failure := failure_of(sighting):
        return diagnose(job, ranks, failure)
    crashed = any(facts.exit_code and not facts.deleted_at and not facts.stopped for facts in ranks)
    if manifest is None or "deletionTimestamp" in manifest["metadata"]:
        return diagnose(job, ranks, "") if crashed else _vanished()
    if not manifest["spec"].get("suspend") and not manifest["spec"].get("backoffLimit"):
        if crashed or any(is_on_lost_node(pod) or _failed_in_place(pod) for pod in sighting.pods):
            return diagnose(job, ranks, "")
        if any(_is_ending(facts_of(pod)) for pod in (*sighting.pods, *sighting.gone_pods)) and _all_ran(job, ranks):
            return None  # Only the Job controller knows whether this pod's end counts.
    return why_waiting(job, sighting, autoscaled=autoscaled)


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
        "Vanished",
        "The Job was deleted by someone else before it had a verdict.",
        "Look at the results folder, and run the job again if need be. To stop a job, use `tao-airflow cancel`.",
    )


def expiry(job: TaoJob, run: Run) -> tuple[float, Outcome] | None:
    """When the present wait must end, and how."""
    wait = run.wait
    if wait and wait.kind == "queue" and job.queue_timeout and run.waiting_since:
        return run.waiting_since + job.queue_timeout, queue_timeout(job.queue_timeout, wait.message)
    if wait and wait.kind == "stuck":
        limit = min(job.start_timeout, _PULL_DENIED_GRACE) if wait.reason == PULL_DENIED else job.start_timeout
        outcome = Outcome(
            "ERROR",
            "StartTimeout",
            f"The job did not start within {limit:g} s. {wait.reason}: {wait.message}",
            wait.suggestion,
            err_class="ERR_INFRA",
            retriable=wait.reason == IMAGE_PULL,
        )
        return run.wait_changed_at + limit, outcome
    return None


def queue_timeout(seconds: float, waiting_for: str) -> Outcome:
    message = f"No GPUs came free within queue_timeout ({seconds:g} s). {waiting_for}"
    return Outcome("ERROR", "QueueTimeout", message, "Raise `queue_timeout`, or ask for less.", err_class="ERR_INFRA")


def stall_timeout(seconds: float) -> Outcome:
    return Outcome(
        "ERROR",
        "StallTimeout",
        f"The job printed nothing for stall_timeout ({seconds:g} s).",
        "Its last lines show where it hung. If long silences are normal, raise `stall_timeout`.",
        err_class="ERR_PROGRAM",
    )


def yield_time(job: TaoJob, run: Run, settings: Settings) -> float | None:
    """When a partly placed job gives its GPUs back. Each picks another moment, so one yields and the other starts."""
    if not run.wait or run.wait.reason != PARTLY_PLACED:
        return None
    # Its pending pods are what makes an autoscaler add nodes.
    patience = job.start_timeout / 2 if settings.autoscaled else settings.gang_timeout
    patience = min(patience, job.start_timeout / 2)
    return run.wait_changed_at + patience * random.Random(f"{run.id}{run.wait_changed_at}").uniform(0.5, 1.5)
