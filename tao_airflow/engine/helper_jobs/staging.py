"""Before a job takes its GPUs, a pod without any proves its inputs, and puts them and its code in place."""

import re
from collections.abc import AsyncIterator
from typing import Any

from msgspec.structs import replace

from tao_airflow.context import Context
from tao_airflow.engine.helper_jobs.idle_pod import IDLE, idle_pod
from tao_airflow.engine.helper_jobs.jobs import for_transfers
from tao_airflow.engine.helper_jobs.placement import beside_results, on_gpu_nodes
from tao_airflow.engine.helper_jobs.readers import ended_readers
from tao_airflow.engine.helper_jobs.runner import output_of, run_prerequisite
from tao_airflow.engine.submission import demand_of_attempt
from tao_airflow.errors import Refused
from tao_airflow.job.clouds import in_bucket
from tao_airflow.job.model import TaoJob
from tao_airflow.kube.client import ApiError
from tao_airflow.pod.code import path_in_results, travels_in_config_maps
from tao_airflow.state.attempt import Attempt, Role
from tao_airflow.state.data import Listing
from tao_airflow.state.outcome import Outcome
from tao_airflow.state.reasons import Reason
from tao_airflow.state.updates import LogFn
from tao_airflow.transfers.fingerprints import Report, readers_in, reports_in, texts_of
from tao_airflow.transfers.instructions import CONFIG, WORK, rclone_remote, staged_fields, staging_command

# By the word with which fetch.sh reports each fault.
_REMEDIES = {
    "MissingInput": "Correct the address, or list the input in `optional_inputs`. A folder's address ends in a slash.",
    "InputConflict": "Give the input another path, or delete what is at this one to have it fetched again.",
    "BadArchive": "Pack it again with tar, with relative names and links that stay inside it.",
    "ClaimNotWritable": "Make the folder writable for that user, or set securityContext in `pod_overlay`.",
    "ResultsNotWritable": "Create the bucket, or give the job a Connection that may write there.",
    "DataChanged": "Run the job again, on the data as it is now. Write each version of a data set to a new prefix.",
    "FetchFailed": "Check the address, that pods can reach it, and the job's Connection or `secrets`.",
}
_REPORT = re.compile(rf"tao: (Absent|Commit|{'|'.join(_REMEDIES)}): (.*)")
_CHUNK_BYTES = 256 << 10
# An older API server cannot close the input, so its length is given.
_RECEIVE = 'draft=$1.$TAO_RUN_POD && mkdir -p "${1%/*}" && head -c "$2" >"$draft" && [ $(($(wc -c <"$draft"))) = "$2" ]'


async def stage_inputs(ctx: Context, attempt: Attempt, job: TaoJob, log: LogFn) -> dict[str, Any] | Outcome:
    """The fields of the job that change, or why it must not start."""
    helper, lines = await _run_stager(ctx, attempt, job, log)
    if (readers := readers_in(lines)) and helper.outcome and helper.outcome.state == "COMPLETE":
        helper, lines = await _run_stager(ctx, attempt, job, log, await ended_readers(ctx, readers))
    assert helper.outcome
    reports = [(found[1], found[2]) for line in lines if (found := _REPORT.fullmatch(line))]
    if helper.outcome.state == "COMPLETE":
        absent = {address for word, address in reports if word == "Absent"}
        if isinstance(listing := _listing(job, attempt.first_id, lines, absent), Outcome):
            return listing
        await ctx.store.update_attempt(attempt.id, Attempt.set_input_data, listing)
        pinned = (text.partition(" ") for word, text in reports if word == "Commit")
        return staged_fields(job, absent, {address: commit for commit, _, address in pinned})
    errors = [(word, text) for word, text in reports if word in _REMEDIES]
    if not errors or helper.outcome.state != "ERROR":
        return replace(helper.outcome, message=f"Staging the job's data failed. {helper.outcome.message}")
    remedies = dict.fromkeys(_REMEDIES[word] for word, _ in errors)
    message = " ".join(f"{text.rstrip('.')}." for _, text in errors)
    if any(job.volume_of(path) for path in job.inputs):
        remedies["To read a path as it is on the volume, list it under `data` in place of `inputs`."] = None
    shown = helper.outcome.log_lines if errors[0][0] == "FetchFailed" else ()
    return Outcome("ERROR", Reason(errors[0][0]), message, " ".join(remedies), err_class="ERR_PROGRAM", log_lines=shown)


