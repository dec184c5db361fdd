"""Training progress and cost, from the lines of TAO's status.json and the times of the pods."""

import json
import math
from collections.abc import Iterable
from typing import Any

from tao_airflow.model.run import PodFacts, Run

Point = dict[str, Any]
MAX_POINTS = 5000
_FIELDS = ("status", "message", "epoch", "max_epoch", "step", "max_step", "eta")


def point_of(relayed: bytes | str) -> Point | None:
    """From `<line number> <JSON>`, as the pod relays it."""
    number, _, text = (relayed if isinstance(relayed, str) else relayed.decode(errors="replace")).partition(" ")
    try:
        line = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if not number.isdecimal() or not isinstance(line, dict):
        return None
    point: Point = {"line": int(number)}
    for key in _FIELDS:
        if isinstance(line.get(key), str | int):
            point[key] = line[key][:500] if isinstance(line[key], str) else line[key]
    if isinstance(line.get("kpi"), dict):
        point["kpi"] = {name: value for name, raw in line["kpi"].items() if (value := _number(raw)) is not None}
    return point


def _number(raw: object) -> float | None:
    """DINO writes its KPIs as strings. NaN has no place in JSON."""
    try:
        value = float(raw) if isinstance(raw, str | int | float) else math.nan
    except (ValueError, OverflowError):
        return None
    return value if math.isfinite(value) else None


def merge_history(history: list[Point] | None, points: Iterable[Point]) -> list[Point]:
    by_line = {point["line"]: point for point in (*(history or ()), *points)}
    merged = [by_line[line] for line in sorted(by_line)]
    return merged[-1::-2][::-1] if len(merged) > MAX_POINTS else merged


def latest(history: Iterable[Point], earlier: Point | None = None) -> Point:
    """The last value of everything: most lines carry only some of the fields."""
    summary: Point = dict(earlier or {})
    for point in history:
        summary |= point | {"kpi": summary.get("kpi", {}) | point.get("kpi", {})}
    return summary


def describe(summary: Point) -> str:
    parts = []
    epoch, last = summary.get("epoch"), summary.get("max_epoch")
    if isinstance(epoch, int):
        parts.append(f"epoch {epoch + 1}" + (f"/{last + 1}" if isinstance(last, int) else ""))
    if summary.get("eta"):
        parts.append(f"ETA {summary['eta']}")
    return ", ".join([*parts, *(f"{name} {value:.4g}" for name, value in summary.get("kpi", {}).items())])


def gpu_seconds(run: Run, now: float) -> float:
    """Of this attempt and those before it. A pod holds its GPUs from the moment that a kubelet takes it."""
    held = sum(max((pod.ended_at or now) - pod.placed_at, 0.0) for pod in run.pods.values() if pod.placed_at)
    return run.earlier_gpu_seconds + held * int(run.job.get("gpu_count", 1))


def phases(run: Run, now: float) -> dict[str, float]:
    """Seconds that this attempt spent waiting for GPUs, starting, and running."""
    end = run.ended_at or now
    pods = list(run.pods.values())
    first = _earliest(pod for pod in pods if pod.started_at) or _earliest(pods)
    placed = min((first.placed_at if first else None) or end, end)
    started = min((first.started_at if first else None) or end, end)
    spans = {"waiting": placed - run.requested_at, "starting": started - placed, "running": end - started}
    return {phase: round(max(span, 0.0), 1) for phase, span in spans.items()}


def _earliest(pods: Iterable[PodFacts]) -> PodFacts | None:
    return min((pod for pod in pods if pod.placed_at), key=lambda pod: pod.placed_at or 0.0, default=None)
