"""Saves the samples of an attempt's GPUs, tells what is found in them, and ends a job whose GPUs stay idle."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from tao_airflow.compat import metrics
from tao_airflow.context import Context
from tao_airflow.engine.logs.collector import LogCollector
from tao_airflow.engine.observer import Observer
from tao_airflow.errors import TaoError
from tao_airflow.pod.facts import current_ranks
from tao_airflow.retrying import monotonic
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.attempt_parts import LogStream
from tao_airflow.state.gpus import GpuUse
from tao_airflow.state.outcome import Outcome
from tao_airflow.state.reasons import Reason
from tao_airflow.state.updates import LogFn
from tao_airflow.store.gpus import add_samples
from tao_airflow.training.gpus.findings import find
from tao_airflow.training.gpus.history import GAP_SECONDS, GpuHistory
from tao_airflow.training.gpus.samples import SAMPLE_SECONDS, read_sample
from tao_airflow.training.gpus.views import summary

_MAX_SAVES_PER_SECOND = 3  # Of all jobs together.
_LONGEST_PAUSE_SECONDS, _STORE_SECONDS = 60, 5.0
_MAX_UNSAVED = 20_000
_sampled: set["GpuMonitor"] = set()


class GpuMonitor:
    """It does nothing until a sample comes. Between saves it holds only the new lines."""

    def __init__(self, ctx: Context, observer: Observer, logs: LogCollector, log: LogFn) -> None:
        self.wake: Callable[[], None] = lambda: None
        self._ctx, self._observer, self._logs, self._log = ctx, observer, logs, log
        self._unsaved: list[tuple[bytes, LogStream, float]] = []
        self._saver: asyncio.Task[None] | None = None
        self._began, self._use = monotonic(), observer.attempt.gpus
        self._verdict: Outcome | None = None

    def take(self, line: bytes, stream: LogStream, at: float) -> None:
        if len(self._unsaved) < _MAX_UNSAVED:
            self._unsaved.append((line, stream, at))
        if self._saver is None or self._saver.done():
            _sampled.add(self)
            self._saver = asyncio.create_task(self._save_later(is_first=self._saver is None))

    def close(self) -> None:
        _sampled.discard(self)
        if self._saver:
            self._saver.cancel()

    async def check(self) -> None:
        if self._verdict and not self._observer.attempt.outcome:
            await self._observer.report(self._verdict)

    async def finish(self) -> None:
        self.close()
        await self._save()

    async def _save_later(self, *, is_first: bool) -> None:
        usual = min(max((monotonic() - self._began) / 20, SAMPLE_SECONDS / 2), _LONGEST_PAUSE_SECONDS)
        await asyncio.sleep(max(1 if is_first else usual, len(_sampled) / _MAX_SAVES_PER_SECOND))
        await self._save()

    async def _save(self) -> None:
        if not (lines := self._unsaved[:]):
            return
        attempt, store = self._observer.attempt, self._ctx.store.within(_STORE_SECONDS)
        samples = [read_sample(line, stream.rank, attempt.pods[stream.pod].node, at) for line, stream, at in lines]
        with suppress(TaoError):  # They are kept for the next save.
            history = await store.query(add_samples, attempt.id, list(filter(None, samples)))
            ranks = _ranks_at_work(attempt)
            use = summary(history, find(history, ranks, self._without_progress()))
            if use and use != self._use:
                await store.update_attempt(attempt.id, Attempt.set_gpus, use)
                self._tell(use)
            del self._unsaved[: len(lines)]
            self._judge(history, ranks)
            await self._observer.note_rates(use)

    def _without_progress(self) -> float:
        return (self._logs.without_step_for() if self._logs.has_seen_step else self._logs.quiet_for())[0]

    def _tell(self, use: GpuUse) -> None:
        told, self._use = {each.kind for each in self._use.findings} if self._use else set(), use
        for finding in use.findings:
            if finding.kind not in told:
                self._log(f"Warning: {finding}")
                metrics.count("gpu_findings", kind=finding.kind)

    def _judge(self, history: GpuHistory, ranks: list[int]) -> None:
        """Old samples, as a watcher meets that catches up, end nothing."""
        limit, seconds = self._observer.job.idle_timeout, history.idle_for(ranks)
        if not limit or seconds < limit or self._observer.attempt.wait:
            return
        if all(self._ctx.now() - history.ranks[rank].at < GAP_SECONDS for rank in ranks):
            self._verdict = Outcome(
                "ERROR",
                Reason.IDLE_GPUS,
                f"No GPU of the job did anything for {seconds:.0f} s, and idle_timeout is {limit:g} s.",
                "Do work that needs no GPU in a job with `gpu_count: 0`, or raise `idle_timeout`.",
                err_class="ERR_PROGRAM",
            )
            self.wake()


def _ranks_at_work(attempt: Attempt) -> list[int]:
    pods = current_ranks(attempt.pods)
    return [pod.rank for pod in pods if attempt.outcome or pod.exit_code != 0]
