"""From an open record to a Job: staging, the gate, the probe, the Secret, and the submit."""

from collections.abc import Callable
from contextlib import aclosing, nullcontext
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from tao_airflow.context import Context
from tao_airflow.engine.cache.deciding import consult_cache, is_undecided
from tao_airflow.engine.clusters import choosing
from tao_airflow.engine.helper_jobs.data_paths import data_paths, list_paths
from tao_airflow.engine.helper_jobs.nccl_probe import probe_nccl
from tao_airflow.engine.helper_jobs.staging import needs_writing, stage_inputs, write_code
from tao_airflow.engine.job_secret import create_secret, renew_secret
from tao_airflow.engine.queueing import queue_entries
from tao_airflow.engine.queueing.admitting import Passage
from tao_airflow.engine.stopping import abort_on_refusal
from tao_airflow.engine.submission import create_job, find_lost_job
from tao_airflow.engine.watching import stop_job
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.outcome import Outcome
from tao_airflow.state.stored_job import job_of
from tao_airflow.state.updates import LogFn

T = TypeVar("T")


async def ensure_secret(ctx: Context, job_id: str) -> Attempt:
    async with abort_on_refusal(partial(stop_job, ctx, job_id)):
        return await create_secret(ctx, await ctx.store.latest_attempt(job_id))


def is_unstaged(attempt: Attempt) -> bool:
    if attempt.outcome or attempt.job_uid:
        return False
    return _lacks_inputs(attempt) or needs_writing(attempt) or _lacks_listing(attempt) or is_undecided(attempt)


def _lacks_listing(attempt: Attempt) -> bool:
    return not attempt.preparation.paths_listed and bool(data_paths(job_of(attempt)))


def _lacks_inputs(attempt: Attempt) -> bool:
    return job_of(attempt).needs_staging and not attempt.preparation.inputs_ready


def is_unprobed(attempt: Attempt) -> bool:
    needs_probe = job_of(attempt).needs_nccl_probe and attempt.preparation.nccl_env is None
    return needs_probe and not attempt.outcome and not attempt.job_uid


def needs_helpers(attempt: Attempt) -> bool:
    if attempt.is_unplaced:
        return any(needs_helpers(attempt.at(site)) for site in attempt.sites)
    return is_unstaged(attempt) or is_unprobed(attempt)


async def current_attempt(ctx: Context, job_id: str) -> Attempt:
    """The last one, with the Secret that its helpers need, and with its Job if an earlier submit lost sight of it."""
    attempt = await ctx.store.latest_attempt(job_id)
    if attempt.admission.at and not attempt.outcome:  # Nothing is submitted before it is admitted.
        attempt = await find_lost_job(ctx, attempt)
    return await ensure_secret(ctx, attempt.id) if needs_helpers(attempt) else attempt


async def stage(ctx: Context, attempt: Attempt, log: LogFn) -> Attempt:
    """It needs no GPU, and so comes before the gate. But it does need a cluster."""
    if attempt.is_unplaced:
        return attempt
    said = attempt.preparation.data_warnings
    async with abort_on_refusal(partial(stop_job, ctx, attempt.id)):
        if is_unstaged(attempt) and _lacks_inputs(attempt):
            result = await stage_inputs(ctx, attempt, job_of(attempt), log)
            attempt = await _save_result(ctx, attempt, result, Attempt.mark_staged)
        if is_unstaged(attempt) and _lacks_listing(attempt):
            attempt = await _save_result(ctx, attempt, await list_paths(ctx, attempt, log), Attempt.mark_paths_listed)
        if is_unstaged(attempt) and is_undecided(attempt):
            attempt = await consult_cache(ctx, attempt, log)
        if is_unstaged(attempt):
            attempt = await _save_result(
                ctx, attempt, await write_code(ctx, attempt, log), Attempt.mark_code_in_results
            )
    for warning in attempt.preparation.data_warnings[len(said) :]:
        log(f"Warning: {warning}")
    return attempt


async def _pass_gate(ctx: Context, attempt: Attempt, log: LogFn, until: Callable[[Passage], bool]) -> Passage:
    """Ends the job if it can never fit, or has waited too long."""
    async with (
        abort_on_refusal(partial(stop_job, ctx, attempt.id)),
        aclosing(choosing.passages(ctx, attempt, log)) as passages,
    ):
        while not until(passage := await anext(passages)):
            pass
    return Passage(await stop_job(ctx, attempt.id, passage.timed_out)) if passage.timed_out else passage


async def ask_gate(ctx: Context, attempt: Attempt, log: LogFn) -> Passage:
    """A job that must wait keeps its place for a while, for the caller to hand on."""
    return await _pass_gate(ctx, attempt, log, until=lambda _: True)


async def wait_at_gate(ctx: Context, job_id: str, log: LogFn) -> Attempt:
    attempt = await ctx.store.latest_attempt(job_id)
    return (await _pass_gate(ctx, attempt, log, until=lambda passage: not passage.must_wait)).attempt


async def run_prerequisites(ctx: Context, job_id: str, log: LogFn) -> Attempt:
    """Stages the inputs, waits at the gate and probes NCCL. Where one fails, the job ends with its reason."""
    if (attempt := await ctx.store.latest_attempt(job_id)).is_unplaced:
        attempt = await wait_at_gate(ctx, job_id, log)
    if attempt.sites and needs_helpers(attempt):
        attempt = await ensure_secret(ctx, attempt.id)
    # The GPUs that decided on its cluster are kept through a mere check of its data, but not through a download.
    is_brief = attempt.sites and not any(map(job_of(attempt).mount_of, attempt.job.get("inputs", ())))
    if attempt.sites and not is_brief and is_unstaged(attempt):
        await queue_entries.leave_gate(ctx, attempt)
    async with queue_entries.keeping_reservation(ctx, attempt) if is_brief else nullcontext():
        await stage(ctx, attempt, log)
    if not is_unprobed(attempt := await wait_at_gate(ctx, job_id, log)):
        return attempt
    async with abort_on_refusal(partial(stop_job, ctx, job_id)), queue_entries.keeping_reservation(ctx, attempt):
        result = await probe_nccl(ctx, attempt, job_of(attempt), log)
    await _save_result(ctx, attempt, result, Attempt.mark_probed)
    return await wait_at_gate(ctx, job_id, log)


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
        await queue_entries.mark_submitted(ctx, submitted)
        log(f"Submitted Job {attempt.backend_ref}; its results go to {attempt.results_dir}.")
    return submitted


async def launch(ctx: Context, job_id: str, log: LogFn) -> Attempt:
    """Every step after the record, for a caller that can wait where it is."""
    attempt = await run_prerequisites(ctx, (await current_attempt(ctx, job_id)).id, log)
    return await submit(ctx, attempt.id, log)


async def launch_unless_blocked(ctx: Context, job_id: str, log: LogFn) -> Attempt:
    passage = await ask_gate(ctx, await stage(ctx, await current_attempt(ctx, job_id), log), log)
    return passage.attempt if passage.must_wait else await launch(ctx, job_id, log)
