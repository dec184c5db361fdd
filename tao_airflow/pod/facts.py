"""Reads from a Pod what must be remembered once it is gone."""

import math
import re
from datetime import datetime

from msgspec.structs import replace

from tao_airflow.job.containers import MAIN_CONTAINER
from tao_airflow.job.documents.nested import Json
from tao_airflow.state import labels
from tao_airflow.state.pod_facts import PodFacts
from tao_airflow.state.snapshot import JobSnapshot

_VOLCANO_EVICTION = "Evict"
_SYNC_SECONDS = 5.0  # The Job controller makes the pods a moment before it records the resume.


def parse_time(timestamp: str | None) -> float | None:
    moment = datetime.fromisoformat(timestamp).timestamp() if timestamp else 0
    return moment if moment > 0 else None  # A container that never ran "started" in 1970.


def condition(item: Json, *kinds: str, status: str = "True") -> Json | None:
    """The first of `kinds` that holds. The order of an object's conditions means nothing."""
    held = {each["type"]: each for each in item["status"].get("conditions") or () if each["status"] == status}
    return next((held[kind] for kind in kinds if kind in held), None)


def kueue_queue_of(job: Json | None) -> str | None:
    """Kueue gives a Job that names no queue the LocalQueue `default`, if there is one."""
    return job["metadata"].get("labels", {}).get(labels.KUEUE_QUEUE) if job else None


def container_states(pod: Json) -> dict[str, Json]:
    """Init containers first, in their order."""
    statuses = [*pod["status"].get("initContainerStatuses", ()), *pod["status"].get("containerStatuses", ())]
    return {status["name"]: status.get("state", {}) for status in statuses}


def own_containers(pod: Json) -> dict[str, Json]:
    """The states of the containers that do the job's work: the init containers that end, and the main one."""
    inits = {status["name"] for status in pod["status"].get("initContainerStatuses", ())}
    own = (inits - set(pod["spec"].get("sidecars", ()))) | {MAIN_CONTAINER}
    return {name: state for name, state in container_states(pod).items() if name in own}


def is_finished(pod: Json) -> bool:
    return pod["status"].get("phase") in ("Succeeded", "Failed")


def is_working(pod: Json) -> bool:
    """The main container runs, or may yet."""
    return not is_finished(pod) and "terminated" not in container_states(pod).get(MAIN_CONTAINER, {})


def is_on_lost_node(pod: Json) -> bool:
    """No kubelet will report this pod's end."""
    disruption = condition(pod, "DisruptionTarget") or {}
    is_given_up = disruption.get("reason") == "DeletionByTaintManager" and not condition(pod, "Ready")
    return is_given_up or _is_deleted_on_silent_node(pod)


def _is_deleted_on_silent_node(pod: Json) -> bool:
    """Kubernetes would still wait out its toleration. Unlike a kubelet, the node controller gives no reason."""
    unready = condition(pod, "Ready", status="False")
    is_silent = unready and not unready.get("reason") and condition(pod, "ContainersReady")
    return bool(is_silent and "deletionTimestamp" in pod["metadata"] and is_working(pod))


def facts_of(pod: Json) -> PodFacts:
    metadata, status = pod["metadata"], pod["status"]
    states = own_containers(pod)
    ends = {name: state["terminated"] for name, state in states.items() if _really_ended(state)}
    container = next((name for name, end in ends.items() if end["exitCode"]), MAIN_CONTAINER)
    end, main = ends.get(container, {}), states.get(MAIN_CONTAINER, {})
    report = _wrapper_report(end.get("message", ""))
    disruption = condition(pod, "DisruptionTarget") or {}
    deadline = parse_time(metadata.get("deletionTimestamp"))
    # The runtime's own word can lose a race with the container's exit. Little else kills a live pod's first process.
    wrapper_killed = container == MAIN_CONTAINER and end.get("exitCode") == 137 and not report and not deadline
    out_of_memory = report.get("oom") or wrapper_killed
    lost = "NodeLost" if _is_deleted_on_silent_node(pod) else ""
    facts = PodFacts(
        name=metadata["name"],
        rank=int(metadata.get("annotations", {}).get(labels.RANK, 0)),
        node=pod["spec"].get("nodeName"),
        created_at=parse_time(metadata.get("creationTimestamp")) or 0.0,
        placed_at=parse_time(status.get("startTime")),
        started_at=parse_time((main.get("running") or ends.get(MAIN_CONTAINER, {})).get("startedAt")),
        ended_at=parse_time(end.get("finishedAt")),
        deleted_at=deadline - metadata.get("deletionGracePeriodSeconds", 0) if deadline else None,
        container=container,
        exit_code=end.get("exitCode"),
        reason=status.get("reason") or ("OOMKilled" if out_of_memory else end.get("reason", lost)),
        message=status.get("message") or disruption.get("message") or ("" if report else end.get("message", "")),
        disruption=disruption.get("reason", ""),
        image_digest=_image_digest(pod),
        pins_digest=report.get("pins", ""),
        gpu_fault=report.get("gpu_fault") or _unhealthy_gpu(pod),
    )
    return with_report(facts, end.get("message", ""))


