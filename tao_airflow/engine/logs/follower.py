"""Follows one container's output into the archive and the task log."""

import asyncio
import math
import re
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress

from msgspec.structs import replace

from tao_airflow.context import Context
from tao_airflow.engine.logs.display import Display
from tao_airflow.engine.logs.parser import LogParser, by_second
from tao_airflow.engine.logs.points import PointReader
from tao_airflow.errors import Unavailable
from tao_airflow.job.containers import MAIN_CONTAINER
from tao_airflow.kube.client import ApiError, StreamIdle
from tao_airflow.pod.setup import logs_folder
from tao_airflow.retrying import log_retry, monotonic
from tao_airflow.state.attempt import Attempt, Role
from tao_airflow.state.attempt_parts import LogStream
from tao_airflow.state.log_cursor import Cursor
from tao_airflow.state.pod_facts import PodFacts
from tao_airflow.state.updates import LogFn
from tao_airflow.training.metrics.points import Point, is_from_hook, metric_names
from tao_airflow.training.metrics.tao_lines import point_of

SEGMENT_BYTES = 4 << 20
_IDLE_AFTER_END_SECONDS = 3.0
_TRIES_AFTER_END = 5
_HELD_UP_SECONDS = 1.0
_POINTS_SECONDS, _MAX_UNSAVED_POINTS = 3.0, 20_000
_COUNTS_SECONDS = 30.0  # Each save rewrites the history, and a hook sends bare steps all the time.
# A stream closes with its container, a moment before the pod says so. Asking again meanwhile would bring nothing.
# When many end at once the pods' watch lags, and asking again for all would hold it up further.
_POD_STATUS_LAG_SECONDS, _MAX_REOPENINGS_PER_SECOND = 2.0, 25
# Of all followers together, which leaves the store's threads free for outcomes.
_MAX_SAVES_PER_SECOND = 25
_STILL, _STILL_VALID_SECONDS = re.compile(rb"still (\d{1,9})"), 300
_CATCH_UP_SECONDS, _SAMPLE_VALID_SECONDS = 5.0, 2.0
_following: set[asyncio.Task[None]] = set()
_awaiting_pod_status: set["LogFollower"] = set()


def pod_copy_path(attempt: Attempt, stream: LogStream) -> str | None:
    """Only a job's main container keeps a copy that outlives the pod."""
    keeps_one = attempt.role == Role.JOB and stream.container == MAIN_CONTAINER
    return f"{logs_folder(attempt)}/{stream.pod}.log" if keeps_one else None


def label_of(attempt: Attempt, stream: LogStream) -> str:
    """Tells a line's origin where a job has several."""
    rank = [f"rank {stream.rank}"] if attempt.job_field("num_nodes") > 1 else []
    words = rank + ([] if stream.container == MAIN_CONTAINER else [stream.container])
    return f"[{' '.join(words)}] " if words else ""


def returned_file(job_id: str) -> str:
    """Where the store has a function's return value, as JSON text."""
    return f"runs/{job_id}/returned"


class _OffsetsDiverged(Exception):
    """Another collector has archived past a different gap, so our offsets no longer compare."""


