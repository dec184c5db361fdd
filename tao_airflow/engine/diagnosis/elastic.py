"""What an elastic job's pods mean. It goes on without any pod but the first, while `min_nodes` remain."""

from msgspec.structs import replace

from tao_airflow.job.model import TaoJob
from tao_airflow.pod.facts import condition, current_ranks, is_on_lost_node, resumed_at
from tao_airflow.state.pod_facts import PodFacts
from tao_airflow.state.snapshot import JobSnapshot


def is_gone(pod: PodFacts) -> bool:
    """It was taken from the job, as opposed to having failed."""
    return bool(pod.deleted_at or (pod.ended_at and pod.exit_code is None and not pod.reason))


def is_running(pod: PodFacts) -> bool:
    return bool(pod.started_at and not pod.ended_at and not pod.deleted_at)


def has_quorum(job: TaoJob, ranks: list[PodFacts]) -> bool:
    up = [pod.rank for pod in ranks if is_running(pod) or pod.exit_code == 0]
    return 0 in up and len(up) >= (job.min_nodes or job.num_nodes)


def with_departures(job: TaoJob, pods: dict[str, PodFacts], snapshot: JobSnapshot) -> dict[str, PodFacts]:
    """Marks the pods without which the job goes on, so that none is later taken for the cause of its end.

    A pod on a silent node is not among them: its peers would wait in their collective until that times out.
    """
    manifest = snapshot.job
    if not job.is_elastic or not manifest or "deletionTimestamp" in manifest["metadata"]:
        return pods
    if condition(manifest, "Failed", "FailureTarget", "Complete", "SuccessCriteriaMet"):
        return pods
    silent = {pod["metadata"]["name"] for pod in snapshot.pods if is_on_lost_node(pod)}
    goes_on, resumed = has_quorum(job, current_ranks(pods)), resumed_at(manifest) or 0

    def has_left(pod: PodFacts) -> bool:
        was_suspended = (pod.deleted_at or pod.ended_at or 0) <= resumed
        return is_gone(pod) and pod.name not in silent and bool(was_suspended or not pod.started_at or goes_on)

    return {name: replace(pod, left=True) if has_left(pod) else pod for name, pod in pods.items()}
