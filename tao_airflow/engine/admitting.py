"""An attempt's way through the gate: its place in the queue, its wait, and its reservation."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import asdict, replace
from typing import NamedTuple

from tao_airflow.compat import metrics
from tao_airflow.context import Context
from tao_airflow.engine.bad_nodes import avoid_blamed_nodes, with_blamed_nodes
from tao_airflow.engine.diagnosis.assessment import queue_timeout
from tao_airflow.engine.opening import cluster_fingerprint, left_to_queue
from tao_airflow.engine.planning import Plan
from tao_airflow.engine.reclaiming import Reclaimer
from tao_airflow.engine.records import record_transition
from tao_airflow.engine.submission import demand_of_attempt
from tao_airflow.errors import TaoError
from tao_airflow.job.documents.nested import Json
from tao_airflow.scheduling.admission.gate import Standing, forecast, standings
from tao_airflow.scheduling.capacity import verdicts
from tao_airflow.scheduling.capacity.demand import Demand
from tao_airflow.scheduling.capacity.fit import CapacityVerdict
from tao_airflow.state.attempt import Attempt, Role, Site
from tao_airflow.state.lease import LEASE_SECONDS
from tao_airflow.state.line import Claim
from tao_airflow.state.outcome import Outcome
from tao_airflow.state.queue import GateQueue, QueueEntry, demand_key
from tao_airflow.state.reasons import Reason
from tao_airflow.state.record import timestamp
from tao_airflow.state.stored_job import job_of
from tao_airflow.state.updates import LogFn, StatusUpdate

_MAX_RESERVATION_SECONDS = 960.0
_PLACING_SECONDS = 5.0
_LONG_QUEUE = 200
_PODS_APPEAR_SECONDS = 15.0
_POSITION_LOG_SECONDS = 30.0
_BACKOFF_POLL_SECONDS = 5.0  # For a stop.


class Passage(NamedTuple):
    """`verdict` is None if the gate was not asked. `timed_out` is for the caller to end the job with."""

    attempt: Attempt
    verdict: CapacityVerdict | None = None
    timed_out: Outcome | None = None

    @property
    def must_wait(self) -> bool:
        return bool(self.verdict and self.verdict.verdict == "later" and not self.timed_out)


def uses_gate(attempt: Attempt) -> bool:
    """Kueue and Volcano keep their own order."""
    return attempt.role == Role.JOB and (attempt.is_unplaced or not attempt.job.get("queue"))


async def capacity_of(ctx: Context, plan: Plan) -> CapacityVerdict:
    """What a job that came now would be told."""
    if plan.sites:
        return await _best_capacity(ctx, plan)
    demand = plan.demand(ctx.settings)
    if plan.job.queue:
        return left_to_queue(plan.job, await verdicts.current_verdict(ctx, plan.cluster, demand))
    attempt = plan.first_attempt("forecast", requested_at=ctx.now())
    attempt.cluster_fingerprint = await cluster_fingerprint(ctx, plan.cluster, plan.namespace)
    attempt = await with_blamed_nodes(ctx, attempt, await ctx.store.blames(ctx.now()))
    if attempt.avoidance.blamed_nodes:
        demand = await demand_of_attempt(ctx, attempt)
    return await forecast(ctx, plan.cluster, *await _entry_of(ctx, attempt, demand))


async def _best_capacity(ctx: Context, plan: Plan) -> CapacityVerdict:
    async def at(site: Site) -> CapacityVerdict:
        if site.note:
            return CapacityVerdict("never" if site.is_refused else "later", site.note)
        return await capacity_of(ctx, plan.at(site))

    found = await asyncio.gather(*map(at, plan.sites))
    best = min(found, key=lambda each: {"later": 1, "never": 2}.get(each.verdict, 0))
    reasons = (f"{site.name}: {each.reason}" for site, each in zip(plan.sites, found, strict=True))
    return replace(best, reason=" ".join(reasons))


async def backing_off(ctx: Context, attempt: Attempt, log: LogFn) -> AsyncGenerator[Passage]:
    if attempt.wait and _backs_off(attempt, ctx.now()):
        log(StatusUpdate("waiting", f"PENDING {attempt.wait.reason}: {attempt.wait.message}", attempt.wait.reason))
    while _backs_off(attempt, ctx.now()):
        yield Passage(attempt, CapacityVerdict("later", "It is backing off."))
        await asyncio.sleep(min(attempt.admission.not_before - ctx.now(), _BACKOFF_POLL_SECONDS))
        attempt = await ctx.store.attempt(attempt.id)


async def passages(ctx: Context, attempt: Attempt, log: LogFn) -> AsyncGenerator[Passage]:
    """The gate's answers to a job, up to the one after which it waits no longer.

    Asking lists every pod of the cluster, unless this process watches them already.
    """
    progress, reclaimer = _Progress(log, ctx.now), Reclaimer(ctx, log)
    if _backs_off(attempt, ctx.now()):
        async with aclosing(backing_off(ctx, attempt, log)) as waits:
            async for passage in waits:
                yield passage
        attempt = await ctx.store.attempt(attempt.id)
    while _is_before_gate(attempt := await avoid_blamed_nodes(ctx, attempt)):
        entry = await join(ctx, attempt)
        # Only now, since whoever stops a job removes the entry afterwards.
        if not _is_before_gate(attempt := await ctx.store.attempt(attempt.id)):
            await leave_gate(ctx, attempt)
            break
        if entry.priority != (attempt.job.get("priority") or 0):  # It was changed since the attempt was last read.
            await take_priority(ctx, attempt)
        if entry.admitted_at:
            yield await _admit(ctx, attempt, entry, CapacityVerdict("now", entry.reason), log)
            return
        async with aclosing(standings(ctx, attempt.cluster, attempt.first_id, entry)) as news:
            async for standing in news:
                # It joins again if its entry has expired, other nodes are blamed, or the job was stopped.
                if (
                    standing.entry.job_id != attempt.id
                    or attempt.outcome
                    or await _avoids_others(ctx, attempt, standing)
                ):
                    break
                passage = await _passage_at(ctx, attempt, standing, progress)
                if passage.must_wait and standing.claim == Claim.GUARANTEE:
                    await reclaimer.reclaim(attempt, standing.cluster, attempt.first_id)
                yield passage
                if not passage.must_wait:
                    return
                attempt = passage.attempt
    yield Passage(attempt)


async def queue_behind_others(ctx: Context, attempt: Attempt) -> bool:
    """Takes the job's place without asking the gate. Returns whether that leaves it waiting among others."""
    if ctx.settings.autoscaled or attempt.sites or _backs_off(attempt, ctx.now()) or not _is_before_gate(attempt):
        return False
    attempt, queue = await avoid_blamed_nodes(ctx, attempt), await ctx.store.queue(ctx.now())
    others = queue.on_cluster(attempt.cluster_fingerprint).keys() - {attempt.first_id}
    # Whoever waits for it joins for many jobs in one write, and each gets the place that is due to it.
    if len(others) >= _LONG_QUEUE and attempt.first_id not in queue.entries:
        return True
    return not (await join(ctx, attempt)).admitted_at and bool(others)


