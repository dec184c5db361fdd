"""Which of a training's metrics are those of one of its checkpoints.

Only a hook's step is exact. A name may count from another start than the reports do, and a script may save before or
after it reports. So each sign rules some reports out, and a figure is known only if all that remain agree on it.
"""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from tao_airflow.training.checkpoints.saves import LAG_SECONDS, Save, saves_in
from tao_airflow.training.metric_names import direction_of, is_held_out, sign_of, words_of
from tao_airflow.training.metrics.latest import latest_values
from tao_airflow.training.metrics.points import AXES, Point, by_source, is_from_hook, metric_names

_TRAINING_SHARE = 0.25  # Of the time between two reports, training takes more than this before the next save.
_SLIGHT_GAIN = 0.01  # A script may not save for so little.
_MODEL_NAME = re.compile(r"(?<![a-z])(?!step|epoch|ep\d|iter)[a-z]+\d+(?:\.[a-z]\w*)?$")  # As in resnet50.pt.


@dataclass(eq=False)
class _Place:
    """The reports of one step and epoch. Those of an earlier attempt have the time 0."""

    points: list[Point]

    @cached_property
    def kpi(self) -> dict[str, float]:
        return dict(latest_values(self.points).get("kpi", {}))

    @property
    def start(self) -> float:
        return float(self.points[0].get("at", 0))

    @property
    def end(self) -> float:
        return float(self.points[-1].get("at", 0))

    def goodness(self, name: str) -> float:
        return sign_of(name) * self.kpi[name] if name in self.kpi else -math.inf


def metrics_of(path: str, history: Sequence[Point]) -> dict[str, float] | None:
    """None if it was saved at the training's end, so that the last values are its own."""
    saves = saves_in(history)
    save = next((each for each in saves if each.path == path), Save(path))
    series = [each for each in saves if re.split(r"\d+", each.path) == re.split(r"\d+", path)] or [save]
    own, is_earlier = list[Point](), False
    for points in by_source([point for point in history if "own" in point]):
        places = _by_place(points)
        found = _Training(places).places_of(save, series)
        if found == places[-1:]:
            own += points
            continue
        is_earlier = True
        # What is reported only at the end, such as a test's result, is about the run as a whole.
        during = {name for place in places[:-1] for point in place.points for name in metric_names(point)}
        once = {name: value for name, value in places[-1].kpi.items() if name not in during}
        first = found[0].kpi if found else {}
        agreed = {name: value for name, value in first.items() if all(each.kpi.get(name) == value for each in found)}
        own.append(points[-1] | {"kpi": once | agreed, "not_finite": [], "unknown": []})
    return dict(latest_values(own).get("kpi", {})) if is_earlier else None


def _by_place(points: list[Point]) -> list[_Place]:
    """Without counts, the next begins when a name comes again."""
    places = [_Place([])]
    counts: Point = {}
    names: set[str] = set()
    for point in points:
        own: Point = {key: point[key] for key in ("stage", "epoch", "step") if key in point and "aside" not in point}
        has_moved = any(counts.get(key, count) != count for key, count in own.items())
        if has_moved or (not own and not counts and not names.isdisjoint(metric_names(point))):
            places.append(_Place([]))
            counts, names = {}, set()
        counts |= own
        names.update(metric_names(point))
        places[-1].points.append(point)
    return places


def _common(places: Iterable[_Place], others: Iterable[_Place]) -> list[_Place]:
    allowed = set(others)
    return [place for place in places if place in allowed]


