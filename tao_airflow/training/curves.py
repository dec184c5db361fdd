"""A job's KPIs as series to plot."""

import re
from collections.abc import Collection
from typing import Any

from tao_airflow.state.sweep import Curve
from tao_airflow.training.own_metrics import by_axis
from tao_airflow.training.progress import Point, by_epoch, split_own
from tao_airflow.training.tao.networks.catalog import Network
from tao_airflow.training.threshold import metric_matches

_TELLING_NAMES = [
    re.compile(pattern, re.I)
    for pattern in ("^(val|eval|test)", "acc|map|iou|f1|auc|score|dice|bleu|psnr|reward", "loss|err")
]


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


def curve_of(history: list[Point], metric: str) -> tuple[str, Curve]:
    """Its axis and points. A metric that is measured once an epoch goes by epoch, which no batch size changes."""
    own, of_tao = split_own(history)
    if reports := [point for point in own if metric in point.get("kpi", ())]:
        places = {(point.get("epoch"), point.get("step")) for point in reports}
        if len({epoch for epoch, _ in places} - {None}) == len(places):
            return "epoch", sorted({point["epoch"]: point["kpi"][metric] for point in reports}.items())
    found = curves(own if reports else of_tao)
    values = zip(found["x"], found["series"].get(metric, ()), strict=False)
    return found["axis"], [(x, value) for x, value in values if value is not None]


def shortened(curve: Curve, most: int = 40) -> Curve:
    """Evenly spaced points, with the first and the last."""
    return curve if len(curve) <= most else [curve[at * (len(curve) - 1) // (most - 1)] for at in range(most)]


def main_metric(network: Network | None, names: Collection[str]) -> str | None:
    """The one to show where there is room for one: the network's own, or else a score on held-out data, or a loss."""
    for pattern in network.ranked_by if network else ():
        if found := next((name for name in names if metric_matches(name, pattern)), None):
            return found
    return min(names, key=lambda name: [not pattern.search(name) for pattern in _TELLING_NAMES], default=None)
