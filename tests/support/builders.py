"""Kubernetes objects as plain dicts, valid enough for a real API server to accept."""

GPU = "nvidia.com/gpu"
HOSTNAME = "kubernetes.io/hostname"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def quantities(values):
    return {name: str(value) for name, value in values.items()}


def node(name, gpus=8, *, cpu=64, memory="512Gi", offers=None, labels=None, taints=(), ready=True, cordoned=False):
    allocatable = quantities(
        {"cpu": cpu, "memory": memory, "pods": 110, **({GPU: gpus} if gpus else {}), **(offers or {})}
    )
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": {HOSTNAME: name, **(labels or {})}},
        "spec": {"taints": list(taints), "unschedulable": cordoned},
        "status": {
            "allocatable": allocatable,
            "capacity": dict(allocatable),
            "conditions": [{"type": "Ready", "status": str(ready)}],
        },
    }


def taint(key, value="", effect="NoSchedule"):
    return {"key": key, "value": value, "effect": effect}


def container(name="tao", gpus=0, *, requests=None, limits=None, **fields):
    limits = {**({GPU: gpus} if gpus else {}), **(limits or {})}
    resources = {"requests": quantities(requests or {}), "limits": quantities(limits)}
    return {"name": name, "image": "example.invalid/trainer:1", "resources": resources, **fields}


def pod(name, on, gpus=0, *, requests=None, limits=None, owner=None, **spec):
    """A pod that is bound to the node `on`, with its requests filled in as the API server would."""
    limits = {**({GPU: gpus} if gpus else {}), **(limits or {})}
    main = container(requests={**limits, **(requests or {})}, limits=limits)
    owners = {"ownerReferences": [{"kind": owner}]} if owner else {}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, **owners},
        "spec": {"nodeName": on, "containers": [main], **spec},
    }


def job(pods=1, gpus=8, *, name="train", namespace="tao", requests=None, limits=None, **spec):
    main = container(gpus=gpus, requests=requests, limits=limits)
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, "namespace": namespace},
        "spec": {
            "parallelism": pods,
            "completions": pods,
            "completionMode": "Indexed",
            "backoffLimit": 0,
            "template": {"spec": {"restartPolicy": "Never", "containers": [main], **spec}},
        },
    }


def expression(key, operator, *values):
    return {"key": key, "operator": operator, **({"values": list(values)} if values else {})}


def node_affinity(*terms):
    return {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": list(terms)}}}


def anti_affinity(match_labels, topology=HOSTNAME, **term):
    term = {"topologyKey": topology, "labelSelector": {"matchLabels": match_labels}, **term}
    return {"podAntiAffinity": {REQUIRED: [term]}}


def quota(hard, used=None, *, name="team", **spec):
    return {
        "apiVersion": "v1",
        "kind": "ResourceQuota",
        "metadata": {"name": name},
        "spec": {"hard": quantities(hard), **spec},
        "status": {"hard": quantities(hard), "used": quantities(used or {})},
    }


def limit_range(kind="Container", **item):
    item = {"type": kind, **{key: quantities(values) for key, values in item.items()}}
    return {"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "sizes"}, "spec": {"limits": [item]}}


def volume(name, *expressions):
    """A PersistentVolume that only the nodes matching all the expressions can reach."""
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolume",
        "metadata": {"name": name},
        "spec": {
            "accessModes": ["ReadWriteMany"],
            "capacity": {"storage": "1Gi"},
            "local": {"path": "/data"},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": list(expressions)}]}},
        },
    }


def claim_volume(claim):
    return {"name": claim, "persistentVolumeClaim": {"claimName": claim}}


def priority_class(name, value, **fields):
    metadata = {"name": name}
    return {
        "apiVersion": "scheduling.k8s.io/v1",
        "kind": "PriorityClass",
        "metadata": metadata,
        "value": value,
    } | fields