class _Training:
    """The reports of one source."""

    def __init__(self, places: list[_Place]) -> None:
        self._places, self._last = places, places[-1]
        self._axes = {axis for place in places for point in place.points for axis in AXES if axis in point}
        measures = {name for place in places[:-1] for name in place.kpi if direction_of(name)}
        # Which of these the script goes by is not known.
        self._scores = sorted(filter(is_held_out, measures)) or sorted(measures)
        self._scored = {place for place in places if not place.kpi.keys().isdisjoint(self._scores)}
        self._winners = self._best_of(places)

    def places_of(self, save: Save, series: list[Save]) -> list[_Place]:
        """All that it may be from. It is empty if none was reported there."""
        count = save.count_for(self._axes)
        if len(series) == 1 and save.step is None and _MODEL_NAME.search(save.path):
            count = None
        counted = self._along(count[0]) if count else {}
        if count and count[0] == "step" and is_from_hook(self._last.points[0]):
            return counted.get(count[1], [self._last] * (count[1] >= max(counted)))[-1:]
        # The program's own steps need not be the hook's.
        named = self._by_name(save, count, counted, series) if count and save.step is None else []
        if self._scores and "best" in words_of(save.path):
            return self._of_best(save, named)
        if named:
            return self._of_named(save, named, counted.get(count[1], []) if count else [], is_alone=len(series) == 1)
        if count and save.step is None and min(counted) < count[1] < max(counted):
            return []
        found = self._by_time(save)
        if count and (both := _common(found, counted.get(count[1], ()))):
            return both
        return self._of_unnamed(save, found)

    def _along(self, axis: str) -> dict[float, list[_Place]]:
        """An epoch is saved at its end. A count may come again in another stage."""
        counted: dict[float, list[_Place]] = {}
        before = None
        for place in self._places:
            if (number := next((each[axis] for each in place.points if axis in each), None)) is not None:
                runs = counted.setdefault(number, [])
                if number != before:
                    runs.append(place)
                elif place in self._scored or runs[-1] not in self._scored:
                    runs[-1] = place
                before = number
        return counted

    def _by_name(
        self, save: Save, count: tuple[str, int], counted: dict[float, list[_Place]], series: list[Save]
    ) -> list[_Place]:
        """With each start that the names of its series can have."""
        number, first = count[1], min(counted)
        numbers = [own[1] for each in series if (own := each.count_for(self._axes)) and own[0] == count[0]]
        shifts = [0, -1] if first == 0 else [0, 1] if first == 1 else [0, -1, 1]
        fitting = [shift for shift in shifts if first <= min(numbers) + shift and max(numbers) + shift <= max(counted)]
        shifts = [shift for shift in fitting or shifts if number + shift in counted]
        if len(numbers) > 1:  # A script that saves at each record leaves a series of records.
            records = set(self._records())
            telling = [by for by in shifts if all(records.intersection(counted.get(n + by, ())) for n in numbers)]
            shifts = [by for by in telling if set(self._winners).intersection(counted[number + by])] or shifts
        found = [place for shift in shifts for place in counted[number + shift]]
        found = _common(found, self._scored) or found
        # One next to a report may as well be from a count that has none.
        is_in_gap = number not in counted and first <= number <= max(counted)
        return _common(found, self._near(save)) if is_in_gap else found

    def _of_named(self, save: Save, named: list[_Place], exact: list[_Place], *, is_alone: bool) -> list[_Place]:
        near = _common(named, self._near(save))
        if is_alone and self._is_at_end(save) and _common(named, self._winners):  # It may have been kept in memory.
            return _common(named, [*self._winners, self._last])
        if self._last in exact and self._is_at_end(save):
            return [self._last]
        return near if near and near == exact else _common(named, self._by_time(save)) or named

    def _of_best(self, save: Save, named: list[_Place]) -> list[_Place]:
        records = [place for place in self._records() if not named or place in named]
        if not save.at or save.at >= max(place.start for place in self._scored) - LAG_SECONDS:
            return self._best_of(records)
        if near := _common(records, self._near(save)):
            return self._best_of(near)
        found = _common(records, self._by_time(save))
        return self._best_of(found or records * bool(named), _SLIGHT_GAIN)

    def _of_unnamed(self, save: Save, found: list[_Place]) -> list[_Place]:
        if self._is_at_end(save) or (self._last in found and words_of(save.path) & {"last", "latest", "final"}):
            return [self._last]
        if save.at and save.at < self._places[0].start - LAG_SECONDS:
            return []
        # A file that was last written just after the best report of all is that report's.
        is_best = len(found) == 2 and found[:1] == self._winners and self._last not in found
        return found[:1] if is_best else found

    def _is_at_end(self, save: Save) -> bool:
        """No training was reported after it. A test may follow."""
        trained = set[str]()
        for point in self._last.points:
            names = {name for name in metric_names(point) if not is_held_out(name)}
            if save.at and point.get("at", 0) > save.at + LAG_SECONDS and not trained.isdisjoint(names):
                return False
            trained |= names
        return not save.at or self._last.start <= save.at + LAG_SECONDS

    def _near(self, save: Save) -> list[_Place]:
        """Those that were reported as it was saved."""
        at = save.at
        return [each for each in self._places if not at or each.start - LAG_SECONDS <= at <= each.end + LAG_SECONDS]

    def _by_time(self, save: Save) -> list[_Place]:
        """Those from which no other report parts it."""
        near = self._near(save)
        if not (at := save.at):
            return near
        before = [place for place in self._places if place.end < at - LAG_SECONDS]
        after = [place for place in self._places if place.start > at + LAG_SECONDS][:1]
        scored = _common(near, self._scored)
        if after and (past := near or before):
            ended = past[-1].end
            after *= max(at - ended, 0) + LAG_SECONDS > _TRAINING_SHARE * (after[0].start - ended)
        if scored or (near and not self._scored.intersection(before[-1:])):
            return [*(scored or near), *(place for place in after if place in self._scored or not scored)]
        return [*(before if before and not before[-1].end else before[-1:]), *near, *after]

    def _records(self) -> list[_Place]:
        """Those at which a score was as good as never before."""
        best, found = dict.fromkeys(self._scores, -math.inf), []
        for place in self._places:
            reached = {name: value for name in best if -math.inf < (value := place.goodness(name)) >= best[name]}
            best |= reached
            found += [place] * bool(reached)
        return found

    def _best_of(self, places: Iterable[_Place], tolerance: float = 0.0) -> list[_Place]:
        """Those that are the best by some score."""
        scored, best = _common(places, self._scored), list[_Place]()
        for name in self._scores:
            values = {place: place.goodness(name) for place in scored if name in place.kpi}
            top = max(values.values(), default=0)
            best += [place for place, value in values.items() if math.isclose(value, top, rel_tol=tolerance)]
        return _common(scored, best)
