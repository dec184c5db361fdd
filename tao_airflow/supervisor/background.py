"""Goes on where a command has returned. One process waits at the gate for all jobs that have the same settings."""

import asyncio
import fcntl
import hashlib
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import click

from tao_airflow.context import Context, open_context
from tao_airflow.engine import launching
from tao_airflow.errors import RetryableError, TaoError, Unavailable
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.ids import is_id, is_sweep_id
from tao_airflow.state.updates import no_log
from tao_airflow.supervisor.sweeping import run_sweep

_POLL_SECONDS = 0.25
_RETRY_SECONDS = 30.0
_SETTINGS = ("AIRFLOW", "TAO_", "KUBE", "AWS_", "AZURE_", "GOOGLE_")


async def leave_in_background(ctx: Context, job_id: str) -> bool:
    """False if the job is not at the gate. Its Secret is made here, where its variables are."""
    if is_sweep_id(job_id):
        if is_left := not (sweep := await ctx.store.sweep(job_id)).origin and not sweep.outcome:
            await asyncio.to_thread(_hand_over, job_id)
        return is_left
    if not (attempt := await ctx.store.latest_attempt(job_id)).is_at_gate or attempt.origin:
        return False
    await launching.ensure_secret(ctx, attempt.id)
    await ctx.store.update_attempt(attempt.id, Attempt.detach)
    await asyncio.to_thread(_hand_over, attempt.id)
    return True


def _hand_over(job_id: str) -> None:
    settings = sorted(item for item in os.environ.items() if item[0].startswith(_SETTINGS))
    if is_sweep_id(job_id):  # It makes Secrets from this process's variables, and so shares no process.
        settings.append(("sweep", job_id))
    digest = hashlib.sha256(repr((sys.executable, settings)).encode()).hexdigest()[:16]
    folder = Path(click.get_app_dir("tao-airflow"), "waiting", digest)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / job_id).touch()
        with _locked(folder, fcntl.LOCK_SH) as is_free:
            pass
    except OSError as error:
        raise Unavailable(
            f"Job {job_id} cannot wait in the background: {error}. Set XDG_CONFIG_HOME to a folder that can be "
            f"written, or wait for it with `tao-airflow status {job_id} --wait`."
        ) from None
    if is_free:
        command, quiet = [sys.executable, "-P", "-m", __name__, str(folder)], subprocess.DEVNULL
        subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True)


@contextmanager
def _locked(folder: Path, kind: int) -> Iterator[bool]:
    with (folder / ".lock").open("a") as lock:
        try:
            fcntl.flock(lock, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            yield False
        else:
            yield True


def _ids_in(folder: Path) -> set[str]:
    return set(filter(is_id, (path.name for path in folder.glob("*"))))


async def _serve(folder: Path) -> None:
    async def launch(job_id: str) -> None:
        try:
            await (run_sweep if is_sweep_id(job_id) else launching.launch)(ctx, job_id, no_log)
        except RetryableError:
            await asyncio.sleep(_RETRY_SECONDS)
            return
        except TaoError:  # Its record says why.
            pass
        (folder / job_id).unlink(missing_ok=True)

    async with open_context("command line", long_lived=True) as ctx:
        tasks: dict[str, asyncio.Task[None]] = {}
        while ids := _ids_in(folder):
            for job_id in [job_id for job_id, task in tasks.items() if task.done()]:
                tasks.pop(job_id).result()
            tasks |= {job_id: asyncio.create_task(launch(job_id)) for job_id in ids - tasks.keys()}
            await asyncio.sleep(_POLL_SECONDS)


def _main(folder: Path) -> None:
    """A job that comes as this is about to end finds the lock held, so the folder is read again without it."""
    while _ids_in(folder):
        with suppress(FileNotFoundError), _locked(folder, fcntl.LOCK_EX) as is_ours:
            if not is_ours:
                return
            asyncio.run(_serve(folder))


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
