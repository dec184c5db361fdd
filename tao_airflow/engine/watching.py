"""Takes one attempt of a job to its end: by watching it, by stopping it, or by catching up with it."""

import asyncio
from contextlib import suppress

from msgspec.structs import replace

from tao_airflow.context import Context
from tao_airflow.engine.cleanup import clean_up, close_record
from tao_airflow.engine.finalize import check_archive, finalize
from tao_airflow.engine.helper_jobs.data_paths import list_paths_at_end
from tao_airflow.engine.helper_jobs.log_recovery import fill_gaps, has_gaps, remove_readers
from tao_airflow.engine.helper_jobs.runner import stop_helper
from tao_airflow.engine.observer import observe_once
from tao_airflow.engine.queue_entries import leave_gate, release_gpus
from tao_airflow.engine.retries import open_retry
from tao_airflow.engine.stacks import keep_stacks
from tao_airflow.engine.stopping import request_stop, save_stop
from tao_airflow.engine.usage import try_record_usage
from tao_airflow.engine.watcher import watch_to_end
from tao_airflow.errors import StopNotRecorded, StoreUnavailable, TaoError
from tao_airflow.pod.facts import is_working
from tao_airflow.state.attempt import Attempt, Phase
from tao_airflow.state.outcome import Outcome, canceled
from tao_airflow.state.reasons import HANGS, Reason
from tao_airflow.state.retry import plan_retry
from tao_airflow.state.updates import LogFn, no_log
from tao_airflow.training.checkpoints.resuming import describe_last_save

_REFRESH_SECONDS, _STACKS_SECONDS = 5.0, 45.0
CANCELED_BETWEEN_ATTEMPTS = canceled(Reason.CANCELED, "The job was cancelled between two attempts.")


async def watch_attempt(ctx: Context, attempt: Attempt, log: LogFn = no_log, output: LogFn | None = None) -> Attempt:
    """Returns the attempt once it is over, and its retry is open if one is due. `output` gets what the job prints."""
    attempt, drained = await watch_to_end(ctx, attempt, log, output)
    was_finalized = attempt.phase >= Phase.FINALIZED
    if not was_finalized:
        archive = await check_archive(ctx, attempt, drained)
        # Filling the gaps takes a pod, and can wait until the retry runs.
        if _is_retried_whatever_its_log(attempt) and not attempt.is_given_up:
            archive = replace(archive, copies_unread=has_gaps(attempt, archive))
        elif not attempt.is_given_up:
            attempt, archive = await fill_gaps(ctx, attempt, archive, log)
        attempt = await finalize(ctx, attempt, archive, log)
    attempt = await try_record_usage(ctx, attempt, log)  # The gate counts its hours until it leaves.
    if attempt.phase < Phase.CLEANED_UP:
        if not attempt.is_given_up:
            await remove_readers(ctx, attempt)
        await release_gpus(ctx, attempt)
    retry = plan_retry(attempt)
    if not retry or retry.backoff_seconds or attempt.is_given_up:
        await leave_gate(ctx, attempt)
    if attempt.phase < Phase.CLEANED_UP and not attempt.is_given_up:
        attempt = await list_paths_at_end(ctx, attempt, log)
    # Before the clean-up, so that the job is never without an attempt that others would find and take over.
    if retry and not attempt.retried_by:
        attempt = await _follow_with(ctx, attempt, await open_retry(ctx, attempt, retry), log)
    return await clean_up(ctx, attempt, log, check_cluster=was_finalized)


async def _follow_with(ctx: Context, old: Attempt, new: Attempt, log: LogFn) -> Attempt:
    log(f"Attempt {old.number} ({old.id}) ended: {old.outcome}")
    if last_save := describe_last_save(old):
        log(last_save)
    if (old := await ctx.store.update_attempt(old.id, Attempt.link_retry, new.id)).retried_by == new.id:
        memory = new.job.get("memory")
        log(f"Starting attempt {new.number} ({new.id}){f' with memory {memory}' * (memory != old.job.get('memory'))}.")
    else:
        await stop_job(ctx, new.id, CANCELED_BETWEEN_ATTEMPTS)
    return old


def _is_retried_whatever_its_log(attempt: Attempt) -> bool:
    is_certain = attempt.outcome and attempt.outcome.reason in (
        *HANGS,
        Reason.EVICTED,
        Reason.PREEMPTED,
        Reason.NODE_LOST,
    )
    return bool(is_certain and plan_retry(attempt))


async def stop_job(
    ctx: Context, job_id: str, outcome: Outcome, log: LogFn = no_log, output: LogFn | None = None
) -> Attempt:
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
    return await watch_attempt(ctx, await ctx.store.attempt(attempt.id), log, output)


async def close_by_force(ctx: Context, job_id: str, who: str) -> Attempt:
    """For a job whose cluster is gone. Should that come back, the janitor deletes the Job."""
    message = f"{who} closed it by force, as its cluster could not be reached. Its pods were not seen to end."
    outcome, last = canceled(Reason.CLUSTER_GONE, message), await ctx.store.latest_attempt(job_id)
    for each in (*last.helpers, *last.log_readers, last.id):
        if (found := await ctx.store.find_attempt(each)) and found.phase < Phase.CLEANED_UP:
            attempt = await ctx.store.update_attempt(each, Attempt.stop, outcome)
            attempt = await finalize(ctx, attempt, await check_archive(ctx, attempt, set()))
            await try_record_usage(ctx, attempt)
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
        return await watch_attempt(ctx, attempt, log)
    if attempt.outcome and not attempt.outcome.provisional:
        with suppress(TimeoutError):
            await asyncio.wait_for(watch_attempt(ctx, attempt, log), _REFRESH_SECONDS)
        return await ctx.store.attempt(attempt.id)
    return attempt
