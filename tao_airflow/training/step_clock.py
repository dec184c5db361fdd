"""Whether a report shows that the training moves, which is what `progress_timeout` waits for."""

from collections.abc import Iterable

from tao_airflow.training.points import Point, Source, source_of
from tao_airflow.training.positions import position_of


class StepClock:
    """Any other position counts, be it further or repeated, so it need not know where the point is placed."""

    def __init__(self) -> None:
        self._last: dict[tuple[Source, str], object] = {}

    def has_moved(self, points: Iterable[Point]) -> bool:
        has_moved = False
        for point in points:
            if position := position_of(point):
                has_moved |= self._changes(point, position.names, (point.get("stage"), position.counts))
                # An epoch can be long, and its fraction is rounded. A new loss then shows a step that is not counted.
                losses = [value for name, value in point.get("kpi", {}).items() if "loss" in name.lower()]
                if losses and position.names == "epoch" and "own" in point:
                    has_moved |= self._changes(point, "loss", losses)
        return has_moved

    def _changes(self, point: Point, what: str, value: object) -> bool:
        key = source_of(point), what
        before, self._last[key] = self._last.get(key), value
        return before != value
