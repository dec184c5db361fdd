"""Reads from Kueue's Workload or Volcano's PodGroup why a Job waits, and whether that can ever end."""

import re

from tao_airflow.job.documents.nested import Json
from tao_airflow.job.parts import Queue
from tao_airflow.pod.facts import condition
from tao_airflow.state.outcome import Outcome, Wait
from tao_airflow.state.reasons import Reason
from tao_airflow.state.snapshot import JobSnapshot

_MAX_REQUEUES = 3  # By default Kueue sets no limit.
_NEVER_FITS = re.compile(
    r"> maximum capacity|unavailable in ClusterQueue|untolerated taint|doesn't match|doesn't exist"
)
_MAY_FIT = "insufficient unused quota"  # In one of the flavors.
_NOISE = re.compile(r" \(UID: [^)]*\)|; preempt(?:or|ee) path: [^;.]*|couldn't assign flavors to pod set \S+ ")
_SLOW_START = (
    "If the pods are only slow to start, have Kueue's `waitForPodsReady.timeout` raised. Inputs that go to a volume "
    "are fetched before the job is queued."
)


def why_queued(queue: Queue, snapshot: JobSnapshot, otherwise: str) -> Wait:
    item = _queued_as(snapshot)
    pending = condition(item, "QuotaReserved", status="False") or {}
    evicted = condition(item, "Evicted", "Unschedulable") or {}
    if is_deactivated(snapshot):
        name = item["metadata"]["name"]
        remedy = f"""Reactivate it: kubectl patch workload {name} --type=merge -p '{{"spec": {{"active": true}}}}'"""
        message = f"In {queue.title}, its Workload is deactivated. {_words(evicted)}"
        return Wait("stuck", Reason.DEACTIVATED, message.strip(), remedy)
    said = pending.get("message", "")
    if _NEVER_FITS.search(said) and _MAY_FIT not in said:
        remedy = "Ask for less or for other resources, use another queue, or have this one's ClusterQueue corrected."
        return Wait("stuck", Reason.INADMISSIBLE, f"{queue.title} cannot admit it. {_words(pending)}", remedy)
    if condition(item, "QuotaReserved") and not evicted:
        otherwise = "It has been admitted." if condition(item, "Admitted") else "It waits for its admission checks."
    reasons = [_words(evicted), _words(pending) if said != evicted.get("message") else ""]
    remedy = "Have its administrator lift the `stopPolicy`, or use another queue." if "is inactive" in said else ""
    return Wait("queue", Reason.QUEUED, f"In {queue.title}. {'; '.join(filter(None, reasons)) or otherwise}", remedy)


def is_deactivated(snapshot: JobSnapshot) -> bool:
    return _queued_as(snapshot).get("spec", {}).get("active") is False


def forms_no_gang(snapshot: JobSnapshot, pods: int) -> bool:
    """Before 1.12 Volcano ignores the size that a plain Job asks for."""
    return bool(_queued_as(snapshot).get("spec", {}).get("minMember", pods) < pods)


def never_gets_ready(snapshot: JobSnapshot, obstacle: Wait | None) -> Outcome | None:
    """Kueue suspends a Job whose pods are not ready in time, which restarts start_timeout and hides the cause."""
    item = _queued_as(snapshot)
    reason = (condition(item, "Evicted") or {}).get("reason", "")
    requeues = item["status"].get("requeueState", {}).get("count", 0)
    # Pods that found no node may find one in the next round.
    repeats = reason == "PodsReadyTimeout" and requeues >= _MAX_REQUEUES and obstacle and obstacle.kind != "queue"
    if not repeats and not reason.endswith("RequeuingLimitExceeded"):
        return None
    message = "Kueue evicted the job again and again, since its pods were not ready in time."
    if obstacle:
        message += f" Their last obstacle was {obstacle.reason}: {obstacle.message}"
    remedy = f"{obstacle.suggestion} {_SLOW_START}".strip() if obstacle else _SLOW_START
    return Outcome("ERROR", Reason.PODS_READY_TIMEOUT, message, remedy, err_class="ERR_INFRA")


def _queued_as(snapshot: JobSnapshot) -> Json:
    """Kueue replaces a Workload whose Job has changed."""
    newest = sorted(snapshot.queued_as, key=lambda item: item.get("metadata", {}).get("creationTimestamp", ""))
    return newest[-1] if newest else {"status": {}}


def _words(said: Json) -> str:
    reason, message = said.get("reason", ""), _NOISE.sub("", said.get("message", ""))
    return message if not reason or message.startswith(reason) else f"{reason}: {message}"
