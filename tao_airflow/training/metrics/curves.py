"""A job's history as curves: each metric along its steps, or else its epochs or lines."""

from bisect import bisect_right
from typing import Any, NamedTuple

from tao_airflow.state.sweep import Curve
from tao_airflow.training.metrics.points import AXES, Point, is_from_hook, metric_names, split_own
from tao_airflow.training.metrics.positions import along
from tao_airflow.training.metrics.tao_lines import by_epoch


class Drawn(NamedTuple):
    """The metrics at each place of an axis, and when they were printed, where that is known."""

    axis: str
    values: dict[float, dict[str, float]]
    times: dict[float, float]


def by_axis(points: list[Point], axis: str | None = None) -> Drawn:
    """By step, or else by epoch or point. Of a repeated one, the later values stand."""
    points = [point for point in points if "kpi" in point and "held_back" not in point]
    axis = axis or next((axis for axis in AXES if any(axis in point for point in points)), "line")
    values: dict[float, dict[str, float]] = {}
    times: dict[float, float] = {}
    x: float = 0
    for number, point in enumerate(points):
        place = number if axis == "line" else along(point, axis)
        x = x if place is None else place
        known = {name: value for name, value in values.get(x, {}).items() if name not in point.get("not_finite", ())}
        values[x] = known | point["kpi"]
        if "at" in point:
            times[x] = point["at"]
    return Drawn(axis, {x: kpi for x, kpi in values.items() if kpi}, times)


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
    own, of_tao = split_own(history)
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
    own, of_tao = split_own(history)
    drawn = _of_tao(of_tao)
    for points in ([point for point in own if not is_from_hook(point)], _of_hook(history)):
        if reports := [point for point in points if metric in point.get("kpi", ()) and "held_back" not in point]:
            places = {(along(point, "epoch"), along(point, "step")) for point in reports}
            is_by_epoch = len({epoch for epoch, _ in places} - {None}) == len(places)
            drawn = by_axis(reports, "epoch") if is_by_epoch else by_axis(points)
            break
    return drawn.axis, sorted((x, kpi[metric]) for x, kpi in drawn.values.items() if metric in kpi)
