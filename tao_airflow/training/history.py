"""A job's history, in which the points of its own code and those of TAO's status file stand side by side."""

from collections.abc import Iterable
from typing import Any

from tao_airflow.state.sweep import Curve
from tao_airflow.training.curves import by_axis, thinned
from tao_airflow.training.own_metrics import Point
from tao_airflow.training.tao.status_lines import by_epoch, folded

MAX_POINTS = 5000


def merge_history(history: list[Point] | None, points: Iterable[Point]) -> list[Point]:
    by_line = {point["line"]: point for point in history or ()}
    for point in points:  # A line that is read again keeps the time at which it was printed.
        known = by_line.get(point["line"], {})
        by_line[point["line"]] = point | ({"at": known["at"]} if "at" in known else {})
    merged = [by_line[line] for line in sorted(by_line)]
    own, of_tao = _split_own(merged)
    kept = [*folded(of_tao, MAX_POINTS), *thinned(own, MAX_POINTS)]
    return sorted(kept, key=lambda point: point["line"])


def _split_own(history: list[Point]) -> tuple[list[Point], list[Point]]:
    """The points of the job's own code, and those in TAO's form."""
    return [point for point in history if "own" in point], [point for point in history if "own" not in point]


def carried_over(history: list[Point]) -> list[Point]:
    """What the next attempt's history begins with. Numbers below zero keep it before that attempt's own lines."""
    own, of_tao = _split_own(history)
    points = by_epoch(of_tao) or [point for point in of_tao if "step" in point and point.get("kpi")]
    points += [point for point in own if "kpi" in point]
    timeless = [{key: value for key, value in point.items() if key != "at"} for point in points]
    return [point | {"line": number} for number, point in enumerate(timeless, -len(points))]


def curves(history: list[Point]) -> dict[str, Any]:
    """`x` counts epochs from 0, or else steps or lines. Each of `series` has a value, or None, for each x."""
    own, of_tao = _split_own(history)
    axis, values = by_axis(own)
    if not values or by_epoch(of_tao):
        axis, values = _of_tao(of_tao)
    x = sorted(values)
    names = sorted({name for kpi in values.values() for name in kpi})
    return {"axis": axis, "x": x, "series": {name: [values[at].get(name) for at in x] for name in names}}


def _of_tao(history: list[Point]) -> tuple[str, dict[int, dict[str, float]]]:
    for axis in ("epoch", "step", "line"):
        points = by_epoch(history) if axis == "epoch" else history
        if placed := [point for point in points if point.get("kpi") and isinstance(point.get(axis), int)]:
            break
    # An attempt that resumes from a checkpoint goes over some steps again, and the later values stand.
    return axis, {point[axis]: point["kpi"] for point in placed}


def curve_of(history: list[Point], metric: str) -> tuple[str, Curve]:
    """Its axis and points. A metric that is measured once an epoch goes by epoch, which no batch size changes."""
    own, of_tao = _split_own(history)
    if reports := [point for point in own if metric in point.get("kpi", ())]:
        places = {(point.get("epoch"), point.get("step")) for point in reports}
        if len({epoch for epoch, _ in places} - {None}) == len(places):
            return "epoch", sorted({point["epoch"]: point["kpi"][metric] for point in reports}.items())
    found = curves(own if reports else of_tao)
    values = zip(found["x"], found["series"].get(metric, ()), strict=False)
    return found["axis"], [(x, value) for x, value in values if value is not None]
