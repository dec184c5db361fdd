"""What the capacity gate knows of a cluster, in a form that is small to keep and quick to judge."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from tao_airflow.job.documents.nested import Json
from tao_airflow.scheduling.capacity.resources import Amounts, add, amounts, footprint, highest
from tao_airflow.state.labels import FIRST_ATTEMPT, JOB_ID, ROLE, STORE

# After a boot a node is Ready some minutes before its driver and device plugin are.
_WARM_UP_PERIOD = timedelta(minutes=15)


def _identity(item: Json) -> Json:
    metadata = item.get("metadata") or {}
    return {key: metadata[key] for key in ("name", "namespace", "uid") if key in metadata}


def slim_node(node: Json) -> Json:
    """Reduce a Node. `expected` is what it will offer once it is fully up."""
    spec, status = node.get("spec") or {}, node.get("status") or {}
    labels = (node.get("metadata") or {}).get("labels") or {}
    readiness: Json = next((each for each in status.get("conditions") or () if each.get("type") == "Ready"), {})
    ready = readiness.get("status") == "True"
    allocatable = expected = amounts(status.get("allocatable") or status.get("capacity"))
    if starting := not ready or _just_booted(readiness):
        expected = highest(allocatable, _devices_present(status, labels))
    return {
        "metadata": {**_identity(node), "labels": labels},
        "ready": ready,
        "starting": starting,
        "cordoned": bool(spec.get("unschedulable")),
        "taints": [each for each in spec.get("taints") or () if each.get("effect") != "PreferNoSchedule"],
        "allocatable": allocatable,
        "expected": expected,
    }


def _just_booted(readiness: Json) -> bool:
    try:
        since, now = (datetime.fromisoformat(readiness[key]) for key in ("lastTransitionTime", "lastHeartbeatTime"))
        return now - since < _WARM_UP_PERIOD
    except (KeyError, TypeError, ValueError):
        return False


def _devices_present(status: Json, labels: dict[str, str]) -> Amounts:
    """A restarted kubelet reports no devices, but the counts that GPU Feature Discovery wrote stay on the node."""
    counted = {
        key.removesuffix(".count"): int(value)
        for key, value in labels.items()
        if key.startswith("nvidia.com/") and key.endswith(".count") and value.isdecimal()
    }
    return highest(counted, {name: n for name, n in amounts(status.get("capacity")).items() if "/" in name})


def slim_pod(pod: Json) -> Json:
    """Reduce a Pod. `node` is None where it holds nothing; a `resident` pod stays for as long as its node does."""
    spec, status = pod.get("spec") or {}, pod.get("status") or {}
    owners = (pod.get("metadata") or {}).get("ownerReferences") or ()
    statuses = (*(status.get("containerStatuses") or ()), *(status.get("initContainerStatuses") or ()))
    finished = status.get("phase") in ("Succeeded", "Failed")
    return {
        "metadata": _identity(pod),
        # Room that a pod has made for itself by preemption is kept for it.
        "node": None if finished else spec.get("nodeName") or status.get("nominatedNodeName") or None,
        "takes": footprint(spec, statuses),
        "has_claims": bool(spec.get("resourceClaims")),
        "priority": spec.get("priority") or 0,
        "resident": any(owner.get("kind") in ("DaemonSet", "Node") for owner in owners),
        "job": None if finished else _job_of(pod),
    }


def _job_of(pod: Json) -> Json | None:
    """For a pod of any installation of this provider. It is gone by `ends_at`, where that is known."""
    metadata, spec = pod.get("metadata") or {}, pod.get("spec") or {}
    own = metadata.get("labels") or {}
    if STORE not in own or JOB_ID not in own:
        return None
    started, ends_at = (pod.get("status") or {}).get("startTime"), None
    if started and spec.get("activeDeadlineSeconds") and "deletionTimestamp" not in metadata:
        seconds = spec["activeDeadlineSeconds"] + spec.get("terminationGracePeriodSeconds", 0)
        ends_at = datetime.fromisoformat(started).timestamp() + seconds
    names = {"id": own[JOB_ID], "first_attempt": own.get(FIRST_ATTEMPT, own[JOB_ID])}
    return {"store": own[STORE], "role": own.get(ROLE), "ends_at": ends_at, **names}


@dataclass(frozen=True)
class Usage:
    """What pods hold, by node name: all of them, and the resident ones alone."""

    total: dict[str, Amounts]
    resident: dict[str, Amounts]


@dataclass(frozen=True)
class DeviceNeeds:
    """What Dynamic Resource Allocation changes for each pod of one job."""

    takes: Amounts = field(default_factory=dict)  # Of its claims.
    charges: Amounts = field(default_factory=dict)  # By quota key.
    served: tuple[str, ...] = ()  # Those of its resources that devices can serve.
    left_out: tuple[str, ...] = ()  # Plain requests that cannot be counted.
    doubts: tuple[str, ...] = ()  # Why it may not fit where it seems to.
    missing: tuple[str, ...] = ()  # The claims and templates that do not exist.
    gpus: int = 0  # In its claims, which count them as `gpu_resource`.
    gpu_resource: str | None = None
    gpu_classes: tuple[str, ...] = ()  # NVIDIA's, where the cluster has their devices.


@dataclass
class ClusterView:
    """A snapshot of a cluster. None means that it could not be read, and `denied` names the missing permissions.

    Nodes and pods are slim; the rest is as the API sends it. Views made with `dataclasses.replace` share the sums
    over the pods, so that many gates add them up once. Other pods therefore take a new view.
    """

    nodes: Iterable[Json] | None = None
    pods: Iterable[Json] | None = field(default=None, repr=False)
    quotas: list[Json] | None = None
    volumes: list[Json] | None = None
    runtime_class: Json | None = None
    limit_ranges: list[Json] | None = None
    denied: tuple[str, ...] = ()
    priority_classes: list[Json] | None = None
    devices: DeviceNeeds = field(default_factory=DeviceNeeds)
    _usage: dict[int | None, Usage] = field(default_factory=dict, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.nodes is not None:
            self.nodes = tuple(self.nodes)
        if self.pods is not None:
            self.pods = tuple(self.pods)

    def usage(self, preempts_below: int | None) -> Usage:
        """What is held by the pods that cannot be preempted."""
        if preempts_below not in self._usage:
            total: dict[str, Amounts] = defaultdict(dict)
            resident: dict[str, Amounts] = defaultdict(dict)
            for pod in self.pods or ():
                if pod["node"] and (preempts_below is None or pod["priority"] >= preempts_below):
                    add(total[pod["node"]], pod["takes"])
                    if pod["resident"]:
                        add(resident[pod["node"]], pod["takes"])
            self._usage[preempts_below] = Usage(dict(total), dict(resident))
        return self._usage[preempts_below]
