"""From an open record to a Job: staging, the gate, the probe, the Secret, the submit, and further attempts."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from tao_airflow.context import Context
from tao_airflow.engine import admitting
from tao_airflow.engine.admitting import Passage
from tao_airflow.engine.helper_jobs.code_writer import needs_writing, write_code
from tao_airflow.engine.helper_jobs.nccl_probe import probe_nccl
from tao_airflow.engine.helper_jobs.staging import stage_inputs
from tao_airflow.engine.retries import open_retry
from tao_airflow.engine.stopping import abort_on_refusal
from tao_airflow.engine.submission import create_job, create_secret, find_lost_job, renew_secret
from tao_airflow.engine.watching import stop_job, watch_job
from tao_airflow.kube.client import ApiError
from tao_airflow.reporting.mlflow.runs import track_briefly
from tao_airflow.state.attempt import Attempt, Phase
from tao_airflow.state.outcome import Outcome, canceled
from tao_airflow.state.reasons import Reason
from tao_airflow.state.retry import plan_retry
from tao_airflow.state.stored_job import job_of
from tao_airflow.state.updates import LogFn

T = TypeVar("T")


async def ensure_secret(ctx: Context, job_id: str) -> Attempt:
    async with abort_on_refusal(partial(stop_job, ctx, job_id)):
        return await create_secret(ctx, await ctx.store.latest_attempt(job_id))


def is_unstaged(attempt: Attempt) -> bool:
    return (_lacks_inputs(attempt) or needs_writing(attempt)) and not attempt.outcome and not attempt.job_uid


def _lacks_inputs(attempt: Attempt) -> bool:
    return job_of(attempt).needs_staging and not attempt.inputs_ready


def is_unprobed(attempt: Attempt) -> bool:
    needs_probe = job_of(attempt).needs_nccl_probe and attempt.nccl_env is None
    return needs_probe and not attempt.outcome and not attempt.job_uid


async def current_attempt(ctx: Context, job_id: str) -> Attempt:
    """The last one, with the Secret that its helpers need, and with its Job if an earlier submit lost sight of it."""
    attempt = await ctx.store.latest_attempt(job_id)
    if (attempt.admitted_at or not attempt.plan_digest) and not attempt.outcome:
        attempt = await find_lost_job(ctx, attempt)
    return await ensure_secret(ctx, attempt.id) if is_unstaged(attempt) or is_unprobed(attempt) else attempt


async def stage(ctx: Context, attempt: Attempt, log: LogFn) -> Attempt:
    """It needs no GPU, and so comes before the gate."""
    async with abort_on_refusal(partial(stop_job, ctx, attempt.id)):
        if is_unstaged(attempt) and _lacks_inputs(attempt):
            result = await stage_inputs(ctx, attempt, job_of(attempt), log)
            attempt = await _save_result(ctx, attempt, result, Attempt.mark_staged)
        if is_unstaged(attempt):
            attempt = await _save_result(
                ctx, attempt, await write_code(ctx, attempt, log), Attempt.mark_code_in_results
            )
    return attempt


async def pass_gate(ctx: Context, attempt: Attempt, log: LogFn, *, wait: bool, look: bool = True) -> Passage:
    """Ends the job if it can never fit, or has waited for too long."""
    async with abort_on_refusal(partial(stop_job, ctx, attempt.id)):
        passage = await admitting.pass_gate(ctx, attempt, log, wait=wait, look=look)
    return Passage(await stop_job(ctx, attempt.id, passage.timed_out)) if passage.timed_out else passage


async def wait_at_gate(ctx: Context, job_id: str, log: LogFn) -> Attempt:
    return (await pass_gate(ctx, await ctx.store.latest_attempt(job_id), log, wait=True)).attempt


async def run_prerequisites(ctx: Context, job_id: str, log: LogFn) -> Attempt:
    """Stages the inputs, waits at the gate and probes NCCL. Where one fails, the job ends with its reason."""
    attempt = await stage(ctx, await ctx.store.latest_attempt(job_id), log)
    attempt = (await pass_gate(ctx, attempt, log, wait=True)).attempt
    if not is_unprobed(attempt):
        return attempt
    async with abort_on_refusal(partial(stop_job, ctx, job_id)), admitting.keeping_reservation(ctx, attempt):
        result = await probe_nccl(ctx, attempt, job_of(attempt), log)
    attempt = await _save_result(ctx, attempt, result, Attempt.mark_probed)
    return (await pass_gate(ctx, attempt, log, wait=True)).attempt


async def _save_result(
    ctx: Context, attempt: Attempt, result: T | Outcome, mark_passed: Callable[[Attempt, T, float], None]
) -> Attempt:
    if isinstance(result, Outcome):  # The rank and the exit code were the helper's, and the job has none.
        return await stop_job(ctx, attempt.id, replace(result, rank=None, exit_code=None))
    return await ctx.store.update_attempt(attempt.id, mark_passed, result, ctx.now())


async def submit(ctx: Context, job_id: str, log: LogFn) -> Attempt:
    """For a job that has passed the gate."""
    attempt = await ensure_secret(ctx, job_id)
    async with abort_on_refusal(partial(stop_job, ctx, job_id)):
        submitted = await create_job(ctx, await renew_secret(ctx, attempt))
    if submitted.submitted_at and not attempt.submitted_at:
        if queue := job_of(submitted).queue:
            log(f"{queue.title} decides when the job starts.")
        await admitting.mark_submitted(ctx, submitted)
        log(f"Submitted Job {attempt.backend_ref}; its results go to {attempt.results_dir}.")
    return submitted


async def launch(ctx: Context, job_id: str, log: LogFn) -> Attempt:
    """Every step after the record, for a caller that can wait where it is."""
    attempt = await run_prerequisites(ctx, (await current_attempt(ctx, job_id)).id, log)
    return await submit(ctx, attempt.id, log)


async def launch_unless_blocked(ctx: Context, job_id: str, log: LogFn) -> Attempt:
    """Leaves a job that must wait in the queue, for the caller to hand on."""
    attempt = await stage(ctx, await current_attempt(ctx, job_id), log)
    passage = await pass_gate(ctx, attempt, log, wait=False)
    return passage.attempt if passage.must_wait else await launch(ctx, attempt.id, log)


async def next_attempt(ctx: Context, job_id: str, log: LogFn) -> Attempt | None:
    """The attempt to watch, or the retry to launch, which this opens if it is due. None if the job is over."""
    old = await ctx.store.latest_attempt(job_id)
    if not old.is_over:
        return old
    retry = plan_retry(job_of(old), old)
    if retry is None:
        return None
    log(f"Attempt {old.number} ({old.id}) ended: {old.outcome}")
    # The watcher has seen the old pods end. Their Job would only hold the quota.
    if old.job_uid:
        with suppress(ApiError):
            await ctx.clusters[old.cluster].delete("Job", old.namespace, old.id, uid=old.job_uid)
    new = await open_retry(ctx, old, retry)
    if (await ctx.store.update_attempt(old.id, Attempt.link_retry, new.id)).retried_by != new.id:
        await stop_job(ctx, new.id, canceled(Reason.CANCELED, "The job was cancelled between two attempts."))
        return None
    log(f"Starting attempt {new.number} ({new.id})" + (f" with memory {retry.memory}." if retry.memory else "."))
    return new


def is_unlaunched_retry(attempt: Attempt) -> bool:
    return attempt.phase == Phase.OPEN and attempt.number > 1


async def run_with_retries(ctx: Context, job_id: str, log: LogFn) -> Attempt:
    """Watches the job to its end, over as many attempts as it takes."""
    while attempt := await next_attempt(ctx, job_id, log):
        if is_unlaunched_retry(attempt):
            await launch(ctx, attempt.id, log)
        await watch_job(ctx, attempt.id, log)
    await track_briefly(ctx, job_id, log)
    return await ctx.store.latest_attempt(job_id)


async def follow_attempts(ctx: Context, job_id: str, log: LogFn) -> Attempt:
    """Watches a DAG's job to its end. Only its task has the job's credentials, so only that starts attempts."""
    attempt = await watch_job(ctx, job_id, log)
    job = job_of(attempt)
    deadline = (attempt.ended_at or 0) + job.start_timeout
    if plan_retry(job, attempt):
        log(
            f"Attempt {attempt.number} ({attempt.id}) ended: {attempt.outcome}\nWaiting for its task to start the next."
        )
    while not attempt.retried_by and plan_retry(job, attempt) and ctx.now() < deadline:
        await asyncio.sleep(1)
        attempt = await ctx.store.attempt(attempt.id)
    return await follow_attempts(ctx, attempt.retried_by, log) if attempt.retried_by else attempt
