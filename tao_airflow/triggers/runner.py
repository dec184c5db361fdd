"""The trigger's work."""

import asyncio
import contextvars
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any

import airflow.sdk.observability.stats  # noqa: F401  (here, in a thread, and not with the first metric)

from tao_airflow.context import Context, open_context
from tao_airflow.errors import MissingConnection, NewerFormat, RetryableError, TaoError, WrongCluster
from tao_airflow.retrying import monotonic
from tao_airflow.shared_objects import SharedObjects
from tao_airflow.state.lease import Host
from tao_airflow.state.outcome import Outcome
from tao_airflow.state.updates import LogFn
from tao_airflow.supervisor.supervising import stop_job_or_sweep
from tao_airflow.triggers.task_log import TaskLog
from tao_airflow.triggers.task_state import task_ref, why_stopped
from tao_airflow.triggers.wait_for import WaitFor
from tao_airflow.triggers.waits import wait

# A scheduler that learns of the worker's exit and of the event in one loop takes the task for lost, and spends a retry.
_EARLIEST_EVENT_SECONDS = 3.0
_MAX_RETRY_DELAY_SECONDS = 15.0
_contexts = SharedObjects()


@asynccontextmanager
async def shared_context() -> AsyncIterator[Context]:
    """One for all the triggers on this event loop, so that they share their watches and connections."""
    make = partial(open_context, Host.TRIGGERER, long_lived=True)
    async with AsyncExitStack() as on_exit:
        with _contexts.use(asyncio.get_running_loop(), make, close=on_exit.push_async_exit) as ctx:
            yield ctx


async def wait_deferred(wait_for: WaitFor, write: Callable[[str], object]) -> dict[str, Any]:
    """The trigger's event. It tells only of errors: the worker reads all else from the store."""
    began, event = monotonic(), {}
    async with TaskLog(write) as task_log:
        try:
            await _wait_through_outages(wait_for, task_log.add)
        except TaoError as error:
            # A trigger's exception would reach the task as a bare "Trigger failure".
            task_log.add(str(error))
            event = {"error": str(error), "may_pass": isinstance(error, RetryableError)}
    await asyncio.sleep(began + _EARLIEST_EVENT_SECONDS - monotonic())
    return event


async def _wait_through_outages(wait_for: WaitFor, log: LogFn) -> None:
    """The worker has just used this Connection, so one that is missing or out of date here counts as an outage."""
    since = None
    while True:
        async with shared_context() as ctx:
            try:
                if wait_for.receipt:
                    await ctx.store.replace_json(wait_for.receipt_file, wait_for.receipt)
                return await wait(ctx, wait_for, log)
            except (MissingConnection, WrongCluster, NewerFormat) as error:
                if since is None:
                    since = monotonic()
                    log(f"{error} Trying again for up to {ctx.outage_timeout:g} s.")
                    _contexts.invalidate(asyncio.get_running_loop(), ctx)  # The next one reads the credentials anew.
                if monotonic() - since > ctx.outage_timeout:
                    raise
        await asyncio.sleep(min(monotonic() - since + 0.5, _MAX_RETRY_DELAY_SECONDS))


async def stop_with_task(wait_for: WaitFor, instance: Any, write: Callable[[str], object]) -> None:
    if outcome := await why_stopped(task_ref(instance), success_stops=wait_for.success_stops):
        # The task's log closes with the trigger, so the stop's own messages must not be addressed to it.
        stopping = asyncio.create_task(_stop(wait_for.job_id, outcome), context=contextvars.Context())
        async with TaskLog(write) as task_log:
            task_log.add(f"{outcome.message} Stopping job {wait_for.job_id}.")
        await stopping


async def _stop(job_id: str, outcome: Outcome) -> None:
    try:
        async with shared_context() as ctx:
            await stop_job_or_sweep(ctx, job_id, outcome)
    except TaoError as error:
        logging.getLogger(__name__).error("Job %s is left to the janitor: %s", job_id, error)
