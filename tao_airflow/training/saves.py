"""Where in a training each of its checkpoints was saved, and so which metrics are its own.

Counts are exact, but a name need not have one. Times always exist, but a report is relayed some seconds late.
"""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

from tao_airflow.training.curves import main_metric
from tao_airflow.training.directions import direction_of, is_held_out, words_of
from tao_airflow.training.divergence import Divergence
from tao_airflow.training.points import Point, by_source, hook_lines, is_from_hook, metric_names
from tao_airflow.training.progress import latest_values

_LAG_SECONDS = 3
_LABELS = {"step": "steps?|iter|iteration|checkpoint(?=-)", "epoch": "epoch|ep"}
_BARE_COUNT = re.compile(r"(?<![\d.])(\d{1,15})(?:\.[a-z]\w*)?$")
_LISTED = re.compile(r"((\d{14})-\d+|)\|(\d{0,15})\|(.+)")


class Save(NamedTuple):
    path: str  # Within the results.
    at: float | None = None
    step: int | None = None  # As a hook counts.
    stamp: str = ""  # See `PodFacts.resumed`.

    def count_for(self, points: Sequence[Point]) -> tuple[str, int] | None:
        """Its place along an axis that those have."""
        axes = [axis for axis in _LABELS if any(axis in point for point in points)]
        if self.step is not None and "step" in axes:
            return "step", self.step
        named = {axis: re.findall(rf"(?<![a-z])(?:{_LABELS[axis]})[-_=]?(\d{{1,15}})", self.path) for axis in _LABELS}
        if axis := next((axis for axis in axes if named[axis]), None):
            return axis, int(named[axis][-1])
        bare = _BARE_COUNT.search(self.path)
        return (axes[0], int(bare[1])) if bare and len(axes) == 1 and not any(named.values()) else None


def point_of_saves(relayed: str, run: int) -> Point:
    """From what `tao_send_saves` sends: how far the volume's clock is ahead, and the checkpoints, furthest first."""
    ahead, *listed = relayed.split("\t")
    saves = []
    for found in filter(None, map(_LISTED.fullmatch, listed)):
        at = None
        with suppress(ValueError):
            at = datetime.strptime(found[2] or "", "%Y%m%d%H%M%S").replace(tzinfo=UTC).timestamp() - int(ahead)
        saves.append([found[4], at, int(found[3]) if found[3] else None, found[1]])
    return {"line": hook_lines(run)[-1], "saves": saves}


def saves_in(history: Sequence[Point]) -> list[Save]:
    """What the attempt left, the furthest first."""
    for point in reversed(history):
        if "saves" in point:
            return list(dict.fromkeys(Save(*each) for each in point["saves"]))
        if "saved_files" in point:
            newest_first = sorted(point["saved_files"].items(), key=lambda each: each[::-1], reverse=True)
            return [Save(path, at) for path, at in newest_first if not path.endswith("_latest.pth")]
    return []


def is_from_before(save: Save, divergence: Divergence) -> bool:
    """False also where that is not known."""
    if (sound := divergence.last_sound) is None:
        return False
    unsound = divergence.first_unsound
    is_timed = save.at and "at" in sound and "at" in unsound
    if count := save.count_for([sound]):
        axis, number = count
        # A name may count epochs from another start than the reports do.
        is_time_surer = axis == "epoch" and is_timed and unsound["at"] - sound["at"] > 3 * _LAG_SECONDS
        if f"{axis}_offset" not in sound and not is_time_surer:
            return bool(number <= sound[axis] and number < unsound.get(axis, number + 1))
    if not save.at or not is_timed:
        return False
    return bool(save.at < unsound["at"] - _LAG_SECONDS and 2 * save.at <= sound["at"] + unsound["at"])


def last_before(history: Sequence[Point], divergence: Divergence) -> str | None:
    return next((save.path for save in saves_in(history) if is_from_before(save, divergence)), None)


