"""Takes a sweep to its end."""

import asyncio
import dataclasses
from contextlib import suppress
from functools import partial

from tao_airflow.context import Context
from tao_airflow.engine.contact import require_same_cluster
from tao_airflow.engine.job_secret import create_sweeps_secret, delete_secrets_at
from tao_airflow.engine.stopping import abort_on_refusal
from tao_airflow.errors import TaoError
from tao_airflow.reporting.mlflow.runs import track_briefly
from tao_airflow.scheduling.capacity.feed import capacity_feed
from tao_airflow.state.outcome import Outcome
from tao_airflow.state.sweep import Sweep
from tao_airflow.state.updates import LogFn, no_log
from tao_airflow.supervisor.leases import holding_lease
from tao_airflow.supervisor.notices import notify_of_end
from tao_airflow.supervisor.trial_runner import TrialRunner

_ONLOOKER_POLL_SECONDS, _CLEANUP_SECONDS = 2.0, 10.0


async def ensure_sweeps_secret(ctx: Context, sweep: Sweep) -> Sweep:
    async with abort_on_refusal(partial(stop_sweep, ctx, sweep.id)):
        return await create_sweeps_secret(ctx, sweep)


async def look_after_sweep(ctx: Context, sweep_id: str, log: LogFn) -> Sweep:
    """Returns at its end."""
    sweep = await ctx.store.sweep(sweep_id)
    while ctx.host.is_interactive and sweep.origin and not (sweep.stop or sweep.outcome):
        await asyncio.sleep(_ONLOOKER_POLL_SECONDS)  # A person's settings are not the DAG's.
        sweep = await ctx.store.sweep(sweep_id)
    if not sweep.outcome:
        if not sweep.stop:
            await require_same_cluster(ctx, sweep)
        if ctx.settings.notify:
            with suppress(TaoError):
                await ctx.store.call(ctx.store.blocking.notices.mark_unnoticed, sweep_id)
        async with holding_lease(ctx, sweep_id):
            with capacity_feed(ctx, sweep.cluster):
                sweep = await TrialRunner(dataclasses.replace(ctx, shared_watches=True), sweep, log).run()
        notify_of_end(ctx, sweep_id, log)
    if sweep.secret.name:
        await _delete_secret(ctx, sweep)
    await track_briefly(ctx, sweep_id, log)
    return sweep


async def stop_sweep(ctx: Context, sweep_id: str, outcome: Outcome, log: LogFn = no_log) -> Sweep:
    """Returns once every trial's logs are saved and its pods are gone."""
    await ctx.store.update_sweep(sweep_id, Sweep.request_stop, outcome)
    return await look_after_sweep(ctx, sweep_id, log)


async def _delete_secret(ctx: Context, sweep: Sweep) -> None:
    """Until this has succeeded the sweep counts as active, and the janitor tries again."""
    with suppress(TaoError, TimeoutError):
        async with asyncio.timeout(_CLEANUP_SECONDS):
            await require_same_cluster(ctx, sweep)
            if sweep.sites:
                await delete_secrets_at(ctx, sweep.sites, sweep.id)
            else:
                await ctx.clusters[sweep.cluster].delete("Secret", sweep.namespace, sweep.secret.name)
            await ctx.store.update_sweep(sweep.id, Sweep.forget_secret)
