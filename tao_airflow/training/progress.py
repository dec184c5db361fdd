"""Training progress and cost, from the lines of TAO's status.json and the times of the pods."""

import json
import re
from collections import Counter
from collections.abc import Iterable

from tao_airflow.state.attempt import Attempt, PodFacts
from tao_airflow.training.own_metrics import Point as Point
from tao_airflow.training.own_metrics import measured, own_point, point_of_file_line, storable, thinned
from tao_airflow.training.tao.networks.catalog import Network

MAX_POINTS = 5000
_EPOCH_MESSAGE = "Training loop in progress"
_NOT_FLAT = {"date", "verbosity", "saved_files"}
_FIELDS = ("status", "message", "epoch", "max_epoch", "step", "max_step", "eta")


def point_of(relayed: bytes | str) -> Point | None:
    """From `<line number> <JSON>`, as the pod relays it."""
    number, _, text = (relayed if isinstance(relayed, str) else relayed.decode(errors="replace")).partition(" ")
    if number.startswith("m"):
        return point_of_file_line(f"{number[1:]} {text}")
    try:
        line, _ = json.JSONDecoder(strict=False).raw_decode(text.lstrip())
    except (ValueError, RecursionError):
        return None
    if not re.fullmatch(r"[0-9]{1,15}", number) or not isinstance(line, dict):
        return None
    point: Point = {"line": int(number)}
    for key in _FIELDS:
        if isinstance(value := line.get(key), str):
            point[key] = storable(value[:500])
        elif isinstance(value, int) and abs(value) < 2**53:
            point[key] = value
    if isinstance(point.get("eta"), str):
        point["eta"] = re.sub(r"(?<=:\d\d)\.\d+$", "", point["eta"])
    if isinstance(files := line.get("saved_files"), dict):  # The pod's own last line.
        point["saved_files"] = {storable(path): at for path, at in files.items() if isinstance(at, int)}
        point["link_target"] = storable(str(line.get("link_target", "")))
    if isinstance(kpi := line.get("kpi"), dict):
        return point | measured(kpi)
    own = None if line.keys() & _NOT_FLAT else own_point(point["line"], line)
    return point | own if own and (own["kpi"] or "not_finite" in own) else point


def points_of(network: Network | None, relayed: Iterable[bytes | str]) -> list[Point]:
    return [_in_common_terms(point, network) for point in map(point_of, relayed) if point]


def _in_common_terms(point: Point, network: Network | None) -> Point:
    """Two networks use the fields of a status line in ways of their own."""
    if network and network.epoch_is_step and "epoch" in point:
        return {key: value for key, value in point.items() if key not in ("epoch", "max_epoch")} | {
            "step": point["epoch"]
        }
    if network and network.max_epoch_is_count and isinstance(point.get("max_epoch"), int):
        return point | {"max_epoch": point["max_epoch"] - 1}
    return point


def merge_history(history: list[Point] | None, points: Iterable[Point]) -> list[Point]:
    by_line = {point["line"]: point for point in history or ()}
    for point in points:  # A line that is read again keeps the time at which it was printed.
        known = by_line.get(point["line"], {})
        by_line[point["line"]] = point | ({"at": known["at"]} if "at" in known else {})
    merged = [by_line[line] for line in sorted(by_line)]
    own, of_tao = split_own(merged)
    kept = [*(_shortened(of_tao) if len(of_tao) > MAX_POINTS else of_tao), *thinned(own, MAX_POINTS)]
    return sorted(kept, key=lambda point: point["line"])


def split_own(history: list[Point]) -> tuple[list[Point], list[Point]]:
    """The points of the job's own code, and those in TAO's form."""
    return [point for point in history if "own" in point], [point for point in history if "own" not in point]


