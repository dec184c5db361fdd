"""An attempt's entry in the queue, from its first place to the release of its GPUs."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict

from tao_airflow.context import Context
from tao_airflow.engine.contact import cluster_fingerprint
from tao_airflow.engine.submission import demand_of_attempt
from tao_airflow.errors import TaoError
from tao_airflow.job.documents.nested import Json
from tao_airflow.scheduling.capacity.demand import Demand
from tao_airflow.state.attempt import Attempt, Role
from tao_airflow.state.lease import LEASE_SECONDS
from tao_airflow.state.queue import GateQueue, QueueEntry, demand_key
from tao_airflow.state.stored_job import job_of

_MAX_RESERVATION_SECONDS = 960.0
_PLACING_SECONDS = 5.0
_PODS_APPEAR_SECONDS = 15.0


def uses_gate(attempt: Attempt) -> bool:
    """Kueue and Volcano keep their own order."""
    return attempt.role == Role.JOB and (attempt.is_unplaced or not attempt.job.get("queue"))


def is_before_gate(attempt: Attempt) -> bool:
    return uses_gate(attempt) and not attempt.job_uid and not attempt.outcome


async def join(ctx: Context, attempt: Attempt, key: str = "") -> QueueEntry:
    """`key` is for a job that waits on several clusters."""
    # A demand takes milliseconds of CPU. Behind thousands of them the gate could not renew its places in time.
    with ctx.shared.use((join, attempt.cluster), lambda: asyncio.Semaphore(2), lambda _: None) as turn:
        async with turn:
            entry, demand = await entry_of(ctx, attempt, await demand_of_attempt(ctx, attempt))

    def enter(queue: GateQueue, now: float) -> None:
        kept = queue.entries.get(attempt.first_id)
        if key and kept and kept.job_id == attempt.retry_of and kept.cluster == entry.cluster:
            queue.leave(attempt.first_id, kept.job_id)  # That was kept for this one.
        queue.join(key or attempt.first_id, entry, demand, now)

    return (await ctx.store.update_queue(enter, ctx.now)).entries[key or attempt.first_id]


async def entry_of(ctx: Context, attempt: Attempt, demand: Demand) -> tuple[QueueEntry, Json]:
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
    await _change(ctx, lambda queue, _: queue.leave(growth_key(attempt), attempt.id))


def growth_key(attempt: Attempt) -> str:
    return f"{attempt.first_id}/more"


async def keep_place_for_retry(ctx: Context, attempt: Attempt) -> None:
    """Its GPUs come free before its retry can ask for them, and would go to a later job."""
    entry, demand = await entry_of(ctx, attempt, await demand_of_attempt(ctx, attempt))
    entry.reason = "Its pods are ending, and it keeps its place until the cause is known."
    entry.kept_seconds = attempt.job_field("grace_period")

    def keep(queue: GateQueue, now: float) -> None:
        if queue.entries.get(attempt.first_id, entry).job_id == attempt.id:  # Else its retry is there already.
            queue.join(attempt.first_id, entry, demand, now)

    await _change(ctx, keep)


async def renew_reservation(ctx: Context, attempt: Attempt) -> None:
    if is_before_gate(attempt):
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
        if is_before_gate(attempt) and key in queue.entries and queue.entries[key].job_id == attempt.id:
            queue.move(key, attempt.first_id)
        for key in attempt.queue_keys[1:]:
            queue.leave(key, attempt.id)

    await ctx.store.update_queue(settle, ctx.now)


async def _change(ctx: Context, change: Callable[[GateQueue, float], object]) -> None:
    """For a change that only saves others some waiting, and is not worth holding up a job."""
    with suppress(TaoError):
        await ctx.store.within(_PLACING_SECONDS).update_queue(change, ctx.now)