async def _run_stager(
    ctx: Context, attempt: Attempt, job: TaoJob, log: LogFn, ended: list[str] | None = None
) -> tuple[Attempt, list[str]]:
    """With its output. Until it is told which readers have `ended`, it asks before it changes an input that is held."""
    size = {key: amount for key, amount in {"cpu": "1", "memory": "1Gi"}.items() if getattr(job, key)}
    command = staging_command(job, attempt.results_dir, attempt.preparation.input_states, attempt.first_id, ended)
    stager = for_transfers(job, ctx.settings.transfer_image, command, **size)
    if await _binds_a_claim(ctx, attempt):
        stager = await on_gpu_nodes(ctx, attempt, stager) or stager
    helper = await run_prerequisite(ctx, attempt, Role.STAGING, "" if ended is None else "told", lambda _: stager, log)
    return helper, await output_of(ctx, helper, more_lines=4 * len(job.inputs))


def _listing(job: TaoJob, reader: str, lines: list[str], absent: set[str]) -> Listing | Outcome:
    reports = reports_in(lines)
    found = {path: reports.get(number) for number, path in enumerate(job.inputs) if job.inputs[path] not in absent}
    if lost := [path for path, report in found.items() if report is None and job.volume_of(path)]:
        message = f"The staging pod's log is incomplete, and does not say which state of {', '.join(lost)} to read."
        return Outcome("ERROR", Reason.FETCH_FAILED, message, "Submit the job again.", err_class="ERR_INFRA")
    return Listing(
        list(dict.fromkeys((report or Report()).data_set(job.inputs[path]) for path, report in found.items())),
        warnings=[text.strip() for text in texts_of("Edited", lines)],
        input_states={path: report.state(reader) for path, report in found.items() if report},
    )


async def _binds_a_claim(ctx: Context, attempt: Attempt) -> bool:
    """A volume whose storage class waits for a first pod is made where that pod runs."""
    api, names = ctx.clusters[attempt.cluster], (await demand_of_attempt(ctx, attempt)).claims
    try:
        claims = [await api.get("PersistentVolumeClaim", attempt.namespace, name) for name in names]
    except ApiError:
        return True
    return any(claim and claim["status"].get("phase") != "Bound" for claim in claims)


def needs_writing(attempt: Attempt) -> bool:
    return bool(attempt.code and not travels_in_config_maps(attempt.code) and not attempt.preparation.code_in_results)


async def write_code(ctx: Context, attempt: Attempt, log: LogFn) -> Outcome | None:
    """Puts code that is too large for ConfigMaps beside the results. Returns why the job must not start, if so."""
    assert attempt.code
    archive = await ctx.store.call(ctx.store.blocking.code.read, attempt.code)
    target, size = f"{attempt.results_dir}/{path_in_results(attempt.code)}", str(len(archive))
    log(f"Putting the job's code, {len(archive) / 2**20:.0f} MiB, in {target}.")
    script, arguments = f'{_RECEIVE} && mv "$draft" "$1"', [target, size]
    if in_bucket(target):
        script = f'{_RECEIVE} && sh {CONFIG}/rclone.sh copyto "$draft" "$3"'
        arguments = [f"{WORK}/code", size, rclone_remote(target)]
    try:
        async with idle_pod(ctx, attempt, Role.CODE_WRITER, await beside_results(ctx, attempt, IDLE), log) as pod:
            await pod.check(script, *arguments, stdin=_chunks(archive))
    except Refused as error:
        remedy = (
            "Check that the job's user can write its results, or ship less: up to 12 MB, packed, needs no such pod."
        )
        return Outcome(
            "ERROR", Reason.BAD_CODE, f"The code could not be put in {target}. {error}", remedy, "ERR_PROGRAM"
        )
    return None


async def _chunks(data: bytes) -> AsyncIterator[bytes]:
    for start in range(0, len(data), _CHUNK_BYTES):
        yield data[start : start + _CHUNK_BYTES]
