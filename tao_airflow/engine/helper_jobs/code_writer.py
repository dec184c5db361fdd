"""Puts code that is too large for ConfigMaps beside a job's results, where every rank and attempt finds it."""

from collections.abc import AsyncIterator

from tao_airflow.context import Context
from tao_airflow.engine.helper_jobs.idle_pod import IDLE, idle_pod
from tao_airflow.engine.helper_jobs.placement import beside_results
from tao_airflow.errors import Refused
from tao_airflow.job.clouds import in_bucket
from tao_airflow.pod.code import path_in_results, travels_in_config_maps
from tao_airflow.state.attempt import Attempt, Role
from tao_airflow.state.outcome import Outcome
from tao_airflow.state.reasons import Reason
from tao_airflow.state.updates import LogFn
from tao_airflow.transfers.instructions import CONFIG, WORK, rclone_remote

_CHUNK_BYTES = 256 << 10
# An older API server cannot close the input, so its length is given.
_RECEIVE = 'draft=$1.$TAO_RUN_POD && mkdir -p "${1%/*}" && head -c "$2" >"$draft" && [ $(($(wc -c <"$draft"))) = "$2" ]'


def needs_writing(attempt: Attempt) -> bool:
    return bool(attempt.code and not travels_in_config_maps(attempt.code) and not attempt.preparation.code_in_results)


async def write_code(ctx: Context, attempt: Attempt, log: LogFn) -> Outcome | None:
    """Returns why the job must not start, if it failed."""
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
