"""Keeps a follower on every container of a job that has begun to run."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from tao_airflow.context import Context
from tao_airflow.engine.deadline import STORE_PATIENCE_SECONDS
from tao_airflow.engine.logs.follower import LogFollower
from tao_airflow.errors import TaoError
from tao_airflow.pod.facts import facts_of, own_containers
from tao_airflow.retrying import monotonic
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.attempt_parts import LogStream
from tao_airflow.state.pod_facts import PodFacts
from tao_airflow.state.snapshot import JobSnapshot
from tao_airflow.state.updates import LogFn, StatusUpdate
from tao_airflow.training.metrics.history import merge_history
from tao_airflow.training.metrics.latest import LatestValues, describe_progress
from tao_airflow.training.metrics.points import Point

_MAX_IDLE_SECONDS = 900.0
_MAX_UNSAVED_POINTS = 50_000
_PROGRESS_SECONDS = 10.0  # For a job's own metrics, which may change with every step.


def streams_in(snapshot: JobSnapshot) -> dict[str, LogStream]:
    streams = [
        LogStream(pod["metadata"]["name"], container, facts_of(pod).rank)
        for pod in (*snapshot.gone_pods, *snapshot.pods)
        for container, state in own_containers(pod).items()
        if "running" in state or (state.get("terminated", {}).get("startedAt") or "1970") > "2000"
    ]
    return {stream.name: stream for stream in streams}


async def save_progress(ctx: Context, job_id: str, points: list[Point], pod_changes: Sequence[float] = ()) -> None:
    await ctx.store.update_progress(job_id, partial(merge_history, points=points, pod_changes=pod_changes))


class LogCollector:
    def __init__(self, ctx: Context, log: LogFn, output: LogFn | None, hang_timeout: float | None) -> None:
        self.followers: dict[str, LogFollower] = {}
        self.on_sample: Callable[[bytes, LogStream, float], None] = lambda *_: None
        self.on_alarm: Callable[[], None] = lambda: None
        self.has_nan = False  # Among the last values, in points that were saved since someone set this back.
        self._ctx, self._log, self._output = ctx, log, output
        # A stream can go silent by a fault, so a hang needs a second connection to confirm it.
        self._idle_timeout = min(hang_timeout / 3, _MAX_IDLE_SECONDS) if hang_timeout else _MAX_IDLE_SECONDS
        self._latest = LatestValues()
        self._pod_changes: list[float] = []  # Each restarts an elastic job's workers.
        self._told, self._told_at = "", -_PROGRESS_SECONDS
        self._telling_later: asyncio.TimerHandle | None = None
        self._unsaved: list[Point] = []
        self._saver: asyncio.Task[None] | None = None

    def close(self) -> None:
        self._cancel_telling()
        if self._saver:
            self._saver.cancel()
        for follower in self.followers.values():
            follower.close()

    def follow(self, attempt: Attempt, snapshot: JobSnapshot) -> None:
        pods = attempt.pods
        if attempt.job.get("min_nodes"):
            self._pod_changes = [at for pod in pods.values() for at in (pod.started_at, pod.deleted_at) if at]
        for name, stream in streams_in(snapshot).items():
            if name not in self.followers:
                on_progress = partial(self._on_progress, attempt.id)
                self.followers[name] = LogFollower(
                    self._ctx,
                    attempt,
                    stream,
                    self._output,
                    self._log,
                    on_progress,
                    self.on_alarm,
                    self._idle_timeout,
                )
                self.followers[name].on_sample = self.on_sample
        states = {pod["metadata"]["name"]: own_containers(pod) for pod in snapshot.pods}
        for follower in self.followers.values():
            pod, container = follower.stream.pod, follower.stream.container
            if "terminated" in states.get(pod, {}).get(container, {}) or pods[pod].ended_at:
                follower.end(pods[pod])

    async def wait_until_connected(self, seconds: float) -> None:
        """Before pods are deleted: an open stream can still be read after the kubelet has removed the log."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                for follower in list(self.followers.values()):
                    await follower.connected.wait()

    async def wait_until_read(self, pods: set[str], seconds: float) -> None:
        """For pods that have ended."""
        if tasks := [follower.task for follower in self.followers.values() if follower.stream.pod in pods]:
            await asyncio.wait(tasks, timeout=seconds)

    async def drain(self, pods: dict[str, PodFacts]) -> set[str]:
        """Waits for every stream to end. Returns the names of those that were read to their end."""
        for follower in self.followers.values():
            follower.end(pods[follower.stream.pod])
        await asyncio.gather(*(follower.task for follower in self.followers.values()))
        if self._saver:
            await self._saver
        self._tell_progress()
        return {name for name, follower in self.followers.items() if follower.drained}

    async def save(self) -> None:
        """Archives what has been read so far, unless the store fails to take it."""
        with suppress(TimeoutError):
            async with asyncio.timeout(2 * STORE_PATIENCE_SECONDS):
                await asyncio.gather(*(follower.try_to_save() for follower in self.followers.values()))

    def quiet_for(self) -> tuple[float, bool]:
        """For how long no rank has printed, and whether that is certain."""
        heard_at = max((follower.heard_at for follower in self.followers.values()), default=monotonic())
        live = [follower for follower in self.followers.values() if not follower.task.done()]
        return monotonic() - heard_at, bool(live) and all(follower.is_up_to_date for follower in live)

    def still_for(self) -> int:
        """For how long no running rank has shown a sign of life. It is 0 until all take that for a hang."""
        return min((each.still_for for each in self.followers.values() if not each.task.done()), default=0)

    @property
    def has_seen_step(self) -> bool:
        return any(follower.advanced_at for follower in self.followers.values())

    def without_step_for(self) -> tuple[float, bool]:
        """For how long rank 0 has reported no new step or epoch, and whether that is certain.

        After an outage it is once the reader has had time to catch up.
        """
        live = [each for each in self.followers.values() if not each.stream.rank and not each.task.done()]
        advanced_at = max((max(each.advanced_at or 0, each.busy_at) for each in self.followers.values()), default=0)
        since = [follower.reading_since or monotonic() for follower in live]
        return monotonic() - advanced_at, bool(live) and monotonic() - max(since) >= min(self._idle_timeout, 60)

    def _cancel_telling(self) -> None:
        if self._telling_later:
            self._telling_later.cancel()

    def _tell_progress(self) -> None:
        if (words := describe_progress(self._latest.summary)) != self._told:
            self._told, self._told_at = words, monotonic()
            self._log(StatusUpdate("progress", f"Progress: {words}"))

    async def _on_progress(self, job_id: str, points: list[Point]) -> None:
        bad = next((each for each in points if "unusable" in each), None)
        if bad and "unusable" not in self._latest.summary:
            self._log(f"Warning: {bad['unusable']}")
        self._latest.add(points)
        self._cancel_telling()
        if "own" in points[-1] and monotonic() < (due := self._told_at + _PROGRESS_SECONDS):
            self._telling_later = asyncio.get_running_loop().call_at(due, self._tell_progress)
        else:
            self._tell_progress()
        self._unsaved += points
        is_stuck = bool(self._saver and not self._saver.done())
        if not self._saver or not is_stuck:
            self._saver = asyncio.create_task(self._save_points(job_id))
        # Reading goes on beside a store that fails, for as long as memory allows.
        patience = None if len(self._unsaved) > _MAX_UNSAVED_POINTS else 0 if is_stuck else STORE_PATIENCE_SECONDS
        await asyncio.wait([self._saver], timeout=patience)

    async def _save_points(self, job_id: str) -> None:
        while points := self._unsaved:
            self._unsaved = []
            with suppress(TaoError):
                await save_progress(self._ctx, job_id, points, self._pod_changes)
            if (latest := self._latest.summary).get("not_finite") or latest.get("unknown"):
                self.has_nan = True
                self.on_alarm()
