"""Ends an attempt that has fallen silent or no longer advances, and takes the stacks before any timeout."""

import asyncio
import math

from tao_airflow.context import Context
from tao_airflow.engine.diagnosis.failure import diagnose_hang
from tao_airflow.engine.diagnosis.installing import is_installing
from tao_airflow.engine.finalize import output_at_hand, output_of_ranks
from tao_airflow.engine.logs.collector import LogCollector
from tao_airflow.engine.observer import Observer
from tao_airflow.engine.stacks import keep_stacks, running_pods
from tao_airflow.job.requirements import asks_for_packages
from tao_airflow.pod.facts import current_ranks
from tao_airflow.retrying import monotonic
from tao_airflow.state.attempt import Role
from tao_airflow.state.reasons import Reason
from tao_airflow.state.updates import LogFn, no_log

# The kubelet enforces run_timeout, so the stacks are taken a little before it.
_LEAD_SECONDS, _LEAD_SHARE = 30.0, 0.25
_INSTALL_POLL_SECONDS = 5.0


class HangDetector:
    def __init__(self, ctx: Context, observer: Observer, logs: LogCollector, log: LogFn) -> None:
        self._ctx, self._observer, self._logs, self._log = ctx, observer, logs, log
        self._running_since: float | None = None
        self._is_run_timeout_handled = False
        self._is_installed, self._installing_at = False, -math.inf

    async def check(self) -> float | None:
        """Returns the seconds after which to check again, if any."""
        attempt, job = self._observer.attempt, self._observer.job
        if attempt.wait or attempt.outcome:
            self._running_since = None
            return None
        self._running_since = self._running_since or monotonic()
        delays = [await self._before_run_timeout()]
        if await self._is_installing():
            return min(filter(None, (*delays, _INSTALL_POLL_SECONDS)))
        for reason, limit, measure in (
            (Reason.STALL_TIMEOUT, job.stall_timeout, self._logs.quiet_for),
            (Reason.PROGRESS_TIMEOUT, job.progress_timeout, self._without_step_for),
        ):
            if limit:
                seconds, is_certain = measure()
                seconds = min(seconds, monotonic() - self._installing_at)
                if seconds >= limit and is_certain:
                    await self._end(reason, limit)
                    return None
                delays.append(max(limit - seconds, 1.0 if seconds >= limit else 0.01))
        return min((delay for delay in delays if delay is not None), default=None)

    async def _is_installing(self) -> bool:
        """Whether a rank has yet to get its `requirements`. The clocks start when all have."""
        attempt, job = self._observer.attempt, self._observer.job
        if self._is_installed or not asks_for_packages(job.requirements):
            return False
        if not (job.stall_timeout or job.progress_timeout) or attempt.role != Role.JOB:
            return False
        await self._logs.save()
        ranks = running_pods(attempt)
        output = await output_of_ranks(self._ctx, attempt, ranks, attempt.archive.streams, no_log)
        self._is_installed = bool(ranks) and not any(is_installing(output.tails.get(pod.name, ())) for pod in ranks)
        self._installing_at = monotonic()
        return not self._is_installed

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

    async def _end(self, reason: Reason, limit: float) -> None:
        ctx, attempt = self._ctx, self._observer.attempt
        await self._logs.save()
        ranks = current_ranks(attempt.pods)
        output = await output_at_hand(ctx, attempt, ranks, self._log)
        stacks = await keep_stacks(ctx, attempt, self._log)
        has_steps = self._logs.has_seen_step or bool(attempt.earlier.reached)
        outcome = await asyncio.to_thread(diagnose_hang, self._observer.job, reason, ranks, output, stacks, has_steps)
        await self._observer.report(outcome)
