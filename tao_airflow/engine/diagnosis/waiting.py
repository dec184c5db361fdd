"""Says why a Job is not running, and whether waiting can help."""

import re
from typing import Literal

from tao_airflow.engine.diagnosis.queues import forms_no_gang, why_queued
from tao_airflow.job.containers import FETCH_CONTAINER, MAIN_CONTAINER
from tao_airflow.job.documents.nested import Json
from tao_airflow.job.model import TaoJob
from tao_airflow.pod.facts import condition, container_states, is_finished
from tao_airflow.scheduling.capacity.resources import amounts
from tao_airflow.state import labels
from tao_airflow.state.outcome import Outcome, Wait
from tao_airflow.state.reasons import Reason
from tao_airflow.state.snapshot import JobSnapshot

_PULL_DENIED = re.compile(r"\b40[13]\b|unauthori[sz]ed|authentication required|access denied|forbidden", re.I)
_NO_SUCH_IMAGE = re.compile(r"code = NotFound|manifest unknown|name unknown|: not found$|no match for platform", re.I)
_NAME = re.compile(r'"[^"\s]*[/:.][^"\s]*"|\w+(?:(?:://|[-./:@?&=%])+\w+)+')
_NEVER_CREATED = re.compile(
    r"violates PodSecurity|is invalid:|RuntimeClass \S+ not found|no PriorityClass|must specify"
    r"|against any security context constraint"
)
_SHORT_OF_ROOM = (Reason.WAITING_FOR_RESOURCES, Reason.QUOTA_EXCEEDED, Reason.QUEUED)
_QUOTA_FIGURES = re.compile(r"requested: (\S+), used: \S+, limited: (\S+)")
_CREATE_REMEDIES = {
    "exceeded quota": (
        Reason.QUOTA_EXCEEDED,
        "Wait for other jobs to end, ask for less, or have the ResourceQuota raised.",
    ),
    "service account": (Reason.MISSING_SERVICE_ACCOUNT, "Create that service account, or correct `service_account`."),
}


def why_waiting(job: TaoJob, snapshot: JobSnapshot, *, autoscaled: bool) -> Wait | Outcome | None:
    """None when every rank runs; an Outcome when waiting is hopeless."""
    if snapshot.job and snapshot.job["spec"].get("suspend"):
        return _suspended(job, snapshot.job, snapshot)
    pods = [pod for pod in snapshot.pods if not is_finished(pod) or pod["status"]["phase"] == "Succeeded"]
    if any(not _has_started(pod) for pod in pods):
        pods = [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]
    waits = [_pod_wait(job, pod, snapshot, autoscaled) for pod in pods if not _has_started(pod)]
    if len(pods) < job.num_nodes:
        waits.append(_no_pod(job, snapshot))
    for hopeless in waits:
        if isinstance(hopeless, Outcome):
            return hopeless
    waiting = sorted((wait for wait in waits if isinstance(wait, Wait)), key=_least_telling)
    if not waiting:
        return None
    placed = sum(bool(pod["spec"].get("nodeName")) for pod in pods)
    short = [wait for wait in waiting if wait.reason in _SHORT_OF_ROOM and wait.kind == "queue"]
    if placed and short and (not job.queue or forms_no_gang(snapshot, job.num_nodes)):
        return Wait("queue", Reason.PARTLY_PLACED, f"{placed} of {job.num_nodes} ranks have a node. {short[0].message}")
    return waiting[0]


def _least_telling(wait: Wait) -> tuple[bool, int]:
    return wait.reason == Reason.STARTING, ("stuck", "queue", "busy").index(wait.kind)


def _has_started(pod: Json) -> bool:
    return bool({"running", "terminated"} & container_states(pod).get(MAIN_CONTAINER, {}).keys())


def _hopeless(reason: Reason, message: str, suggestion: str) -> Outcome:
    return Outcome("ERROR", reason, message, suggestion, err_class="ERR_PROGRAM")


def _events(snapshot: JobSnapshot, about: Json | None, *reasons: str) -> list[Json]:
    uid = about and about["metadata"]["uid"]
    return [event for event in snapshot.events if event["about"] == uid and event["reason"] in reasons]


