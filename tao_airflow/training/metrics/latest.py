"""The last value of each count and metric in a job's history, and the line that tells them."""

from collections.abc import Iterable

from tao_airflow.training.metrics.points import AXES, Point, is_from_hook, metric_names

_MAX_TOLD = 50


class LatestValues:
    """The last value of everything: most lines carry only some of the fields. The program's prevail over a hook's."""

    def __init__(self) -> None:
        self._of_program: Point = {}
        self._of_hook: Point = {}

    def add(self, points: Iterable[Point]) -> None:
        for point in points:
            if "warning" in point or "saves" in point:
                continue
            summary = self._of_hook if is_from_hook(point) else self._of_program
            kpi, lost = point.get("kpi", {}), point.get("not_finite", ())
            not_finite = [name for name in summary.get("not_finite", ()) if name not in kpi and name not in lost]
            finite = summary.get("kpi", {})
            unknown = [name for name in summary.get("unknown", ()) if name not in kpi and name not in lost]
            unknown += [name for name in point.get("unknown", ()) if name in finite]  # Other names may be no metrics.
            if gone := {*lost, *unknown} & finite.keys():
                finite = {name: value for name, value in finite.items() if name not in gone}
            summary |= point | {"kpi": finite | kpi, "not_finite": [*not_finite, *lost], "unknown": unknown}

    @property
    def summary(self) -> Point:
        program, hook = self._of_program, self._of_hook
        if not hook:
            return dict(program)
        if "own" not in program:  # TAO's status file has a step only now and then.
            program = {key: value for key, value in program.items() if key not in ("step", "max_step")}
        taken, names = [f"max_{axis}" for axis in AXES if axis in program], metric_names(program)
        names += program.get("unknown", ())
        kpi = {name: value for name, value in hook["kpi"].items() if name not in names} | program.get("kpi", {})
        not_finite = [*(name for name in hook["not_finite"] if name not in names), *program.get("not_finite", ())]
        rest = {key: value for key, value in hook.items() if key not in taken}
        return rest | program | {"kpi": kpi, "not_finite": not_finite}


def latest_values(history: Iterable[Point]) -> Point:
    latest = LatestValues()
    latest.add(history)
    return latest.summary


def describe_progress(summary: Point) -> str:
    """Epochs count from 0, as in TAO's own log and in the names of its checkpoints."""
    parts = []
    epoch, last = summary.get("epoch"), summary.get("max_epoch")
    if summary.get("stage"):
        parts.append(f"stage {summary['stage']}")
    if isinstance(epoch, int | float):
        parts.append(f"epoch {epoch}" + (f" of 0 to {last}" if isinstance(last, int) else ""))
    if "own" in summary and "step" in summary:
        parts.append(f"step {summary['step']}")
    if summary.get("eta"):
        parts.append(f"ETA {summary['eta']}")
    parts += [f"{name} {value:.4g}" for name, value in list(summary.get("kpi", {}).items())[:_MAX_TOLD]]
    return ", ".join([*parts, *(f"{name} NaN" for name in summary.get("not_finite", ())[:_MAX_TOLD])])
