"""For commands that reach the cluster. Importing this loads the Kubernetes client and the job's class."""

import math
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from tao_airflow.cli.output import detaching, live_progress, log, show, show_end
from tao_airflow.cli.running import run_async
from tao_airflow.context import Context, open_context
from tao_airflow.engine import launching
from tao_airflow.engine.planning import Plan
from tao_airflow.reporting.status import job_status
from tao_airflow.scheduling.capacity.feed import capacity_feed
from tao_airflow.settings import INTERACTIVE_OUTAGE_SECONDS
from tao_airflow.state.attempt import Attempt
from tao_airflow.supervisor import submitting
from tao_airflow.supervisor.background import leave_in_background

T = TypeVar("T")


def with_context(work: Callable[[Context], Awaitable[T]], *, patient: bool = False) -> T:
    async def run() -> T:
        async with open_context(
            "command line", outage_timeout=math.inf if patient else INTERACTIVE_OUTAGE_SECONDS
        ) as ctx:
            return await work(ctx)

    return run_async(run())


@contextmanager
def in_background_if_interrupted(job_ids: list[str]) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        for job_id in job_ids:
            with_context(partial(leave_in_background, job_id=job_id))
        raise


def submit_plan(make_plan: Callable[[Context], Awaitable[Plan]], *, wait: bool, as_json: bool) -> None:
    """Prints the id as soon as there is one, and exits as the job does."""
    opened: list[str] = []

    async def run(ctx: Context) -> dict[str, Any]:
        plan = await make_plan(ctx)
        with capacity_feed(ctx, plan.cluster):
            with live_progress() as log_live:
                attempt = await submitting.open_checked(ctx, plan, log_live)
            opened.append(attempt.id)
            (log if as_json else show)(attempt.id)  # Between two displays, whose last line it would otherwise join.
            with live_progress() as log_live:
                attempt = await submitting.start(ctx, attempt, log_live, wait=wait)
        if wait:
            with live_progress() as log_live:
                attempt = await launching.run_with_retries(ctx, attempt.id, log_live)
        return await ctx.store.query(job_status, attempt.id, ctx.now())

    with detaching(opened), in_background_if_interrupted(opened):
        status = with_context(run, patient=wait)
    show_end(status, as_json)


def catch_up(attempt: Attempt, *, wait: bool) -> Attempt:
    async def follow(ctx: Context) -> Attempt:
        with live_progress() as log_live:
            return await submitting.follow(ctx, attempt, log_live)

    if not wait:
        return with_context(lambda ctx: submitting.refresh(ctx, attempt, log))
    with in_background_if_interrupted([attempt.id]):
        return with_context(follow, patient=True)