def _suspended(job: TaoJob, manifest: Json, snapshot: JobSnapshot) -> Wait:
    if labels.SUSPENDED_FOR_GANG in manifest["metadata"].get("annotations", {}):
        return Wait(
            "queue",
            Reason.SUSPENDED_FOR_GANG,
            "Only some ranks found a node, so it gave their GPUs back until all fit.",
        )
    if job.queue and job.queue.kueue:
        return why_queued(job.queue, snapshot, "It has not been admitted yet.")
    return Wait("queue", Reason.SUSPENDED, "Someone suspended the Job.", "Set its spec.suspend to false, or cancel it.")


def _no_pod(job: TaoJob, snapshot: JobSnapshot) -> Wait | Outcome:
    for event in _events(snapshot, snapshot.job, "FailedCreate")[-1:]:
        # The pod's name changes with every try, and the cause does not.
        message = re.sub(r'^.*Error creating: (pods? "[^"]*" (is forbidden: )?)?', "", event["message"], flags=re.I)
        if _NEVER_CREATED.search(event["message"]):
            remedy = "Correct the job, its `pod_overlay` or [tao] runtime_class so that the cluster accepts the pod."
            return _hopeless(Reason.POD_REFUSED, f"FailedCreate: {message}", remedy)
        reason, remedy = next(
            (found for hint, found in _CREATE_REMEDIES.items() if hint in message),
            (Reason.FAILED_CREATE, "Ask the cluster's administrator what refuses the pod."),
        )
        may_pass = reason == Reason.QUOTA_EXCEEDED and _fits_empty_quota(message, job.num_nodes)
        return Wait("queue" if may_pass else "stuck", reason, f"FailedCreate: {message}", remedy)
    if job.queue and job.queue.volcano:
        return why_queued(job.queue, snapshot, "Its pods have not been made yet.")
    return Wait("stuck", Reason.STARTING, "The Job has not made its pods yet.", "Check the cluster's Job controller.")


def _fits_empty_quota(message: str, pods: int) -> bool:
    if not (figures := _QUOTA_FIGURES.search(message)):
        return True
    requested, limits = (amounts(dict(pair.split("=", 1) for pair in each.split(","))) for each in figures.groups())
    return all(amount * pods <= limits.get(key, 0) for key, amount in requested.items())


def _pod_wait(job: TaoJob, pod: Json, snapshot: JobSnapshot, autoscaled: bool) -> Wait | Outcome:
    if not pod["spec"].get("nodeName"):
        return _unscheduled(job, pod, snapshot, autoscaled)
    for name, state in container_states(pod).items():
        if found := _container_wait(job, name, state.get("waiting", {}), pod, snapshot):
            return found
    if wait := _init_wait(job, pod):
        return wait
    recent = _events(snapshot, pod, "Pulling", "Pulled", *_SETUP_REMEDIES)[-1:]
    for event in recent:
        if event["reason"] == "Pulling":
            return Wait("busy", Reason.PULLING, f"{event['message']}.")
        if event["reason"] in _SETUP_REMEDIES:
            return Wait("stuck", Reason(event["reason"]), event["message"], _SETUP_REMEDIES[event["reason"]])
    node = pod["spec"]["nodeName"]
    # A kubelet that has the pod and does not complain may be pulling: events expire, and we may not be allowed them.
    kind: Literal["busy", "stuck"] = "busy" if container_states(pod) and not recent else "stuck"
    return Wait(kind, Reason.STARTING, f"The pod is starting on {node}.", f"Check the kubelet on {node}.")


def _init_wait(job: TaoJob, pod: Json) -> Wait | None:
    """The job's own init containers may fetch for hours. One that a webhook added has only start_timeout."""
    declared = [each.get("name") for each in (job.pod_overlay.get("spec") or {}).get("initContainers") or ()]
    for status in pod["status"].get("initContainerStatuses", ()):
        name, is_sidecar = status["name"], status["name"] in pod["spec"].get("sidecars", ())
        if "running" not in status.get("state", {}) or (is_sidecar and status.get("started", True)):
            continue
        message = f"Init container {name} is running."
        if (name == FETCH_CONTAINER and job.storage_tier != "A") or name in declared:
            return Wait("busy", Reason.INITIALIZING, message)
        remedy = (
            "A webhook of the cluster added it. "
            "Read its output with `tao-airflow logs`, or raise `start_timeout` if it is only slow."
        )
        return Wait("stuck", Reason.INITIALIZING, message, remedy)
    return None


_SETUP_REMEDIES = {
    "FailedMount": "Check that the volume, ConfigMap or Secret exists and that this node can mount it.",
    "FailedAttachVolume": "A ReadWriteOnce volume serves one node at a time. Free it, or use ReadWriteMany.",
    "FailedCreatePodSandBox": "Check the node's container runtime and network plugin, and the runtime class.",
}


