"""Log archives. A bucket cannot append, so a stream is a series of numbered segments that are each written once.

A segment is one line of JSON, the cursor after its last byte, followed by the text.
"""

from collections import deque

import msgspec
from msgspec.structs import replace

from tao_airflow.state.attempt_parts import LogStream
from tao_airflow.state.log_cursor import Cursor
from tao_airflow.store.backend import Backend


class Archive:
    def __init__(self, backend: Backend, job_id: str, stream: LogStream) -> None:
        self._backend = backend
        self._folder = f"runs/{job_id}/logs/{stream.name}" + (".copy" if stream.from_copy else "")

    def append(self, number: int, cursor: Cursor, text: bytes) -> bool:
        """False if another collector wrote that segment first."""
        return self._backend.create(f"{self._folder}/{number:08}", msgspec.json.encode(cursor) + b"\n" + text)

    def end(self) -> tuple[int, Cursor]:
        """The number of segments, and the cursor from which to go on. After a damaged segment that has a gap."""
        last = max(map(int, filter(str.isdecimal, self._backend.names(self._folder))), default=0)
        readable = ((number, cursor) for number in range(last, 0, -1) if (cursor := self.segment(number)[0]))
        number, cursor = next(readable, (0, Cursor()))
        return last, cursor if number == last else replace(cursor, gap=f"damaged@{last}")

    def segment(self, number: int) -> tuple[Cursor | None, bytes]:
        """A damaged one has no cursor, and its text begins with a line that says so."""
        key = f"{self._folder}/{number:08}"
        header, _, text = (self._backend.read(key) or b"").partition(b"\n")
        try:
            return msgspec.json.decode(header, type=Cursor), text
        except (msgspec.DecodeError, UnicodeDecodeError):
            marker = f"[tao-airflow: {key} is damaged; lines may be missing or repeated here]\n".encode()
            return None, marker + text + b"\n" * (text[-1:] not in b"\n")

    def tail(self, segments: int, lines: int, max_bytes: int | None = None) -> bytes:
        """Text that ends with at least the last `lines` lines, read from the end."""
        parts: deque[bytes] = deque()
        newlines = size = 0
        for number in range(segments, 0, -1):
            parts.appendleft(self.segment(number)[1])
            newlines, size = newlines + parts[0].count(b"\n"), size + len(parts[0])
            if newlines > lines or (max_bytes and size >= max_bytes):
                break
        return b"".join(parts)[-(max_bytes or size) :]
