"""The pod as the scheduler will see it, once the API server has filled in its defaults."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

from tao_airflow.job.documents.nested import Json
from tao_airflow.job.quantity import parse_quantity
from tao_airflow.scheduling.capacity.demand import Demand
from tao_airflow.scheduling.capacity.resources import (
    Amounts,
    add,
    amounts,
    container_total,
    containers_of,
    footprint,
    format_amount,
    pod_limits,
    pod_requests,
    stated,
)
from tao_airflow.scheduling.capacity.view import ClusterView, DeviceNeeds

# Every pod gets these, and they matter only in that they are no obstacle.
_DEFAULT_TOLERATIONS = [
    {"key": f"node.kubernetes.io/{key}", "operator": "Exists", "effect": "NoExecute"}
    for key in ("not-ready", "unreachable")
]


@dataclass(frozen=True)
class DefaultedPod:
    """`preempts_below` is None for a pod that preempts nobody, or whose priority is not known."""

    spec: Json
    takes: Amounts
    node_selector: list[tuple[str, str]]
    tolerations: list[Json]
    priority_class: str | None
    priority_known: bool
    preempts_below: int | None
    class_priority: int  # 0 where the job names no class.
    devices: DeviceNeeds


def apply_defaults(demand: Demand, view: ClusterView) -> DefaultedPod:
    spec = copy.deepcopy(demand.spec)
    _default_pod_level_requests(spec)
    for _, item in _limit_range_items(view):
        if item.get("type") == "Container":
            for container in containers_of(spec):
                resources = container["resources"]
                resources["requests"] = {**(item.get("defaultRequest") or {}), **resources["requests"]}
                resources["limits"] = {**(item.get("default") or {}), **resources["limits"]}
    runtime = (view.runtime_class if demand.runtime_class else None) or {}
    scheduling = runtime.get("scheduling") or {}
    if overhead := (runtime.get("overhead") or {}).get("podFixed"):
        spec["overhead"] = overhead
    priority = _priority_class(demand, view)
    known = bool(priority) or not demand.priority_class
    preempts = known and priority.get("preemptionPolicy") != "Never" and not spec.get("nodeName")
    takes = {name: amount for name, amount in footprint(spec).items() if name not in view.devices.left_out}
    add(takes, view.devices.takes)
    return DefaultedPod(
        spec=spec,
        takes=takes,
        node_selector=[pair for source in (spec, scheduling) for pair in (source.get("nodeSelector") or {}).items()],
        tolerations=[*spec.get("tolerations", ()), *(scheduling.get("tolerations") or ()), *_DEFAULT_TOLERATIONS],
        priority_class=priority["metadata"]["name"] if priority else demand.priority_class,
        priority_known=known,
        preempts_below=priority.get("value", 0) if preempts else None,
        class_priority=priority.get("value", 0) if demand.priority_class else 0,
        devices=view.devices,
    )


def _default_pod_level_requests(spec: Json) -> None:
    resources = spec.get("resources") or {}
    if limits := resources.get("limits"):
        summed = container_total(spec, "requests")
        defaults = {
            name: (f"{summed[name]}m" if name == "cpu" else str(summed[name]))
            for name in ("cpu", "memory")
            if name in summed
        }
        resources["requests"] = {**limits, **defaults, **(resources.get("requests") or {})}


def _priority_class(demand: Demand, view: ClusterView) -> Json:
    classes = view.priority_classes or ()
    if demand.priority_class:
        return next((each for each in classes if each["metadata"]["name"] == demand.priority_class), {})
    return min((each for each in classes if each.get("globalDefault")), key=lambda each: each["value"], default={})


def _limit_range_items(view: ClusterView) -> Iterator[tuple[str, Json]]:
    for limit_range in view.limit_ranges or ():
        for item in (limit_range.get("spec") or {}).get("limits") or ():
            yield limit_range["metadata"]["name"], item


def limit_range_refusals(pod: DefaultedPod, view: ClusterView) -> list[str]:
    """Why the namespace's LimitRanges would not let the pod be created."""
    sizes = {
        "Container": [
            (f"container {each.get('name')}", stated(each, "requests"), stated(each, "limits"))
            for each in containers_of(pod.spec)
        ],
        "Pod": [("the pod", pod_requests({**pod.spec, "overhead": None}), pod_limits({**pod.spec, "overhead": None}))],
    }
    return [
        f"LimitRange {name} {rule}, which {who} does not meet"
        for name, item in _limit_range_items(view)
        for who, requests, limits in sizes.get(item.get("type", ""), ())
        for rule in _broken_rules(item, requests, limits)
    ]


def _broken_rules(item: Json, requests: Amounts, limits: Amounts) -> Iterator[str]:
    for name, least in amounts(item.get("min")).items():
        if name not in requests or min(requests[name], limits.get(name, least)) < least:
            yield f"demands at least {format_amount(name, least)} {name}"
    for name, most in amounts(item.get("max")).items():
        if name not in limits or max(requests.get(name, 0), limits[name]) > most:
            yield f"demands a limit of at most {format_amount(name, most)} {name}"
    for name, default in amounts(item.get("default")).items():
        if limits.get(name) == default and requests.get(name, 0) > default:
            yield f"sets a default limit of {format_amount(name, default)} {name} and needs a request within it"
    for name, ratio in (item.get("maxLimitRequestRatio") or {}).items():
        request, limit = requests.get(name), limits.get(name)
        if not request or not limit or Fraction(limit, request) > parse_quantity(ratio):
            yield f"demands a {name} limit of at most {ratio} times the request"
