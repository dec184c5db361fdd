"""Keeps a stop from being lost when a worker leaves a job: to a trigger, or because Airflow kills the worker."""

import asyncio
import subprocess
import sys
from contextlib import suppress

import msgspec
from airflow.sdk import conf

from tao_airflow.compat.connections import detached_environment
from tao_airflow.context import Context, open_context
from tao_airflow.engine.stopping import request_stop
from tao_airflow.errors import StopNotRecorded
from tao_airflow.retrying import monotonic
from tao_airflow.state.attempt import Phase
from tao_airflow.state.ids import is_sweep_id
from tao_airflow.state.lease import Host
from tao_airflow.state.outcome import Outcome
from tao_airflow.state.sites import ClusterRef
from tao_airflow.state.sweep import Sweep
from tao_airflow.state.task_ref import TaskRef
from tao_airflow.state.updates import LogFn
from tao_airflow.store.store import Store
from tao_airflow.supervisor.supervising import stop_job_or_sweep
from tao_airflow.triggers.task_state import state_of, stop_for
from tao_airflow.triggers.wait_for import WaitFor

_POLL_SECONDS = 0.3


async def stop_in_subprocess(ctx: Context, job_id: str, outcome: Outcome, log: LogFn) -> None:
    """Airflow kills a stopped task five seconds after its signal, and a trainer may take minutes to save a checkpoint.

    So a detached process makes the same stop. If that dies too, the janitor finishes it.
    """
    log(f"{outcome.message} Stopping job {job_id}.")
    if is_sweep_id(job_id):
        sweep = await ctx.store.update_sweep(job_id, Sweep.request_stop, outcome)
        await asyncio.to_thread(_spawn, job_id, sweep.cluster, outcome, ctx.store.blocking)
        return
    if (attempt := await ctx.store.latest_attempt(job_id)).phase < Phase.CLEANED_UP:
        await asyncio.to_thread(_spawn, attempt.id, attempt.cluster, outcome, ctx.store.blocking)
    with suppress(StopNotRecorded):  # That process goes on trying.
        await request_stop(ctx, job_id, outcome)


def wait_for_trigger_start(wait_for: WaitFor, task: TaskRef, log: LogFn) -> None:
    """Airflow tells nobody of a stop between a deferral and the start of its trigger, so the worker polls for one."""
    try:
        asyncio.run(_poll_until_acknowledged(wait_for, task, log))
    except Exception as error:
        log(f"If this task is stopped before its trigger starts, its job is left to the janitor: {error}")


async def _poll_until_acknowledged(wait_for: WaitFor, task: TaskRef, log: LogFn) -> None:
    seconds = conf.getfloat("core", "task_success_overtime") / 2  # At the full time Airflow kills the process.
    deadline = monotonic() + seconds
    async with open_context(Host.WORKER, outage_timeout=seconds) as ctx:
        while await ctx.store.read_json(wait_for.receipt_file) != wait_for.receipt:
            state = await state_of(task)
            if outcome := stop_for(task, state, success_stops=wait_for.success_stops):
                await stop_in_subprocess(ctx, wait_for.job_id, outcome, log)
            if state != "deferred" or monotonic() > deadline:
                return
            await asyncio.sleep(_POLL_SECONDS)


def _spawn(job_id: str, cluster: ClusterRef, outcome: Outcome, store: Store) -> None:
    environment = detached_environment(cluster.conn_id, store.conn_id)
    quiet = subprocess.DEVNULL
    command = [sys.executable, "-P", "-m", __name__, job_id, msgspec.json.encode(outcome).decode()]
    subprocess.Popen(command, env=environment, stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True)


async def _finish_stop(job_id: str, outcome: str) -> None:
    async with open_context(Host.WORKER) as ctx:
        await stop_job_or_sweep(ctx, job_id, msgspec.json.decode(outcome, type=Outcome))


if __name__ == "__main__":
    asyncio.run(_finish_stop(*sys.argv[1:]))
