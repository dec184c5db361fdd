"""An attempt's way through the gate: its wait, and its admission."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace
from typing import NamedTuple

from tao_airflow.compat import metrics
from tao_airflow.context import Context
from tao_airflow.engine.contact import cluster_fingerprint
from tao_airflow.engine.diagnosis.assessment import queue_timeout
from tao_airflow.engine.opening import left_to_queue
from tao_airflow.engine.planning import Plan
from tao_airflow.engine.queueing.bad_nodes import avoid_blamed_nodes, with_blamed_nodes
from tao_airflow.engine.queueing.queue_entries import (
    entry_of,
    growth_key,
    is_before_gate,
    join,
    leave_gate,
    take_priority,
)
from tao_airflow.engine.queueing.reclaiming import Reclaimer
from tao_airflow.engine.records import record_transition
from tao_airflow.engine.submission import demand_of_attempt
from tao_airflow.scheduling.admission.gate import Standing, forecast, standings
from tao_airflow.scheduling.capacity import verdicts
from tao_airflow.scheduling.capacity.fit import CapacityVerdict
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.line import Claim
from tao_airflow.state.outcome import Outcome
from tao_airflow.state.queue import QueueEntry
from tao_airflow.state.reasons import Reason
from tao_airflow.state.record import timestamp
from tao_airflow.state.sites import Site
from tao_airflow.state.updates import LogFn, StatusUpdate

_LONG_QUEUE = 200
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
    return await forecast(ctx, plan.cluster, *await entry_of(ctx, attempt, demand))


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
    if attempt.wait:
        log(StatusUpdate("waiting", f"PENDING {attempt.wait.reason}: {attempt.wait.message}", attempt.wait.reason))
    while backs_off(attempt, ctx.now()):
        yield Passage(attempt, CapacityVerdict("later", "It is backing off."))
        await asyncio.sleep(min(attempt.admission.not_before - ctx.now(), _BACKOFF_POLL_SECONDS))
        attempt = await ctx.store.attempt(attempt.id)


async def passages(ctx: Context, attempt: Attempt, log: LogFn) -> AsyncGenerator[Passage]:
    """The gate's answers to a job that does not back off, up to the one after which it waits no longer.

    Asking lists every pod of the cluster, unless this process watches them already.
    """
    progress, reclaimer = _Progress(log, ctx.now), Reclaimer(ctx, log)
    while is_before_gate(attempt := await avoid_blamed_nodes(ctx, attempt)):
        entry = await join(ctx, attempt)
        # Only now, since whoever stops a job removes the entry afterwards.
        if not is_before_gate(attempt := await ctx.store.attempt(attempt.id)):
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
    if ctx.settings.autoscaled or attempt.sites or backs_off(attempt, ctx.now()) or not is_before_gate(attempt):
        return False
    attempt, queue = await avoid_blamed_nodes(ctx, attempt), await ctx.store.queue(ctx.now())
    others = queue.on_cluster(attempt.cluster_fingerprint).keys() - {attempt.first_id}
    # Whoever waits for it joins for many jobs in one write, and each gets the place that is due to it.
    if len(others) >= _LONG_QUEUE and attempt.first_id not in queue.entries:
        return True
    return not (await join(ctx, attempt)).admitted_at and bool(others)


def backs_off(attempt: Attempt, now: float) -> bool:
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
    if limit and ctx.now() >= attempt.waited_from + limit:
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
    entry, stored = await entry_of(ctx, attempt, demand)
    entry.grows, entry.has_run, key = True, False, growth_key(attempt)
    while True:
        await ctx.store.update_queue(lambda queue, now: queue.join(key, entry, stored, now), ctx.now)
        async with aclosing(standings(ctx, attempt.cluster, key, entry)) as news:
            async for standing in news:
                if standing.entry.admitted_at:
                    return len(standing.entry.nodes) or 1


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
        metrics.timing("gate.wait", max(entry.admitted_at - attempt.waited_from, 0))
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
