"""What is shown of a history: its summary, its charts, and a row for each GPU."""

from bisect import bisect_right
from collections.abc import Callable
from itertools import groupby
from typing import Any

from tao_airflow.state.gpus import Finding, GpuUse
from tao_airflow.training.gpus.history import FIGURES, GAP_SECONDS, GPU_FIGURES, Gpu, GpuHistory, merged
from tao_airflow.training.gpus.samples import SAMPLE_SECONDS
from tao_airflow.training.metrics.curves import Drawn


def _rounded(value: float | None, digits: int = 2) -> float | None:
    return None if value is None else round(value, digits)


def summary(history: GpuHistory, findings: list[Finding]) -> GpuUse | None:
    gpus = [gpu for rank in history.ranks.values() for gpu in rank.gpus.values()]
    whole = merged(gpu.whole() for gpu in gpus)
    peak = max((gpu.peak_memory for gpu in gpus if gpu.peak_memory is not None), default=None)
    products = {rank.product for rank in history.ranks.values()}
    product = (products.pop() or None) if len(products) == 1 else None
    if not whole.seconds():
        return (
            GpuUse(memory=_rounded(peak), findings=tuple(findings), product=product)
            if findings or peak is not None
            else None
        )
    latest = max(rank.at for rank in history.ranks.values())
    live = [gpu for rank in history.ranks.values() if latest - rank.at < GAP_SECONDS for gpu in rank.gpus.values()]
    is_stuck = any(each.kind == "Stuck" for each in findings)
    working = 0 if is_stuck else sum(bool(gpu.recent(2).mean()) for gpu in live if _answers(gpu))
    return GpuUse(
        _rounded(whole.mean()), _rounded(peak), round(whole.total("idle") / 3600, 3), tuple(findings), working, product
    )


def _answers(gpu: Gpu) -> bool:
    return gpu.latest is not None and gpu.latest.utilization is not None


def charts(history: GpuHistory) -> dict[str, Any]:
    """In the shape of a job's curves, by minutes. Each figure is the mean over the GPUs, or over the pods."""
    return _charts("minute", history, lambda seconds: round(seconds / 60, 2))


def charts_along(history: GpuHistory, curves: Drawn) -> dict[str, Any] | None:
    """On the axis of the curves, if the times of two of their places are known.

    What comes before the first place or after the last, such as the start or a hang, counts for that place.
    """
    times: list[float] = []
    places: list[float] = []
    for place, at in sorted(curves.times.items()):
        if not times or at >= times[-1]:  # An earlier time is of work that was lost, and is being done again.
            times.append(at)
            places.append(place)
    if not times or times[0] == times[-1]:
        return None

    def place_at(seconds: float) -> float:
        at = history.began + seconds + (history.column_seconds - SAMPLE_SECONDS) / 2
        after = min(max(bisect_right(times, at), 1), len(times) - 1)
        share = (at - times[after - 1]) / (times[after] - times[after - 1] or 1e-9)
        place = places[after - 1] + min(max(share, 0), 1) * (places[after] - places[after - 1])
        return round(place, 2) if curves.axis == "epoch" else round(place)

    return _charts(curves.axis, history, place_at)


def _charts(axis: str, history: GpuHistory, place_at: Callable[[float], float]) -> dict[str, Any]:
    by_place = groupby(sorted(history.columns), lambda number: place_at(number * history.column_seconds))
    columns = {place: merged(history.columns[each] for each in numbers) for place, numbers in by_place}
    series = {name: [_rounded(column.mean(name), 3) for column in columns.values()] for name in FIGURES}
    return {
        "axis": axis,
        "x": list(columns),
        "series": {name: values for name, values in series.items() if any(each is not None for each in values)},
    }


def rows(history: GpuHistory) -> list[dict[str, Any]]:
    """Each GPU's last reading, and under `recent` its means over the last half hour."""
    return [
        {"rank": number, "node": rank.node, "gpu": index, "at": rank.at, "slowdown": gpu.latest.slowdown or None}
        | {"product": rank.product or None}
        | {name: _rounded(getattr(gpu.latest, name)) for name in GPU_FIGURES}
        | {"recent": {name: _rounded(gpu.recent().mean(name)) for name in ("utilization", "power", "clock")}}
        for number, rank in sorted(history.ranks.items())
        for index, gpu in sorted(rank.gpus.items())
        if gpu.latest
    ]