def _is_before_gate(attempt: Attempt) -> bool:
    return uses_gate(attempt) and not attempt.job_uid and not attempt.outcome


def _backs_off(attempt: Attempt, now: float) -> bool:
    return now < attempt.admission.not_before and not attempt.job_uid and not attempt.outcome


async def _passage_at(ctx: Context, attempt: Attempt, standing: Standing, progress: "_Progress") -> Passage:
    verdict, limit, avoidance = standing.verdict, attempt.job_field("queue_timeout"), attempt.avoidance
    if standing.entry.admitted_at:
        return await _admit(ctx, attempt, standing.entry, verdict, progress.log)
    if verdict.verdict == "never":
        if attempt.number == 1:
            verdicts.refuse_never(verdict)
        await leave_gate(ctx, attempt)  # A retry's nodes may be on their way back, and get start_timeout.
        return Passage(attempt)
    if limit and ctx.now() >= (attempt.waiting_since or attempt.requested_at) + limit:
        return Passage(attempt, verdict, queue_timeout(limit, verdict.reason))
    if not attempt.is_at_gate:
        attempt = await note_wait(ctx, attempt, verdict.reason)
    progress.tell(standing, avoidance.note)
    return Passage(attempt, verdict)


async def _avoids_others(ctx: Context, attempt: Attempt, standing: Standing) -> bool:
    """The node that has just come free may be the one on which a job has just failed."""
    avoidance = attempt.avoidance
    fits_only_there = (
        standing.verdict.verdict == "never" and bool(avoidance.blamed_nodes) and avoidance.must_avoid_blamed
    )
    if not (standing.entry.admitted_at or fits_only_there or standing.avoided != avoidance.blamed_nodes):
        return False
    return (await avoid_blamed_nodes(ctx, attempt, recheck=fits_only_there)).avoidance != avoidance


async def wait_to_resume(ctx: Context, attempt: Attempt, log: LogFn) -> Standing:
    """For a Job that has given its GPUs back."""
    progress = _Progress(log, ctx.now)
    while True:
        entry = await join(ctx, attempt)
        async with aclosing(standings(ctx, attempt.cluster, attempt.first_id, entry)) as news:
            async for standing in news:
                if standing.entry.admitted_at:
                    return standing
                progress.tell(standing)


