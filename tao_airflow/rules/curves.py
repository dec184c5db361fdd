"""A job's KPIs as series to plot."""

from typing import Any

from tao_airflow.rules.progress import Point


def curves(history: list[Point]) -> dict[str, Any]:
    """`x` counts epochs from 1, or else steps or lines. Each of `series` has a value, or None, for each x."""
    scored = [point for point in history if point.get("kpi")]
    # TAO repeats the last KPIs on every later line, and those lines carry no epoch.
    for axis in ("epoch", "step", "line"):
        if placed := [point for point in scored if isinstance(point.get(axis), int)]:
            break
    # An attempt that resumes from a checkpoint goes over some epochs again, and the later values stand.
    values = {point[axis] + (axis == "epoch"): point["kpi"] for point in placed}
    x = sorted(values)
    names = sorted({name for kpi in values.values() for name in kpi})
    return {"axis": axis, "x": x, "series": {name: [values[at].get(name) for at in x] for name in names}}
