"""How far a training has come at a point, for curves, hangs, retries and goodput alike. `offsets` has the rule."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tao_airflow.training.metrics.points import Point, Source, as_count, is_from_hook, metric_names, source_of

# The furthest position so far, for each set of counts that points have: "epoch", "step", "epoch step" or "hook".
Reached = dict[str, list[int]]


class Position(NamedTuple):
    names: str
    counts: list[int]

    def is_beyond(self, reached: Reached) -> bool:
        return self.counts > reached.get(self.names, [])


def along(point: Point, axis: str) -> float | None:
    """Its step or epoch, counted over the whole training."""
    count = point.get(axis)
    if not isinstance(count, int | float) or "aside" in point:
        return None
    return as_count(count + offset) if (offset := point.get(f"{axis}_offset")) else count


def position_of(point: Point) -> Position | None:
    """A hook's steps need not be the program's, so the two are never compared."""
    step, epoch = along(point, "step"), along(point, "epoch")
    if step is not None:
        if is_from_hook(point):
            return Position("hook", [int(step)])
        return Position("step", [int(step)]) if epoch is None else Position("epoch step", [int(epoch), int(step)])
    if epoch is None or is_from_hook(point):
        return None
    whole, millionths = divmod(round(epoch * 10**6), 10**6)  # What is stored has whole numbers only.
    return Position("epoch", [whole, millionths] if millionths else [whole])


def advances(points: Iterable[Point]) -> Iterator[tuple[float, Position]]:
    """The time and position of each point that has another position than the one before."""
    last: Reached = {}
    for point in points:
        if "at" in point and (position := position_of(point)) and last.get(position.names) != position.counts:
            last[position.names] = position.counts
            yield point["at"], position


def furthest(reached: Reached, history: Iterable[Point]) -> Reached:
    found = dict(reached)
    for position in filter(None, map(position_of, history)):
        if position.is_beyond(found):
            found[position.names] = position.counts
    return found


def has_begun_anew(history: list[Point]) -> bool:
    """Whether this attempt counted from the beginning again, and did not end where the one before it did."""
    placed = [(point, position) for point in history if (position := position_of(point))]
    own = [position for point, position in placed if "at" in point]
    if not own or own[0].names == "hook":  # That tells its stage.
        return False
    earlier = [position for point, position in placed if point.get("line", 0) < 0 and position.names == own[0].names]
    return bool(earlier) and own[0] <= min(earlier) and own[-1] != earlier[-1]


def has_made_step(history: list[Point]) -> bool:
    """Whether this attempt reported a step or epoch of its own. A bare step 0, as a new bar shows it, is none."""
    return any(
        ("at" in point or (point["line"] >= 0 and source_of(point) in ("hook", "output")))
        and position_of(point)
        and (point.get("step") != 0 or metric_names(point))
        for point in history
    )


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