async def wait_to_grow(ctx: Context, attempt: Attempt, nodes: list[str]) -> int:
    """For an elastic job that runs on `nodes`. Returns how many more pods it may have."""
    demand = (await demand_of_attempt(ctx, attempt)).beside(nodes)
    entry, stored = await _entry_of(ctx, attempt, demand)
    entry.grows, entry.has_run, key = True, False, _growth_key(attempt)
    while True:
        await ctx.store.update_queue(lambda queue, now: queue.join(key, entry, stored, now), ctx.now)
        async with aclosing(standings(ctx, attempt.cluster, key, entry)) as news:
            async for standing in news:
                if standing.entry.admitted_at:
                    return len(standing.entry.nodes) or 1


async def take_priority(ctx: Context, attempt: Attempt) -> None:
    priority = attempt.job.get("priority") or 0
    await ctx.store.update_queue(lambda queue, _: queue.prioritize(attempt.queue_keys, priority), ctx.now)


async def note_size(ctx: Context, attempt: Attempt, pods: int) -> None:
    if ctx.settings.teams:
        await _change(ctx, lambda queue, now: queue.resize(attempt.id, pods * attempt.gpus_per_pod, now))


async def release_gpus(ctx: Context, attempt: Attempt) -> None:
    """Once its hours are in the ledger. Should this fail, a gate's next audit does it."""
    if ctx.settings.teams and attempt.role == Role.JOB and attempt.job_uid:
        await _change(ctx, lambda queue, _: queue.holdings.pop(attempt.id, None))


async def end_growth(ctx: Context, attempt: Attempt) -> None:
    await _change(ctx, lambda queue, _: queue.leave(_growth_key(attempt), attempt.id))


def _growth_key(attempt: Attempt) -> str:
    return f"{attempt.first_id}/more"


async def keep_place_for_retry(ctx: Context, attempt: Attempt) -> None:
    """Its GPUs come free before its retry can ask for them, and would go to a later job."""
    entry, demand = await _entry_of(ctx, attempt, await demand_of_attempt(ctx, attempt))
    entry.reason = "Its pods are ending, and it keeps its place until the cause is known."
    entry.kept_seconds = attempt.job_field("grace_period")

    def keep(queue: GateQueue, now: float) -> None:
        if queue.entries.get(attempt.first_id, entry).job_id == attempt.id:  # Else its retry is there already.
            queue.join(attempt.first_id, entry, demand, now)

    await _change(ctx, keep)


async def renew_reservation(ctx: Context, attempt: Attempt) -> None:
    if _is_before_gate(attempt):
        await _change(ctx, lambda queue, now: queue.renew([attempt.first_id], now))


@asynccontextmanager
async def keeping_reservation(ctx: Context, attempt: Attempt) -> AsyncIterator[None]:
    async def renew() -> None:
        while True:
            await asyncio.sleep(LEASE_SECONDS / 3)
            await renew_reservation(ctx, attempt)

    renewing = asyncio.create_task(renew())
    try:
        yield
    finally:
        renewing.cancel()


async def mark_submitted(ctx: Context, attempt: Attempt) -> None:
    if uses_gate(attempt):
        seconds = _PODS_APPEAR_SECONDS + attempt.job_field("num_nodes") / 10
        await _change(ctx, lambda queue, now: queue.mark_submitted(attempt.first_id, now, now + seconds))


async def leave_gate(ctx: Context, attempt: Attempt) -> None:
    """The reservation of a Job that still runs is left to expire."""
    if attempt.sites and not attempt.job_uid:
        await leave_place(ctx, attempt, *attempt.queue_keys[1:])
    with suppress(TaoError):
        entry = (await ctx.store.within(0).queue(ctx.now())).entries.get(attempt.first_id)
        if entry and entry.job_id in (attempt.id, attempt.retry_of) and (attempt.outcome or not entry.submitted):
            await _change(ctx, lambda queue, _: queue.leave(attempt.first_id, entry.job_id))


async def leave_place(ctx: Context, attempt: Attempt, *keys: str) -> None:
    def leave(queue: GateQueue, _: float) -> None:
        for key in keys:
            queue.leave(key, attempt.id)

    await _change(ctx, leave)


async def keep_only_own_place(ctx: Context, attempt: Attempt) -> None:
    """For a job that has waited on several clusters. Its entry on the one that it got becomes an ordinary one."""

    def settle(queue: GateQueue, _: float) -> None:
        key = attempt.key_at(attempt.cluster.conn_id)
        if _is_before_gate(attempt) and key in queue.entries and queue.entries[key].job_id == attempt.id:
            queue.move(key, attempt.first_id)
        for key in attempt.queue_keys[1:]:
            queue.leave(key, attempt.id)

    await ctx.store.update_queue(settle, ctx.now)


