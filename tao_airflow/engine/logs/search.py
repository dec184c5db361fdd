"""Finds text in output that arrives in pieces, however long it or its lines are."""

from tao_airflow.engine.logs.display import readable

_BYTES_BEFORE = 500  # Bytes shown before the match, in a line too long to show whole.
_BYTES_AFTER = 4000


class TextSearch:
    """Plain text, in which the case of ASCII letters does not matter. A line is reported once."""

    def __init__(self, text: str) -> None:
        self._needle = text.encode(errors="replace").lower()
        self._held, self._line, self._reported = b"", 1, 0

    def feed(self, piece: bytes, limit: int) -> list[tuple[int, str]]:
        """Line numbers and lines. Feed a newline at the end, for a last line that has none."""
        data = self._held + piece
        lowered, lines_end = data.lower(), data.rfind(b"\n") + 1
        found: list[tuple[int, str]] = []
        line, counted, start = self._line, 0, 0
        while len(found) < limit and (at := lowered.find(self._needle, start)) >= 0:
            if at >= lines_end and len(data) - at < _BYTES_AFTER:
                break  # The rest of its line is still to come.
            line, counted = line + data.count(b"\n", counted, at), at
            if line != self._reported:
                found.append((line, _around(data, at)))
                self._reported = line
            start = data.find(b"\n", at) + 1 or len(data)
        self._line += data.count(b"\n")
        self._held = data[max(lines_end, len(data) - _BYTES_BEFORE - _BYTES_AFTER) :]
        return found


def _around(data: bytes, at: int) -> str:
    """Of a progress bar, the state that matched."""
    before = data[max(at - _BYTES_BEFORE, 0) : at].replace(b"\r", b"\n").rpartition(b"\n")[2]
    return readable(before + data[at : at + _BYTES_AFTER].replace(b"\r", b"\n").partition(b"\n")[0])
