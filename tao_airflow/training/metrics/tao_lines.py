"""The lines of TAO's status.json as points, and the epoch to which each of their KPIs belongs."""

import json
import re
from collections.abc import Iterable

from tao_airflow.training.metrics.own_lines import measured, own_point, point_of_file_line, storable
from tao_airflow.training.metrics.points import Point
from tao_airflow.training.metrics.thinning import thinned
from tao_airflow.training.tao.networks.catalog import Network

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
    return point | own if own and (own["kpi"] or "not_finite" in own or None in line.values()) else point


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


def folded(history: list[Point], limit: int) -> list[Point]:
    """Beyond `limit` points, older epochs become one point each. If that is not enough, these are thinned."""
    starts = [number for number, point in enumerate(history) if isinstance(point.get("epoch"), int)]
    if len(history) <= limit or len(starts) < 2:
        return thinned(history, limit)
    # The last epoch's lines stay as they are, since more of them may follow.
    recent = history[starts[-2] + 1 :]
    older = [point for point in by_epoch(history) if point["line"] < recent[0]["line"]]
    recent = [point for point in recent if point["line"] >= history[starts[-1]]["line"] or not _is_of_training(point)]
    return thinned(older, limit * 3 // 4) + recent[-(limit // 4) :]