class LogFollower:
    def __init__(
        self,
        ctx: Context,
        attempt: Attempt,
        stream: LogStream,
        show: LogFn | None,
        warn: LogFn,
        on_progress: Callable[[list[Point]], Awaitable[None]],
        on_stillness: Callable[[], None],
        idle_timeout: float,
    ) -> None:
        self._on_stillness = on_stillness
        self.on_sample: Callable[[bytes, LogStream, float], None] = lambda *_: None
        self.stream = stream
        self.connected = asyncio.Event()
        self.drained = False  # The stream was read to its end, after the container's.
        self.heard_at = monotonic()
        self.surely_quiet = False  # A new connection, too, brought nothing since `heard_at`.
        self.advanced_at: float | None = None  # When it last brought another step or epoch.
        self.busy_at = 0.0  # When its pod last said that it saves, or does something else than the command.
        self.still_for = 0  # The seconds without a sign of life, once its pod takes them for a hang.
        self.reading_since: float | None = None  # None while the cluster does not answer.
        self._ctx, self._api = ctx, ctx.clusters[attempt.cluster]
        self._archive = ctx.store.blocking.archive(attempt.id, stream)
        self._namespace, self._job_id, self._copy = attempt.namespace, attempt.id, pod_copy_path(attempt, stream)
        self._show, self._warn, self._on_progress, self._idle_timeout = show, warn, on_progress, idle_timeout
        self._display, self._label = Display(attempt.id, self.heard_at), label_of(attempt, stream)
        self._began = self.heard_at
        self._opened_at: float | None = None  # When this connection brought its first bytes.
        self._sampled_at = -math.inf
        self._parser = LogParser(Cursor(), attempt.id, self._copy)
        self._segments, self._stored = 0, Cursor()
        self._pending = bytearray()
        self._reader, self._status_line = PointReader(attempt, stream), 0
        self._own_points: list[Point] = []  # They can come by the thousand, and are saved in batches.
        self._tao_points: list[Point] = []
        self._own_saved_at, self._has_all_metrics = self._began, False
        self._end: PodFacts | None = None
        self._ended = asyncio.Event()
        self._limit: asyncio.Timeout | None = None
        self._saving, self._saving_points = asyncio.Lock(), asyncio.Lock()
        self._saver: asyncio.Task[None] | None = None
        self._points_saver: asyncio.Task[None] | None = None
        self.task = asyncio.create_task(self._follow())
        _following.add(self.task)
        self.task.add_done_callback(_following.discard)

    @property
    def is_up_to_date(self) -> bool:
        """A stream that brings samples of GPUs is never idle. There a new one proves that no output is missing."""
        return self.surely_quiet or monotonic() - self._sampled_at < _SAMPLE_VALID_SECONDS

    def end(self, facts: PodFacts) -> None:
        """The container has stopped, or its pod is gone."""
        if not self._end:
            self._end = facts
            self._ended.set()
            self._limit_wait_after_end()

    def close(self) -> None:
        self.task.cancel()
        for saver in filter(None, (self._saver, self._points_saver)):
            saver.cancel()

    async def _follow(self) -> None:
        failures = 0
        while failures < _TRIES_AFTER_END or not self._end:
            try:
                self._segments, self._stored = await self._ctx.store.call(self._archive.end)
                self._parser, self._pending = LogParser(self._stored, self._job_id, self._copy), bytearray()
                await self._read_to_end()
                await self._save()
                break
            except _OffsetsDiverged:
                continue
            except Exception as error:  # No fault in logging may change an outcome.
                self.reading_since = None
                self._warn(f"Output of {self.stream.name} is not being archived for now: {error}")
                failures += 1
                await self._pause(min(2.0**failures, 60))
        self.connected.set()
        await self._print(self._display.finish())

    async def _read_to_end(self) -> None:
        failures = 0
        while not self._has_all():
            final, offset, was_closed = self._end is not None, self._parser.cursor.offset, False
            try:
                await self._read(follow=not final)
                if final and self._parser.in_step:
                    self.drained = True
                    return
                was_closed = not self._end
            except StreamIdle:
                self.surely_quiet = self._parser.cursor.offset == offset
                if not final:
                    continue
            except ApiError as error:
                # 400: the kubelet has yet to start the container, or has removed it.
                if error.status == 404 or (final and error.status == 400):
                    return
                if error.status != 400:
                    raise
            except Unavailable as error:
                if self.reading_since:
                    log_retry(f"Reading the log of {self.stream.name}", error)
                self.surely_quiet, self.reading_since = False, None
            except TimeoutError:
                pass
            failures = 0 if self._parser.cursor.offset != offset or (self._end and not final) else failures + 1
            if final and failures >= _TRIES_AFTER_END:
                return
            pause = min(0.2 * 2**failures, 5)
            await (self._await_pod_status(pause) if was_closed else self._pause(pause))
        self.drained = True

    async def _await_pod_status(self, at_least: float) -> None:
        """The job may print unheard meanwhile, and must not be taken for one that hangs."""
        self.surely_quiet = False
        if (turn := len(_awaiting_pod_status) / _MAX_REOPENINGS_PER_SECOND) > _POD_STATUS_LAG_SECONDS:
            self.reading_since = None
        _awaiting_pod_status.add(self)
        try:
            await self._pause(max(at_least, turn, _POD_STATUS_LAG_SECONDS))
        finally:
            _awaiting_pod_status.discard(self)

    async def _read(self, *, follow: bool) -> None:
        since, stream = self._parser.reconnect(), self.stream
        idle_timeout, self._opened_at = self._idle_timeout if follow else None, None
        chunks = self._api.log(
            self._namespace, stream.pod, stream.container, since=since, follow=follow, idle_timeout=idle_timeout
        )
        try:
            async with asyncio.timeout(None) as limit, aclosing(chunks):
                async for chunk in chunks:
                    self.connected.set()
                    self._limit, self.reading_since = None, self.reading_since or monotonic()
                    self._opened_at = self._opened_at or monotonic()
                    limit.reschedule(None)
                    await self._consume(chunk)
                    if self._has_all():
                        return
                    if follow:
                        self._limit = limit
                        self._limit_wait_after_end()
        finally:
            self._limit = None
        if not follow:
            await self._consume(b"", last=True)

    def _limit_wait_after_end(self) -> None:
        """Once the container has ended, a followed stream that says no more is not waited for."""
        if self._end and self._limit and not self._limit.expired():
            delay = 0 if self._has_all() else _IDLE_AFTER_END_SECONDS
            self._limit.reschedule(asyncio.get_running_loop().time() + delay)

    def _has_all(self) -> bool:
        """By the count that the pod's wrapper reported as it exited."""
        end = self._end
        if not end or end.lines is None or end.container != self.stream.container:
            return False
        last = {} if end.last_status.startswith("m") else point_of(end.last_status) or {}
        last_relayed = end.relayed or last.get("line", 0)
        has_metrics = self._has_all_metrics or not end.sent_metrics
        return self._parser.cursor.lines == end.lines and last_relayed <= self._status_line and has_metrics

    async def _consume(self, chunk: bytes, *, last: bool = False) -> None:
        parser, texts, relayed, has_samples = self._parser, [], [], False
        for piece in by_second(chunk) if self._reader.reads_output or parser.has_status(chunk) else [chunk]:
            texts.append(parser.feed(piece, last=last))
            relayed += parser.statuses
            self._read_points(texts[-1])
            has_samples |= bool(parser.samples)
            self._pass_samples()
        text = b"".join(texts)
        if has_samples and not (text or relayed):  # As for most samples, which come alone.
            return
        if text or relayed:
            self.heard_at, self.surely_quiet = monotonic(), False
            self._note_life(b"" if text else relayed[-1])
        if b"busy" in relayed:
            self.busy_at = monotonic()
        self._pending += text
        if text:
            await self._print(self._display.show(text, self.heard_at) if self._show else [])
        # While the store holds up the reading, the lack of new steps says nothing of the job.
        since, began, self.reading_since = self.reading_since, monotonic(), None
        await self._take(relayed)
        if self._are_points_due():
            await self._save_own_points()
        elif self._has_unsaved_values() and (self._points_saver is None or self._points_saver.done()):
            self._points_saver = asyncio.create_task(self._save_values_soon())
        if len(self._pending) >= SEGMENT_BYTES:
            await self._save()
        elif (self._pending or self._own_points) and (self._saver is None or self._saver.done()):
            self._saver = asyncio.create_task(self._save_later())
        self.reading_since = since if monotonic() - began < _HELD_UP_SECONDS else monotonic()
        await asyncio.sleep(0)

    def _pass_samples(self) -> None:
        parser = self._parser
        while parser.samples and (at := parser.printed_at):
            self.on_sample(parser.samples.pop(0), self.stream, at)
            if monotonic() - (self._opened_at or math.inf) > _CATCH_UP_SECONDS:
                self._sampled_at = monotonic()

    def _note_life(self, last_word: bytes) -> None:
        """A reader that catches up may meet an old word, which a later one has undone."""
        is_recent = self._ctx.now() - (self._parser.printed_at or 0) < _STILL_VALID_SECONDS
        self.still_for = int(still[1]) if (still := _STILL.fullmatch(last_word)) and is_recent else 0
        if self.still_for:
            self._on_stillness()

    def _are_points_due(self) -> bool:
        waited, points = monotonic() - self._own_saved_at, self._own_points
        if len(points) > _MAX_UNSAVED_POINTS or waited >= _COUNTS_SECONDS:
            return True
        return waited >= _POINTS_SECONDS and self._has_unsaved_values()

    def _has_unsaved_values(self) -> bool:
        return any(metric_names(point) or not is_from_hook(point) for point in self._own_points)

    async def _save_values_soon(self) -> None:
        """Pruning and the rule for divergence wait for them, and the next line may be a whole epoch away."""
        while self._has_unsaved_values():
            await asyncio.sleep(max(_POINTS_SECONDS, len(_following) / _MAX_SAVES_PER_SECOND))
            await self._save_own_points()

    def _read_points(self, text: bytes) -> None:
        parser = self._parser
        relayed, parser.statuses = parser.statuses, []
        if relayed or (text and self._reader.reads_output):
            found = self._reader.read(text, relayed, parser.cursor, parser.printed_at)
            self._tao_points += found.of_status_file
            self._own_points += found.others
            if found.has_advanced:
                self.advanced_at = monotonic()

    async def _take(self, relayed: list[bytes]) -> None:
        """Saves the status lines and a return value (`r`), and notes the mark that follows the metrics."""
        if points := self._tao_points:
            self._status_line, self._tao_points = points[-1]["line"], []
            await self._on_progress(points)
        for line in relayed:
            if line.startswith(b"r "):
                await self._ctx.store.replace_json(returned_file(self._job_id), line[2:].decode(errors="replace"))
        self._has_all_metrics |= b"end" in relayed

    async def _save_own_points(self) -> None:
        async with self._saving_points:  # In order, and the log's end waits for a save that is under way.
            if points := self._own_points:
                self._own_points, self._own_saved_at = [], monotonic()
                await self._on_progress(points)

    async def _print(self, lines: list[str]) -> None:
        for number, line in enumerate(lines, 1):
            if self._show:
                self._show(self._label + line)
            if number % 100 == 0:
                await asyncio.sleep(0)

    async def _save_later(self) -> None:
        # Ever longer segments keep a job of days to a few thousand files. Unsaved lines are still in the kubelet's log.
        await asyncio.sleep(min(max((monotonic() - self._began) / 20, 2, len(_following) / _MAX_SAVES_PER_SECOND), 120))
        await self.try_to_save()
        if self._own_points:  # They came during the save, and the job may now be silent for long.
            self._saver = asyncio.create_task(self._save_later())

    async def try_to_save(self) -> None:
        with suppress(Exception):  # The next save meets the same fault, and reports it.
            await self._save()

    async def _save(self) -> None:
        await self._save_own_points()  # First, as the next watcher begins after the last segment.
        async with self._saving:
            cursor, text = replace(self._parser.cursor), bytes(self._pending)
            # Another collector may have saved the same bytes already.
            while (unsaved := cursor.offset - self._stored.offset) > 0:
                if await self._ctx.store.call(self._archive.append, self._segments + 1, cursor, text[-unsaved:]):
                    self._segments, self._stored = self._segments + 1, cursor
                    continue
                segments, stored = await self._ctx.store.call(self._archive.end)
                if stored.gap != cursor.gap:
                    raise _OffsetsDiverged
                self._segments, self._stored = segments, stored
            del self._pending[: len(text)]

    async def _pause(self, seconds: float) -> None:
        """Cut short by the container's end."""
        if self._end:
            await asyncio.sleep(min(seconds, 1) if seconds > 0.2 else 0)
            return
        with suppress(TimeoutError):
            await asyncio.wait_for(self._ended.wait(), seconds)
