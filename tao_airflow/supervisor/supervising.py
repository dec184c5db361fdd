"""What a host runs, whether it has a job's id or a sweep's, and how it gets through an outage."""

import asyncio
import traceback
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from tao_airflow.context import Context
from tao_airflow.engine.watching import stop_job
from tao_airflow.errors import (
    NeedsCredentials,
    NewerFormat,
    PermanentError,
    TaoError,
    Unavailable,
    WrongCluster,
)
from tao_airflow.kube.client import TransientApiError
from tao_airflow.reporting.mlflow.runs import track_briefly
from tao_airflow.state.ids import is_sweep_id
from tao_airflow.state.outcome import Outcome
from tao_airflow.state.updates import LogFn, no_log
from tao_airflow.store.store import is_outage
from tao_airflow.supervisor.jobs import look_after_job
from tao_airflow.supervisor.leases import holding_lease
from tao_airflow.supervisor.sweeps import look_after_sweep, stop_sweep

T = TypeVar("T")
_FIRST_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 30.0, 300.0
_OUTAGE_PAUSE_SECONDS = 15.0
_REMIND_SECONDS = 3600.0


async def supervise(ctx: Context, either_id: str, log: LogFn, output: LogFn | None = None) -> None:
    """Returns at its end. `output` gets what a job prints."""
    if is_sweep_id(either_id):
        await through_outages(ctx, partial(look_after_sweep, ctx, either_id, log), log)
    else:
        await through_outages(ctx, partial(look_after_job, ctx, either_id, log, output), log)
        await track_briefly(ctx, either_id, log)


async def supervise_unattended(ctx: Context, lease_id: str, log: LogFn) -> TaoError | None:
    """For a host that has nobody to raise an error to. Returns the one that only another process can get past."""
    pause = _FIRST_PAUSE_SECONDS
    while True:
        try:
            async with holding_lease(ctx, lease_id):
                await supervise(ctx, lease_id, log)
        except (PermanentError, WrongCluster, NeedsCredentials, NewerFormat) as error:
            return error
        except Exception as error:
            log(f"{error if isinstance(error, TaoError) else traceback.format_exc()} Trying again in {pause:g} s.")
        else:
            return None
        await asyncio.sleep(pause)  # Without the lease, so that others see that nobody is watching.
        pause = min(2 * pause, _MAX_PAUSE_SECONDS)


async def stop_job_or_sweep(
    ctx: Context, either_id: str, outcome: Outcome, log: LogFn = no_log, output: LogFn | None = None
) -> None:
    if is_sweep_id(either_id):
        await stop_sweep(ctx, either_id, outcome, log)
    else:
        await stop_job(ctx, either_id, outcome, log, output)


async def through_outages(
    ctx: Context, work: Callable[[], Awaitable[T]], log: LogFn, deadline: float | None = None
) -> T:
    """Waits out an outage of any length. A task that failed instead would in the end take its healthy job along.

    `work` must be one that can be repeated. What the cluster denies is no outage, and is raised.
    """
    told_at = None
    while True:
        try:
            return await work()
        except Unavailable as error:
            if not (is_outage(error) or isinstance(error, TransientApiError)) or (deadline and ctx.now() >= deadline):
                raise
            if told_at is None or ctx.now() >= told_at + _REMIND_SECONDS:
                told_at = ctx.now()
                log(f"{error} Still waiting. If its cluster is gone for good, run `tao-airflow cancel --force`.")
        await asyncio.sleep(min(ctx.outage_timeout, _OUTAGE_PAUSE_SECONDS))