def _shortened(history: list[Point]) -> list[Point]:
    """Older epochs become one point each. If that is not enough, every other goes, but no metric's best or worst."""
    starts = [number for number, point in enumerate(history) if isinstance(point.get("epoch"), int)]
    if len(starts) < 2:
        return _thinned(history)
    # The last epoch's lines stay as they are, since more of them may follow.
    recent = history[starts[-2] + 1 :]
    older = [point for point in by_epoch(history) if point["line"] < recent[0]["line"]]
    recent = [point for point in recent if point["line"] >= history[starts[-1]]["line"] or not _is_of_training(point)]
    if len(older) + len(recent) > MAX_POINTS * 3 // 4:
        extremes = {
            pick((point for point in older if name in point["kpi"]), key=lambda point: point["kpi"][name])["line"]
            for name in latest_values(older).get("kpi", ())
            for pick in (min, max)
        }
        older = [point for number, point in enumerate(older) if number % 2 or point["line"] in extremes]
    return sorted(older, key=lambda point: point["line"]) + recent[-(MAX_POINTS // 4) :]


def _thinned(history: list[Point]) -> list[Point]:
    """Every other point goes, but none with a metric that is rarely measured."""
    counts = Counter(name for point in history for name in point.get("kpi", ()))
    rare = {name for name, count in counts.items() if count <= MAX_POINTS // (4 * len(counts))}
    last = len(history) - 1
    return [point for at, point in enumerate(history) if (last - at) % 2 == 0 or rare & point.get("kpi", {}).keys()]


def by_epoch(history: Iterable[Point]) -> list[Point]:
    """One point for each epoch, with the KPIs that were measured of it. An epoch that was repeated has the later ones.

    TAO writes validation's KPIs, then the line with the epoch, then training's, and repeats the last on every line.
    """
    epochs: dict[int, Point] = {}
    current: Point | None = None
    validation: dict[str, float] = {}
    repeated = None
    for point in (point for point in history if "own" not in point):
        kpi = point.get("kpi", {})
        message = str(point.get("message", ""))
        is_measured = "metrics generated" in message or kpi != repeated
        if isinstance(point.get("epoch"), int):
            own = kpi if is_measured or message != _EPOCH_MESSAGE else {}
            same = current if current and current["epoch"] == point["epoch"] else {"kpi": {}}
            counts = {key: point[key] for key in ("line", "at", "epoch", "max_epoch", "step") if key in point}
            current = epochs[point["epoch"]] = counts | {"kpi": same["kpi"] | validation | own}
            validation = {}
        elif point.get("status") == "STARTED":  # Before it are only a sanity check, or another attempt's lines.
            current, validation = None, {}
        elif "step" in point:
            pass  # It belongs to that step, and is plotted there.
        elif is_measured and _is_of_training(point):
            if current:
                current["kpi"] = current["kpi"] | {name: value for name, value in kpi.items() if "val" not in name}
        elif is_measured:
            validation |= {name: value for name, value in kpi.items() if not name.startswith("train")}
        repeated = kpi
    return [epochs[epoch] for epoch in sorted(epochs)]


def _is_of_training(point: Point) -> bool:
    names = point.get("kpi") or [""]
    says_so = str(point.get("message", "")).lower().startswith("train metrics")
    return says_so or all(name.startswith("train") for name in names)


def carried_over(history: list[Point]) -> list[Point]:
    """What the next attempt's history begins with. Numbers below zero keep it before that attempt's own lines."""
    own, of_tao = split_own(history)
    points = by_epoch(of_tao) or [point for point in of_tao if "step" in point and point.get("kpi")]
    points += [point for point in own if "kpi" in point]
    timeless = [{key: value for key, value in point.items() if key != "at"} for point in points]
    return [point | {"line": number} for number, point in enumerate(timeless, -len(points))]


def latest_values(history: Iterable[Point], earlier: Point | None = None) -> Point:
    """The last value of everything: most lines carry only some of the fields."""
    summary: Point = dict(earlier or {})
    for point in history:
        kpi, lost = point.get("kpi", {}), point.get("not_finite", ())
        not_finite = [name for name in summary.get("not_finite", ()) if name not in kpi and name not in lost]
        finite = {name: value for name, value in summary.get("kpi", {}).items() if name not in lost}
        summary |= point | {"kpi": finite | kpi, "not_finite": [*not_finite, *lost]}
    return summary


def diverged_in(summary: Point) -> list[str]:
    """The losses whose last value is NaN or infinite. Other metrics can be that for a class without samples."""
    return [name for name in summary.get("not_finite", ()) if "loss" in name.lower()]


def describe_progress(summary: Point) -> str:
    """Epochs count from 0, as in TAO's own log and in the names of its checkpoints."""
    parts = []
    epoch, last = summary.get("epoch"), summary.get("max_epoch")
    if isinstance(epoch, int):
        parts.append(f"epoch {epoch}" + (f" of 0 to {last}" if isinstance(last, int) else ""))
    if "own" in summary and "step" in summary:
        parts.append(f"step {summary['step']}")
    if summary.get("eta"):
        parts.append(f"ETA {summary['eta']}")
    parts += [f"{name} {value:.4g}" for name, value in summary.get("kpi", {}).items()]
    return ", ".join([*parts, *(f"{name} NaN" for name in summary.get("not_finite", ()))])


def gpu_seconds(attempt: Attempt, now: float) -> float:
    """Of this attempt and those before it. A pod holds its GPUs from the moment that a kubelet takes it."""
    end = attempt.ended_at or now
    held = sum(max((pod.ended_at or end) - pod.placed_at, 0.0) for pod in attempt.pods.values() if pod.placed_at)
    held += attempt.seen.unseen_seconds * int(attempt.job_field("num_nodes"))
    return attempt.earlier.gpu_seconds + held * int(attempt.job_field("gpu_count"))


def time_spent(attempt: Attempt, now: float) -> dict[str, float]:
    """Seconds that this attempt spent waiting for GPUs, starting, and running."""
    end = attempt.ended_at or now
    pods = list(attempt.pods.values())
    first = _earliest(pod for pod in pods if pod.started_at) or _earliest(pods)
    placed = min((first.placed_at if first else None) or end, end)
    started = min((first.started_at if first else None) or end, end)
    was_suspended = attempt.wait or len(pods) > attempt.job_field("num_nodes") or attempt.seen.unseen_seconds
    running = seconds_running(pods, end) + attempt.seen.unseen_seconds if was_suspended else end - started
    starting = started - placed
    spans = {"waiting": end - attempt.requested_at - starting - running, "starting": starting, "running": running}
    return {phase: round(max(span, 0.0), 1) for phase, span in spans.items()}


def seconds_running(pods: Iterable[PodFacts], now: float) -> float:
    """For how long any of them ran."""
    total, until = 0.0, 0.0
    for start, end in sorted((pod.started_at, pod.ended_at or now) for pod in pods if pod.started_at):
        total, until = total + max(end - max(start, until), 0.0), max(until, end)
    return total


def _earliest(pods: Iterable[PodFacts]) -> PodFacts | None:
    return min((pod for pod in pods if pod.placed_at), key=lambda pod: pod.placed_at or 0.0, default=None)
