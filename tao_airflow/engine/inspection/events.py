"""Keeps local copies of jobs' TensorBoard event files up to date, through a pod beside each job's results."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from tao_airflow.context import Context
from tao_airflow.engine.helper_jobs.idle_pod import results_reader
from tao_airflow.engine.inspection.copying import source_of
from tao_airflow.engine.inspection.event_files import copy_what_is_new
from tao_airflow.engine.watching import refresh_job
from tao_airflow.errors import Refused, TaoError
from tao_airflow.retrying import monotonic
from tao_airflow.state.ids import is_sweep_id
from tao_airflow.state.retry import needs_no_more_care
from tao_airflow.state.updates import LogFn
from tao_airflow.store.store import Store

_MAX_STARTING_PODS = 4
_PAUSE_SECONDS, _MAX_PAUSE_SECONDS, _RETRY_SECONDS = 3.0, 60.0, 15.0
_WHERE = "Have the program write them below $TAO_RESULTS_ROOT, since its working directory goes with the pod."


def jobs_of(store: Store, ids: Sequence[str]) -> list[str]:
    """Each job once, under the first of its ids that was given. A sweep stands for the trials that it has begun."""
    jobs: dict[str, str] = {}
    for given in ids:
        for job_id in [trial.job_id for trial in store.sweep(given).trials] if is_sweep_id(given) else [given]:
            if job_id:
                jobs.setdefault(store.attempt(job_id).first_id, job_id)
    if not jobs:
        raise Refused(f"Sweep {ids[0]} has no trial yet. Try again once `tao-airflow status {ids[0]}` lists one.")
    return list(jobs.values())


@asynccontextmanager
async def mirrored(ctx: Context, ids: Sequence[str], folder: Path, log: LogFn) -> AsyncIterator[list[dict[str, Any]]]:
    """The block begins once each job has been read, and gets what was found. No pod outlives it."""
    slots = asyncio.Semaphore(_MAX_STARTING_PODS)
    mirrors = [_Mirror(ctx, job_id, folder / job_id, log) for job_id in ids]
    tasks = [asyncio.create_task(mirror.follow(slots)) for mirror in mirrors]
    try:
        for mirror, task in zip(mirrors, tasks, strict=True):
            await asyncio.wait([mirror.first_read, task], return_when=asyncio.FIRST_COMPLETED)
            if task.done():
                task.result()
        if not any(mirror.files or mirror.goes_on for mirror in mirrors):
            raise Refused(" ".join(mirror.lack for mirror in mirrors[:5]))
        for mirror in mirrors:
            log(mirror.lack or f"Job {mirror.job_id} has {mirror.files} event file{'s' * (mirror.files > 1)}.")
        yield [{"id": each.job_id, "event_files": each.files, "updating": each.goes_on} for each in mirrors]
    finally:
        for task, mirror in zip(tasks, mirrors, strict=True):
            mirror.stop(task)
        await asyncio.gather(*tasks, return_exceptions=True)


class _Mirror:
    def __init__(self, ctx: Context, job_id: str, folder: Path, log: LogFn) -> None:
        self.job_id, self.files, self.goes_on = job_id, 0, False
        self.first_read = asyncio.get_running_loop().create_future()
        self._ctx, self._folder, self._log, self._error = ctx, folder, log, ""
        self._is_removing_pod = self._is_stopped = False

    @property
    def lack(self) -> str:
        if self._error:
            return f"The event files of job {self.job_id} cannot be read. {self._error}"
        if self.goes_on and not self.files:
            return f"Job {self.job_id} has no event files in its results yet. They show as soon as it writes some."
        return "" if self.files else f"Job {self.job_id} has no event files (*tfevents*) in its results. {_WHERE}"

    def stop(self, task: "asyncio.Task[None]") -> None:
        """A removal that was cut short would leave the pod."""
        self._is_stopped = True
        if not self._is_removing_pod:
            task.cancel()

    async def follow(self, slots: asyncio.Semaphore) -> None:
        """Until the job has ended. A pod that is lost, as with the job's node, is replaced."""
        while not self._is_stopped:
            try:
                await self._follow_with_one_pod(slots)
                return
            except (TaoError, OSError) as error:
                earlier, self._error, self._is_removing_pod = self._error, str(error), False
            if not self.first_read.done():
                self.goes_on = False
                return
            if not earlier:
                self._log(f"Warning: trying again. {self.lack}")
            if not self._is_stopped:
                await asyncio.sleep(_RETRY_SECONDS)

    async def _follow_with_one_pod(self, slots: asyncio.Semaphore) -> None:
        ctx = self._ctx
        async with AsyncExitStack() as stack:
            async with slots:
                attempt = await refresh_job(ctx, await ctx.store.latest_attempt(self.job_id))
                results = source_of(attempt, ".", None)
                pod = await stack.enter_async_context(results_reader(ctx, attempt, self._log))
                stack.callback(setattr, self, "_is_removing_pod", True)
            while True:
                # Asked first, so that the last copy has all that the job wrote.
                self.goes_on, began = not needs_no_more_care(await ctx.store.latest_attempt(self.job_id)), monotonic()
                self.files, self._error = await copy_what_is_new(pod, results, self._folder), ""
                with suppress(asyncio.InvalidStateError):
                    self.first_read.set_result(None)
                if not self.goes_on:
                    return
                # Results with many files are slow to list, and a bucket charges for it.
                await asyncio.sleep(min(_PAUSE_SECONDS + 5 * (monotonic() - began), _MAX_PAUSE_SECONDS))
