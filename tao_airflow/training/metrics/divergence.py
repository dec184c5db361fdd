"""The one rule for whether a training has diverged, for jobs and trials, while they run and once they have ended."""

import math
import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from tao_airflow.training.metric_names import LOSSES, direction_of, is_held_out, sign_of, words_of
from tao_airflow.training.metrics.points import Point, by_source
from tao_airflow.training.metrics.positions import along

# A loss scaler that halves from 65536 gets through its overflows in about twenty steps.
_REPORTS, _STEPS, _EPOCHS = 3, 50, 3
_SETBACK = 0.2  # Of its best so far, which a score may lose in a run that is still learning.
_OF_A_TOTAL = {*LOSSES, "train", "training", "tr", "total", "step", "batch", "epoch", "avg", "mean", "running", "lm"}
_NO_MEASURE = {"scale", "scaler", "weight", "coef", "best", "min", "test"}
_GRADIENT = re.compile(r"grad\w*?[_ /-]?norm|gnorm", re.I)


class _Report(NamedTuple):
    number: int  # Of its point, among those of its source.
    counts: Point  # The step and epoch that had been reached, and when it was printed.
    value: float
    has_overflow: bool  # The gradient's norm is not finite.
    is_null: bool = False

    @property
    def is_lost(self) -> bool:
        """The Trainer leaves NaN out of the mean that it logs, which makes that 0."""
        return math.isnan(self.value) or (self.value == 0 and self.has_overflow)


class Divergence(NamedTuple):
    losses: list[str]
    evidence: str
    last_sound: Point | None  # The counts and time of the last report from before.
    first_unsound: Point
    has_lasted: bool  # For too long to pass, in this attempt. Otherwise it counts only if the run ends so.


def divergence_in(history: Sequence[Point]) -> Divergence | None:
    found = [each for points in by_source(history) if (each := _divergence_of(_series_of(points)))]
    return max(found, key=lambda each: each.has_lasted, default=None)


@lru_cache(maxsize=4096)
def _is_loss(name: str) -> bool:
    return bool(LOSSES & words_of(name)) and not _NO_MEASURE & words_of(name)


def _series_of(points: list[Point]) -> dict[str, list[_Report]]:
    """The reports of each loss and each score."""
    series: dict[str, list[_Report]] = {}
    counts: Point = {}
    has_overflow, latest = False, list[list[_Report]]()
    for number, point in enumerate(points):
        nulls = [name for name in point.get("unknown", ()) if _stands_for_nan(point, series.get(name, []), points)]
        values = point.get("kpi", {}) | dict.fromkeys([*point.get("not_finite", ()), *nulls], math.nan)
        before, counts = counts, {key: counts[key] for key in ("step", "epoch") if key in counts}
        counts |= {axis: count for axis in ("step", "epoch") if (count := along(point, axis)) is not None}
        counts |= {key: point[key] for key in ("at", "step_offset", "epoch_offset") if key in point}
        if norms := [value for name, value in values.items() if _GRADIENT.search(name)]:
            has_overflow = all(map(math.isnan, norms))
            if _place(before) == _place(counts) and not any(map(_is_loss, values)):  # It has a line of its own.
                for reports in latest:
                    reports[-1] = reports[-1]._replace(has_overflow=has_overflow)
        names = [name for name in values if _is_loss(name) or direction_of(name)]
        for name in names:
            reports = series.setdefault(name, [])
            # TAO repeats its last values on every line.
            is_repeat = reports and "own" not in point and reports[-1].value == values[name]
            if not is_repeat:
                reports.append(_Report(number, counts, values[name], has_overflow, name in nulls))
        latest = [series[name] for name in names if _is_loss(name) and not is_held_out(name)] or latest
    return series


def _stands_for_nan(point: Point, reports: list[_Report], points: list[Point]) -> bool:
    """Null is also written for what was not measured. Not so in a line like those before it, which all had a number."""
    if len(reports) < _REPORTS or not point.get("kpi", {}).keys() <= points[reports[-1].number].get("kpi", {}).keys():
        return False
    since = points[reports[-_REPORTS].number : reports[-1].number]
    return reports[-1].is_null or not any(each.get("unknown") == point["unknown"] for each in since)


