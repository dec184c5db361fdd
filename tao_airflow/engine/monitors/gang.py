"""Two partly placed jobs would hold each other's GPUs for ever, so one suspends its Job until all its pods fit."""

import asyncio
import random
from collections.abc import Callable

from tao_airflow.context import Context
from tao_airflow.engine.diagnosis.assessment import gang_release_time
from tao_airflow.engine.queueing import admitting, queue_entries
from tao_airflow.engine.submission import demand_of_attempt
from tao_airflow.job.model import TaoJob
from tao_airflow.pod.facts import is_finished
from tao_airflow.scheduling.capacity import verdicts
from tao_airflow.scheduling.capacity.feed import capacity_feed
from tao_airflow.state import labels
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.reasons import Reason
from tao_airflow.state.snapshot import JobSnapshot
from tao_airflow.state.stored_job import job_of
from tao_airflow.state.updates import LogFn


class GangPlacement:
    def __init__(self, ctx: Context, log: LogFn, on_resume: Callable[[], None]) -> None:
        self._ctx, self._log, self._on_resume = ctx, log, on_resume
        self._resuming: asyncio.Task[None] | None = None

    def close(self) -> None:
        if self._resuming:
            self._resuming.cancel()

    async def check(self, attempt: Attempt, job: TaoJob, snapshot: JobSnapshot) -> float | None:
        """Returns the seconds after which to check again, if any."""
        if self._resuming and self._resuming.done():
            resumed, self._resuming = self._resuming, None
            resumed.result()
            return 1.0
        is_suspended = attempt.wait and attempt.wait.reason == Reason.SUSPENDED_FOR_GANG
        if is_suspended and not self._resuming and all(map(is_finished, snapshot.pods)):
            self._resuming = asyncio.create_task(self._resume(attempt))
            self._resuming.add_done_callback(lambda _: self._on_resume())
        due = None if attempt.outcome else gang_release_time(job, attempt, snapshot, self._ctx.settings)
        if due is None or due > self._ctx.now():
            return due and due - self._ctx.now()
        await self._set_suspended(attempt, since=str(round(self._ctx.now())))
        return 1.0

    async def _resume(self, attempt: Attempt) -> None:
        ctx = self._ctx
        size = 0
        if queue_entries.uses_gate(attempt):
            standing = await admitting.wait_to_resume(ctx, attempt, self._log)
            size = len(standing.entry.nodes) * job_of(attempt).is_elastic
            if standing.verdict.verdict != "now" or ctx.settings.autoscaled:
                await self._pause(is_guess=True)
        else:
            await self._wait_for_room(attempt)
        await self._set_suspended(attempt, since=None, size=size)
        await queue_entries.mark_submitted(ctx, attempt)

    async def _wait_for_room(self, attempt: Attempt) -> None:
        """For a probe, which runs in its job's reservation, and for a Volcano that forms no gang."""
        ctx, demand = self._ctx, await demand_of_attempt(self._ctx, attempt)
        with capacity_feed(ctx, attempt.cluster):
            verdict = "later"
            while verdict in ("later", "never"):
                verdict = (await verdicts.wait_for_room(ctx, attempt.cluster, demand, self._log)).verdict
                await self._pause(is_guess=verdict != "now" or ctx.settings.autoscaled)
                verdict = (await verdicts.current_verdict(ctx, attempt.cluster, demand)).verdict

    async def _pause(self, *, is_guess: bool) -> None:
        """Without a reservation every suspended job would take the same GPUs, so each has its own delay."""
        await asyncio.sleep(random.uniform(0, self._ctx.settings.gang_timeout * (2 if is_guess else 0.2)))

    async def _set_suspended(self, attempt: Attempt, since: str | None, size: int = 0) -> None:
        spec = {"suspend": bool(since)} | ({"parallelism": size} if size else {})
        changes = {"metadata": {"annotations": {labels.SUSPENDED_FOR_GANG: since}}, "spec": spec}
        await self._ctx.clusters[attempt.cluster].patch(
            "Job", attempt.namespace, attempt.id, changes, uid=attempt.job_uid
        )