def metrics_of(path: str, history: Sequence[Point]) -> dict[str, float] | None:
    """None if it was saved at the training's end, so that the last values are its own."""
    save = next((each for each in saves_in(history) if each.path == path), Save(path))
    own, is_earlier = list[Point](), False
    for points in by_source([point for point in history if "own" in point]):
        places = _by_place(points)
        found = _place_of(save, places)
        if found is places[-1]:
            own += points
            continue
        is_earlier = True
        # What is reported only at the end, such as a test's result, is about the run as a whole.
        during = {name for place in places[:-1] for point in place for name in metric_names(point)}
        once = [point | {"kpi": {k: v for k, v in point["kpi"].items() if k not in during}} for point in places[-1]]
        own += [*(point | {"not_finite": []} for point in once), *found]
    return dict(latest_values(own).get("kpi", {})) if is_earlier else None


def _by_place(points: list[Point]) -> list[list[Point]]:
    """Reports of the same step and epoch. Without counts, the next begins when a name comes again."""
    places: list[list[Point]] = [[]]
    counts: Point = {}
    names: set[str] = set()
    for point in points:
        own: Point = {key: point[key] for key in ("stage", "epoch", "step") if key in point and "aside" not in point}
        has_moved = any(counts.get(key, count) != count for key, count in own.items())
        if has_moved or (not own and not counts and not names.isdisjoint(metric_names(point))):
            places.append([])
            counts, names = {}, set()
        counts |= own
        names.update(metric_names(point))
        places[-1].append(point)
    return places


def _place_of(save: Save, places: list[list[Point]]) -> list[Point]:
    """Empty where it is not known."""
    reports = [point for place in places for point in place]
    count, last = save.count_for(reports), places[-1]
    counted = [place for place in places if count and any(point.get(count[0]) == count[1] for point in place)]
    if count and count[0] == "step" and (is_from_hook(reports[0]) or (counted and save.step is None)):
        is_at_end = count[1] >= next(point["step"] for point in reversed(reports) if "step" in point)
        return counted[-1] if counted else last if is_at_end else []
    measures = sorted({name for place in places[:-1] for each in place for name in each["kpi"] if direction_of(name)})
    score = main_metric((), measures) or ""
    if score and "best" in words_of(save.path) and not counted:
        deciding = [name for name in measures if is_held_out(name)] or measures
        near = _near(save, _records(places, deciding), score)
        # Which of these the script goes by is not known.
        winners = [max(near, key=partial(_goodness, name=name), default=[]) for name in deciding]
        return winners[0] if all(each is winners[0] for each in winners) else []
    scored = [place for place in places if _goodness(place, score) > -math.inf]
    near = _near(save, scored if is_held_out(score) else places, score)
    if (both := [place for place in near if any(place is each for each in counted)]) and len(near) > 1:
        return both[-1]
    if not save.at or _time_of(last, score) <= save.at + _LAG_SECONDS:
        return last
    if len(near) != 1:
        return []
    since = _time_of(near[0], score) + _LAG_SECONDS
    return [] if any(since < _time_of(place, score) < save.at for place in places) else near[0]


def _records(places: list[list[Point]], names: list[str]) -> list[list[Point]]:
    """Those at which one of these was as good as never before."""
    best, found = dict.fromkeys(names, -math.inf), []
    for place in places:
        reached = {name: value for name in names if -math.inf < (value := _goodness(place, name)) >= best[name]}
        best |= reached
        found += [place] * bool(reached)
    return found


def _near(save: Save, places: list[list[Point]], score: str) -> list[list[Point]]:
    """Those that were reported as it was saved, or else last before. An earlier attempt's have no time."""
    if not save.at:
        return places
    before = [place for place in places if _time_of(place, score) <= save.at + _LAG_SECONDS]
    since = min(_time_of(before[-1], score), save.at) - _LAG_SECONDS if before else 0
    return [place for place in before if _time_of(place, score) >= since]


def _time_of(place: list[Point], score: str) -> float:
    """When it was first measured. A test may follow much later."""
    return float(next((point for point in place if score in point["kpi"]), place[0]).get("at", 0))


def _goodness(place: list[Point], name: str) -> float:
    sign = 1 if direction_of(name) == "maximize" else -1
    return next((sign * point["kpi"][name] for point in reversed(place) if name in point["kpi"]), -math.inf)