def _place(counts: Point) -> tuple[float | None, float | None]:
    return counts.get("epoch"), counts.get("step")


def _deciding(series: dict[str, list[_Report]]) -> list[str]:
    """The total loss, or else all its parts, or else all the validation's losses."""
    losses = [name for name in series if _is_loss(name)]
    of_training = [name for name in losses if not is_held_out(name)]
    totals = [name for name in of_training if words_of(name) <= _OF_A_TOTAL]
    # One later report of another total is a summary. After more, that has taken this one's place.
    current = [
        name
        for name in totals
        if not any(len(series[other]) > 1 and series[other][-2].number > series[name][-1].number for other in totals)
    ]
    most_frequent = sorted(current, key=lambda name: (len(series[name]), series[name][-1].is_lost))[-1:]
    return most_frequent or of_training or losses


def _divergence_of(series: dict[str, list[_Report]]) -> Divergence | None:
    names = _deciding(series)
    if not names or not all(series[name][-1].is_lost for name in names):
        return None
    name = max(names, key=lambda name: _lost_at_end(series[name])[0].number)
    reports, lost = series[name], _lost_at_end(series[name])
    earlier = reports[: -len(lost)]
    has_lasted = _has_lasted([each.counts for each in lost if "at" in each.counts])
    is_as_before = len(lost) == 1 and sum(one.is_lost and not two.is_lost for one, two in pairwise(earlier)) > 1
    # A batch's own score varies even with weights that are NaN, so it cannot speak against the total loss.
    witnesses = [
        other for other in series if is_held_out(other) or not (words_of(name) <= _OF_A_TOTAL or _is_loss(other))
    ]
    if lost[-1].is_null and (any(each.is_null for each in earlier) or not _has_lasted([each.counts for each in lost])):
        return None
    if is_as_before or any(_is_learning(other, series[other], lost) for other in witnesses):
        return None
    sound = next((at for at in reversed(range(len(earlier))) if not earlier[at].has_overflow), -1)
    what = "NaN or infinite" if math.isnan(lost[-1].value) else "0, with a gradient norm that is NaN or infinite,"
    what = "null" if lost[-1].is_null else what
    since = next((f"{axis} {lost[0].counts[axis]}" for axis in ("step", "epoch") if axis in lost[0].counts), None)
    evidence = f"{name} has been {what} {f'since {since}' if since else 'up to its last report'}"
    last_sound = reports[sound].counts if sound >= 0 else None
    return Divergence(names, evidence, last_sound, reports[sound + 1].counts, has_lasted)


def _lost_at_end(reports: list[_Report]) -> list[_Report]:
    return reports[next((at for at in range(len(reports), 0, -1) if not reports[at - 1].is_lost), 0) :]


def _has_lasted(counts: list[Point]) -> bool:
    if len(counts) < _REPORTS:
        return False
    steps, epochs = ([each[axis] for each in counts if axis in each] or [0] for axis in ("step", "epoch"))
    has_epochs = max(epochs) - min(epochs) >= _EPOCHS - 1
    return bool(max(steps) - min(steps) >= _STEPS or len(counts) >= _STEPS or has_epochs)


def _is_learning(name: str, reports: list[_Report], lost: list[_Report]) -> bool:
    """One bad batch makes an epoch's mean NaN. But weights that are NaN give no loss, and a score near chance."""
    values = [each.value for each in reports if each.number >= lost[0].number]
    is_new = reports[-1].value != reports[-2].value if len(reports) > 1 else reports[-1].number > lost[-1].number
    if not values or not is_new:
        return False
    if _is_loss(name):
        return values[-1] > 0
    sign = sign_of(name)
    before = [sign * each.value for each in reports[: -len(values)] if not math.isnan(each.value)]
    has_kept_up = not before or sign * values[-1] >= max(before) - _SETBACK * abs(max(before))
    return has_kept_up and sign * values[-1] > sign * values[0]
