"""Decides for all the jobs that wait on one cluster in this process, from one view and one read of the queue."""

import asyncio
import contextvars
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial

import msgspec

from tao_airflow.context import Context
from tao_airflow.errors import PermanentError
from tao_airflow.retrying import monotonic
from tao_airflow.scheduling.admission.accounts import Books, read_books
from tao_airflow.scheduling.admission.decision import decide
from tao_airflow.scheduling.admission.pools import JudgedDemand, judge_demand
from tao_airflow.scheduling.admission.rounds import ClusterState, round_of
from tao_airflow.scheduling.admission.start_times import likely_starts
from tao_airflow.scheduling.capacity.demand import Demand
from tao_airflow.scheduling.capacity.feed import CapacityFeed, capacity_feed
from tao_airflow.scheduling.capacity.fit import CapacityVerdict
from tao_airflow.scheduling.capacity.view import ClusterView
from tao_airflow.state.fingerprints import is_same_cluster
from tao_airflow.state.line import Claim, line_of
from tao_airflow.state.queue import GateQueue, QueueEntry
from tao_airflow.state.sites import ClusterRef
from tao_airflow.training.outlook import likely_end

_POLL_SECONDS = 1.0  # The store has no watch.
_REST_SECONDS = 0.1
# However large and busy the cluster, rounds take a fifth of the time at most.
_REST_FACTOR = 4
_ROUND_SECONDS = 3.0  # Leases are renewed and timeouts are noticed in a round.
_JUDGED_TTL_SECONDS = _AUDIT_SECONDS = 30.0
_FIRST_ESTIMATE_SECONDS, _ESTIMATE_SECONDS = 2.0, 60.0
_MAX_PACES_READ = 50


@dataclass(frozen=True)
class Standing:
    entry: QueueEntry
    verdict: CapacityVerdict
    position: int | None  # None once it is admitted.
    avoided: list[str]  # The blamed nodes of its cluster.
    claim: Claim | None
    cluster: ClusterState


_Waiters = dict[asyncio.Future[Standing | None], str]  # Each with the key of its entry.


async def standings(ctx: Context, cluster: ClusterRef, key: str, entry: QueueEntry) -> AsyncGenerator[Standing]:
    """Keeps an entry of the queue alive, and tells after each round where it stands. Ends if the entry is gone."""
    shared_as, make = (_Gate, cluster, entry.cluster[0]), partial(_Gate, ctx, cluster, entry.cluster)
    with ExitStack() as stack:
        gate = stack.enter_context(ctx.shared.use(shared_as, make, _Gate.close))
        if not is_same_cluster(gate.fingerprint, entry.cluster):  # Another has taken its address.
            ctx.shared.invalidate(shared_as, gate)
            gate = stack.enter_context(ctx.shared.use(shared_as, make, _Gate.close))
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
    if ctx.settings.teams:
        (await read_books(ctx, queue, audit=True)).enter(queue, ctx.now())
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


async def _estimate_starts(ctx: Context, queue: GateQueue, state: ClusterState) -> dict[str, float]:
    if not (this := await asyncio.to_thread(round_of, queue, state, ctx.now())):
        return {}
    jobs = {job["id"]: job for pod in state.view.pods or () if (job := pod["job"]) and job["store"] == state.store}
    ends = {}
    for job_id in jobs if len(jobs) <= _MAX_PACES_READ else ():
        with suppress(PermanentError):
            since = (await ctx.store.attempt(job_id)).submitted_at or 0
            if (end := likely_end(await ctx.store.progress(job_id), since)) and end > ctx.now():
                ends[f"job {job_id}"] = end
    return await asyncio.to_thread(likely_starts, this, ends, ctx.now())


class _Every:
    def __init__(self, seconds: float, first_after: float = 0.0) -> None:
        self._seconds, self._due_at = seconds, monotonic() + first_after

    def is_due(self) -> bool:
        """True once in each period."""
        if is_due := monotonic() >= self._due_at:
            self._due_at = monotonic() + self._seconds
        return is_due


class _Gate:
    def __init__(self, ctx: Context, cluster: ClusterRef, fingerprint: list[str]) -> None:
        self.own: Counter[str] = Counter()
        self._ctx, self._cluster, self.fingerprint = ctx, cluster, fingerprint
        self._changed = asyncio.Event()
        self._judged: dict[str, JudgedDemand] = {}
        self._avoided: list[str] = []
        self._judging, self._reading_blames = _Every(_JUDGED_TTL_SECONDS), _Every(_POLL_SECONDS)
        self._auditing, self._estimating = _Every(_AUDIT_SECONDS), _Every(_ESTIMATE_SECONDS, _FIRST_ESTIMATE_SECONDS)
        self._starts: dict[str, float] = {}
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
        if self._judging.is_due():
            self._judged = {}
        books = await read_books(self._ctx, queue, audit=self._auditing.is_due()) if self._ctx.settings.teams else None
        while True:
            state = await _look(self._ctx, feed, queue, self.fingerprint, self._judged)
            if self._estimating.is_due():
                self._starts = await _estimate_starts(self._ctx, queue, state)
            began, asked = monotonic(), dict(self._waiters)
            queue, is_decided = await self._decide(state, books)
            if is_decided:
                self._publish(queue, state, asked, await self._avoided_nodes())
                return queue, monotonic() - began

    async def _decide(self, state: ClusterState, books: Books | None) -> tuple[GateQueue, bool]:
        """The saved queue, and False if it has gained a demand that `state` has not judged."""
        own, is_decided = set(self.own), False

        def change(queue: GateQueue, now: float) -> None:
            nonlocal is_decided
            if books:
                books.enter(queue, now)
            is_decided = decide(queue, own, state, now)
            for key in own & queue.entries.keys():
                queue.entries[key].expect_start(self._starts.get(key), now)
            queue.renew(own, now)

        return await self._ctx.store.update_queue(change, self._ctx.now), is_decided

    async def _avoided_nodes(self) -> list[str]:
        if self._reading_blames.is_due():
            self._avoided = (await self._ctx.store.blames(self._ctx.now())).avoided(self.fingerprint)
        return self._avoided

    def _publish(self, queue: GateQueue, state: ClusterState, asked: _Waiters, avoided: list[str]) -> None:
        """Whoever came during the round may have joined the queue too late for it, and waits for the next."""
        entries = queue.on_cluster(self.fingerprint)
        claims = line_of(queue, entries, self._ctx.now())
        positions = {key: place for place, key in enumerate(claims, 1) if not entries[key].grows}
        self._told = entries.keys() & asked.values()
        for waiter, key in asked.items():
            standing = None
            if entry := entries.get(key):
                standing = Standing(entry, state.verdict_on(entry), positions.get(key), avoided, claims.get(key), state)
            if not waiter.done():
                waiter.set_result(standing)
            del self._waiters[waiter]