def with_report(facts: PodFacts, termination_message: str) -> PodFacts:
    report = _wrapper_report(termination_message)
    return replace(
        facts,
        stopped=bool(report.get("stopped")),
        lines=int(report["lines"]) if report.get("lines", "").isdigit() else None,
        note=report.get("note", ""),
        detail=report.get("detail", ""),
        checkpoint=report.get("checkpoint", ""),
        saved=bool(report.get("saved")),
        saved_any=bool(report.get("saved_any")),
        saved_on_stop={"0": False, "1": True}.get(report.get("saved_on_stop", "")),
        resumed=report.get("resumed", ""),
        has_spare=bool(report.get("spare")),
        last_status=report.get("status", ""),
        sent_metrics=bool(report.get("metrics")),
        relayed=int(report["relayed"]) if report.get("relayed", "").isdigit() else 0,
    )


def update_pod_facts(known: dict[str, PodFacts], snapshot: JobSnapshot, now: float) -> dict[str, PodFacts]:
    """`known`, brought up to date. A pod that is gone or finished without a time has ended by now."""
    pods = dict(known)
    evicted = {event["about"] for event in snapshot.events if event["reason"] == _VOLCANO_EVICTION}
    for pod in (*snapshot.gone_pods, *snapshot.pods):
        new = facts_of(pod)
        if not new.disruption and (pod["metadata"]["uid"] in evicted or _is_evicted_by_volcano(pod)):
            new = replace(new, disruption="PreemptionByScheduler")
        pods[new.name] = merge_pod_facts(pods.get(new.name), new)
    alive = {pod["metadata"]["name"] for pod in snapshot.pods if not is_finished(pod)}
    resumed = resumed_at(snapshot.job) or now
    # A pod that went while nobody watched did not outlive its Job.
    finished = (snapshot.job and condition(snapshot.job, "Complete", "Failed")) or {}
    latest = min(parse_time(finished.get("lastTransitionTime")) or now, now)

    def end_of(facts: PodFacts) -> float:
        return min(resumed, latest) if facts.created_at < resumed - _SYNC_SECONDS else latest

    return {
        name: facts if name in alive or facts.ended_at else replace(facts, ended_at=end_of(facts))
        for name, facts in pods.items()
    }


def resumed_at(job: Json | None) -> float | None:
    """When the Job's last suspension ended. Infinite while it lasts, and None if there was none."""
    if job and (job["spec"].get("suspend") or condition(job, "Suspended")):
        return math.inf
    return parse_time(((job and condition(job, "Suspended", status="False")) or {}).get("lastTransitionTime"))


def _is_evicted_by_volcano(pod: Json) -> bool:
    """As it marks a pod before 1.13. The kubelet soon overwrites that, but the event stays."""
    return (condition(pod, "Ready", status="False") or {}).get("reason") == _VOLCANO_EVICTION


def merge_pod_facts(old: PodFacts | None, new: PodFacts) -> PodFacts:
    """Two readings of a pod as one. A stale reading cannot undo an end that was seen."""
    if old is None:
        return new
    newer = old if (old.exit_code is not None or old.lines is not None) and new.exit_code is None else new
    had_failed = old.exit_code and not old.stopped  # Then a later deletion was not the cause.
    return replace(
        newer,
        started_at=old.started_at or new.started_at,
        ended_at=newer.ended_at or old.ended_at,
        deleted_at=old.deleted_at or (None if had_failed else new.deleted_at),
        image_digest=old.image_digest or new.image_digest,
        disruption=old.disruption or new.disruption,
        gpu_fault=newer.gpu_fault or (old.gpu_fault if newer.exit_code else ""),
        left=old.left or new.left,
    )


def current_ranks(pods: dict[str, PodFacts]) -> list[PodFacts]:
    """The newest pod of each rank. Older ones belong to a placement that was given up."""
    newest = {each.rank: each for each in sorted(pods.values(), key=lambda facts: facts.created_at) if not each.left}
    return [newest[rank] for rank in sorted(newest)]


def digest_in(reference: str) -> str:
    """Of an image's name or id, which runtimes give with various prefixes. Empty for a tag."""
    found = re.search(r"(?:^|[@/])(sha(?:256|512):[0-9a-f]{64,})$", reference)
    return found[1] if found else ""


def _image_digest(pod: Json) -> str:
    main = (each for each in pod["status"].get("containerStatuses", ()) if each["name"] == MAIN_CONTAINER)
    return next((digest_in(each.get("imageID") or "") for each in main), "")


def _unhealthy_gpu(pod: Json) -> str:
    unhealthy = (
        f"Kubernetes reports {device.get('resourceID', 'a GPU')} as unhealthy."
        for container in pod["status"].get("containerStatuses", ())
        for resource in container.get("allocatedResourcesStatus") or ()
        for device in resource.get("resources") or ()
        if device.get("health") == "Unhealthy"
        and re.search("(?i)gpu|mig-", f"{resource['name']} {device.get('resourceID')}")
    )
    return next(unhealthy, "")


def _really_ended(state: Json) -> bool:
    # The kubelet makes up exit 137 for a container that it cannot find, as when the pod never started.
    return "terminated" in state and state["terminated"].get("reason") != "ContainerStatusUnknown"


def _wrapper_report(message: str) -> dict[str, str]:
    return dict(line.partition("=")[::2] for line in message.split("\n")) if message.startswith("lines=") else {}
