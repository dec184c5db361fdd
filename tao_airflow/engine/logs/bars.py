"""Reads `log_metrics` also from a progress bar, whose line the container runtime holds back until it ends or is long.

The wrapper sends the bar's state meanwhile, with the length of the output so far.
"""

import re
from collections import deque

from tao_airflow.state.log_cursor import Cursor
from tao_airflow.training.metrics.own_lines import OutputMetrics
from tao_airflow.training.metrics.points import Point

_BAR = re.compile(rb"b(\d{1,15}) (.*)")
_MAX_LENGTHS = 256  # The runtime holds back 16 KiB, and a bar's state is seldom shorter than a 256th of that.


class OutputWithBars:
    def __init__(self, metrics: OutputMetrics) -> None:
        self._metrics = metrics
        self._lengths: deque[tuple[int, int]] = deque()  # How long the output was at which time.
        self._shown: Point | None = None

    def read(self, text: bytes, relayed: list[bytes], cursor: Cursor, printed_at: int) -> list[Point]:
        """`text` ends at the cursor. After a gap, the cursor no longer compares with the lengths."""
        bars = [(int(found[1]), found[2]) for found in map(_BAR.fullmatch, relayed) if found]
        if cursor.gap:
            self._lengths.clear()
        fed = self._metrics.feed(text, cursor.offset) if text else []
        points = [point | {"at": self._time_of(point) or printed_at} for point in fed]
        self._shown = None if points else self._shown
        # The last state before the cursor may be unfinished, and so unread.
        while len(self._lengths) > 1 and self._lengths[1][0] <= cursor.offset:
            self._lengths.popleft()
        for length, bar in bars:
            if length >= cursor.offset or cursor.gap:
                self._note(length, printed_at)
                if (point := self._metrics.peek(bar)) and point != self._shown:
                    self._shown = point
                    points.append(point | {"at": printed_at})
        return points

    def _note(self, length: int, at: int) -> None:
        if len(self._lengths) >= _MAX_LENGTHS:
            self._lengths = deque(list(self._lengths)[1::2])
        self._lengths.append((length, at))

    def _time_of(self, point: Point) -> int | None:
        """When the output first reached past it. The log's own time is only that at which the runtime let it go."""
        offset = point["line"] - self._metrics.lines.start
        while self._lengths and self._lengths[0][0] <= offset:
            self._lengths.popleft()
        return self._lengths[0][1] if self._lengths else None
