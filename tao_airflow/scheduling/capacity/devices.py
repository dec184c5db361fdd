"""The devices of Dynamic Resource Allocation, counted as resources of their nodes.

Each DeviceClass is a resource, and so is each narrower selection that a job makes. A device counts for all that it
belongs to. The rest of the gate then treats devices as it treats those of a device plugin.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from tao_airflow.job.documents.nested import Json
from tao_airflow.scheduling.capacity.device_selectors import selector_input, selects
from tao_airflow.scheduling.capacity.resources import Amounts, highest
from tao_airflow.scheduling.capacity.view import ClusterView

DeviceId = tuple[str, str, str]  # The driver, the pool and the name.
GPU_DRIVER = "gpu.nvidia.com"
GPU_CLASSES = ("gpu.nvidia.com", "mig.nvidia.com")
# NVIDIA's chart runs its driver on the nodes with one of the last four.
_GPU_NODE_LABELS = (
    "cloud.google.com/gke-accelerator",
    "nvidia.com/gpu.count",
    "nvidia.com/gpu.present",
    "feature.node.kubernetes.io/pci-10de.present",
    "feature.node.kubernetes.io/pci-0300_10de.present",
    "feature.node.kubernetes.io/pci-0302_10de.present",
)


class Selection(NamedTuple):
    device_class: str
    expressions: tuple[str, ...] = ()

    @property
    def resource(self) -> str:
        if not self.expressions:  # Kubernetes' own name for a class.
            return f"deviceclass.resource.kubernetes.io/{self.device_class}"
        return f"{self.device_class} devices where {' && '.join(self.expressions)}"


@dataclass(frozen=True)
class Device:
    node: str | None  # None if several nodes can reach it.
    facts: Json
    is_tainted: bool
    is_partition: bool  # It overlaps with other devices.
    is_countable: bool  # One pod has it at a time, and its pool is all there.


class Matches(NamedTuple):
    """`devices` includes those for which a selector's answer is not known, so their number is an upper bound."""

    devices: frozenset[DeviceId]
    is_exact: bool


def quota_key(device_class: str) -> str:
    return f"{device_class}.deviceclass.resource.k8s.io/devices"


def cel_expressions(holder: Json) -> tuple[str, ...]:
    return tuple((each.get("cel") or {}).get("expression", "").strip() for each in holder.get("selectors") or ())


def slim_spec(item: Json) -> Json:
    """Reduce a DeviceClass or a ResourceSlice."""
    return {"metadata": {key: item["metadata"].get(key) for key in ("name", "creationTimestamp")}, "spec": item["spec"]}


def slim_claim(claim: Json) -> Json:
    status = claim.get("status") or {}
    results = ((status.get("allocation") or {}).get("devices") or {}).get("results") or ()
    requests = (claim["spec"].get("devices") or {}).get("requests") or ()
    classes = {each["name"]: each["exactly"]["deviceClassName"] for each in requests if "exactly" in each}
    return {
        "metadata": {key: claim["metadata"].get(key) for key in ("name", "namespace")},
        # Each with the class under which a quota counts it. Who has admin access only looks on.
        "devices": {
            (each["driver"], each["pool"], each["device"]): classes.get(each["request"], "")
            for each in results
            if not each.get("adminAccess")
        },
        "pods": [each["uid"] if each["resource"] == "pods" else None for each in status.get("reservedFor") or ()],
        "resident": False,
    }


def has_unlisted_gpus(node: Json) -> bool:
    """Whether its labels show NVIDIA GPUs that no device plugin offers."""
    labels = node["metadata"]["labels"]
    offers = any(amount and name.startswith("nvidia.com/") for name, amount in node["allocatable"].items())
    return not offers and any(labels.get(key, "false") not in ("false", "0") for key in _GPU_NODE_LABELS)


class Inventory:
    """A cluster's classes and devices."""

    def __init__(self, classes: Iterable[Json], slices: Iterable[Json]) -> None:
        self.classes = {each["metadata"]["name"]: each for each in classes}
        # Of two classes with one extended resource name the newer counts, and then the first by name.
        by_name = [self.classes[name] for name in sorted(self.classes, reverse=True)]
        self.extended = {
            resource: each["metadata"]["name"]
            for each in sorted(by_name, key=lambda each: each["metadata"].get("creationTimestamp") or "")
            if (resource := each["spec"].get("extendedResourceName"))
        }
        self.devices = _devices([each["spec"] for each in slices])
        self._matches: dict[Selection, Matches] = {}

    def matches(self, selection: Selection) -> Matches:
        if selection not in self._matches:
            of_class = self.classes.get(selection.device_class)
            expressions = (*cel_expressions(of_class["spec"]), *selection.expressions) if of_class else ("false",)
            answers = {key: {selects(each, one.facts) for each in expressions} for key, one in self.devices.items()}
            found = frozenset(key for key, answer in answers.items() if False not in answer)
            self._matches[selection] = Matches(found, not any(None in answers[key] for key in found))
        return self._matches[selection]