async def _change(ctx: Context, change: Callable[[GateQueue, float], object]) -> None:
    """For a change that only saves others some waiting, and is not worth holding up a job."""
    with suppress(TaoError):
        await ctx.store.within(_PLACING_SECONDS).update_queue(change, ctx.now)


async def join(ctx: Context, attempt: Attempt, key: str = "") -> QueueEntry:
    """`key` is for a job that waits on several clusters."""
    # A demand takes milliseconds of CPU. Behind thousands of them the gate could not renew its places in time.
    with ctx.shared.use((join, attempt.cluster), lambda: asyncio.Semaphore(2), lambda _: None) as turn:
        async with turn:
            entry, demand = await _entry_of(ctx, attempt, await demand_of_attempt(ctx, attempt))

    def enter(queue: GateQueue, now: float) -> None:
        kept = queue.entries.get(attempt.first_id)
        if key and kept and kept.job_id == attempt.retry_of and kept.cluster == entry.cluster:
            queue.leave(attempt.first_id, kept.job_id)  # That was kept for this one.
        queue.join(key or attempt.first_id, entry, demand, now)

    return (await ctx.store.update_queue(enter, ctx.now)).entries[key or attempt.first_id]


async def _entry_of(ctx: Context, attempt: Attempt, demand: Demand) -> tuple[QueueEntry, Json]:
    job, stored = job_of(attempt), asdict(demand)
    is_bounded = job.run_timeout and not (job.needs_nccl_probe and attempt.preparation.nccl_env is None)
    entry = QueueEntry(
        job_id=attempt.id,
        cluster=attempt.cluster_fingerprint or await cluster_fingerprint(ctx, attempt.cluster, attempt.namespace),
        demand=demand_key(stored),
        since=attempt.first_requested_at or attempt.requested_at,
        priority=job.priority or 0,
        owner=attempt.user,
        team=attempt.team,
        gpus=demand.pods * demand.gpus_per_pod,
        has_run=bool(attempt.number > 1 or attempt.job_uid),
        max_seconds=(job.run_timeout or 0) + job.grace_period + _PLACING_SECONDS if is_bounded else None,
        # Where no worker is free in time, the job would otherwise be admitted again and again.
        reservation_seconds=min(LEASE_SECONDS * 2 ** min(_admissions(attempt), 10), _MAX_RESERVATION_SECONDS),
    )
    return entry, stored


def _admissions(attempt: Attempt) -> int:
    return attempt.admission.lapsed_reservations + (attempt.admission.at is not None)


async def note_wait(ctx: Context, attempt: Attempt, reason: str) -> Attempt:
    attempt = await ctx.store.update_attempt(attempt.id, Attempt.wait_at_gate, reason, ctx.now())
    if attempt.is_at_gate:
        metrics.count("attempts.waiting", reason=str(Reason.CAPACITY_GATE))
        await record_transition(ctx, attempt, "PENDING", f"{Reason.CAPACITY_GATE}: {reason}")
    return attempt


async def _admit(ctx: Context, attempt: Attempt, entry: QueueEntry, verdict: CapacityVerdict, log: LogFn) -> Passage:
    assert entry.admitted_at
    if entry.is_guess:
        verdict = replace(verdict, verdict="unknown")
    if attempt.admission.at != entry.admitted_at:
        log(StatusUpdate("capacity", f"Capacity: {verdict}"))
        has_waited = attempt.is_at_gate
        metrics.timing("gate.wait", max(entry.admitted_at - (attempt.waiting_since or attempt.requested_at), 0))
        attempt = await ctx.store.update_attempt(attempt.id, Attempt.admit, entry.nodes, entry.admitted_at)
        if has_waited and not attempt.outcome and not attempt.job_uid:
            await record_transition(ctx, attempt, "PENDING", f"Admitted. {entry.reason}")
    return Passage(attempt, verdict)


class _Progress:
    """Logs each new reason at once, and a new position only now and then: in a long queue that changes all the time."""

    def __init__(self, log: LogFn, now: Callable[[], float]) -> None:
        self.log, self._now = log, now
        self._reason, self._at = "", 0.0
        self._position: int | None = None

    def tell(self, standing: Standing, note: str = "") -> None:
        reason, position = standing.verdict.reason + note, standing.position
        has_moved = position != self._position and self._now() >= self._at + _POSITION_LOG_SECONDS
        if reason != self._reason or has_moved:
            self._reason, self._position, self._at = reason, position, self._now()
            start = standing.entry.likely_start
            outlook = f"Position {position} in the queue{f', likely to start by {timestamp(start)}' if start else ''}."
            verdict = replace(standing.verdict, reason=f"{reason} {outlook}")
            self.log(StatusUpdate("capacity", f"Capacity: {verdict}", Reason.CAPACITY_GATE))
