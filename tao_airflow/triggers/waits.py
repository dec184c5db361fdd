"""The things that a task can wait for. The triggerer and a blocking worker run the same code."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from tao_airflow.context import Context
from tao_airflow.engine import launching
from tao_airflow.errors import NewerFormat
from tao_airflow.scheduling.capacity import verdicts
from tao_airflow.scheduling.capacity.demand import Demand
from tao_airflow.state.attempt import ClusterRef
from tao_airflow.state.outcome import canceled
from tao_airflow.state.reasons import Reason
from tao_airflow.state.updates import LogFn
from tao_airflow.supervisor.outages import through_outages
from tao_airflow.supervisor.recovering import watch_and_retry
from tao_airflow.supervisor.sweeping import run_sweep, stop_job_or_sweep
from tao_airflow.triggers.wait_for import WaitFor

TIMED_OUT = canceled(Reason.EXECUTION_TIMEOUT, "Its task ran for longer than its timeout.")
_WAITS: dict[str, Callable[[Context, WaitFor, LogFn], Awaitable[object]]] = {
    "gate": lambda ctx, it, log: launching.wait_at_gate(ctx, it.job_id, log),
    "preparation": lambda ctx, it, log: launching.run_prerequisites(ctx, it.job_id, log),
    "end": lambda ctx, it, log: watch_and_retry(ctx, it.job_id, log, each_attempt=it.each_attempt),
    "sweep": lambda ctx, it, log: run_sweep(ctx, it.job_id, log, is_elsewhere=True),
}


async def wait(ctx: Context, wait_for: WaitFor, log: LogFn) -> None:
    """Returns when it has happened or the deadline has passed. The store, or the gate, then tells which."""
    await through_outages(ctx, partial(_wait_once, ctx, wait_for, log), log, wait_for.deadline)


async def _wait_once(ctx: Context, wait_for: WaitFor, log: LogFn) -> None:
    if wait_for.what == "capacity":
        cluster, demand = ClusterRef(*(wait_for.cluster or [])[:2]), Demand.from_stored(wait_for.demand or {})
        await gate.wait_for_capacity(ctx, cluster, demand, log, wait_for.deadline)
        return
    if wait_for.what not in _WAITS:
        raise NewerFormat(
            f"A newer release deferred this task to wait for {wait_for.what!r}. Upgrade tao-airflow here."
        )
    limit = asyncio.timeout(wait_for.deadline and wait_for.deadline - ctx.now())
    try:
        async with limit:
            await _WAITS[wait_for.what](ctx, wait_for, log)
    except TimeoutError:
        if not limit.expired():
            raise
        if wait_for.owns_job:
            await stop_job_or_sweep(ctx, wait_for.job_id, TIMED_OUT, log, echo=True)
