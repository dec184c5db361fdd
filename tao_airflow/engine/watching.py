"""Takes one attempt of a job to its end: by watching it, by stopping it, or by catching up with it."""

import asyncio
from contextlib import suppress

from tao_airflow.context import Context
from tao_airflow.engine.admitting import leave_gate
from tao_airflow.engine.cleanup import clean_up, close_record
from tao_airflow.engine.finalize import check_archive, finalize
from tao_airflow.engine.helper_jobs.log_recovery import fill_gaps, has_gaps, remove_readers
from tao_airflow.engine.helper_jobs.runner import stop_helper
from tao_airflow.engine.observer import observe_once
from tao_airflow.engine.stacks import keep_stacks
from tao_airflow.engine.stopping import request_stop, save_stop
from tao_airflow.engine.watcher import watch_to_end
from tao_airflow.errors import StopNotRecorded, StoreUnavailable, TaoError
from tao_airflow.pod.facts import is_working
from tao_airflow.reporting.mlflow.runs import tracking_meanwhile
from tao_airflow.state.attempt import Attempt, Phase
from tao_airflow.state.outcome import Outcome, canceled
from tao_airflow.state.reasons import HANGS, Reason
from tao_airflow.state.retry import plan_retry
from tao_airflow.state.stored_job import job_of
from tao_airflow.state.updates import LogFn, no_log

_REFRESH_SECONDS, _STACKS_SECONDS = 5.0, 45.0


async def watch_job(
    ctx: Context, job_id: str, log: LogFn = no_log, *, echo: bool = True, retry_first: bool = False
) -> Attempt:
    """Returns the attempt once it is over. `echo` also logs the job's output.

    With `retry_first` the caller fills the gaps of a lost attempt's archive, which takes a pod, after its retry.
    """
    with tracking_meanwhile(ctx, await ctx.store.attempt(job_id), log):
        attempt, drained = await watch_to_end(ctx, job_id, log, echo=echo)
    was_finalized = attempt.phase >= Phase.FINALIZED
    if not was_finalized:
        archive = await check_archive(ctx, attempt, drained)
        if retry_first and _is_retried_whatever_its_log(attempt):
            archive = archive._replace(copies_unread=has_gaps(attempt, archive))
        else:
            archive = await fill_gaps(ctx, attempt, archive, log)
        attempt = await finalize(ctx, attempt, archive, log)
    if attempt.phase < Phase.CLEANED_UP:
        await remove_readers(ctx, attempt)
    if not plan_retry(job_of(attempt), attempt):
        await leave_gate(ctx, attempt)
    return await clean_up(ctx, attempt, log, check_cluster=was_finalized)


def _is_retried_whatever_its_log(attempt: Attempt) -> bool:
    is_certain = attempt.outcome and attempt.outcome.reason in (
        *HANGS,
        Reason.EVICTED,
        Reason.PREEMPTED,
        Reason.NODE_LOST,
    )
    return bool(is_certain and plan_retry(job_of(attempt), attempt))


async def stop_job(ctx: Context, job_id: str, outcome: Outcome, log: LogFn = no_log, *, echo: bool = False) -> Attempt:
    """Returns once the logs are saved and the pods are gone."""
    if outcome.reason == Reason.EXECUTION_TIMEOUT:
        with suppress(TaoError, TimeoutError):
            async with asyncio.timeout(_STACKS_SECONDS):
                await keep_stacks(ctx, (await observe_once(ctx, await ctx.store.latest_attempt(job_id)))[0], log)
    try:
        attempt = await request_stop(ctx, job_id, outcome)
    except (StopNotRecorded, StoreUnavailable) as error:
        log(f"Warning: {error}")
        attempt = await save_stop(ctx, job_id, outcome)
    if attempt.phase < Phase.CLEANED_UP:
        await asyncio.gather(*(stop_helper(ctx, helper, outcome) for helper in attempt.helpers))
    return await watch_job(ctx, attempt.id, log, echo=echo)


async def close_by_force(ctx: Context, job_id: str, who: str) -> Attempt:
    """For a job whose cluster is gone. Should that come back, the janitor deletes the Job."""
    message = f"{who} closed it by force, as its cluster could not be reached. Its pods were not seen to end."
    outcome, last = canceled(Reason.CLUSTER_GONE, message), await ctx.store.latest_attempt(job_id)
    for each in (*last.helpers, *last.log_readers, last.id):
        if (found := await ctx.store.find_attempt(each)) and found.phase < Phase.CLEANED_UP:
            attempt = await ctx.store.update_attempt(each, Attempt.stop, outcome)
            attempt = await finalize(ctx, attempt, await check_archive(ctx, attempt, set()))
            await close_record(ctx, attempt)
            await ctx.store.update_attempt(each, Attempt.give_up_cleanup)
    last = await ctx.store.update_attempt(last.id, Attempt.stop, outcome)
    await leave_gate(ctx, last)
    return last


async def refresh_job(ctx: Context, attempt: Attempt, log: LogFn = no_log) -> Attempt:
    """What `status` and `gc` do for a job that nobody watches. It does not wait out a grace period."""
    if attempt.phase == Phase.CLEANED_UP:
        return attempt
    attempt, snapshot = await observe_once(ctx, attempt)
    if attempt.outcome and not any(map(is_working, snapshot.pods)):
        return await watch_job(ctx, attempt.id, log, echo=False)
    if attempt.outcome and not attempt.outcome.provisional:
        with suppress(TimeoutError):
            await asyncio.wait_for(watch_job(ctx, attempt.id, log, echo=False), _REFRESH_SECONDS)
        return await ctx.store.attempt(attempt.id)
    return attempt
