"""Can a job's pods be placed now, later or never?"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from tao_airflow.job.documents.nested import Json
from tao_airflow.scheduling.capacity.demand import Demand
from tao_airflow.scheduling.capacity.placement import Fit, fit_nodes
from tao_airflow.scheduling.capacity.pod_defaults import DefaultedPod, apply_defaults, limit_range_refusals
from tao_airflow.scheduling.capacity.quota import Allowance, allowances, unstated_resources
from tao_airflow.scheduling.capacity.report import count, describe_job, largest_shape, node_lines, some_of, waits_on
from tao_airflow.scheduling.capacity.view import ClusterView

_OVERRIDE = "If the cluster adds nodes on demand, set `[tao] autoscaled = True`."


@dataclass(frozen=True)
class CapacityVerdict:
    """Whether a job's pods can be placed. `details` has a line for each node that cannot take one."""

    verdict: Literal["now", "later", "never", "unknown"]
    reason: str
    details: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    def __str__(self) -> str:
        return "\n  ".join((f"{self.verdict}: {self.reason}", *self.details, *self.warnings))


def eligible_nodes(demand: Demand, view: ClusterView) -> list[Json]:
    """The slim nodes on which the pod could run if they were empty and up."""
    return [fit.node for fit in fit_nodes(demand, apply_defaults(demand, view), view) if fit.pods_at_best]


def check_fit(demand: Demand, view: ClusterView, *, autoscaled: bool = False) -> CapacityVerdict:
    demand, pod = demand.counting(view.devices.gpu_resource), apply_defaults(demand, view)
    fits = fit_nodes(demand, pod, view)
    allowed = allowances(demand, pod, view.quotas or [])
    by_namespace = _judge_namespace(demand, pod, view, allowed)
    by_nodes = _judge_nodes(demand, pod, view, fits, autoscaled)
    warnings = list(_warnings(demand, pod, view, fits))
    if by_namespace is None:
        answer = by_nodes
    elif by_namespace.verdict == by_nodes.verdict:
        reason = f"{by_namespace.reason} Also: {by_nodes.reason}"
        answer = CapacityVerdict(by_nodes.verdict, reason, by_namespace.details + by_nodes.details)
    else:
        answer = by_nodes if by_nodes.verdict == "never" else by_namespace
        if by_nodes.verdict == "unknown":
            warnings.append(by_nodes.reason)
    if answer.verdict == "never" and not autoscaled and not _refusals(demand, pod, view):
        answer = replace(answer, reason=f"{answer.reason} {largest_shape(demand, pod.takes, fits, allowed)}".rstrip())
    return replace(answer, warnings=tuple(warnings))


def _refusals(demand: Demand, pod: DefaultedPod, view: ClusterView) -> list[str]:
    # A LimitRange that could not be read may supply what the quota demands.
    unstated = () if view.limit_ranges is None else unstated_resources(demand, pod, view.quotas or [])
    return [*limit_range_refusals(pod, view), *unstated]


def _judge_namespace(
    demand: Demand, pod: DefaultedPod, view: ClusterView, allowed: list[Allowance]
) -> CapacityVerdict | None:
    if refusals := _refusals(demand, pod, view):
        reason = (
            f"Namespace {demand.namespace} would refuse the job's pods: {refusals[0]}. "
            "Set the job's `cpu` and `memory` (or `pod_overlay`) to suit, or use another namespace."
        )
        return CapacityVerdict("never", reason, tuple(refusals[1:]))
    if exceeded := [each for each in allowed if each.needed(demand.pods) > each.hard]:
        reason = (
            f"The job needs more than namespace {demand.namespace} may ever use, by {_quota_keys(exceeded)}. "
            "Ask for less, or have the quota raised."
        )
        return CapacityVerdict("never", reason, tuple(each.describe(demand.pods) for each in exceeded))
    if spent := [each for each in allowed if each.used + each.needed(demand.pods) > each.hard]:
        return CapacityVerdict("later", quota_wait(demand, spent), tuple(each.describe(demand.pods) for each in spent))
    return None


def quota_wait(demand: Demand, lines: list[Allowance]) -> str:
    """Names the lines that are spent, or all where the rest of them is reserved."""
    spent = [each for each in lines if each.used + each.needed(demand.pods) > each.hard]
    return f"Waiting for room in namespace {demand.namespace} under {_quota_keys(spent or lines)}."


def _quota_keys(lines: list[Allowance]) -> str:
    return ", ".join(f"ResourceQuota {each.quota} ({each.key})" for each in lines)


