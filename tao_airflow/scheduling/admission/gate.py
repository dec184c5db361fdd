"""Decides for all the jobs that wait on one cluster in this process, from one view and one read of the queue."""

import asyncio
import contextvars
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import msgspec

from tao_airflow.context import Context
from tao_airflow.retrying import monotonic
from tao_airflow.scheduling.admission.decision import ClusterState, decide
from tao_airflow.scheduling.admission.pools import JudgedDemand, judge_demand
from tao_airflow.scheduling.capacity.demand import Demand
from tao_airflow.scheduling.capacity.feed import CapacityFeed, capacity_feed
from tao_airflow.scheduling.capacity.fit import CapacityVerdict
from tao_airflow.scheduling.capacity.view import ClusterView
from tao_airflow.state.attempt import ClusterRef
from tao_airflow.state.queue import GateQueue, QueueEntry

_POLL_SECONDS = 1.0  # The store has no watch.
_REST_SECONDS = 0.1
# However large and busy the cluster, rounds take a fifth of the time at most.
_REST_FACTOR = 4
_ROUND_SECONDS = 3.0  # Leases are renewed and timeouts are noticed in a round.
_JUDGED_TTL_SECONDS = 30.0


@dataclass(frozen=True)
class Standing:
    entry: QueueEntry
    verdict: CapacityVerdict
    position: int | None  # None once it is admitted.
    avoided: list[str]  # The blamed nodes of its cluster.


_Waiters = dict[asyncio.Future[Standing | None], str]  # Each with the key of its entry.


async def standings(ctx: Context, cluster: ClusterRef, key: str, entry: QueueEntry) -> AsyncGenerator[Standing]:
    """Keeps an entry of the queue alive, and tells after each round where it stands. Ends if the entry is gone."""
    shared_as = _Gate, cluster, entry.cluster[0]
    with ctx.shared.use(shared_as, partial(_Gate, ctx, cluster, entry.cluster), _Gate.close) as gate:
        gate.own[key] += 1
        try:
            while standing := await gate.next_standing(key):
                yield standing
        except Exception:
            ctx.shared.invalidate(shared_as, gate)
            raise
        finally:
            gate.own[key] -= 1
            if not gate.own[key]:
                del gate.own[key]


async def forecast(ctx: Context, cluster: ClusterRef, entry: QueueEntry, demand: dict[str, object]) -> CapacityVerdict:
    """What the gate would say if the job came now. It writes nothing."""
    queue = await ctx.store.queue(ctx.now())
    queue.join(entry.job_id, entry, demand, ctx.now())
    with capacity_feed(ctx, cluster) as feed:
        state = await _look(ctx, feed, queue, entry.cluster, {})
    await asyncio.to_thread(decide, queue, [entry.job_id], state, ctx.now())
    return state.verdict_on(queue.entries[entry.job_id])


async def _look(
    ctx: Context, feed: CapacityFeed, queue: GateQueue, fingerprint: list[str], known: dict[str, JudgedDemand]
) -> ClusterState:
    autoscaled, demands = ctx.settings.autoscaled, {}
    queue.drop_damaged(fingerprint)
    for key in {entry.demand for entry in queue.on_cluster(fingerprint).values()}:
        if key not in known:
            demand = msgspec.convert(queue.demands[key], Demand)
            view = await feed.view(demand, with_pods=not autoscaled)
            known[key] = await asyncio.to_thread(judge_demand, demand, view, autoscaled=autoscaled)
        demands[key] = known[key]
    any_demand = next((each.demand for each in demands.values()), None)
    view = await feed.view(any_demand, with_pods=not autoscaled) if any_demand else ClusterView()
    return ClusterState(fingerprint, view, demands, await ctx.store.identity())


class _Gate:
    def __init__(self, ctx: Context, cluster: ClusterRef, fingerprint: list[str]) -> None:
        self.own: Counter[str] = Counter()
        self._ctx, self._cluster, self._fingerprint = ctx, cluster, fingerprint
        self._changed = asyncio.Event()
        self._judged: dict[str, JudgedDemand] = {}
        self._judged_at = monotonic()
        self._avoided: list[str] = []
        self._avoided_at = -_POLL_SECONDS
        self._told: set[str] = set()  # Those that have had their first answer.
        self._waiters: _Waiters = {}
        self._error: Exception | None = None
        # Fresh context variables, since this outlives the trigger that started it.
        self._task = asyncio.create_task(self._run(), context=contextvars.Context())

    def close(self) -> None:
        self._task.cancel()

    async def next_standing(self, key: str) -> Standing | None:
        """From a round that begins after this call."""
        if self._error:
            raise self._error
        waiter: asyncio.Future[Standing | None] = asyncio.get_running_loop().create_future()
        self._waiters[waiter] = key
        if key not in self._told:
            self._changed.set()
        return await waiter

    def _on_change(self, is_passing_pod: bool) -> None:
        if not is_passing_pod:
            self._judged = {}
        self._changed.set()

    async def _run(self) -> None:
        try:
            with capacity_feed(self._ctx, self._cluster) as feed, feed.subscribe(self._on_change):
                decided, next_round = None, 0.0
                while True:
                    is_due = self._changed.is_set() or monotonic() >= next_round
                    self._changed.clear()
                    queue, rest = await self._ctx.store.queue(self._ctx.now()), _REST_SECONDS
                    if is_due or queue != decided:
                        decided, seconds = await self._round(feed, queue)
                        next_round, rest = monotonic() + _ROUND_SECONDS, max(rest, _REST_FACTOR * seconds)
                    await asyncio.sleep(min(rest, _POLL_SECONDS))
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self._changed.wait(), _POLL_SECONDS - _REST_SECONDS)
        except Exception as error:
            self._error = error
            for waiter in (waiter for waiter in self._waiters if not waiter.done()):
                waiter.set_exception(error)

    async def _round(self, feed: CapacityFeed, queue: GateQueue) -> tuple[GateQueue, float]:
        """The queue as it was left, and the seconds that deciding took."""
        if monotonic() - self._judged_at > _JUDGED_TTL_SECONDS:
            self._judged, self._judged_at = {}, monotonic()
        while True:
            state = await _look(self._ctx, feed, queue, self._fingerprint, self._judged)
            began, own, is_decided = monotonic(), set(self.own), []
            asked = dict(self._waiters)

            def change(queue: GateQueue, now: float) -> None:
                is_decided.append(decide(queue, own, state, now))  # noqa: B023
                queue.renew(own, now)  # noqa: B023

            queue = await self._ctx.store.update_queue(change, self._ctx.now)
            if is_decided[-1]:
                self._publish(queue, state, asked, await self._avoided_nodes())
                return queue, monotonic() - began

    async def _avoided_nodes(self) -> list[str]:
        if monotonic() >= self._avoided_at + _POLL_SECONDS:
            blames = await self._ctx.store.blames(self._ctx.now())
            self._avoided, self._avoided_at = blames.avoided(self._fingerprint), monotonic()
        return self._avoided

    def _publish(self, queue: GateQueue, state: ClusterState, asked: _Waiters, avoided: list[str]) -> None:
        """Whoever came during the round may have joined the queue too late for it, and waits for the next."""
        waiting, entries = queue.waiting(), queue.on_cluster(self._fingerprint)
        self._told = entries.keys() & asked.values()
        for waiter, key in asked.items():
            standing = None
            if entry := entries.get(key):
                position, _ = waiting.get(entry.job_id, (None, None))
                standing = Standing(entry, state.verdict_on(entry), position, avoided)
            if not waiter.done():
                waiter.set_result(standing)
            del self._waiters[waiter]
