"""Verdicts on one demand, and a wait for room that takes no place in the queue."""

import asyncio
import contextvars
from contextlib import suppress
from functools import partial

from tao_airflow.context import Context
from tao_airflow.errors import Refused
from tao_airflow.retrying import monotonic
from tao_airflow.scheduling.capacity.demand import Demand
from tao_airflow.scheduling.capacity.feed import CapacityFeed, capacity_feed
from tao_airflow.scheduling.capacity.fit import CapacityVerdict, check_fit, has_room_on
from tao_airflow.scheduling.capacity.view import ClusterView
from tao_airflow.state.attempt import ClusterRef
from tao_airflow.state.updates import LogFn, StatusUpdate

_TICK_SECONDS = 0.25
# A verdict stands for at most this long against changes that seem to make no room.
_VERDICT_TTL_SECONDS = 30.0


async def current_verdict(
    ctx: Context, cluster: ClusterRef, demand: Demand, *, with_pods: bool = True
) -> CapacityVerdict:
    with capacity_feed(ctx, cluster) as feed:
        return await _check(ctx, feed, demand, await _view(ctx, feed, demand, with_pods))


async def _view(ctx: Context, feed: CapacityFeed, demand: Demand, with_pods: bool = True) -> ClusterView:
    """Where nodes are added on demand, other pods cannot hold a job back."""
    return await feed.view(demand, with_pods=with_pods and not ctx.settings.autoscaled)


async def _check(ctx: Context, feed: CapacityFeed, demand: Demand, view: ClusterView) -> CapacityVerdict:
    async with feed.fit_lock:
        return await asyncio.to_thread(check_fit, demand, view, autoscaled=ctx.settings.autoscaled)


def refuse_never(capacity: CapacityVerdict) -> CapacityVerdict:
    if capacity.verdict == "never":
        raise Refused(f"The job can never start on this cluster. Capacity: {capacity}")
    return capacity


async def wait_for_capacity(
    ctx: Context, cluster: ClusterRef, demand: Demand, log: LogFn, deadline: float | None = None
) -> CapacityVerdict:
    """The first verdict other than `later`, or `later` at the deadline."""
    logged_reason = ""
    make = partial(_VerdictFeed, ctx, cluster, demand)
    with ctx.shared.use((cluster, repr(demand)), make, _VerdictFeed.close) as verdicts:
        capacity = await verdicts.after(None)
        while capacity.verdict == "later" and not (deadline and ctx.now() >= deadline):
            if capacity.reason != logged_reason:
                logged_reason = capacity.reason
                log(StatusUpdate("capacity", f"Capacity: {capacity}"))
            with suppress(TimeoutError):
                async with asyncio.timeout(deadline and deadline - ctx.now()):
                    capacity = await verdicts.after(capacity)
        return capacity


class _VerdictFeed:
    """Keeps the verdict on one demand up to date, for all the gates that wait with it."""

    def __init__(self, ctx: Context, cluster: ClusterRef, demand: Demand) -> None:
        self._ctx, self._cluster, self._demand = ctx, cluster, demand
        self._latest: CapacityVerdict | Exception | None = None
        self._published, self._changed = asyncio.Event(), asyncio.Event()
        self._changed_nodes: set[str | None] = set()
        # Fresh context variables, since this outlives the trigger that started it.
        self._task = asyncio.create_task(self._run(), context=contextvars.Context())

    def close(self) -> None:
        self._task.cancel()

    async def after(self, known: CapacityVerdict | None) -> CapacityVerdict:
        while self._latest is None or self._latest is known:
            await self._published.wait()
        if isinstance(self._latest, Exception):
            raise self._latest
        return self._latest

    def _publish(self, latest: CapacityVerdict | Exception) -> None:
        self._latest = latest
        self._published.set()
        self._published = asyncio.Event()

    def _on_change(self, node: str | None) -> None:
        self._changed_nodes.add(node)
        self._changed.set()

    async def _run(self) -> None:
        try:
            with capacity_feed(self._ctx, self._cluster) as feed, feed.subscribe(self._on_change):
                expires = 0.0
                while True:
                    view, began = await _view(self._ctx, feed, self._demand), monotonic()
                    nodes, self._changed_nodes = self._changed_nodes, set()
                    self._changed.clear()
                    if is_stale := began >= expires or None in nodes or has_room_on(nodes, self._demand, view):
                        self._publish(await _check(self._ctx, feed, self._demand, view))
                        expires = began + _VERDICT_TTL_SECONDS
                    # However large and busy the cluster, this takes a tenth of the time at most.
                    earliest = began + 10 * (monotonic() - began)
                    with suppress(TimeoutError):
                        async with asyncio.timeout_at(None if is_stale else expires):
                            await self._changed.wait()
                    # On a common tick, so that all demands are checked against one view, whose sums they share.
                    tick = max(earliest, monotonic()) // _TICK_SECONDS + 1
                    await asyncio.sleep(tick * _TICK_SECONDS - monotonic())
        except Exception as error:
            self._publish(error)