def _judge_nodes(
    demand: Demand, pod: DefaultedPod, view: ClusterView, fits: list[Fit], autoscaled: bool
) -> CapacityVerdict:
    if view.nodes is None:
        return _unknown(view, "list nodes")
    job = describe_job(demand, pod.takes)
    if autoscaled:
        return CapacityVerdict("now", f"The cluster is autoscaled, and adds nodes if it has no room for {job}.")
    at_best = sum(fit.pods_at_best for fit in fits)
    if at_best < demand.pods:
        details = node_lines(fits, pod.takes, with_room=True)
        return CapacityVerdict("never", f"{_why_never(demand, pod, fits, job, at_best)} {_OVERRIDE}", details)
    if view.pods is None:
        return _unknown(view, "list pods in all namespaces")
    if sum(fit.pods_now for fit in fits) >= demand.pods:
        if pod.devices.doubts:
            return CapacityVerdict("unknown", doubt_of(pod))
        return CapacityVerdict("now", f"There is room for {job}.", node_lines(fits, pod.takes, with_room=False))
    details = node_lines(fits, pod.takes, with_room=True)
    if not pod.priority_known and sum(fit.pods_at_best for fit in fits if not fit.down) >= demand.pods:
        reason = (
            f"No room for {job} unless it preempts other pods, and its PriorityClass {pod.priority_class} "
            "could not be read (list priorityclasses). The scheduler decides."
        )
        return CapacityVerdict("unknown", reason, details)
    return CapacityVerdict("later", f"Waiting for {', or '.join(waits_on(fits, pod.takes))} to place {job}.", details)


def doubt_of(pod: DefaultedPod) -> str:
    return f"Whether the job's devices are free is not known: {'; '.join(pod.devices.doubts)}. The scheduler decides."


def _unknown(view: ClusterView, needed: str) -> CapacityVerdict:
    missing = ", ".join(view.denied) or needed
    reason = f"Free capacity cannot be seen without the permission to {missing}. `tao-airflow rbac` prints the roles."
    return CapacityVerdict("unknown", reason)


def _why_never(demand: Demand, pod: DefaultedPod, fits: list[Fit], job: str, at_best: int) -> str:
    gpu = demand.gpu_resource
    if gpu not in pod.takes or any(fit.node["expected"].get(gpu) for fit in fits):
        return f"The cluster cannot hold {job}: even when empty, its {count(len(fits), 'node')} would take {at_best}."
    if gpu in pod.devices.served:
        return f"No ResourceSlice has a device for {gpu}. Check that the DeviceClass exists and that its driver runs."
    if pod.devices.gpu_classes:
        return (
            f"No node has allocatable {gpu}, and no DeviceClass has it as its extendedResourceName. "
            f"Ask for devices of class {some_of(pod.devices.gpu_classes)} with a claim, as docs/devices.md shows."
        )
    vendor = gpu.partition("/")[0] + "/"
    others = {name for fit in fits for name, n in fit.node["allocatable"].items() if n and name.startswith(vendor)}
    if others:
        return (
            f"No node has allocatable {gpu}, but there is {some_of(others)}. "
            "Set `gpu_resource` to one of those, or check the NVIDIA GPU Operator's MIG settings."
        )
    return f"No node has allocatable {gpu}. Install the NVIDIA GPU Operator, or check that its device plugin runs."


def _warnings(demand: Demand, pod: DefaultedPod, view: ClusterView, fits: list[Fit]) -> Iterator[str]:
    gpu = demand.gpu_resource
    if pod.takes.get(gpu, 0) * demand.pods > 1 and (
        shared := [fit.name for fit in fits if fit.pods_at_best and _shares_gpus(fit.node, gpu)]
    ):
        yield (
            f"GPUs are time-sliced or otherwise shared on {some_of(shared)}, so several of the job's {gpu} may be "
            "slices of the same card. Use `node_selector` to pick nodes with whole GPUs."
        )
    if demand.unmodelled:
        yield f"The gate does not model the pod's {', '.join(demand.unmodelled)}, so the job may still have to wait."
    unread = {
        "the namespace's ResourceQuotas": view.quotas is None,
        "the namespace's LimitRanges": view.limit_ranges is None,
        "the node affinity of the job's volumes": bool(demand.claims) and view.volumes is None,
        f"RuntimeClass {demand.runtime_class}": bool(demand.runtime_class) and view.runtime_class is None,
    }
    if any(unread.values()):
        denied = f" (no permission to {', '.join(view.denied)})" if view.denied else ""
        yield f"Not read, and so left out: {', '.join(what for what, missed in unread.items() if missed)}{denied}."


def _shares_gpus(node: Json, gpu_resource: str) -> bool:
    labels = node["metadata"]["labels"]
    resource = gpu_resource.removesuffix(".shared")
    replicas = labels.get(f"{resource}.replicas", "")
    return (
        resource != gpu_resource
        or (replicas.isdecimal() and int(replicas) > 1)
        or labels.get(f"{resource}.sharing-strategy", "none") != "none"
        or labels.get(f"{resource}.product", "").endswith("-SHARED")
        or "cloud.google.com/gke-gpu-sharing-strategy" in labels
    )
