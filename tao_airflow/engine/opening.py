"""From a plan to an attempt: the id, the results folder and the record."""

import asyncio
import dataclasses
from collections.abc import Callable

from msgspec.structs import replace

from tao_airflow.context import Context
from tao_airflow.engine.contact import cluster_fingerprint
from tao_airflow.engine.planning import Plan
from tao_airflow.engine.pulse import why_down
from tao_airflow.engine.records import close_record, mark_for_notice, new_record
from tao_airflow.engine.shared_folders import after_earlier_jobs, remember_folder
from tao_airflow.errors import Refused
from tao_airflow.job.model import TaoJob
from tao_airflow.loading.shipping.archive import pack
from tao_airflow.scheduling.capacity import verdicts
from tao_airflow.scheduling.capacity.fit import CapacityVerdict
from tao_airflow.state.attempt import Attempt, Role
from tao_airflow.state.attempt_parts import SecretFacts
from tao_airflow.state.outcome import Outcome
from tao_airflow.state.sites import describe_sites
from tao_airflow.state.task_ref import TaskRef


async def refuse_never(ctx: Context, plan: Plan) -> CapacityVerdict:
    """By the nodes and quotas alone, which are quick to list."""
    if plan.sites:
        return await _refuse_never_anywhere(ctx, plan)
    demand = await asyncio.to_thread(plan.demand, ctx.settings)
    return verdicts.refuse_never(await verdicts.current_verdict(ctx, plan.cluster, demand, with_pods=False))


async def _refuse_never_anywhere(ctx: Context, plan: Plan) -> CapacityVerdict:
    refusals = []
    for site in plan.sites:
        why = site.note if site.is_refused else ""
        if not site.is_refused and not site.note and not await why_down(ctx, site.cluster):
            try:
                await refuse_never(ctx, plan.at(site))
            except Refused as error:
                why = str(error)
        if not why:
            return CapacityVerdict("unknown", "The job waits at all its clusters once it has a record.")
        refusals.append(replace(site, note=why))
    raise Refused(f"None of the job's clusters can take it. {describe_sites(refusals)}")


def left_to_queue(job: TaoJob, capacity: CapacityVerdict) -> CapacityVerdict:
    """Room on the nodes does not mean that the job's queue admits it."""
    if not job.queue or capacity.verdict in ("later", "never"):
        return capacity
    return CapacityVerdict("unknown", f"{job.queue.title} decides when the job starts.", (), capacity.warnings)


async def open_attempt(
    ctx: Context,
    plan: Plan,
    key: str,
    *,
    origin: TaskRef | None = None,
    owner: TaskRef | None = None,
    requested_at: float | None = None,
    after_preflight: bool = False,
) -> Attempt:
    """Refuses what can never fit. The same `key` opens the same record."""
    await refuse_never(ctx, plan)
    fingerprint = [] if plan.sites else await cluster_fingerprint(ctx, plan.cluster, plan.namespace)
    for place in plan.sites or (plan,):
        await ctx.store.add_known_namespace(place.cluster, place.namespace)
    if plan.job.code and not plan.code:
        code, archive = await asyncio.to_thread(pack, plan.job.code, plan.job.allow_literals)
        plan = dataclasses.replace(plan, code=code, archive=archive)
    if plan.code and plan.archive:
        await ctx.store.call(ctx.store.blocking.code.put, plan.code, plan.archive)

    placed = await after_earlier_jobs(ctx, replace(plan.first_attempt(key), origin=origin))
    lineage = {name: getattr(placed, name) for name in ("resumes", "resumed_from", "repeats_a_trainer", "earlier")}

    def draft(collisions: int) -> Attempt:
        attempt = replace(plan.first_attempt(key, collisions, requested_at or ctx.now()), **lineage)
        attempt.secret = SecretFacts(was_checked=after_preflight)
        return replace(attempt, origin=origin, owner=owner, cluster_fingerprint=fingerprint, opened_at=ctx.now())

    attempt = await reserve_id(ctx, draft)
    await remember_folder(ctx, attempt)
    if attempt.code:
        await ctx.store.call(ctx.store.blocking.code.add_user, attempt.code, attempt.id)
    if plan.code and plan.archive:  # The janitor may have taken it for unused meanwhile.
        await ctx.store.call(ctx.store.blocking.code.put, plan.code, plan.archive)
    return attempt


async def record_refusal(ctx: Context, plan: Plan, key: str, origin: TaskRef, outcome: Outcome) -> Attempt:
    """A record that has ended from the start, so that lists show why a run has no job."""

    def draft(collisions: int) -> Attempt:
        attempt = replace(plan.first_attempt(key, collisions, ctx.now()), origin=origin, opened_at=ctx.now())
        return replace(attempt, outcome=outcome, ended_at=ctx.now(), finalized=True, retries_blocked=True)

    attempt = await reserve_id(ctx, draft)
    await close_record(ctx, attempt)
    await mark_for_notice(ctx, attempt)
    return await ctx.store.update_attempt(attempt.id, Attempt.mark_cleaned_up)


async def reserve_id(ctx: Context, draft: Callable[[int], Attempt]) -> Attempt:
    """Saves the first draft whose id is free or already ours."""
    collisions = 0
    while True:
        attempt = draft(collisions)
        if saved := await ctx.store.open(attempt, new_record(attempt, ctx.now()) if attempt.role == Role.JOB else None):
            return saved
        collisions += 1
