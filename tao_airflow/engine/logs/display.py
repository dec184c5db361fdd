"""What people are shown of a job's output while it runs. The archive, not this, has every byte."""

from bisect import bisect_right
from collections import deque
from itertools import accumulate

from tao_airflow.engine.logs.lines import MAX_LINE_CHARS, is_redrawn, visible_lines, without_escapes

_BURST_LINES, _LINES_PER_SECOND = 1000, 2.0
_USUAL_LINE_CHARS = 160  # A longer one counts as several.
_BAR_INTERVAL_SECONDS = 10.0
_LAST_LINES = 30
_MAX_READ_BYTES = 4 * MAX_LINE_CHARS + 2


def readable(line: bytes) -> str:
    """A line without a carriage return."""
    return without_escapes(line[:_MAX_READ_BYTES].decode(errors="replace"))


def readable_lines(text: bytes) -> list[str]:
    lines = text.removesuffix(b"\n").split(b"\n") if text else []
    return [shown for line in lines for shown in visible_lines(line.decode(errors="replace"))]


class Display:
    """Lets a burst of lines through, then a trickle, and always the last ones."""

    def __init__(self, job_id: str, now: float) -> None:
        self._job_id = job_id
        self._allowance, self._at, self._bar_at = float(_BURST_LINES), now, now - _BAR_INTERVAL_SECONDS
        self._unfinished = b""
        self._hidden = 0
        self._last: deque[bytes] = deque(maxlen=_LAST_LINES)

    def show(self, text: bytes, now: float) -> list[str]:
        self._allowance = min(_BURST_LINES, self._allowance + (now - self._at) * _LINES_PER_SECOND)
        self._at = now
        lines, bar = self._split(text)
        # After a flood, wait until a run of lines can be shown together.
        count = 0 if self._hidden and self._allowance < _LAST_LINES else min(len(lines), int(self._allowance))
        costs = [0.0, *accumulate(max(1, len(readable(line)) / _USUAL_LINE_CHARS) for line in lines[:count])]
        count = bisect_right(costs, self._allowance) - 1
        shown = [*self._note(self._hidden), *map(readable, lines[:count])] if count else []
        if count:
            self._hidden = 0
            self._last.clear()
        self._allowance -= costs[count]
        self._hidden += len(lines) - count
        self._last.extend(line[:_MAX_READ_BYTES] for line in lines[max(count, len(lines) - _LAST_LINES) :])
        if bar and now - self._bar_at >= _BAR_INTERVAL_SECONDS:
            self._bar_at = now
            shown.append(readable(bar))
        return shown

    def _split(self, text: bytes) -> tuple[list[bytes], bytes]:
        """The lines that have ended, and the state of a progress bar that has not."""
        text = self._unfinished + text
        if b"\r" not in text and b"\x1b[A" not in text:
            *lines, unfinished = text.split(b"\n")
            self._unfinished = unfinished[:_MAX_READ_BYTES]
            return lines, b""
        ended, newline, unfinished = text.rpartition(b"\n")
        lines = [line.encode() for line in readable_lines(ended + newline)]
        # The last part may be cut short, and whether the one before it is redrawn depends on that part.
        *decided, held = unfinished.rstrip(b"\r").rsplit(b"\r", 1)
        *earlier, before = [line.encode() for line in readable_lines(b"".join(decided))] or [b""]
        self._unfinished = before + b"\r" * bool(decided) + held[:_MAX_READ_BYTES] + b"\r" * unfinished.endswith(b"\r")
        return lines + earlier, before if is_redrawn(before.decode(), readable(held)) else b""

    def finish(self) -> list[str]:
        last = [*map(readable, self._last), *readable_lines(self._unfinished)]
        return [*self._note(self._hidden - len(self._last)), *last]

    def _note(self, hidden: int) -> list[str]:
        return [f"… {hidden} lines not shown here; `tao-airflow logs {self._job_id}` has them all"] if hidden else []
