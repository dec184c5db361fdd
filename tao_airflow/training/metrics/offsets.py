"""The one rule for where a reported step or epoch lies in the whole training.

- A count that starts again while the program runs on begins a new epoch or stage. It goes on from the furthest before.
- A count that goes back after a restart, or by less than half of its way, is a repetition, and keeps its place.
- A restart that begins at the first count is a new stage only if its totals, metrics or values show that.

Each source counts by itself. A point is placed once, as it joins the history, since thinning later hides the signs.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from tao_airflow.training.metric_names import direction_of, sign_of
from tao_airflow.training.metrics.points import (
    AXES,
    Point,
    as_count,
    by_source,
    is_from_hook,
    metric_names,
    pod_of,
    source_of,
)
from tao_airflow.training.metrics.positions import along

PLACE_KEYS = ("step_offset", "epoch_offset", "aside")
_Outer = tuple[float | None, float | None]  # What a count runs within: the stage, and for a step the epoch.
_RESTART_LAG_SECONDS = 120  # For so long after a pod has come or gone, an elastic job's old workers may report.
_RECENT_LEGS = 20  # A restart goes back to one of them, or to the first.
_SKIP_WEIGHT = 4  # A restart is far more likely to repeat steps than to follow some that nobody saw.


@dataclass
class _Leg:
    """A stretch in which the count does not start again."""

    axis: str
    offset: float
    low: float
    high: float
    first: _Outer
    last: _Outer
    points: list[Point] = field(default_factory=list)

    @property
    def end(self) -> float:
        return self.offset + self.high

    @property
    def stride(self) -> float:
        """The usual distance between two reports, or 0 if all have one count."""
        return (self.high - self.low) / max(len({point[self.axis] for point in self.points}) - 1, 1)

    def has_any(self, names: Collection[str]) -> bool:
        return any(name in names for point in self.points for name in metric_names(point))

    def values(self, name: str) -> list[float]:
        return [point["kpi"][name] for point in self.points if name in point.get("kpi", ())]


def place(own: list[Point], new: Collection[int], pod_changes: Sequence[float]) -> None:
    """Gives offsets to the points whose lines are `new`. At `pod_changes` an elastic job's pods came or went."""
    for points in by_source(own):
        if any(point["line"] in new for point in points):
            for axis in reversed(AXES):
                counted = [point for point in points if axis in point and "aside" not in point]
                _Track(axis, is_from_hook(points[0]), pod_changes).follow(counted, new)


def _order(outer: _Outer, other: _Outer) -> int:
    """By the counts that both have."""
    if outer != other:
        for one, two in zip(outer, other, strict=True):
            if one is not None and two is not None and one != two:
                return 1 if one > two else -1
    return 0


def _filled(outer: _Outer, other: _Outer) -> _Outer:
    return other[0] if outer[0] is None else outer[0], other[1] if outer[1] is None else outer[1]


