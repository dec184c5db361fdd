"""What the capacity gate looks at, from watches shared by every gate that waits on a cluster."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import TypeVar

from tao_airflow.context import Context
from tao_airflow.job.documents.nested import Json
from tao_airflow.kube.api import Api, plural
from tao_airflow.kube.client import ApiError
from tao_airflow.kube.informer import Informer
from tao_airflow.retrying import monotonic
from tao_airflow.scheduling.capacity.demand import Demand
from tao_airflow.scheduling.capacity.device_feed import DeviceFeed
from tao_airflow.scheduling.capacity.view import ClusterView, slim_node, slim_pod
from tao_airflow.state.sites import ClusterRef

T = TypeVar("T")
_UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"
_UNWATCHED_TTL_SECONDS = 30.0
_LINGER_SECONDS = 60.0  # Tasks that come one after the other must not each list every pod.
# Called on every change, with whether it is only about a pod of those that come and go.
Listener = Callable[[bool], None]


def capacity_feed(ctx: Context, cluster: ClusterRef) -> "AbstractContextManager[CapacityFeed]":
    linger = _LINGER_SECONDS if ctx.shared_watches else 0
    return ctx.shared.use(cluster, partial(CapacityFeed, ctx.clusters[cluster]), CapacityFeed.close, linger)


class CapacityFeed:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._informers: dict[tuple[str, str | None], Informer] = {}
        self._shared: dict[bool, ClusterView] = {}
        self._listeners: set[Listener] = set()
        self._unwatched: dict[Hashable, tuple[float, ClusterView]] = {}
        self._devices = DeviceFeed(api, self._informer)
        self._reading = asyncio.Lock()
        self.fit_lock = asyncio.Lock()  # Judging takes a thread, and many at once would starve the event loop.

    def close(self) -> None:
        for informer in self._informers.values():
            informer.close()

    @contextmanager
    def subscribe(self, listener: Listener) -> Iterator[None]:
        self._listeners.add(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)

    async def _unwatched_part(self, demand: Demand) -> ClusterView:
        """A job's volumes and classes, which seldom change."""
        key = demand.namespace, tuple(demand.claims), demand.runtime_class, bool(demand.priority_class)
        async with self._reading:
            if key not in self._unwatched or self._unwatched[key][0] < monotonic():
                self._unwatched[key] = monotonic() + _UNWATCHED_TTL_SECONDS, await self._read_unwatched(demand)
            return self._unwatched[key][1]

    async def _read_unwatched(self, demand: Demand) -> ClusterView:
        denied: list[str] = []

        async def read(what: str, reply: Awaitable[T]) -> T | None:
            try:
                return await reply
            except ApiError:
                denied.append(what)
                return None

        view = ClusterView(volumes=await read("get persistentvolumes", self._volumes(demand)))
        if demand.runtime_class:
            runtime_class = self._api.get("RuntimeClass", None, demand.runtime_class)
            view.runtime_class = await read("get runtimeclasses", runtime_class)
        if demand.priority_class:
            view.priority_classes = await read("list priorityclasses", self._api.items("PriorityClass", None))
        return replace(view, denied=tuple(denied))

    async def view(self, demand: Demand, *, with_pods: bool = True) -> ClusterView:
        """On a large cluster, listing the pods is nearly all of the work."""
        informers = [
            self._informer("Node", None, slim_node),
            *([self._informer("Pod", None, slim_pod, fieldSelector=_UNFINISHED)] if with_pods else []),
            self._informer("ResourceQuota", demand.namespace, dict),
            self._informer("LimitRange", demand.namespace, dict),
        ]
        fixed = await self._unwatched_part(demand)
        for informer in informers:
            await informer.ready.wait()
            if informer.error:
                raise informer.error
        listed = {each.kind: each.items.values() for each in informers if not each.denied}

        def current() -> ClusterView:
            if with_pods not in self._shared:
                self._shared[with_pods] = ClusterView(listed.get("Node"), listed.get("Pod"))
            return replace(self._shared[with_pods], volumes=fixed.volumes, runtime_class=fixed.runtime_class)

        shared, devices = await self._devices.added_to(current, demand)
        quotas, limit_ranges = listed.get("ResourceQuota"), listed.get("LimitRange")
        denied = [f"list {plural(each.kind)}" for each in informers if each.denied]
        return replace(
            shared,
            devices=devices,
            volumes=fixed.volumes,
            runtime_class=fixed.runtime_class,
            priority_classes=fixed.priority_classes,
            quotas=None if quotas is None else list(quotas),
            limit_ranges=None if limit_ranges is None else list(limit_ranges),
            denied=(*(f"{what} in all namespaces" if what == "list pods" else what for what in denied), *fixed.denied),
        )

    async def _volumes(self, demand: Demand) -> list[Json]:
        claims = [await self._api.get("PersistentVolumeClaim", demand.namespace, name) for name in demand.claims]
        names = [name for claim in claims if claim and (name := claim["spec"].get("volumeName"))]
        return [volume for name in names if (volume := await self._api.get("PersistentVolume", None, name))]

    def _informer(
        self, kind: str, namespace: str | None, transform: Callable[[Json], Json], **selectors: str
    ) -> Informer:
        if (kind, namespace) not in self._informers:
            self._informers[kind, namespace] = Informer(
                self._api, kind, namespace, self._on_change, transform=transform, **selectors
            )
        return self._informers[kind, namespace]

    def _on_change(self, item: Json | None, gone: bool) -> None:
        self._shared.clear()
        is_passing_pod = item is not None and item.get("resident") is False
        self._devices.on_change(is_passing_pod)
        for listener in self._listeners:
            listener(is_passing_pod)
