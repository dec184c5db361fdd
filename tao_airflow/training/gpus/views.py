"""What is shown of a history: its summary, its charts, and a row for each GPU."""

from typing import Any

from tao_airflow.state.gpus import Finding, GpuUse
from tao_airflow.training.gpus.history import FIGURES, GAP_SECONDS, GPU_FIGURES, GpuHistory, merged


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
    working = 0 if is_stuck else sum(bool(gpu.recent(2).mean()) for gpu in live)
    return GpuUse(
        _rounded(whole.mean()), _rounded(peak), round(whole.total("idle") / 3600, 3), tuple(findings), working, product
    )


def charts(history: GpuHistory) -> dict[str, Any]:
    """In the shape of a job's curves. Each figure is the mean over the GPUs, or over the pods."""
    numbers = sorted(history.columns)
    series = {name: [_rounded(history.columns[each].mean(name), 3) for each in numbers] for name in FIGURES}
    return {
        "axis": "minute",
        "x": [round(each * history.column_seconds / 60, 2) for each in numbers],
        "series": {name: values for name, values in series.items() if any(each is not None for each in values)},
    }


def rows(history: GpuHistory) -> list[dict[str, Any]]:
    """Each GPU's last reading, and under `recent` its means over the last half hour."""
    return [
        {"rank": number, "node": rank.node, "gpu": index, "at": rank.at, "slowdown": gpu.latest.slowdown or None}
        | {name: _rounded(getattr(gpu.latest, name)) for name in GPU_FIGURES}
        | {"recent": {name: _rounded(gpu.recent().mean(name)) for name in ("utilization", "power", "clock")}}
        for number, rank in sorted(history.ranks.items())
        for index, gpu in sorted(rank.gpus.items())
        if gpu.latest
    ]
