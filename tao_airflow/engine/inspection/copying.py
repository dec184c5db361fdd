"""Fetches a job's results. Only pods reach its volume, and the bucket's endpoint is the one that pods use."""

import asyncio
import os
import posixpath
import shutil
import tarfile
import tempfile
from pathlib import Path
from typing import IO

from tao_airflow.context import Context
from tao_airflow.engine.helper_jobs.idle_pod import results_reader
from tao_airflow.engine.watching import refresh_job
from tao_airflow.errors import InvalidInput, Refused
from tao_airflow.job.clouds import in_bucket
from tao_airflow.reporting.status import job_status
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.updates import LogFn
from tao_airflow.transfers.instructions import CONFIG, WORK, rclone_remote

# Links are followed, so that *_latest.pth is a checkpoint here too. GNU tar exits 1 for a file that grew meanwhile.
_PACK = """[ -e "$1" ] || { echo "There is no such file or folder." >&2; exit 2; }
cd "${1%/*}/" && tar -chf - "./${1##*/}" || { [ $? = 1 ] && tar --version 2>&1 | grep -q GNU; }"""
_DOWNLOAD = f'sh {CONFIG}/rclone.sh copyto "$2" "$1" || exit\n{_PACK}'


def source_of(attempt: Attempt, path: str, checkpoint: str | None) -> str:
    """`path` is within the results, or is the word `checkpoint`."""
    if attempt.results_deleted:
        raise Refused(f"The results of job {attempt.id} were deleted.")
    if path == "checkpoint":
        if not checkpoint:
            raise Refused(
                f"Job {attempt.id} has no checkpoint. It is known once the job has ended, if `checkpoint` names the "
                f"files. Give a path within the results, such as {attempt.id}:. for all."
            )
        return checkpoint
    inside = path.removeprefix(attempt.results_dir) if f"{path}/".startswith(f"{attempt.results_dir}/") else None
    relative = posixpath.normpath(path if inside is None else inside.lstrip("/"))
    if relative.startswith("/") or relative.split("/")[0] == ".." or "://" in (path if inside is None else ""):
        raise InvalidInput(f"{path} is not within the job's results, {attempt.results_dir}. Give a path from there.")
    return attempt.results_dir if relative == "." else f"{attempt.results_dir}/{relative}"


async def fetch_results(ctx: Context, job_id: str, path: str, destination: str, log: LogFn) -> Path:
    """As `cp -r` places it. Nothing is there until all has arrived."""
    attempt = await refresh_job(ctx, await ctx.store.latest_attempt(job_id), log)
    status = await ctx.store.query(job_status, attempt.id, ctx.now())
    source = source_of(attempt, path, status["checkpoint"])
    name = posixpath.basename(source)
    target = _target_of(destination, name)
    script, arguments = _PACK, [source]
    if in_bucket(source):
        script, arguments = _DOWNLOAD, [f"{WORK}/copy/{name}", rclone_remote(source)]
    try:
        await asyncio.to_thread(target.parent.mkdir, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=target.parent) as archive:
            async with results_reader(ctx, attempt, log) as pod:
                await pod.check(script, *arguments, stdout=archive.write)
            await asyncio.to_thread(_unpack, archive, name, target)
    except (Refused, OSError, tarfile.TarError) as error:
        raise Refused(f"{source} could not be copied to {target}. {error}") from None
    return target


def _target_of(destination: str, name: str) -> Path:
    path = Path(destination).expanduser()
    return path / name if path.is_dir() or destination.endswith(os.sep) else path


def _unpack(archive: IO[bytes], name: str, target: Path) -> None:
    archive.seek(0)
    with tempfile.TemporaryDirectory(prefix=".tao-", dir=target.parent) as draft, tarfile.open(fileobj=archive) as tar:
        tar.extractall(draft, filter="data")  # The job has written these names, and they must not lead out.
        if target.is_dir():
            shutil.copytree(Path(draft, name), target, symlinks=True, dirs_exist_ok=True, copy_function=os.replace)
        else:
            Path(draft, name).replace(target)
