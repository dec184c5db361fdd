"""What a host runs, whether it has a job's id or a sweep's."""

import asyncio
import traceback
from functools import partial

from tao_airflow.context import Context
from tao_airflow.engine.watching import stop_job
from tao_airflow.errors import NeedsCredentials, NewerFormat, PermanentError, TaoError, WrongCluster
from tao_airflow.reporting.mlflow.runs import track_briefly
from tao_airflow.state.ids import is_sweep_id
from tao_airflow.state.outcome import Outcome
from tao_airflow.state.updates import LogFn, no_log
from tao_airflow.supervisor.jobs import look_after_job
from tao_airflow.supervisor.leases import holding_lease
from tao_airflow.supervisor.outages import through_outages
from tao_airflow.supervisor.sweeps import look_after_sweep, stop_sweep

_FIRST_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 30.0, 300.0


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
