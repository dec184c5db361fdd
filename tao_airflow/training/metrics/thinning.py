"""Which points of a long history, or of a long curve, stay."""

from collections import defaultdict
from collections.abc import Iterable

from tao_airflow.state.sweep import Curve
from tao_airflow.training.metrics.points import Point, Source, is_from_hook, metric_names, source_of
from tao_airflow.training.metrics.positions import along


def thinned(points: list[Point], limit: int) -> list[Point]:
    """Points with the same metrics share the room equally, so a metric that is rarely measured loses none."""
    unusable = [point for point in points if "unusable" in point][:1]
    kinds: dict[tuple[bool, frozenset[str]], list[Point]] = defaultdict(list)
    for point in points:
        if "unusable" not in point:
            kinds[is_from_hook(point), frozenset(metric_names(point))].append(point)
    if len(points) <= limit:
        return sorted((*unusable, *(point for kind in kinds.values() for point in kind)), key=_line)
    kept, room = unusable, limit * 3 // 4
    for number, kind in enumerate(sorted(kinds.values(), key=len)):
        kept += (few := _evenly(kind, max(room // (len(kinds) - number), 1)))
        room -= len(few)
    kept = sorted(kept, key=_line)[-limit:]
    return sorted({_line(point): point for point in (*kept, *_last_of_each(points))}.values(), key=_line)


def _last_of_each(points: list[Point]) -> Iterable[Point]:
    """Each metric's last report, and its last of a number other than 0, after which a training may have diverged."""
    last: dict[tuple[Source, str, bool], Point] = {}
    for point in points:
        source, kpi = source_of(point), point.get("kpi", {})
        for name in (*metric_names(point), *point.get("unknown", ())):
            last[source, name, bool(kpi.get(name))] = point
    return last.values()


def _evenly(points: list[Point], count: int) -> list[Point]:
    """One for each equal stretch of steps, and each metric's lowest and highest."""
    if len(points) <= count:
        return points
    places = [along(point, "step" if "step" in point else "epoch") for point in points]
    numbers = [place for place in places if place is not None]
    if len(numbers) < len(points) or len(set(numbers)) < count:
        numbers = list(range(len(points)))
    first, span = min(numbers), (max(numbers) - min(numbers)) or 1
    chosen = {(number - first) * (count - 1) // span: point for number, point in zip(numbers, points, strict=True)}
    extremes = [
        pick(finite, key=lambda point: point["kpi"][name])
        for name in list(points[-1].get("kpi", ()))[: count // 20]
        if (finite := [point for point in points if name in point.get("kpi", ())])
        for pick in (min, max)
    ]
    return list({_line(point): point for point in (*chosen.values(), *extremes, points[0], points[-1])}.values())


def _line(point: Point) -> int:
    return int(point["line"])


def shortened(curve: Curve, most: int = 40) -> Curve:
    """Evenly spaced points, with the first and the last."""
    return curve if len(curve) <= most else [curve[at * (len(curve) - 1) // (most - 1)] for at in range(most)]
