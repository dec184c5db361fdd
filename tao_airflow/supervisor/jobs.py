"""The loop that takes a job from the gate to its end, over as many attempts as that takes.

All that it knows is in the store. So any process can take over at any point, and several can run it at once.
"""

from collections.abc import AsyncGenerator, Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing, contextmanager, nullcontext, suppress

from tao_airflow.concurrency import meanwhile
from tao_airflow.context import Context
from tao_airflow.engine.clusters.moving import unless_cluster_is_lost
from tao_airflow.engine.contact import require_same_cluster
from tao_airflow.engine.helper_jobs.log_recovery import fill_gaps_again
from tao_airflow.engine.launching import launch
from tao_airflow.engine.watching import watch_attempt
from tao_airflow.errors import InvalidInput, Refused, TaoError
from tao_airflow.reporting.mlflow.runs import tracking_meanwhile
from tao_airflow.scheduling.capacity.feed import capacity_feed
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.retry import needs_no_more_care
from tao_airflow.state.updates import LogFn
from tao_airflow.supervisor.leases import holding_lease
from tao_airflow.supervisor.notices import notify_of_budget, notify_of_end, notifying_meanwhile


async def look_after_job(ctx: Context, job_id: str, log: LogFn, output: LogFn | None = None) -> None:
    """Returns at the job's end. `output` gets what the job prints."""
    async with aclosing(attempts_of(ctx, job_id, log, output)) as attempts:
        async for _ in attempts:
            pass


async def attempts_of(ctx: Context, job_id: str, log: LogFn, output: LogFn | None = None) -> AsyncGenerator[Attempt]:
    """The same, for a caller that takes part. It gets each attempt before the launch, and again before the watch."""
    if needs_no_more_care(attempt := await ctx.store.latest_attempt(job_id)):
        return
    is_onlooker = ctx.host.is_interactive and attempt.origin  # A person's settings are not the DAG's.

    def movably() -> AbstractAsyncContextManager[None]:
        return nullcontext() if is_onlooker else unless_cluster_is_lost(ctx, attempt, log)

    if not ctx.host.serves_tasks and not attempt.is_given_up:
        async with movably():
            await require_same_cluster(ctx, attempt)
    async with AsyncExitStack() as stack:
        if not is_onlooker:
            await stack.enter_async_context(holding_lease(ctx, attempt.first_id))
        while not needs_no_more_care(attempt):
            yield attempt
            if not is_onlooker:
                with notifying_meanwhile(ctx, attempt.id, log):
                    async with movably():
                        attempt = await _launch_if_due(ctx, attempt.id, log)
                    if attempt.may_move and (attempt := await ctx.store.latest_attempt(attempt.id)).is_due_for_submit:
                        continue  # Its cluster was lost before it had a Job.
            yield attempt
            with nullcontext() if is_onlooker else _notifying(ctx, attempt, log):
                async with movably():
                    await _watch(ctx, attempt, log, output)
            attempt = await ctx.store.latest_attempt(attempt.id)


async def _launch_if_due(ctx: Context, job_id: str, log: LogFn) -> Attempt:
    if not (attempt := await ctx.store.latest_attempt(job_id)).is_due_for_submit:
        return attempt
    try:
        with capacity_feed(ctx, attempt.cluster):
            return await launch(ctx, attempt.id, log)
    except (Refused, InvalidInput):
        if not (attempt := await ctx.store.attempt(attempt.id)).outcome:
            raise
        return attempt  # The refusal has ended it, and its record says why.


@contextmanager
def _notifying(ctx: Context, attempt: Attempt, log: LogFn) -> Iterator[None]:
    notify_of_budget(ctx, attempt.team, log)
    with notifying_meanwhile(ctx, attempt.id, log):
        yield
    notify_of_end(ctx, attempt.id, log)
    notify_of_budget(ctx, attempt.team, log)


async def _watch(ctx: Context, attempt: Attempt, log: LogFn, output: LogFn | None) -> None:
    with meanwhile(_finish_attempt_before(ctx, attempt, log)) as finishing:
        with tracking_meanwhile(ctx, attempt, log):
            await watch_attempt(ctx, attempt, log, output)
        await finishing


async def _finish_attempt_before(ctx: Context, attempt: Attempt, log: LogFn) -> None:
    """What was put off so that this one could start, or was left by a process that died."""
    if attempt.retry_of:
        with suppress(TaoError):
            if not (earlier := await ctx.store.attempt(attempt.retry_of)).is_over:
                earlier = await watch_attempt(ctx, earlier)
            if not earlier.log_readers:
                await fill_gaps_again(ctx, earlier, log)
