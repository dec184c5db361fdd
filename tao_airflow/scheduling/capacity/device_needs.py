"""What a pod asks of Dynamic Resource Allocation, in the resources of `devices.py`.

Whatever is not modelled is left out, and noted as a doubt. So a job that does not fit here does not fit the cluster.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import combinations

from tao_airflow.job.documents.nested import Json
from tao_airflow.scheduling.capacity.demand import Demand
from tao_airflow.scheduling.capacity.devices import (
    GPU_CLASSES,
    GPU_DRIVER,
    Inventory,
    Selection,
    cel_expressions,
    has_unlisted_gpus,
    quota_key,
)
from tao_airflow.scheduling.capacity.placement import fit_nodes
from tao_airflow.scheduling.capacity.pod_defaults import apply_defaults
from tao_airflow.scheduling.capacity.resources import HOST_PORT, Amounts, footprint
from tao_airflow.scheduling.capacity.view import ClusterView, DeviceNeeds

_COUNTED_FIELDS = {"deviceClassName", "selectors", "allocationMode", "count", "tolerations"}


@dataclass(frozen=True)
class Request:
    selection: Selection
    count: int
    tolerates: bool = False
    is_new: bool = True  # Each pod gets a claim of its own, which a quota counts.


@dataclass
class Claimed:
    """What a pod's claims ask for."""

    requests: list[Request] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)

    def add(self, kind: str, name: str, found: Json | None, pods: int) -> None:
        """Of a ResourceClaim or a ResourceClaimTemplate."""
        what, is_template = f"{kind} {name}", kind == "ResourceClaimTemplate"
        if found is None:
            self.missing.append(what)
            self.doubts.append(f"{what} does not exist")
        elif not is_template and (pods > 1 or (found.get("status") or {}).get("allocation")):
            self.doubts.append(f"several pods share {what}")
        else:
            devices = (found["spec"]["spec"] if is_template else found["spec"]).get("devices") or {}
            unmodelled = {"constraints"} if devices.get("constraints") else set()
            for request in devices.get("requests") or ():
                unmodelled |= self._add_request(request, is_template)
            if unmodelled:
                self.doubts.append(f"{what} has {', '.join(sorted(unmodelled))}")

    def _add_request(self, request: Json, is_new: bool) -> set[str]:
        if not (exactly := request.get("exactly")):
            return request.keys() - {"name"}
        if others := {key for key, value in exactly.items() if value} - _COUNTED_FIELDS:
            return others
        selection = Selection(exactly["deviceClassName"], cel_expressions(exactly))
        self.requests.append(Request(selection, exactly.get("count") or 1, bool(exactly.get("tolerations")), is_new))
        mode = exactly.get("allocationMode") or "ExactCount"
        return set() if mode == "ExactCount" else {f"allocationMode {mode}"}


def extended_requests(demand: Demand) -> Amounts:
    return {name: n for name, n in footprint(demand.spec).items() if "/" in name and not name.startswith(HOST_PORT)}


def beyond_plugins(demand: Demand, view: ClusterView) -> list[str]:
    """The job's plain requests, if some nodes lack them and the others could never hold the job."""
    nodes = list(view.nodes or ())
    lacking = [name for name in extended_requests(demand) if not all(node["allocatable"].get(name) for node in nodes)]
    if lacking and sum(fit.pods_at_best for fit in fit_nodes(demand, apply_defaults(demand, view), view)) < demand.pods:
        return lacking
    return []


def needs_unseen(claimed: Claimed, unserved: Iterable[str], plain: ClusterView, why: str | None) -> DeviceNeeds:
    """Where the cluster's devices cannot be read, and `why`. Without that, it has none for plain requests."""
    nodes = list(plain.nodes or ())
    may_have_more = any(map(has_unlisted_gpus, nodes))
    unknown = [name for name in unserved if may_have_more or not any(node["allocatable"].get(name) for node in nodes)]
    unknown = unknown if why else []
    doubts = [why or "the cluster has no DeviceClass of resource.k8s.io/v1"] if unknown or claimed.requests else []
    return DeviceNeeds(left_out=tuple(unknown), doubts=(*claimed.doubts, *doubts), missing=tuple(claimed.missing))