def _unscheduled(job: TaoJob, pod: Json, snapshot: JobSnapshot, autoscaled: bool) -> Wait:
    said = (condition(pod, "PodScheduled", status="False") or {}).get("message", "")
    message = re.split(r" (?:no new claims to deallocate, )?preemption: ", said)[0]
    if re.search(r'persistentvolumeclaim "|unbound (?:immediate )?PersistentVolumeClaims', said):
        remedy = "Create the claim, or find out why it is not bound, or correct `volumes`."
        return Wait("stuck", Reason.MISSING_CLAIM, message, remedy)
    if job.queue and job.queue.volcano:
        return why_queued(job.queue, snapshot, message or "It has not been scheduled yet.")
    if pod["spec"].get("schedulingGates"):
        return Wait("queue", Reason.SCHEDULING_GATED, "The pod waits for a scheduling gate to be lifted.")
    if not said:
        return Wait(
            "stuck", Reason.STARTING, "No scheduler has looked at the pod yet.", "Check the cluster's scheduler."
        )
    # The scheduler calls preemption "not helpful" on a node that could not take the pod even when empty.
    counts = re.search(r"preemption: 0/(\d+) nodes.*?(\d+) Preemption is not helpful", said)
    too_small = counts is not None and counts[1] == counts[2]
    if autoscaled or (re.search(r"Insufficient |Too many pods|anti-affinity rules", message) and not too_small):
        return Wait("queue", Reason.WAITING_FOR_RESOURCES, message)
    remedy = "`tao-airflow capacity JOB_FILE` shows what each node lacks. Change the job's shape or selectors to suit."
    return Wait("stuck", Reason.UNSCHEDULABLE, message, remedy)


def _container_wait(job: TaoJob, name: str, waiting: Json, pod: Json, snapshot: JobSnapshot) -> Wait | Outcome | None:
    reason, message = Reason(waiting.get("reason", "")), waiting.get("message", "")
    if reason in ("InvalidImageName", "ErrImageNeverPull"):
        return _hopeless(reason, message, "Correct the image's name.")
    if reason in ("ErrImagePull", "ImagePullBackOff"):
        return _pull_wait(job, name, message, _events(snapshot, pod, "Pulling", "Failed"))
    if reason == "CreateContainerConfigError":
        if "runAsNonRoot" in message:
            return _hopeless(reason, message, "Set securityContext.runAsUser in `pod_overlay`.")
        if "not found" in message:
            return Wait(
                "stuck", Reason.MISSING_SECRET if message.startswith('secret "') else reason, message, "Create it."
            )
        return Wait("stuck", reason, message, "If this lasts, check the node's kubelet and `pod_overlay`.")
    if reason in ("CreateContainerError", "RunContainerError", "CrashLoopBackOff"):
        return Wait("stuck", reason, f"Container {name}: {message}", "Check the image and the node's runtime.")
    return None


def _pull_wait(job: TaoJob, container: str, message: str, events: list[Json]) -> Wait | Outcome:
    failures = [event for event in events if event["message"].startswith("Failed to pull")]
    message = failures[-1]["message"] if failures else message
    setting = "`image`" if container == MAIN_CONTAINER else f"the image of container {container}"
    # An image, a host or a tag may hold any word or number.
    words = _NAME.sub("name", re.sub(rf"(?<![\w./-]){re.escape(job.image)}(?![\w./-])", "name", message))
    if _NO_SUCH_IMAGE.search(words):
        return _hopeless(Reason.IMAGE_NOT_FOUND, message, f"Correct {setting}: the registry has no such name or tag.")
    later = [event for event in events if event["reason"] == "Pulling" or event in failures]
    pulling_again = bool(later) and later[-1]["reason"] == "Pulling"
    if _PULL_DENIED.search(words):
        remedy = (
            f"Check the key in pull Secret {job.image_pull_secret}, and {setting}."
            if job.image_pull_secret
            else f"Name a pull Secret with `image_pull_secret`, or correct {setting}."
        )
        return Wait("busy" if pulling_again else "stuck", Reason.IMAGE_PULL_DENIED, message, remedy)
    remedy = f"Check {setting}, and that the node can reach its registry."
    return Wait("busy" if pulling_again else "stuck", Reason.IMAGE_PULL, message, remedy)