class _Track:
    """One count of one source. A hook's is exact: it starts again with each stage, and only then."""

    def __init__(self, axis: str, is_exact: bool, pod_changes: Sequence[float]) -> None:
        self._axis, self._key, self._is_exact = axis, f"{axis}_offset", is_exact
        self._changes = pod_changes
        self._legs: dict[float, _Leg] = {}  # By offset.

    def follow(self, points: list[Point], new: Collection[int]) -> None:
        if not points:
            return
        began = next((point["at"] for point in points if "at" in point), 0)
        changes = [at for at in self._changes if at > began]
        before, leg, is_unmeasured = points[0], self._add(points[0]), False
        for point in points[1:]:
            has_restarted = (
                "restarted" in point or ("at" in point) > ("at" in before) or pod_of(point) != pod_of(before)
            )
            if changes and point[self._axis] < before[self._axis] and "at" in point:
                since = before.get("at", 0) - _RESTART_LAG_SECONDS
                has_restarted |= any(since <= at <= point["at"] for at in changes)
                changes = [at for at in changes if at > point["at"]]
            if point["line"] in new and (offset := self._offset(point, before, leg, has_restarted, is_unmeasured)):
                point[self._key] = offset
            is_unmeasured = (has_restarted or is_unmeasured) and not point.get("kpi")
            before, leg = point, self._add(point)

    def _outer(self, point: Point) -> _Outer:
        return point.get("stage"), along(point, "epoch") if self._axis == "step" and not self._is_exact else None

    def _add(self, point: Point) -> _Leg:
        count, outer, offset = point[self._axis], self._outer(point), point.get(self._key, 0)
        if not (leg := self._legs.get(offset)):
            leg = self._legs[offset] = _Leg(self._axis, offset, count, count, outer, outer)
        if count > leg.high:
            leg.high = count
        elif count < leg.low:
            leg.low = count
        if outer != leg.last and _order(outer, leg.last) >= 0:
            leg.first, leg.last = _filled(leg.first, outer), _filled(outer, leg.last)
        leg.points.append(point)
        return leg

    def _offset(self, point: Point, before: Point, leg: _Leg, has_restarted: bool, is_unmeasured: bool) -> float:
        """`leg` is that of the point before. `is_unmeasured` says that no metric has come since a restart."""
        count, outer = point[self._axis], self._outer(point)
        goes_back, latest = count < before[self._axis], self._legs[next(reversed(self._legs))]
        if _order(outer, latest.last) > 0:
            return self._after(latest, point) if self._starts_again(point, latest) else latest.offset
        # Lines that are only sent again do not tell where their attempts ended.
        may_have_restarted = goes_back and leg is latest and "at" not in point and source_of(point) != "output"
        if has_restarted or may_have_restarted or (is_unmeasured and point.get("kpi") and not goes_back):
            return self._after_restart(point)
        if self._is_exact or _order(outer, self._outer(before)):
            return self._nearest(point, self._within(outer)).offset
        if left := self._interrupted(point, before, leg):
            for each in self._legs.pop(leg.offset).points:
                each["aside"] = True
            return left.offset
        if not goes_back or 2 * count > leg.low + leg.high or self._is_late(point, leg):
            return leg.offset
        following = (each.offset for each in ([] if leg is latest else self._within(outer)) if each.offset > leg.offset)
        return min(following, default=None) or self._after(leg, point)

    def _starts_again(self, point: Point, leg: _Leg) -> bool:
        """In a new epoch or stage. The same count with another metric is an evaluation, and no new start."""
        count, last = point[self._axis], leg.points[-1]
        is_measured_again = count == last[self._axis] and not set(metric_names(point)).isdisjoint(metric_names(last))
        return self._is_exact or count < last[self._axis] or is_measured_again

    def _after(self, leg: _Leg, point: Point) -> float:
        """The offset of the leg that follows. Where a count of 0 is one of its own, that takes a place too."""
        if self._axis == "epoch":
            is_whole = all(isinstance(each["epoch"], int) for each in leg.points)
            has_zero = is_whole and (self._is_exact or point["epoch"] == 0)
        else:
            has_zero = any(each["step"] == 0 and metric_names(each) for each in (point, *leg.points[:3]))
        return as_count(leg.offset + max(leg.high + has_zero, 0 if leg.high > 0 else 1))

    def _within(self, outer: _Outer) -> list[_Leg]:
        """The legs of that stage and epoch, or else the one before."""
        begun = [leg for leg in self._legs.values() if _order(outer, leg.first) >= 0]
        return [leg for leg in begun if _order(outer, leg.last) <= 0] or begun[-1:] or list(self._legs.values())[:1]

    def _nearest(self, point: Point, legs: list[_Leg]) -> _Leg:
        """The one in which the count lies nearest to where the training had come."""
        count, last = point[self._axis], legs[-1]
        if len(legs) == 1:
            return last
        due = last.end + (last.stride or max(last.low, 1))

        def distance(leg: _Leg) -> float:
            ahead: float = leg.offset + count - due
            return max(-ahead, ahead * _SKIP_WEIGHT)

        return min((leg for leg in reversed(legs) if leg is last or count <= leg.high), key=distance)

    def _after_restart(self, point: Point) -> float:
        legs, first = self._within(outer := self._outer(point)), next(iter(self._legs.values()))
        legs = legs[:1] + legs[1:][-_RECENT_LEGS:]
        leg = self._nearest(point, legs)
        start = next((each for each in leg.points if each.get("kpi")), leg.points[0])
        is_under_way = any(point[axis] > start[axis] for axis in AXES if axis in point and axis in start)
        if is_under_way or "stage" in point or _order(outer, first.first) > 0:
            return leg.offset
        alike = [each for each in legs if self._may_repeat(point, each)]
        if alike and alike[0] is first and _fits_better(point, first, alike[-1]):
            return first.offset
        if alike and not _differs_from_start(point, alike[-1]):
            return alike[-1].offset
        return self._after(legs[-1], point)

    def _may_repeat(self, point: Point, leg: _Leg) -> bool:
        """A repetition has the same total and the same metrics."""
        key, names = f"max_{self._axis}", metric_names(point)
        totals = {each[key] for each in leg.points if key in each}
        has_other_metrics = names and not leg.has_any(names) and any(map(metric_names, leg.points))
        return not has_other_metrics and (key not in point or not totals or point[key] in totals)

    def _is_late(self, point: Point, leg: _Leg) -> bool:
        """It measures an earlier step, as an evaluation that runs beside the training does."""
        names, count = set(metric_names(point)), point[self._axis]
        later = (each for each in leg.points if each[self._axis] >= count)
        return bool(names) and count > leg.low and all(names.isdisjoint(metric_names(each)) for each in later)

    def _interrupted(self, point: Point, before: Point, leg: _Leg) -> _Leg | None:
        """The leg that the point takes up again, if `leg` counted something else, as a validation's bar does."""
        legs = reversed(self._legs.values())
        if next(legs) is not leg or not (left := next(legs, None)) or _order(leg.first, left.last):
            return None
        ahead, jump = point[self._axis] - left.high, abs(point[self._axis] - before[self._axis])
        if not 0 <= 2 * ahead < jump or not 2 * ahead <= 4 * max(left.stride, 1) < jump:
            return None
        return None if left.has_any({name for each in leg.points for name in metric_names(each)}) else left


def _telling(point: Point) -> Iterable[tuple[str, float]]:
    """Its losses and scores. Rates and times say nothing of what the model has learnt."""
    return ((name, value) for name, value in point.get("kpi", {}).items() if direction_of(name))


def _gain(name: str, values: list[float]) -> float:
    """By how much the metric has improved, or 0 if that may be noise."""
    if len(values) < 3:
        return 0
    gain = (values[-1] - values[0]) * sign_of(name)
    noise = sum(abs(later - earlier) for earlier, later in pairwise(values)) / (len(values) - 1)
    return gain if gain >= 1.99 * noise else 0


def _differs_from_start(point: Point, leg: _Leg) -> bool:
    """A repetition measures about what was measured there before."""
    signs = [
        abs(value - values[0]) > gain / 2
        for name, value in _telling(point)
        if (gain := _gain(name, values := leg.values(name)))
    ]
    return bool(signs) and all(signs)


def _fits_better(point: Point, first: _Leg, last: _Leg) -> bool:
    """Whether it has started over from nothing, by its values."""
    signs = [
        abs(value - values[0]) < min(gain, abs(value - later[0])) / 2
        for name, value in _telling(point)
        if (gain := _gain(name, values := first.values(name))) and (later := last.values(name))
    ]
    return bool(signs) and all(signs)
