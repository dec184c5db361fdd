"""Metrics of a user's own code: flat JSON lines, or numbers in its output.

Their points are marked `own`, and numbered above those of a status file, with which they share a history.
"""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from tao_airflow.job.patterns import BoundedPattern
from tao_airflow.training.metrics.points import (
    FILE_LINES_FROM,
    WARNING_LINES_FROM,
    Point,
    as_count,
    hook_lines,
    metric_names,
    output_lines,
)

_NESTED = ("stage", "epoch", "step")
_COUNTS = (*_NESTED, "max_epoch", "max_step")
_MAX_LINE_BYTES, _MAX_WARNING_CHARS = 64 << 10, 1000
_MASK = "***"
_NAN = re.compile(r"[-+]?(?:nan|inf(?:inity)?)\b", re.I)


def measured(values: Mapping[Any, Any]) -> Point:
    """`kpi` has the finite numbers, also those written as text. The others are named, so that no older value stands."""
    point: Point = {"kpi": {}}
    for name, raw in values.items():
        try:
            value = float(raw)
        except (TypeError, ValueError, OverflowError):  # Such as null, which some libraries write for NaN.
            point.setdefault("unknown", []).append(storable(name))
            continue
        if math.isfinite(value):
            point["kpi"][storable(name)] = value
        else:
            point.setdefault("not_finite", []).append(storable(name))
    return point


def storable(text: str) -> str:
    """Python writes a file name that is not UTF-8 with lone surrogates, which no encoding takes."""
    return text.encode(errors="replace").decode()


def own_point(line: int, values: Mapping[str, Any]) -> Point | None:
    """None if it has no number, nor what stands for one."""
    nested = values.get("kpi")
    flat = [(name[:200], raw) for name, raw in ({**values, **nested} if isinstance(nested, dict) else values).items()]
    point = measured({name: raw for name, raw in flat if not isinstance(raw, bool | dict)})
    if unknown := [name for name in point.pop("unknown", ()) if name not in _COUNTS]:
        point["unknown"] = unknown
    counts = {
        name: as_count(value) if name == "epoch" else int(value)
        for name in _COUNTS
        if abs(value := point["kpi"].pop(name, math.inf)) < 2**53
    }
    is_report = counts or metric_names(point) or any(raw in (None, _MASK) for _, raw in flat)
    return {"line": line, "own": True, **counts, **point} if is_report else None


def point_of_file_line(relayed: str) -> Point | None:
    """From `<line number> <JSON>`. One that cannot be used gives a point that says so."""
    number, _, text = relayed.partition(" ")
    if not re.fullmatch(r"[0-9]{1,11}", number) or not (text := text.strip("\ufeff\0 \t\r")):
        return None
    if point := _point_of_json(line := FILE_LINES_FROM + int(number), text):
        return point
    unusable = (
        f"Line {number} of TAO_METRICS_FILE is left out, as are any others like it: {storable(text[:120])!r}. "
        'Write one flat JSON object with numbers a line, as in {"step": 3, "loss": 0.84}.'
    )
    return {"line": line, "own": True, "unusable": unusable}


def point_of_report(relayed: str, run: int) -> Point | None:
    """From `h<line number> <JSON>` of a hook, or from `!` and a warning. `run` counts rank 0's pods."""
    if relayed.startswith("!"):
        sentence = " ".join("".join(char if char.isprintable() else " " for char in relayed[1:]).split())
        return {"line": WARNING_LINES_FROM, "warning": sentence[:_MAX_WARNING_CHARS]} if sentence else None
    found = re.fullmatch(r"h([0-9]{1,9}) (.*)", relayed)
    return _point_of_json(hook_lines(run)[int(found[1])], found[2]) if found else None


def _point_of_json(line: int, text: str) -> Point | None:
    try:
        values = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return own_point(line, values) if isinstance(values, dict) else None


class OutputMetrics:
    """Reads `log_metrics` from one container's output. A point is numbered by its place in that, so reading repeats."""

    def __init__(self, patterns: Mapping[str, str], run: int) -> None:
        self._patterns = {name: BoundedPattern(pattern) for name, pattern in patterns.items()}
        self._warned: set[str] = set()
        self.lines = output_lines(run)
        self._unfinished = b""
        self._counts: Point = {}  # The step is often on a line of its own.

    def feed(self, text: bytes, ends_at: int) -> list[Point]:
        """`ends_at` is the offset in the output at which `text` ends."""
        data, points = self._unfinished + text, []
        offset = ends_at - len(data)
        *lines, rest = data.replace(b"\r", b"\n").split(b"\n")
        self._unfinished = rest[-_MAX_LINE_BYTES:]
        for line in lines:
            if point := self._point_in(line, self.lines.start + offset):
                self._counts = {name: point[name] for name in _NESTED if name in point}
                points.append(point)
            offset += len(line) + 1
        return points + self._new_warnings()

    def _new_warnings(self) -> list[Point]:
        slow = {
            name: each.warning for name, each in self._patterns.items() if each.warning and name not in self._warned
        }
        self._warned |= slow.keys()
        return [{"line": WARNING_LINES_FROM, "warning": f"log_metrics.{name}: {why}"} for name, why in slow.items()]

    def peek(self, bar: bytes) -> Point | None:
        """The state of a bar that has yet to be fed. It is numbered after all the output."""
        point = self._point_in(bar, self.lines[-1])
        return point and point | {"held_back": True}

    def _point_in(self, line: bytes, number: int) -> Point | None:
        if not (values := self._values_in(line[:_MAX_LINE_BYTES])) or not (point := own_point(number, values)):
            return None
        earlier: Point = {}
        for name in (name for name in _NESTED if name in self._counts):
            earlier[name] = self._counts[name]
            if point.get(name, earlier[name]) != earlier[name]:  # The counts within it may start again.
                break
        return earlier | point

    def _values_in(self, line: bytes) -> dict[str, str]:
        text, values = line.decode(errors="replace"), {}
        for name, pattern in self._patterns.items():
            if _MASK in text and _is_masked(pattern.search(text.replace(_MASK, "000")), text):
                values[name] = _MASK
            elif found := pattern.search(text):
                values[name] = (found[1] or "").rstrip(".")
            elif (nan := _NAN.search(text)) and _would_match(pattern, text, nan):
                values[name] = "nan"
        return values


def _is_masked(found: re.Match[str] | None, text: str) -> bool:
    """Whether some digits of the number were a credential's too. What is left of it would be another number."""
    return found is not None and "*" in text[found.start(1) : found.end(1)]


def _would_match(pattern: BoundedPattern, text: str, first: re.Match[str]) -> bool:
    """A pattern for digits does not take `nan`, and the last finite value would then pass for the last."""
    places = [found.span() for found in _NAN.finditer(text, first.start())][:10]
    matches = ((start, pattern.search(f"{text[:start]}0.0{text[end:]}")) for start, end in places)
    return any(found and found.start(1) == start for start, found in matches)