def needs_of(demand: Demand, claimed: Claimed, inventory: Inventory, plain: ClusterView) -> DeviceNeeds:
    """`plain` has the nodes as they report themselves."""
    doubts, left_out, counted, charges = list(claimed.doubts), [], [], Counter[str]()
    on_plugin = {
        resource: {node["metadata"]["name"] for node in plain.nodes or () if node["allocatable"].get(resource)}
        for resource in inventory.extended
    }
    classes = {Selection(name).resource: name for name in inventory.classes} | inventory.extended
    asked = {name: n for name, n in extended_requests(demand).items() if name in classes}
    for name, count in asked.items():
        if not _is_countable(Request(Selection(classes[name]), count), inventory, doubts):
            left_out.append(name)
        elif not on_plugin.get(name):
            charges[quota_key(classes[name])] += count
    for request in claimed.requests:
        charges[quota_key(request.selection.device_class)] += request.count * request.is_new
        if _is_countable(request, inventory, doubts):
            counted.append(request)
    sets = [inventory.matches(request.selection).devices for request in counted]
    if any(one & other and not (one <= other or other <= one) for one, other in combinations(sets, 2)):
        doubts.append("the selectors of its requests overlap")
    takes = Counter[str]()
    for request in counted:
        takes.update(dict.fromkeys(_resources_for(request, counted, inventory, on_plugin), request.count))
    needs = DeviceNeeds(
        takes=dict(takes),
        charges=dict(charges),
        served=(*takes, *asked),
        left_out=tuple(left_out),
        doubts=tuple(dict.fromkeys(doubts)),
        missing=tuple(claimed.missing),
        gpu_classes=tuple(name for name in GPU_CLASSES if inventory.matches(Selection(name)).devices),
    )
    if not (gpus := [request for request in counted if _is_for_gpus(request, inventory)]):
        return needs
    name = gpus[0].selection.device_class
    resource = next((each for each in takes if inventory.extended.get(each) == name), Selection(name).resource)
    return replace(needs, gpus=sum(request.count for request in gpus), gpu_resource=resource)


def _is_countable(request: Request, inventory: Inventory, doubts: list[str]) -> bool:
    name, matches = request.selection.device_class, inventory.matches(request.selection)
    devices = [inventory.devices[key] for key in matches.devices]
    if not all(each.is_countable and not (each.is_tainted and request.tolerates) for each in devices):
        doubts.append(f"devices of class {name} are shared, reached from several nodes, tainted or being published")
        return False
    if not matches.is_exact:
        doubts.append(f"a selector for class {name} cannot be evaluated")
    if any(each.is_partition for each in devices):
        doubts.append(f"devices of class {name} are partitions that overlap")
    return True


def _resources_for(
    request: Request, requests: list[Request], inventory: Inventory, on_plugin: dict[str, set[str]]
) -> Iterator[str]:
    """All that every device of the request counts for. Jobs that name the same devices differently meet in these."""
    devices = inventory.matches(request.selection).devices
    yield from (Selection(request.selection.device_class).resource, request.selection.resource)
    for other in (*map(Selection, inventory.classes), *(each.selection for each in requests)):
        if devices and devices <= inventory.matches(other).devices:
            yield other.resource
    nodes = {inventory.devices[key].node for key in devices}
    for resource, name in inventory.extended.items():
        if devices and devices <= inventory.matches(Selection(name)).devices and nodes.isdisjoint(on_plugin[resource]):
            yield resource


def _is_for_gpus(request: Request, inventory: Inventory) -> bool:
    drivers = {driver for driver, _, _ in inventory.matches(request.selection).devices}
    return request.selection.device_class in GPU_CLASSES or drivers == {GPU_DRIVER}
