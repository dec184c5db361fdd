"""A job's history, in which the points of its own code, of hooks and of TAO's status file stand side by side."""

from collections.abc import Iterable, Sequence

from tao_airflow.training.metrics.offsets import PLACE_KEYS, place
from tao_airflow.training.metrics.points import (
    AXES,
    WARNING_LINES_FROM,
    Point,
    held_back_line,
    source_of,
    split_own,
)
from tao_airflow.training.metrics.tao_lines import by_epoch, folded
from tao_airflow.training.metrics.thinning import thinned

MAX_POINTS, MAX_WARNINGS = 5000, 20
_MAX_VALUES = 250_000  # Each save rewrites the history, so wide lines get fewer points.


def merge_history(
    history: list[Point] | None, points: Iterable[Point], pod_changes: Sequence[float] = ()
) -> list[Point]:
    """`pod_changes` are the times at which pods of an elastic job came or went."""
    history, points = history or [], list(points)
    by_line = {point["line"]: dict(point) for point in history if "warning" not in point}
    carried = {point["was"]: point for point in history if "was" in point}
    new = set()
    for point in (point for point in points if "warning" not in point):
        line = point["line"]
        is_resent = "at" not in point and source_of(point) in ("status", "file")
        if line >= 0 and source_of(point) == "output" and "held_back" not in point:
            by_line.pop(held_back_line(point), None)
        known = by_line.get(line) or (carried.get(line) if is_resent else None)
        # A line that is read again keeps its place, and the time at which it was printed.
        if known and all(known.get(axis) == point.get(axis) for axis in AXES):
            by_line[line] = point | {key: known[key] for key in ("at", "restarted", *PLACE_KEYS) if key in known}
        else:
            by_line[line] = dict(point)
            if line >= 0:
                new.add(line)
    own, of_tao = split_own([by_line[line] for line in sorted(by_line)])
    place(own, new, pod_changes)
    sentences = warnings_in([*history, *points])[-MAX_WARNINGS:]
    warnings = [{"line": line, "warning": each} for line, each in enumerate(sentences, WARNING_LINES_FROM)]
    values = sum(len(point.get("kpi", ())) for point in own)
    room = max(len(own) * _MAX_VALUES // values, 20) if values > _MAX_VALUES else MAX_POINTS
    kept = [*warnings, *folded(of_tao, MAX_POINTS), *thinned(own, min(room, MAX_POINTS))]
    return sorted(kept, key=lambda point: point["line"])


def with_output_of_copy(history: list[Point], recovered: list[Point], lines: range) -> list[Point]:
    """`recovered` has a pod's points, numbered within `lines`, as its own copy gives them.

    They replace those from a log with a gap, whose numbers are off, and take over their times.
    """

    def content(point: Point) -> str:
        return repr([point.get(key) for key in ("stage", *AXES, "kpi")])

    times = {content(point): {"at": point["at"]} for point in history if point["line"] in lines and "at" in point}
    points = [point | times.get(content(point), {}) for point in recovered if point["line"] in lines]
    return merge_history([*(point for point in history if point["line"] not in lines), *points], [])


def warnings_in(history: list[Point]) -> list[str]:
    return list(dict.fromkeys(point["warning"] for point in history if "warning" in point))


def carried_over(history: list[Point]) -> list[Point]:
    """What the next attempt's history begins with. Numbers below zero keep it before that attempt's own lines."""
    own, of_tao = split_own(history)
    points = by_epoch(of_tao) or [point for point in of_tao if "step" in point and point.get("kpi")]
    points += [{"was": point["line"]} | point for point in own if "kpi" in point]
    points += [point for point in history if "warning" in point]
    timeless = [{key: value for key, value in point.items() if key not in ("at", "held_back")} for point in points]
    return [point | {"line": number} for number, point in enumerate(timeless, -len(points))]
