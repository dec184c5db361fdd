"""What a manifest says beside its pods: its name, its queue, and how it is run."""

from collections.abc import Iterable

from tao_airflow.job.documents.nested import Json
from tao_airflow.job.kubeflow.draft import Draft
from tao_airflow.job.kubeflow.schema import Control, Replica, RunPolicy

_KUEUE = "kueue.x-k8s.io/"
_MOST_RETRIES = 10
_RETRIES = "A lost pod or node starts a new attempt of all pods, and the program's own failure does not."


def add_metadata(draft: Draft, metadata: Json) -> None:
    """Of the manifest, or of an object that its operator would have made."""
    labels = dict(metadata.get("labels", {}))
    if queue := labels.pop(_KUEUE + "queue-name", None):
        draft.set(queue={"kueue": queue})
    draft.set(priority_class=labels.pop(_KUEUE + "priority-class", None))
    if seconds := labels.pop(_KUEUE + "max-exec-time-seconds", None):
        draft.set(run_timeout=seconds)
    tags = {key: value or "true" for key, value in labels.items() if not key.startswith("trainer.kubeflow.org/")}
    draft.set(tags=draft.fields.get("tags", {}) | tags)
    for key, value in metadata.get("annotations", {}).items():
        if key == "scheduling.volcano.sh/queue-name":
            draft.set(queue={"volcano": value})
        elif not key.startswith("kubectl.kubernetes.io/"):
            draft.notes.append(f"The annotation {key} is not used. Only those of the pod's template reach the cluster.")


def add_control(draft: Draft, control: Control, where: str) -> None:
    if control.activeDeadlineSeconds:
        draft.set(run_timeout=control.activeDeadlineSeconds)
        draft.notes.append(f"{where}.activeDeadlineSeconds becomes run_timeout, which each attempt gets anew.")
    if control.suspend and "kueue" not in draft.fields.get("queue", {}):
        draft.faults.append(f"{where}.suspend holds the job back, and nothing here would resume it. Remove it.")
    if control.managedBy and "kubeflow.org/" not in control.managedBy:
        draft.faults.append(f"{where}.managedBy hands the job to another controller. Remove it.")


def add_retries(draft: Draft, limit: int, where: str) -> None:
    draft.set(infra_retries=min(limit, _MOST_RETRIES))
    if limit:
        draft.notes.append(f"{where} becomes infra_retries: {min(limit, _MOST_RETRIES)}. {_RETRIES}")


def add_run_policy(draft: Draft, policy: RunPolicy | None, replicas: Iterable[Replica]) -> None:
    if restarts := sorted({each.restartPolicy or "Never" for each in replicas} - {"Never"}):
        draft.notes.append(f"restartPolicy {' and '.join(restarts)} gives way to infra_retries. {_RETRIES}")
    if not policy:
        return
    add_control(draft, policy, "runPolicy")
    draft.set(ttl_seconds_after_finished=policy.ttlSecondsAfterFinished)
    if policy.backoffLimit is not None:
        add_retries(draft, policy.backoffLimit, "runPolicy.backoffLimit")
    note_clean_up(draft, policy.cleanPodPolicy)
    if scheduling := policy.schedulingPolicy:
        draft.set(priority_class=scheduling.priorityClass, queue=scheduling.queue and {"volcano": scheduling.queue})
        for key in sorted(scheduling.given().keys() - {"priorityClass", "queue"}):
            draft.notes.append(f"schedulingPolicy.{key} is not used. The job starts once all the pods it needs fit.")


def note_clean_up(draft: Draft, policy: str | None) -> None:
    if policy in ("None", "All"):
        draft.notes.append(
            f"cleanPodPolicy {policy} is not used. A job's end stops its pods, which stay for "
            "ttl_seconds_after_finished; their logs are archived."
        )
