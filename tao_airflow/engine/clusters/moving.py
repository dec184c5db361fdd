"""Gives up a silent cluster, so that a retry can go on elsewhere, and deletes the Job should that cluster come back."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from msgspec.structs import replace

from tao_airflow.context import Context
from tao_airflow.engine.ending.cleanup import clean_up
from tao_airflow.engine.ending.finalize import check_archive, finalize
from tao_airflow.engine.pulse import pulse_of, why_down
from tao_airflow.engine.watching import watch_attempt
from tao_airflow.errors import TaoError
from tao_airflow.job.credential_lint import scrub
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.outcome import Outcome
from tao_airflow.state.reasons import Reason
from tao_airflow.state.retry import plan_retry
from tao_airflow.state.updates import LogFn

_PLACED_POLL_SECONDS, _PAUSE_SECONDS = 10.0, 30.0
_ATTEMPTS_REMEMBERED = 20


@asynccontextmanager
async def unless_cluster_is_lost(ctx: Context, attempt: Attempt, log: LogFn) -> AsyncIterator[None]:
    """Ends the block if the attempt's cluster is given up. Its retry is then open."""
    if not attempt.may_move:
        yield
        return
    tasks = [asyncio.create_task(_delete_given_up(ctx, attempt, log))]
    try:
        async with asyncio.timeout(None) as limit:
            tasks.append(asyncio.create_task(_give_up_if_lost(ctx, attempt.id, limit)))
            yield
    except TimeoutError:
        if not limit.expired():
            raise
    finally:
        for task in tasks:
            task.cancel()
    if limit.expired():
        await watch_attempt(ctx, await _end_helpers(ctx, await ctx.store.attempt(attempt.id)), log)


async def _give_up_if_lost(ctx: Context, job_id: str, limit: asyncio.Timeout) -> None:
    """Another cluster must answer. Where none does, it is more likely this process that is cut off."""
    seconds = ctx.settings.outage_timeout  # A command's own is shorter.
    while True:
        with suppress(TaoError):
            if (attempt := await ctx.store.attempt(job_id)).is_given_up:  # By another watcher.
                limit.reschedule(0)
                return
            if not attempt.is_unplaced:
                with pulse_of(ctx, attempt.cluster) as pulse:
                    evidence = scrub(await pulse.until_silent_for(seconds))
                others = [each for each in attempt.sites if each.cluster != attempt.cluster and not each.is_refused]
                if not all(await asyncio.gather(*(why_down(ctx, each.cluster) for each in others))):
                    message = f"Cluster {attempt.cluster.conn_id} was silent for {seconds:g} s, and was given up. "
                    lost = Outcome("ERROR", Reason.CLUSTER_GONE, message + evidence, "", "ERR_INFRA", retriable=True)
                    if (await ctx.store.update_attempt(job_id, _give_up, lost)).is_given_up:
                        limit.reschedule(0)
                        return
        await asyncio.sleep(_PLACED_POLL_SECONDS)


def _give_up(attempt: Attempt, lost: Outcome) -> None:
    """Only if a retry follows: without one the job, which may be well, is better waited for."""
    outcome = attempt.outcome if attempt.outcome and not attempt.outcome.provisional else lost
    if not attempt.is_over and plan_retry(replace(attempt, outcome=outcome)):
        attempt.give_up(outcome)


async def _end_helpers(ctx: Context, attempt: Attempt) -> Attempt:
    assert attempt.outcome
    for helper_id in attempt.helpers:
        if not (helper := await ctx.store.attempt(helper_id)).is_over:
            helper = await ctx.store.update_attempt(helper_id, Attempt.give_up, attempt.outcome)
            await clean_up(ctx, await finalize(ctx, helper, await check_archive(ctx, helper, set())))
    return attempt


async def given_up_before(ctx: Context, attempt: Attempt) -> list[Attempt]:
    """The earlier attempts, and their helpers, that may still have a Job on a cluster that was given up."""
    found = []
    for _ in range(_ATTEMPTS_REMEMBERED if attempt.sites else 0):
        if not attempt.retry_of:
            break
        if (attempt := await ctx.store.attempt(attempt.retry_of)).is_given_up:
            found += [attempt, *[await ctx.store.attempt(helper) for helper in attempt.helpers]]
    return [each for each in found if each.cleanup.error]


async def _delete_given_up(ctx: Context, attempt: Attempt, log: LogFn) -> None:
    """The janitor does it too, but the job may be waiting for the very GPUs that its old pods hold."""

    async def delete(old: Attempt) -> None:
        while not old.cleanup.is_done:
            with pulse_of(ctx, old.cluster) as pulse:
                await pulse.until_up()
            if (old := await clean_up(ctx, old, check_cluster=True)).cleanup.is_done:
                log(f"Cluster {old.cluster.conn_id} is back, and {old.id} was deleted there.")
            else:
                await asyncio.sleep(_PAUSE_SECONDS)

    with suppress(TaoError):
        await asyncio.gather(*map(delete, await given_up_before(ctx, attempt)))
