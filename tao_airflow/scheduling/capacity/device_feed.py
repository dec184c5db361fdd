"""Adds Dynamic Resource Allocation to a view. It asks nothing of a cluster whose device plugins serve the job."""

import asyncio
from collections.abc import Callable
from dataclasses import replace

from tao_airflow.job.documents.nested import Json
from tao_airflow.kube.api import Api, plural
from tao_airflow.kube.client import ApiError
from tao_airflow.kube.informer import Informer
from tao_airflow.retrying import monotonic
from tao_airflow.scheduling.capacity.demand import Demand
from tao_airflow.scheduling.capacity.device_needs import (
    Claimed,
    beyond_plugins,
    extended_requests,
    needs_of,
    needs_unseen,
)
from tao_airflow.scheduling.capacity.devices import (
    Inventory,
    Selection,
    has_unlisted_gpus,
    slim_claim,
    slim_spec,
    with_devices,
)
from tao_airflow.scheduling.capacity.view import ClusterView, DeviceNeeds

_TTL_SECONDS = 30.0
_CLAIM_KINDS = {"resourceClaimName": "ResourceClaim", "resourceClaimTemplateName": "ResourceClaimTemplate"}


def _no_permission(what: str) -> str:
    return f"there is no permission to {what} (`tao-airflow rbac` prints the roles)"


class DeviceFeed:
    def __init__(self, api: Api, informer: Callable[[str, None, Callable[[Json], Json]], Informer]) -> None:
        self._api, self._informer = api, informer
        self._lock = asyncio.Lock()
        self._has_classes = False
        self._why_unseen: str | None = None
        self._looked_at: float | None = None
        self._claimed: dict[str, tuple[float, Claimed]] = {}
        # All that jobs have asked for, since one view serves all the jobs of a round.
        self._selections: set[Selection] = set()
        self._views: dict[bool, ClusterView] = {}
        self._unserved: dict[str, list[str]] = {}
        self._inventory: list[Inventory] = []

    def on_change(self, is_passing: bool) -> None:
        """Makes new containers, so that what a thread is working out now goes into the old ones."""
        self._views = {}
        if not is_passing:
            self._unserved, self._inventory = {}, []

    async def added_to(self, current: Callable[[], ClusterView], demand: Demand) -> tuple[ClusterView, DeviceNeeds]:
        """`current` gives the view without devices as it is now. Returns the nodes and pods with them."""
        async with self._lock:
            claimed = await self._claimed_by(demand)
            if not self._has_classes:
                unserved = await self._beyond_plugins(demand, current())
                if not (claimed.requests or unserved or _may_lack_gpus(demand, current())):
                    return current(), needs_unseen(claimed, (), current(), None)
                if not await self._look_for_classes():
                    return current(), needs_unseen(claimed, unserved, current(), self._why_unseen)
            informers = [self._informer(kind, None, slim_spec) for kind in ("DeviceClass", "ResourceSlice")]
            if current().pods is not None:
                informers.append(self._informer("ResourceClaim", None, slim_claim))
            for informer in informers:
                await informer.ready.wait()
                if informer.error:
                    raise informer.error
            denied = [_no_permission(f"list {plural(each.kind)}") for each in informers if each.denied]
            if informers[0].denied or informers[1].denied:
                unserved = await self._beyond_plugins(demand, current())
                return current(), needs_unseen(claimed, unserved, current(), denied[0])
            view, needs = await self._counted(current(), demand, claimed, informers)
            return view, replace(needs, doubts=(*needs.doubts, *denied)) if needs.served else needs

    async def _counted(
        self, plain: ClusterView, demand: Demand, claimed: Claimed, informers: list[Informer]
    ) -> tuple[ClusterView, DeviceNeeds]:
        if new := {request.selection for request in claimed.requests} - self._selections:
            self._selections, self._views = self._selections | new, {}
        views, inventory, with_pods = self._views, self._inventory, plain.pods is not None
        classes, slices, *claims = ([] if each.denied else list(each.items.values()) for each in informers)

        def count() -> tuple[ClusterView, DeviceNeeds]:
            if not inventory:
                inventory.append(Inventory(classes, slices))
            if with_pods not in views:
                views[with_pods] = with_devices(plain, inventory[0], claims[0] if claims else (), self._selections)
            return views[with_pods], needs_of(demand, claimed, inventory[0], plain)

        return await asyncio.to_thread(count)

    async def _beyond_plugins(self, demand: Demand, view: ClusterView) -> list[str]:
        known, key = self._unserved, repr((demand, view.pods is None))
        if key not in known:
            known[key] = await asyncio.to_thread(beyond_plugins, demand, view)
        return known[key]

    async def _look_for_classes(self) -> bool:
        if self._looked_at is None or monotonic() > self._looked_at + _TTL_SECONDS:
            try:
                self._has_classes, self._why_unseen = bool(await self._api.items("DeviceClass", None)), None
            except ApiError as error:
                self._why_unseen = None if error.status == 404 else _no_permission("list deviceclasses")
            self._looked_at = monotonic()
        return self._has_classes

    async def _claimed_by(self, demand: Demand) -> Claimed:
        pods = demand.pods + demand.spare_pods
        key = repr((demand.namespace, demand.resource_claims, pods > 1))
        if key not in self._claimed or self._claimed[key][0] < monotonic():
            claimed = Claimed()
            for claim in demand.resource_claims:
                for kind, name in ((kind, claim[field]) for field, kind in _CLAIM_KINDS.items() if claim.get(field)):
                    try:
                        found = await self._api.get(kind, demand.namespace, str(name))
                    except ApiError:
                        claimed.doubts.append(_no_permission(f"get {plural(kind)}"))
                        continue
                    if found or await self._look_for_classes():
                        claimed.add(kind, name, found, pods)
                    else:  # It may exist in an older version of the API.
                        claimed.doubts.append(f"{kind} {name} was not found in resource.k8s.io/v1")
            self._claimed[key] = monotonic() + _TTL_SECONDS, claimed
        return self._claimed[key][1]


def _may_lack_gpus(demand: Demand, view: ClusterView) -> bool:
    """Whether the view may miss GPUs that matter. A demand without containers asks about the whole cluster."""
    nodes = list(view.nodes or ())
    if demand.spec.get("containers"):
        return demand.gpu_resource in extended_requests(demand) and any(map(has_unlisted_gpus, nodes))
    offered = (name.startswith("nvidia.com/") and n for node in nodes for name, n in node["allocatable"].items())
    return bool(nodes) and (not any(offered) or any(map(has_unlisted_gpus, nodes)))
