"""A point of a job's history: one report, as a dictionary. Its number, `line`, orders it and tells where it came from.

| Key | Meaning |
|---|---|
| `step`, `epoch`, `stage`, `max_step`, `max_epoch` | The counts, as they were reported |
| `step_offset`, `epoch_offset`, `aside` | Where those lie in the whole training. See `offsets` |
| `kpi`, `not_finite` | The metrics |
| `unknown` | Names that were reported with no number: null, text or masked digits |
| `cut` | It stands for a last line that could not be read whole |
| `saves` | The checkpoints that the pod left. See `checkpoints.saves` |
| `own` | It is not in TAO's form |
| `at` | When it was printed. A line that is only sent again, or read from a pod's copy, has none |
| `was` | The `line` that it had in the earlier attempt from which it was carried over |
| `restarted` | It is the first that a pod added to a metrics file which it found |
| `held_back` | It is the state of a bar whose line the container runtime has yet to pass on |
| `warning` | A sentence for the job's status |
"""

from collections.abc import Iterable
from typing import Any, Literal

Point = dict[str, Any]
Source = Literal["status", "file", "hook", "output"]
AXES = ("step", "epoch")
FILE_LINES_FROM, WARNING_LINES_FROM = 10**12, -(2**39)
_HOOK_LINES_FROM, _HOOK_LINES_PER_POD, _OUTPUT_LINES_PER_POD = 2 * 10**12, 10**9, 10**13


def hook_lines(run: int) -> range:
    """`run` counts rank 0's pods in the attempt."""
    first = _HOOK_LINES_FROM + run * _HOOK_LINES_PER_POD
    return range(first, first + _HOOK_LINES_PER_POD)


def output_lines(run: int) -> range:
    return range(_OUTPUT_LINES_PER_POD * (1 + run), _OUTPUT_LINES_PER_POD * (2 + run))


def source_of(point: Point) -> Source:
    line: int = point["was"] if "was" in point else point.get("line", 0)
    if line < _HOOK_LINES_FROM:
        return "status" if line < FILE_LINES_FROM else "file"
    return "hook" if line < _OUTPUT_LINES_PER_POD else "output"


def by_source(history: Iterable[Point]) -> list[list[Point]]:
    """Only within a source are points in the order in which they were reported."""
    sources: dict[Source, list[Point]] = {}
    for point in history:
        if not point.keys() & {"warning", "saves", "unusable"}:
            sources.setdefault(source_of(point), []).append(point)
    return list(sources.values())


def split_own(history: list[Point]) -> tuple[list[Point], list[Point]]:
    """The points of the job's own code and of hooks, and those in TAO's form."""
    return [point for point in history if "own" in point], [point for point in history if "own" not in point]


def is_from_hook(point: Point) -> bool:
    return "own" in point and source_of(point) == "hook"


def pod_of(point: Point) -> int:
    """Alike for the points of one source that one pod reported, unless that source is a file that outlives it."""
    line: int = point["line"]
    if line < _HOOK_LINES_FROM:
        return -1 if line < 0 else 0
    return line // (_HOOK_LINES_PER_POD if line < _OUTPUT_LINES_PER_POD else _OUTPUT_LINES_PER_POD)


def held_back_line(point: Point) -> int:
    """For a point of the output, the number under which its pod's held-back bar is kept."""
    return output_lines(pod_of(point) - 1)[-1]


def metric_names(point: Point) -> list[str]:
    return [*point.get("kpi", ()), *point.get("not_finite", ())]


def as_count(value: float) -> float:
    """An int where it is whole, and without the noise of a sum of fractions."""
    return int(rounded) if (rounded := round(value, 6)) == int(rounded) else rounded
