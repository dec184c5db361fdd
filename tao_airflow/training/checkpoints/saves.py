"""Where in a training each of its checkpoints was saved.

Counts are exact, but a name need not have one. Times always exist, but a report is relayed some seconds late.
"""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

from tao_airflow.training.metrics.divergence import Divergence
from tao_airflow.training.metrics.points import Point, hook_lines

LAG_SECONDS = 3
_LABELS = {"step": "steps?|iter|iteration|checkpoint(?=-)", "epoch": "epoch|ep"}
_BARE_COUNT = re.compile(r"(?<![\d.])(\d{1,15})(?:\.[a-z]\w*)?$")
_LISTED = re.compile(r"((\d{14})-\d+|)\|(\d{0,15})\|(.+)")


class Save(NamedTuple):
    path: str  # Within the results.
    at: float | None = None
    step: int | None = None  # As a hook counts.
    stamp: str = ""  # See `PodFacts.resumed`.

    def count_for(self, reported: Collection[str]) -> tuple[str, int] | None:
        """Its place along one of the `reported` axes."""
        axes = [axis for axis in _LABELS if axis in reported]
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
    if count := save.count_for(sound):
        axis, number = count
        # A name may count epochs from another start than the reports do.
        is_time_surer = axis == "epoch" and is_timed and unsound["at"] - sound["at"] > 3 * LAG_SECONDS
        if f"{axis}_offset" not in sound and not is_time_surer:
            return bool(number <= sound[axis] and number < unsound.get(axis, number + 1))
    if not save.at or not is_timed:
        return False
    return bool(save.at < unsound["at"] - LAG_SECONDS and 2 * save.at <= sound["at"] + unsound["at"])


def last_before(history: Sequence[Point], divergence: Divergence) -> str | None:
    return next((save.path for save in saves_in(history) if is_from_before(save, divergence)), None)
