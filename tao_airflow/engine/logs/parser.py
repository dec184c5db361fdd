"""Turns the kubelet's timestamped log stream into the job's own bytes, each once, however often it is reconnected.

The API can resume only at a whole second, so the last line read is found again by its timestamp. If it is not there,
the kubelet has rotated the log, and lines may be missing.
"""

import re
from datetime import UTC, datetime

from msgspec.structs import replace

from tao_airflow.state.log_cursor import Cursor
from tao_airflow.training.gpus import samples

_STAMP = re.compile(rb"(\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-]\d\d:\d\d)) ")
_STAMPED_LINE = re.compile(rb"\n\d{4}-\d\d-\d\dT[^ \n]+ ")
_SAME_SECOND = re.compile(rb"([^\n]{19})[^\n]*\n?(?:\1[^\n]*\n?)*|[^\n]*\n|[^\n]+")
_MAX_STAMP_BYTES = 40
# A shorter unfinished line is waited for. A progress bar can go on for megabytes.
_MAX_HELD_BYTES = 8192
_MAX_STATUS_BYTES = 2 << 20


def gap_line(copy: str | None, what: str = "lines may be missing here") -> bytes:
    where = f"; the pod's own copy is {copy}" if copy else ""
    return f"[tao-airflow: {what}{where}]\n".encode()


def by_second(chunk: bytes) -> list[bytes]:
    """Pieces whose lines were printed in the same second, for a reader that wants to know when."""
    return [found[0] for found in _SAME_SECOND.finditer(chunk)] or [chunk]


class LogParser:
    def __init__(self, cursor: Cursor, job_id: str, copy: str | None) -> None:
        self.cursor = replace(cursor)
        self.statuses: list[bytes] = []  # The lines that the pod relayed from its status file. The reader takes them.
        self.samples: list[bytes] = []  # Those of its GPUs, which are no sign of life.
        self._mark = f"@tao-status:{job_id}@".encode()
        self._status = re.compile(re.escape(self._mark) + rb"([^\n]*)\n")
        self._copy = copy
        self._pieces = bytearray()
        self.reconnect()

    def reconnect(self) -> str:
        """Start on a new stream. Returns the time from which to ask for it."""
        self._held = b""
        self._to_find = self.cursor.repeat
        self._skip_line = self._mid_line = self._garbled = False
        self._skip_bytes = 0
        if not self.cursor.stamp:
            return ""
        return datetime.fromisoformat(self.cursor.stamp).astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")

    @property
    def in_step(self) -> bool:
        """This stream took up where the last one ended, and held only log lines."""
        return not (self._to_find or self._garbled)

    @property
    def printed_at(self) -> int | None:
        """Of the last line, in seconds since the epoch."""
        return int(datetime.fromisoformat(self.cursor.stamp).timestamp()) if self.cursor.stamp else None

    def has_status(self, chunk: bytes) -> bool:
        return self._mark in self._held[-_MAX_HELD_BYTES:] + chunk

    def feed(self, chunk: bytes, *, last: bool = False) -> bytes:
        data, marker = self._seek(self._held + chunk)
        cut = 0 if self._to_find else len(data) if last else self._safe_length(data)
        block, self._held = data[:cut], data[cut:]
        text = self._unstamp(block)
        if self._mark in text:
            for relayed in self._status.findall(text):
                self._take_status(relayed)
            text = self._status.sub(b"", text)
        self.cursor.lines += text.count(b"\n")
        self.cursor.offset += len(marker) + len(text)
        return marker + text

    def _take_status(self, relayed: bytes) -> None:
        """A long line comes in pieces that start with a plus, and an empty one ends it."""
        if relayed == b"+":
            self._keep(bytes(self._pieces))
            self._pieces.clear()
        elif not relayed.startswith(b"+"):
            self._keep(relayed)
        elif len(self._pieces) < _MAX_STATUS_BYTES:
            self._pieces += relayed[1:]

    def _keep(self, line: bytes) -> None:
        (self.samples if line.startswith(samples.MARK) else self.statuses).append(line)

    def _safe_length(self, data: bytes) -> int:
        lines_end = data.rfind(b"\n") + 1
        if len(data) - lines_end <= _MAX_HELD_BYTES:
            return lines_end
        mark = data.find(self._mark, lines_end)
        if mark >= 0 and len(data) - mark < 128 * _MAX_HELD_BYTES:
            return mark if mark > lines_end + _MAX_STAMP_BYTES else lines_end
        return len(data) - len(self._mark)

    def _seek(self, data: bytes) -> tuple[bytes, bytes]:
        """Drops what was read before. Returns the rest, and a marker if there is a gap before it."""
        at = 0
        while at < len(data) and (self._skip_line or self._skip_bytes or self._to_find):
            if self._skip_line:
                end = data.find(b"\n", at)
                at, self._skip_line = (len(data), True) if end < 0 else (end + 1, False)
            elif self._skip_bytes:
                skipped = min(self._skip_bytes, len(data) - at)
                at, self._skip_bytes = at + skipped, self._skip_bytes - skipped
            elif stamp := _STAMP.match(data, at):
                if _is_later(stamp[1].decode(), self.cursor.stamp):
                    return data[at:], self._mark_gap(stamp[1].decode())
                self._pass(stamp[1].decode())
                at = stamp.end()
            elif len(data) - at < _MAX_STAMP_BYTES and b"\n" not in data[at:]:
                break
            else:
                self._skip_line = self._garbled = True
        return data[at:], b""

    def _pass(self, stamp: str) -> None:
        self._to_find -= stamp == self.cursor.stamp
        if self._to_find or not self.cursor.column:
            self._skip_line = True
        else:
            self._skip_bytes, self._mid_line = self.cursor.column, True

    def _mark_gap(self, resumes_at: str) -> bytes:
        marker = (b"\n" if self.cursor.column else b"") + gap_line(self._copy)
        self.cursor.gap = f"{self.cursor.offset}@{resumes_at}"
        self._to_find = self.cursor.column = self.cursor.repeat = 0
        self.cursor.stamp = ""
        return marker

    def _unstamp(self, block: bytes) -> bytes:
        head = b""
        if self._mid_line:
            head, newline, block = block.partition(b"\n")
            self._mid_line = not newline
            self.cursor.column = 0 if newline else self.cursor.column + len(head)
            head += newline
        if not block:
            return head
        text, stamps = _STAMPED_LINE.subn(b"\n", b"\n" + block)
        if stamps != block.count(b"\n") + (not block.endswith(b"\n")):
            # The kubelet reports its own errors in the stream, after a status of 200.
            self._garbled = True
            return head + self._unstamp(b"".join(filter(_STAMP.match, re.findall(rb"[^\n]+\n?", block))))
        start = block.rfind(b"\n", 0, -1) + 1
        stamp = block[start : block.index(b" ", start)]
        earlier = self.cursor.repeat if stamp.decode() == self.cursor.stamp else 0
        self.cursor.stamp, self.cursor.repeat = stamp.decode(), earlier + (b"\n" + block).count(b"\n" + stamp + b" ")
        self._mid_line = not block.endswith(b"\n")
        self.cursor.column = len(block) - start - len(stamp) - 1 if self._mid_line else 0
        return head + text[1:]


def _is_later(stamp: str, than: str) -> bool:
    # A datetime has no nanoseconds; the text settles ties.
    return (datetime.fromisoformat(stamp), stamp) > (datetime.fromisoformat(than), than)
