"""A job's history, in which the points of its own code, of hooks and of TAO's status file stand side by side."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import Any

from tao_airflow.state.sweep import Curve
from tao_airflow.training.curves import Drawn, by_axis, thinned
from tao_airflow.training.placing import PLACE_KEYS, place
from tao_airflow.training.points import (
    AXES,
    WARNING_LINES_FROM,
    Point,
    held_back_line,
    is_from_hook,
    metric_names,
    source_of,
)
from tao_airflow.training.positions import along
from tao_airflow.training.tao.status_lines import by_epoch, folded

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
    own, of_tao = _split_own([by_line[line] for line in sorted(by_line)])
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


def _split_own(history: list[Point]) -> tuple[list[Point], list[Point]]:
    """The points of the job's own code and of hooks, and those in TAO's form."""
    return [point for point in history if "own" in point], [point for point in history if "own" not in point]


def carried_over(history: list[Point]) -> list[Point]:
    """What the next attempt's history begins with. Numbers below zero keep it before that attempt's own lines."""
    own, of_tao = _split_own(history)
    points = by_epoch(of_tao) or [point for point in of_tao if "step" in point and point.get("kpi")]
    points += [{"was": point["line"]} | point for point in own if "kpi" in point]
    points += [point for point in history if "warning" in point]
    timeless = [{key: value for key, value in point.items() if key not in ("at", "held_back")} for point in points]
    return [point | {"line": number} for number, point in enumerate(timeless, -len(points))]


def drawings(history: list[Point]) -> list[Drawn]:
    """The program's curves, and then a hook's of other names, each along its own counts."""
    program, hook = _of_program(history), _of_hook(history)
    return [drawn for drawn in (program, by_axis(hook)) if drawn.values] or [program]


def on_one_axis(history: list[Point]) -> Drawn:
    drawn, *others = drawings(history)
    if not others:
        return drawn
    return _together(drawn, others[0] if drawn.axis == "line" else by_axis(_of_hook(history), drawn.axis))


def curves(history: list[Point]) -> dict[str, Any]:
    """`x` counts steps, or else epochs from 0 or lines. Each of `series` has a value, or None, for each x."""
    drawn = on_one_axis(history)
    x = sorted(values := drawn.values)
    names = sorted({name for kpi in values.values() for name in kpi})
    return {"axis": drawn.axis, "x": x, "series": {name: [values[at].get(name) for at in x] for name in names}}


def _together(program: Drawn, hook: Drawn) -> Drawn:
    """What the program reports without a count goes to the step that the hook had reached by then."""
    values = dict(hook.values)
    steps = sorted((at, x) for x, at in hook.times.items()) or [(0, max(values))]
    for x, kpi in program.values.items():
        if program.axis != hook.axis:
            x = steps[max(bisect_right(steps, program.times.get(x, 0), key=lambda step: step[0]) - 1, 0)][1]
        values[x] = values.get(x, {}) | kpi
    return Drawn(hook.axis, values, hook.times)


def _of_program(history: list[Point]) -> Drawn:
    own, of_tao = _split_own(history)
    drawn = by_axis([point for point in own if not is_from_hook(point)])
    return drawn if drawn.values and not by_epoch(of_tao) else _of_tao(of_tao)


def _of_hook(history: list[Point]) -> list[Point]:
    """Without the metrics that the program reports itself."""
    points = [point for point in history if is_from_hook(point)]
    taken = {name for point in history if not is_from_hook(point) for name in metric_names(point)} if points else ()
    return [
        point | {"kpi": {name: value for name, value in point["kpi"].items() if name not in taken}} for point in points
    ]


def _of_tao(history: list[Point]) -> Drawn:
    for axis in ("epoch", "step", "line"):
        points = by_epoch(history) if axis == "epoch" else history
        if placed := [point for point in points if point.get("kpi") and isinstance(point.get(axis), int)]:
            break
    # An attempt that resumes from a checkpoint goes over some steps again, and the later values stand.
    times = {point[axis]: point["at"] for point in placed if "at" in point}
    return Drawn(axis, {point[axis]: point["kpi"] for point in placed}, times)


def curve_of(history: list[Point], metric: str) -> tuple[str, Curve]:
    """Its axis and points. A metric that is measured once an epoch goes by epoch, which no batch size changes."""
    own, of_tao = _split_own(history)
    drawn = _of_tao(of_tao)
    for points in ([point for point in own if not is_from_hook(point)], _of_hook(history)):
        if reports := [point for point in points if metric in point.get("kpi", ()) and "held_back" not in point]:
            places = {(along(point, "epoch"), along(point, "step")) for point in reports}
            is_by_epoch = len({epoch for epoch, _ in places} - {None}) == len(places)
            drawn = by_axis(reports, "epoch") if is_by_epoch else by_axis(points)
            break
    return drawn.axis, sorted((x, kpi[metric]) for x, kpi in drawn.values.items() if metric in kpi)
