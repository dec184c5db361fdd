"""A job's KPIs as series to plot."""

from typing import Any

from tao_airflow.tao.own_metrics import by_axis
from tao_airflow.tao.progress import Point, by_epoch, split_own


def curves(history: list[Point]) -> dict[str, Any]:
    """`x` counts epochs from 0, or else steps or lines. Each of `series` has a value, or None, for each x."""
    own, of_tao = split_own(history)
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
