"""What follows from a Job having been suspended, which deletes its pods and later makes new ones."""

import dataclasses

from tao_airflow.job.documents.nested import Json
from tao_airflow.pod.facts import facts_of, resumed_at
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.outcome import Outcome
from tao_airflow.state.pod_facts import PodFacts
from tao_airflow.state.reasons import Reason
from tao_airflow.state.snapshot import PAST_SECONDS, JobSnapshot
from tao_airflow.training.usage import seconds_running


def without_suspended_pods(snapshot: JobSnapshot) -> JobSnapshot:
    """The pods that a suspension stopped say nothing of the run after it."""
    if not (resumed := resumed_at(snapshot.job)):
        return snapshot

    def current(pods: list[Json]) -> list[Json]:
        return [pod for pod in pods if not ((at := facts_of(pod).deleted_at) and at <= resumed)]

    return dataclasses.replace(snapshot, pods=current(snapshot.pods), gone_pods=current(snapshot.gone_pods))


def split_by_suspension(manifest: Json, ranks: list[PodFacts], *, will_resume: bool) -> Outcome | None:
    """Kubernetes would start only the unfinished ranks again, and they would wait for the others in vain."""
    resumed = resumed_at(manifest)
    if not resumed or (manifest["spec"].get("suspend") and not will_resume):
        return None
    done = [pod for pod in ranks if pod.exit_code == 0 and not pod.deleted_at and (pod.ended_at or 0) < resumed]
    if not done:
        return None
    return Outcome(
        "ERROR",
        Reason.PREEMPTED,
        f"The Job was suspended after rank {done[0].rank} had finished, so all its ranks must start again.",
        "Keep the work that one rank does alone short, or give it a job of its own.",
        err_class="ERR_INFRA",
        retriable=True,
    )


def ended_by_suspension(manifest: Json, ranks: list[PodFacts]) -> Outcome | None:
    """For a job that may run only once, and whose ranks have all begun. A resume would run it again."""
    resumed = resumed_at(manifest) or 0
    if not any(pod.deleted_at and (manifest["spec"].get("suspend") or pod.deleted_at <= resumed) for pod in ranks):
        return None
    message = "The Job was suspended while it ran. With infra_retries 0 it is not started again."
    return Outcome("ERROR", Reason.PREEMPTED, message, "Raise `infra_retries` to let it resume.", err_class="ERR_INFRA")


def has_run_unseen(attempt: Attempt, manifest: Json) -> bool:
    """Whether the Job has changed often enough, since it was last seen, for pods to have come and gone.

    The Job does not count the pods of a suspension, but each suspension and each resume raises its generation.
    """
    steps_to_unseen_end = 2 if attempt.seen.suspended else 3 if attempt.pods else 1
    steps = manifest["metadata"]["generation"] - attempt.seen.generation
    return bool(attempt.seen.generation) and steps >= steps_to_unseen_end + (not manifest["spec"].get("suspend"))


def unseen_seconds(attempt: Attempt, snapshot: JobSnapshot, now: float) -> float:
    past = max((item["status"].get(key, 0) for item in snapshot.queued_as for key in PAST_SECONDS), default=0)
    current = {pod["metadata"]["name"] for pod in without_suspended_pods(snapshot).pods}
    return float(past) - seconds_running((pod for pod in attempt.pods.values() if pod.name not in current), now)