def _devices(slices: list[Json]) -> dict[DeviceId, Device]:
    pools = defaultdict(list)
    for each in slices:
        pools[each["driver"], each["pool"]["name"]].append(each)
    devices = {}
    for (driver, pool), parts in pools.items():
        newest = max(each["pool"].get("generation", 0) for each in parts)
        current = [each for each in parts if each["pool"].get("generation", 0) == newest]
        for part, device in ((each, one) for each in current for one in each.get("devices") or ()):
            node = part.get("nodeName") or device.get("nodeName")
            is_whole = len(current) == part["pool"]["resourceSliceCount"]
            devices[driver, pool, device["name"]] = Device(
                node=node,
                facts=selector_input(driver, device),
                is_tainted=any(each["effect"] in ("NoSchedule", "NoExecute") for each in device.get("taints") or ()),
                is_partition=bool(device.get("consumesCounters")),
                is_countable=bool(node) and is_whole and not device.get("allowMultipleAllocations"),
            )
    return devices


def with_devices(
    view: ClusterView, inventory: Inventory, claims: Iterable[Json], selections: Iterable[Selection]
) -> ClusterView:
    """The nodes with their devices, and the pods with a holder for the devices of each claim."""
    nodes = {node["metadata"]["name"]: node for node in view.nodes or ()}
    resources = _resources_of_devices(inventory, nodes, selections)
    holders, pods = _holders(view, inventory, claims, resources)
    held = {key for holder in holders for key in holder["devices"]}
    on_node = defaultdict(list)
    for key, device in inventory.devices.items():
        on_node[device.node].append(key)

    def amended(node: Json, keys: list[DeviceId]) -> Json:
        usable = [key for key in keys if key in held or not inventory.devices[key].is_tainted]
        has_gpus = any(driver == GPU_DRIVER for driver, _, _ in keys)
        return node | {
            "allocatable": highest(node["allocatable"], _counted(usable, resources)),
            "expected": highest(node["expected"], _counted(keys, resources)),
            # A kubelet that starts deletes its node's slices, until the driver is back.
            "awaits_devices": node["starting"] and not has_gpus and has_unlisted_gpus(node),
            "gpu_products": _gpu_products(inventory, keys, resources),
        }

    amended_nodes = [amended(node, on_node[name]) for name, node in nodes.items()]
    return ClusterView(amended_nodes, None if view.pods is None else [*pods, *holders])


def _resources_of_devices(
    inventory: Inventory, nodes: dict[str, Json], selections: Iterable[Selection]
) -> dict[DeviceId, list[str]]:
    resources: dict[DeviceId, list[str]] = {key: [] for key, each in inventory.devices.items() if each.node in nodes}
    for selection in {*map(Selection, inventory.classes), *selections}:
        for key in inventory.matches(selection).devices & resources.keys():
            resources[key].append(selection.resource)
    for resource, name in inventory.extended.items():
        for key in inventory.matches(Selection(name)).devices & resources.keys():
            if not nodes[str(inventory.devices[key].node)]["allocatable"].get(resource):  # A device plugin prevails.
                resources[key].append(resource)
    return resources


def _counted(keys: Iterable[DeviceId], resources: dict[DeviceId, list[str]]) -> Amounts:
    return dict(Counter(name for key in keys for name in resources[key]))


def _holders(
    view: ClusterView, inventory: Inventory, claims: Iterable[Json], resources: dict[DeviceId, list[str]]
) -> tuple[list[Json], list[Json]]:
    """Devices are held apart from their pod, since the scheduler evicts no pod for them."""
    pods = {pod["metadata"].get("uid") or id(pod): pod for pod in view.pods or ()}
    holders, seen = [], set()
    for claim in claims:
        users = [pods[uid] for uid in claim["pods"] if uid in pods]
        seen.update(claim["pods"])
        keys = [key for key in claim["devices"] if key in resources]
        # The claim of pods that have ended is about to be freed. As somebody else's it would upset the queue's order.
        if not keys or (claim["pods"] and all(claim["pods"]) and not users):
            continue
        user: Json = users[0] if users else {"metadata": claim["metadata"], "resident": False, "job": None}
        takes = _counted(keys, resources) | Counter(quota_key(claim["devices"][key]) for key in keys)
        holder = {"node": inventory.devices[keys[0]].node, "takes": takes, "priority": math.inf, "devices": keys}
        holders.append(user | holder | {"job": user["job"] and user["job"] | {"role": None}})
        for pod in users[:1]:  # A plain request that a claim serves is in both.
            rest = {name: amount for name, amount in pod["takes"].items() if name not in takes}
            pods[pod["metadata"]["uid"]] = pod | {"takes": rest}
    late = {"awaits_claims": True}  # The watch of pods can be ahead of that of claims.
    return holders, [pod | late if pod["has_claims"] and uid not in seen else pod for uid, pod in pods.items()]


def _gpu_products(inventory: Inventory, keys: list[DeviceId], resources: dict[DeviceId, list[str]]) -> Json:
    """The one resource under which each of a node's GPUs is shown, with its product."""
    products = {}
    for name in GPU_CLASSES:
        for key in inventory.matches(Selection(name)).devices.intersection(keys):
            extended = (each for each in resources[key] if inventory.extended.get(each) == name)
            attributes = inventory.devices[key].facts["attributes"][GPU_DRIVER]
            products[next(extended, Selection(name).resource)] = attributes.get("productName")
    return products
