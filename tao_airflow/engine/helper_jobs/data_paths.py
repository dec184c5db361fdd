"""A pod without GPUs takes the fingerprints of the paths that a job reads: before each attempt, and after the last."""

from contextlib import suppress

from tao_airflow.context import Context
from tao_airflow.engine.helper_jobs.placement import beside_results
from tao_airflow.engine.helper_jobs.runner import (
    describe_state,
    output_of,
    run_prerequisite,
    temporary_helper,
    watch_helper,
)
from tao_airflow.errors import TaoError
from tao_airflow.job.model import TaoJob
from tao_airflow.job.values import is_within
from tao_airflow.state.attempt import Attempt, Role
from tao_airflow.state.data import DataSet, Listing
from tao_airflow.state.outcome import Outcome
from tao_airflow.state.reasons import Reason
from tao_airflow.state.stored_job import job_of
from tao_airflow.state.updates import LogFn
from tao_airflow.training.tao.spec.prepare import input_paths
from tao_airflow.transfers.fingerprints import Report, reports_in, texts_of
from tao_airflow.transfers.instructions import CONFIG

_QUEUE_SECONDS = 120.0


def data_paths(job: TaoJob) -> list[str]:
    """Those under `data`, and those that a TAO spec names for its action to read."""
    named = [each.path for each in input_paths(job) if each.need != "creatable"] if job.volumes else []
    given = [path for path in job.data if not any(is_within(path, top) for top in job.inputs)]
    return list(dict.fromkeys((*given, *(path for path in named if not any(is_within(path, top) for top in given)))))


async def list_paths(ctx: Context, attempt: Attempt, log: LogFn) -> Listing | Outcome:
    """A fingerprint that cannot be taken is unknown, and the job runs."""
    job = job_of(attempt)
    results, paths = job.results_root or job.results_dir or "", data_paths(job)
    listed = [path for path in paths if not is_within(results, path) and (ctx.settings.probe_paths or path in job.data)]
    lines, warnings = await _run(ctx, attempt, listed, log) if listed else ([], [])
    absent = [listed[int(number)] for number in texts_of("NoPath", lines) if number.strip().isdigit()]
    if not job.pre_commands and (missing := [path for path in absent if path in job.data]):
        message = " ".join(f"{path} does not exist." for path in missing)
        remedy = "Correct the path in `data`, or put the data on the volume."
        return Outcome("ERROR", Reason.MISSING_INPUT, message, remedy, err_class="ERR_PROGRAM")
    reports = {listed[number]: report for number, report in reports_in(lines).items()}
    if unknown := [path for path, report in reports.items() if not report.fingerprint]:
        warnings.append(
            f"{', '.join(unknown)} has no fingerprint: it could not be listed whole, or its files have no times."
        )
    found: list[DataSet] = [
        reports.get(path, Report()).data_set(path) for path in paths if path in job.data or path not in absent
    ]
    return Listing(found, warnings)


async def list_paths_at_end(ctx: Context, attempt: Attempt, log: LogFn) -> Attempt:
    """The data may have changed while it waited or ran. Only a job with `data` or `cache` is worth another pod."""
    known, is_complete = attempt.preparation, attempt.outcome and attempt.outcome.reason == Reason.COMPLETED
    paths = [each.source for each in known.paths if each.fingerprint]
    if not is_complete or known.paths_listed_at_end or not paths or not any(map(attempt.job.get, ("data", "cache"))):
        return attempt
    lines: list[str] = []
    with suppress(TaoError):
        async with temporary_helper(ctx, attempt, Role.DATA_LISTER, await _lister(ctx, attempt, paths)) as helper:
            lines = await output_of(ctx, await watch_helper(ctx, helper.id), more_lines=len(paths))
    now = [report.data_set(paths[number]) for number, report in reports_in(lines).items()]
    attempt = await ctx.store.update_attempt(attempt.id, Attempt.mark_paths_listed_at_end, now)
    for warning in attempt.preparation.data_warnings[len(known.data_warnings) :]:
        log(f"Warning: {warning}")
    return attempt


async def _lister(ctx: Context, attempt: Attempt, paths: list[str]) -> TaoJob:
    command = ["sh", f"{CONFIG}/list-data.sh", attempt.first_id, *paths]
    memory = {"memory": "1Gi"} if attempt.job.get("memory") else {}
    return await beside_results(ctx, attempt, command, queue_timeout=_QUEUE_SECONDS, **memory)


async def _run(ctx: Context, attempt: Attempt, paths: list[str], log: LogFn) -> tuple[list[str], list[str]]:
    """The pod's output, or a warning."""
    lister = await _lister(ctx, attempt, paths)
    helper = await run_prerequisite(ctx, attempt, Role.DATA_LISTER, "", lambda _: lister, log)
    if helper.outcome and helper.outcome.state == "COMPLETE":
        return await output_of(ctx, helper, more_lines=len(paths)), []
    return [], [f"No fingerprint was taken of {', '.join(paths)}. {describe_state(helper)}"]
