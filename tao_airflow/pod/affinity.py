"""Additions to a pod's node affinity. Each is an overlay for its spec, and keeps what the spec already asks."""

from tao_airflow.job.documents.nested import Json

PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_MAX_PREFERRED_NODES = 64
# Set by NVIDIA's GPU Operator, GKE, EKS with Karpenter or in Auto Mode, and AKS.
GPU_NODE_LABELS = (
    "nvidia.com/gpu.count",
    "cloud.google.com/gke-accelerator",
    "karpenter.k8s.aws/instance-gpu-count",
    "eks.amazonaws.com/instance-gpu-count",
    "kubernetes.azure.com/accelerator",
)


def node_affinity(pod: Json) -> Json:
    return (pod.get("affinity") or {}).get("nodeAffinity") or {}


def preferring(pod: Json, terms: list[Json]) -> Json:
    preferences = [*(node_affinity(pod).get(PREFERRED) or ()), *({"weight": 100, "preference": term} for term in terms)]
    return {"affinity": {"nodeAffinity": {PREFERRED: preferences}}}


def packing(pod: Json, nodes: list[str]) -> Json:
    """A preference for the nodes that the gate chose. A pod with preferences of its own keeps only those."""
    has_own = pod.get("topologySpreadConstraints") or any(
        (rules or {}).get(PREFERRED) for rules in (pod.get("affinity") or {}).values()
    )
    if has_own or not 0 < len(nodes) <= _MAX_PREFERRED_NODES:
        return {}
    return preferring(pod, [named(node) for node in nodes])


def named(node: str) -> Json:
    return {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}


def requiring(pod: Json, kind: str, requirements: list[Json]) -> Json:
    """`kind` is matchExpressions or matchFields. A node must meet only one term, so each term gets them all."""
    if not requirements:
        return {}
    terms = (node_affinity(pod).get(REQUIRED) or {}).get("nodeSelectorTerms") or [{}]
    narrowed = [term | {kind: [*(term.get(kind) or ()), *requirements]} for term in terms]
    return {"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": narrowed}}}}


def avoiding(pod: Json, nodes: list[str], *, must: bool) -> Json:
    elsewhere = [{"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in nodes]
    return (
        requiring(pod, "matchFields", elsewhere) if must or not nodes else preferring(pod, [{"matchFields": elsewhere}])
    )
