"""Goes from a lost attempt to the next wherever the job is watched, without the seconds that starting a task takes."""

import asyncio
from contextlib import suppress

from tao_airflow.context import Context
from tao_airflow.engine import launching
from tao_airflow.engine.helper_jobs.log_recovery import fill_gaps_again
from tao_airflow.engine.secret_values import has_values_anywhere
from tao_airflow.engine.watching import watch_attempt
from tao_airflow.errors import InvalidInput, Refused, TaoError
from tao_airflow.scheduling.capacity.feed import capacity_feed
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.retry import plan_retry
from tao_airflow.state.stored_job import job_of
from tao_airflow.state.updates import LogFn

_OLD_PODS_SECONDS = 10.0  # They count as holding their GPUs until a moment after their end.


async def watch_and_retry(ctx: Context, job_id: str, log: LogFn, *, each_attempt: bool) -> None:
    """Returns at the job's end, or where only its task can go on. With `each_attempt`, also after every retry."""
    while (attempt := await ctx.store.latest_attempt(job_id)).id == job_id or not each_attempt:
        job = job_of(attempt)
        if not launching.is_unlaunched_retry(attempt) and not plan_retry(await _watch(ctx, attempt, log)):
            return
        if not await asyncio.to_thread(has_values_anywhere, job, ctx.store.blocking):
            return
        try:
            with capacity_feed(ctx, attempt.cluster):
                if (new := await launching.next_attempt(ctx, job_id, log)) and launching.is_unlaunched_retry(new):
                    await (_launch_if_quick if each_attempt else launching.launch)(ctx, new.id, log)
        except (Refused, InvalidInput):  # The task reports that.
            return
        if each_attempt or not new:
            return


async def _watch(ctx: Context, attempt: Attempt, log: LogFn) -> Attempt:
    """Meanwhile it fills the gaps of the attempt before, which were put off so that this one could start."""

    async def mend() -> None:
        with suppress(TaoError):
            if attempt.retry_of and not (old := await ctx.store.attempt(attempt.retry_of)).log_readers:
                await fill_gaps_again(ctx, old, log)

    mending = asyncio.create_task(mend())
    try:
        ended = await watch_attempt(ctx, attempt.id, log, retry_first=True)
        await mending
    finally:
        mending.cancel()
    return ended


async def _launch_if_quick(ctx: Context, job_id: str, log: LogFn) -> None:
    attempt = await ctx.store.attempt(job_id)
    if launching.is_unstaged(attempt) or launching.is_unprobed(attempt):
        return
    try:
        await asyncio.wait_for(launching.pass_gate(ctx, attempt, log, wait=True), _OLD_PODS_SECONDS)
    except TimeoutError:
        return
    await launching.submit(ctx, job_id, log)
