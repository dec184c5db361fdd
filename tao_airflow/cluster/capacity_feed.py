"""What the capacity gate looks at, from watches shared by every gate that waits on a cluster."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TypeVar

from tao_airflow.cluster.api import Api, plural
from tao_airflow.cluster.client import Json, Rejected
from tao_airflow.cluster.mirror import Mirror
from tao_airflow.rules.capacity import ClusterView, Demand, slim_node, slim_pod

T = TypeVar("T")
_UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"


class CapacityFeed:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._mirrors: dict[tuple[str, str | None], Mirror] = {}
        self._shared: ClusterView | None = None
        self.changed = asyncio.Event()  # Replaced by a new one each time that it is set.

    def close(self) -> None:
        for mirror in self._mirrors.values():
            mirror.close()

    async def fixed_part(self, demand: Demand) -> ClusterView:
        """What a job's wait does not change: its volumes and classes."""
        denied: list[str] = []

        async def read(what: str, reply: Awaitable[T]) -> T | None:
            try:
                return await reply
            except Rejected:
                denied.append(what)
                return None

        view = ClusterView(volumes=await read("get persistentvolumes", self._volumes(demand)))
        if demand.runtime_class:
            runtime_class = self._api.get("RuntimeClass", None, demand.runtime_class)
            view.runtime_class = await read("get runtimeclasses", runtime_class)
        if demand.priority_class:
            view.priority_classes = await read("list priorityclasses", self._api.items("PriorityClass", None))
        return replace(view, denied=tuple(denied))

    async def view(self, demand: Demand, fixed: ClusterView) -> ClusterView:
        mirrors = [
            self._mirror("Node", None, slim_node),
            self._mirror("Pod", None, slim_pod, fieldSelector=_UNFINISHED),
            self._mirror("ResourceQuota", demand.namespace, dict),
            self._mirror("LimitRange", demand.namespace, dict),
        ]
        for mirror in mirrors:
            await mirror.ready.wait()
            if mirror.fault:
                raise mirror.fault
        nodes, pods, quotas, limit_ranges = (None if each.denied else each.items.values() for each in mirrors)
        self._shared = self._shared or ClusterView(nodes, pods)
        denied = [f"list {plural(each.kind)}" for each in mirrors if each.denied]
        return replace(
            fixed,
            nodes=self._shared.nodes,
            pods=self._shared.pods,
            quotas=None if quotas is None else list(quotas),
            limit_ranges=None if limit_ranges is None else list(limit_ranges),
            denied=(*(f"{what} in all namespaces" if what == "list pods" else what for what in denied), *fixed.denied),
        )

    async def _volumes(self, demand: Demand) -> list[Json]:
        claims = [await self._api.get("PersistentVolumeClaim", demand.namespace, name) for name in demand.claims]
        names = [name for claim in claims if claim and (name := claim["spec"].get("volumeName"))]
        return [volume for name in names if (volume := await self._api.get("PersistentVolume", None, name))]

    def _mirror(self, kind: str, namespace: str | None, slim: Callable[[Json], Json], **selectors: str) -> Mirror:
        if (kind, namespace) not in self._mirrors:
            self._mirrors[kind, namespace] = Mirror(self._api, kind, namespace, self._on_change, slim=slim, **selectors)
        return self._mirrors[kind, namespace]

    def _on_change(self, item: Json | None, gone: bool) -> None:
        self._shared = None
        self.changed.set()
        self.changed = asyncio.Event()
