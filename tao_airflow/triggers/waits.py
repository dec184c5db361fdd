"""The things that a task can wait for. The triggerer and a blocking worker run the same code."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial

import msgspec

from tao_airflow.context import Context
from tao_airflow.engine import launching
from tao_airflow.engine.clusters.moving import unless_cluster_is_lost
from tao_airflow.errors import NeedsCredentials, NewerFormat
from tao_airflow.scheduling.capacity.demand import Demand
from tao_airflow.scheduling.capacity.verdicts import wait_for_room
from tao_airflow.state.attempt import Phase
from tao_airflow.state.outcome import canceled
from tao_airflow.state.reasons import Reason
from tao_airflow.state.sites import ClusterRef
from tao_airflow.state.updates import LogFn
from tao_airflow.supervisor.jobs import attempts_of
from tao_airflow.supervisor.notices import notifying_meanwhile
from tao_airflow.supervisor.supervising import stop_job_or_sweep, through_outages
from tao_airflow.supervisor.sweeps import look_after_sweep
from tao_airflow.triggers.wait_for import WaitFor

TIMED_OUT = canceled(Reason.EXECUTION_TIMEOUT, "Its task ran for longer than its timeout.")
_QUICK_LAUNCH_SECONDS = 10.0


async def wait(ctx: Context, wait_for: WaitFor, log: LogFn) -> None:
    """Returns when it has happened, at the deadline, or where only the worker can go on. The store tells which."""
    await through_outages(ctx, partial(_wait_once, ctx, wait_for, log), log, wait_for.deadline)


async def _wait_once(ctx: Context, wait_for: WaitFor, log: LogFn) -> None:
    if wait_for.what not in _WAITS:
        raise NewerFormat(
            f"A newer release deferred this task to wait for {wait_for.what!r}. Upgrade tao-airflow here."
        )
    async with _at_most(wait_for.deadline and wait_for.deadline - ctx.now()) as limit:
        with suppress(NeedsCredentials):
            await _WAITS[wait_for.what](ctx, wait_for, log)
    if limit.expired() and wait_for.owns_job:
        await stop_job_or_sweep(ctx, wait_for.job_id, TIMED_OUT, log, log)


async def _for_room(ctx: Context, wait_for: WaitFor, log: LogFn) -> None:
    await wait_for_room(ctx, ClusterRef(*(wait_for.cluster or [])[:2]), msgspec.convert(wait_for.demand, Demand), log)


async def _for_step(
    step: Callable[[Context, str, LogFn], Awaitable[object]], ctx: Context, wait_for: WaitFor, log: LogFn
) -> None:
    with notifying_meanwhile(ctx, wait_for.job_id, log):
        async with unless_cluster_is_lost(ctx, await ctx.store.latest_attempt(wait_for.job_id), log):
            await step(ctx, wait_for.job_id, log)


async def _for_end(ctx: Context, wait_for: WaitFor, log: LogFn) -> None:
    """Resuming a task takes seconds, so a retry that can start at once does that first."""
    async with _at_most(None) as limit, aclosing(attempts_of(ctx, wait_for.job_id, log, log)) as attempts:
        async for attempt in attempts:
            if wait_for.each_attempt and attempt.id != wait_for.job_id:
                if attempt.phase > Phase.OPEN:
                    return
                limit.reschedule(asyncio.get_running_loop().time() + _QUICK_LAUNCH_SECONDS)


@asynccontextmanager
async def _at_most(seconds: float | None) -> AsyncIterator[asyncio.Timeout]:
    try:
        async with asyncio.timeout(seconds) as limit:
            yield limit
    except TimeoutError:
        if not limit.expired():
            raise


_WAITS: dict[str, Callable[[Context, WaitFor, LogFn], Awaitable[object]]] = {
    "capacity": _for_room,
    "gate": partial(_for_step, launching.wait_at_gate),
    "preparation": partial(_for_step, launching.run_prerequisites),
    "end": _for_end,
    "sweep": lambda ctx, it, log: look_after_sweep(ctx, it.job_id, log),
}
