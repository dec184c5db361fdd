"""Ends an attempt that shows no sign of life, has fallen silent or no longer advances, with its stacks."""

import asyncio

from tao_airflow.context import Context
from tao_airflow.engine.diagnosis.failure import diagnose_hang
from tao_airflow.engine.ending.finalize import output_at_hand
from tao_airflow.engine.logs.collector import LogCollector
from tao_airflow.engine.observer import Observer
from tao_airflow.engine.stacks import keep_stacks, running_pods
from tao_airflow.pod.facts import current_ranks
from tao_airflow.retrying import monotonic
from tao_airflow.state.attempt import Role
from tao_airflow.state.reasons import Reason
from tao_airflow.state.updates import LogFn

# The kubelet enforces run_timeout, so the stacks are taken a little before it.
_LEAD_SECONDS, _LEAD_SHARE = 30.0, 0.25


class HangDetector:
    def __init__(self, ctx: Context, observer: Observer, logs: LogCollector, log: LogFn) -> None:
        self._ctx, self._observer, self._logs, self._log = ctx, observer, logs, log
        self._running_since: float | None = None
        self._is_run_timeout_handled = False

    async def check(self) -> float | None:
        """Returns the seconds after which to check again, if any."""
        attempt, job = self._observer.attempt, self._observer.job
        if attempt.wait or attempt.outcome:
            self._running_since = None
            return None
        self._running_since = self._running_since or monotonic()
        delays = [await self._before_run_timeout()]
        if seconds_still := self._logs.still_for():
            await self._end(Reason.STALL_TIMEOUT, seconds_still)
            return None
        for key, limit in job.hang_timeouts.items():
            is_stall = key == "stall_timeout"
            seconds, is_certain = self._logs.quiet_for() if is_stall else self._without_step_for()
            if seconds >= limit and is_certain:
                await self._end(Reason.STALL_TIMEOUT if is_stall else Reason.PROGRESS_TIMEOUT)
                return None
            delays.append(max(limit - seconds, 1.0 if seconds >= limit else 0.01))
        return min((delay for delay in delays if delay is not None), default=None)

    def _without_step_for(self) -> tuple[float, bool]:
        """A pod that joins or leaves an elastic job restarts its workers, and with them this clock."""
        seconds, is_certain = self._logs.without_step_for()
        pods = self._observer.attempt.pods.values()
        changed_at = max((at for pod in pods for at in (pod.started_at, pod.deleted_at) if at), default=0)
        return min(seconds, monotonic() - (self._running_since or 0), self._ctx.now() - changed_at), is_certain

    async def _before_run_timeout(self) -> float | None:
        attempt, limit = self._observer.attempt, self._observer.job.run_timeout
        placed = [pod.placed_at for pod in running_pods(attempt) if pod.placed_at]
        if not limit or not placed or attempt.role != Role.JOB or self._is_run_timeout_handled:
            return None
        if (left := min(placed) + limit - min(_LEAD_SECONDS, _LEAD_SHARE * limit) - self._ctx.now()) > 0:
            return left
        self._is_run_timeout_handled = True
        await keep_stacks(self._ctx, attempt, self._log)
        return None

    async def _end(self, reason: Reason, still_for: int = 0) -> None:
        ctx, attempt = self._ctx, self._observer.attempt
        await self._logs.save()
        ranks = current_ranks(attempt.pods)
        output = await output_at_hand(ctx, attempt, ranks, self._log)
        stacks = await keep_stacks(ctx, attempt, self._log)
        has_steps = self._logs.has_seen_step or bool(attempt.earlier.reached)
        outcome = await asyncio.to_thread(
            diagnose_hang, self._observer.job, reason, ranks, output, stacks, has_steps, still_for
        )
        await self._observer.report(outcome)
