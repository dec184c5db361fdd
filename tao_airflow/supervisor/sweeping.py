"""Opening, running and stopping a sweep."""

import asyncio
import dataclasses
from contextlib import suppress

from tao_airflow.context import Context
from tao_airflow.engine.planning import Plan
from tao_airflow.engine.secret_values import has_values_anywhere
from tao_airflow.engine.watching import stop_job
from tao_airflow.loading.shipping.archive import pack
from tao_airflow.reporting.mlflow.runs import track_briefly
from tao_airflow.scheduling.capacity.feed import capacity_feed
from tao_airflow.state.attempt import TaskRef
from tao_airflow.state.ids import derive_sweep_id, is_sweep_id
from tao_airflow.state.outcome import Outcome
from tao_airflow.state.stored_job import read_stored_job, resolved_fields
from tao_airflow.state.sweep import Search, Sweep
from tao_airflow.state.updates import LogFn, no_log
from tao_airflow.supervisor.trial_runner import NeedsItsTask, TrialRunner


async def open_sweep(ctx: Context, plan: Plan, search: Search, key: str, origin: TaskRef | None = None) -> Sweep:
    """The same `key` opens the same sweep. All its trials run the code as it is now."""
    packed = await asyncio.to_thread(pack, plan.job.code, plan.job.allow_literals) if plan.job.code else None
    collisions = 0
    while True:
        draft = Sweep(
            id=derive_sweep_id(plan.job.title, key, collisions),
            key=key,
            search=search,
            job=resolved_fields(plan.job),
            namespace=plan.namespace,
            cluster=plan.cluster,
            code=packed and packed.code,
            origin=origin,
            opened_at=ctx.now(),
        )
        if packed:  # Before the sweep, whose trials anyone may then start, and after, in case the janitor came between.
            await ctx.store.call(ctx.store.blocking.code.put, *packed)
        if sweep := await ctx.store.open_sweep(draft):
            break
        collisions += 1
    if packed:
        await ctx.store.call(ctx.store.blocking.code.add_user, packed.code, sweep.id)
        await ctx.store.call(ctx.store.blocking.code.put, *packed)
    return sweep


async def run_sweep(ctx: Context, sweep_id: str, log: LogFn, *, is_elsewhere: bool = False) -> Sweep:
    """Returns at its end. Where it `is_elsewhere` than its task, also when only that has the job's credentials."""
    sweep = await ctx.store.sweep(sweep_id)
    job, store = read_stored_job(sweep.job), ctx.store.blocking
    may_submit = not is_elsewhere or await asyncio.to_thread(has_values_anywhere, job, store)
    runner = TrialRunner(dataclasses.replace(ctx, shared_watches=True), sweep, log, may_submit)
    with suppress(NeedsItsTask), capacity_feed(ctx, sweep.cluster):
        await runner.run()
    if runner.sweep.outcome:
        await track_briefly(ctx, sweep_id, log)
    return runner.sweep


async def start_what_fits(ctx: Context, sweep_id: str, log: LogFn) -> Sweep:
    """Takes every step that needs the job's credentials, and waits for nothing."""
    runner = TrialRunner(ctx, await ctx.store.sweep(sweep_id), log, may_submit=True)
    with capacity_feed(ctx, runner.sweep.cluster):
        await runner.start_what_fits()
    return runner.sweep


async def stop_sweep(ctx: Context, sweep_id: str, outcome: Outcome, log: LogFn = no_log) -> Sweep:
    """Returns once every trial's logs are saved and its pods are gone."""
    await ctx.store.update_sweep(sweep_id, Sweep.request_stop, outcome)
    return await run_sweep(ctx, sweep_id, log)


async def stop_job_or_sweep(
    ctx: Context, either_id: str, outcome: Outcome, log: LogFn = no_log, *, echo: bool = False
) -> None:
    if is_sweep_id(either_id):
        await stop_sweep(ctx, either_id, outcome, log)
    else:
        await stop_job(ctx, either_id, outcome, log, echo=echo)
