"""How many of a job's pods each node can take, now and at best.

The pods are alike, so the order in which the scheduler places them cannot change how many fit.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from tao_airflow.job.documents.nested import Json
from tao_airflow.scheduling.capacity.demand import HOSTNAME, Demand
from tao_airflow.scheduling.capacity.matching import any_term_holds, tolerates
from tao_airflow.scheduling.capacity.pod_defaults import DefaultedPod
from tao_airflow.scheduling.capacity.resources import HOST_PORT, Amounts
from tao_airflow.scheduling.capacity.view import ClusterView

_CORDON = {"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}
_READINESS_TAINTS = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")
# Controllers put these on a node while it starts, suffers or is replaced, and take them off again.
_PASSING_TAINTS = (
    "node.kubernetes.io/",
    "node.cloudprovider.kubernetes.io/",
    "node.cluster.x-k8s.io/uninitialized",
    "startup-taint.cluster-autoscaler.kubernetes.io/",
    "ToBeDeletedByClusterAutoscaler",
    "karpenter.sh/",
)


@dataclass(frozen=True)
class Fit:
    """One node's answer. `barred` is why it is not for this job at all, `down` why it takes no pod for now."""

    node: Json
    barred: list[str]
    down: list[str]
    free: Amounts
    ceiling: Amounts
    one_only: bool
    pods_now: int
    pods_at_best: int

    @property
    def name(self) -> str:
        return str(self.node["metadata"]["name"])


def pods_within(room: Amounts, takes: Amounts, one_only: bool) -> int:
    count = min(room[name] // amount for name, amount in takes.items())
    return min(count, 1) if one_only else count


def fit_nodes(demand: Demand, pod: DefaultedPod, view: ClusterView) -> list[Fit]:
    usage = view.usage(pod.preempts_below)
    volumes = [
        (volume["metadata"]["name"], required.get("nodeSelectorTerms") or [])
        for volume in view.volumes or ()
        if (required := ((volume.get("spec") or {}).get("nodeAffinity") or {}).get("required"))
    ]
    fits = []
    for node in view.nodes or ():
        name = node["metadata"]["name"]
        taints = _untolerated(node, pod)
        barred = [*_mismatches(node, demand, pod, volumes), *(_show(each) for each in taints if not _passes(each))]
        down = _outages(node, pod, taints)
        ceiling = _room(_expected(node, demand, pod), usage.resident.get(name, {}), pod.takes)
        free = _room(node["allocatable"], usage.total.get(name, {}), pod.takes)
        one_only = demand.one_per_node and HOSTNAME in node["metadata"]["labels"]
        pods_now = 0 if barred or down else pods_within(free, pod.takes, one_only)
        pods_at_best = 0 if barred else pods_within(ceiling, pod.takes, one_only)
        fits.append(Fit(node, barred, down, free, ceiling, one_only, pods_now, pods_at_best))
    return fits


def _expected(node: Json, demand: Demand, pod: DefaultedPod) -> Amounts:
    """A node that has yet to publish its devices may bring as many as its label says, or else any number."""
    if not node.get("awaits_devices"):
        return dict(node["expected"])
    gpus = node["expected"].get("nvidia.com/gpu")
    awaited = {name: gpus or amount * demand.pods for name, amount in pod.takes.items() if name in pod.devices.served}
    return dict(node["expected"]) | awaited


def _room(offered: Amounts, held: Amounts, takes: Amounts) -> Amounts:
    return {
        name: max(0, offered.get(name, 1 if name.startswith(HOST_PORT) else 0) - held.get(name, 0)) for name in takes
    }


def _mismatches(node: Json, demand: Demand, pod: DefaultedPod, volumes: list[tuple[str, list[Json]]]) -> Iterator[str]:
    name, labels = node["metadata"]["name"], node["metadata"]["labels"]
    if (node_name := pod.spec.get("nodeName")) and node_name != name:
        yield f"is not the pod's nodeName {node_name}"
    for key, value in pod.node_selector:
        if labels.get(key) != value:
            yield f"lacks the label {key}={value} of the node selector"
    if demand.node_terms is not None and not any_term_holds(demand.node_terms, labels, name):
        yield "does not match the required node affinity"
    for volume, terms in volumes:
        if not any_term_holds(terms, labels, None):
            yield f"is outside the node affinity of volume {volume}"


def _untolerated(node: Json, pod: DefaultedPod) -> list[Json]:
    # A pod with a nodeName skips the scheduler, and the kubelet looks at NoExecute alone.
    effects = ("NoExecute",) if pod.spec.get("nodeName") else ("NoExecute", "NoSchedule")
    return [each for each in node["taints"] if each["effect"] in effects and not tolerates(pod.tolerations, each)]


def _passes(taint: Json) -> bool:
    return str(taint["key"]).startswith(_PASSING_TAINTS) or str(taint["key"]).endswith("/agent-not-ready")


def _outages(node: Json, pod: DefaultedPod, taints: list[Json]) -> list[str]:
    # A pod that tolerates everything is bound to a NotReady node too, but it would not start there.
    outages = [] if node["ready"] else ["is NotReady"]
    said = () if node["ready"] else _READINESS_TAINTS
    cordoned = node["cordoned"] and not pod.spec.get("nodeName") and not tolerates(pod.tolerations, _CORDON)
    if cordoned:
        outages.append("is cordoned")
    return outages + [
        _show(each)
        for each in taints
        if _passes(each) and each["key"] not in said and not (cordoned and each["key"] == _CORDON["key"])
    ]


def _show(taint: Json) -> str:
    value = f"={taint['value']}" if taint.get("value") else ""
    return f"has the untolerated taint {taint['key']}{value}:{taint['effect']}"
