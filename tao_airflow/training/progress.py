"""Training progress and cost, from the points of a job's history and the times of its pods."""

from collections.abc import Iterable
from datetime import datetime

from tao_airflow.state.attempt import Attempt
from tao_airflow.state.lease import Holders, is_unwatched
from tao_airflow.state.pod_facts import PodFacts
from tao_airflow.state.record import Record
from tao_airflow.training.points import AXES, is_from_hook, metric_names
from tao_airflow.training.points import Point as Point
from tao_airflow.training.usage import gpu_spans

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


def known_until(record: Record, attempt: Attempt, history: list[Point], holders: Holders | None, now: float) -> float:
    """Up to when its time counts. Without contact, or without a watcher among `holders`, its pods may be long gone."""
    if attempt.ended_at or not attempt.job_uid:
        return now
    if record.state == "UNKNOWN" and record.transitions:
        return min(datetime.fromisoformat(record.transitions[-1].ts).timestamp(), now)
    if holders is None or not is_unwatched(attempt, holders, now):
        return now
    signs = [attempt.pods_seen_at, attempt.submitted_at or 0, *(point.get("at", 0) for point in history)]
    signs += [at or 0 for pod in attempt.pods.values() for at in (pod.placed_at, pod.started_at, pod.ended_at)]
    return min(max(signs), now)


def gpu_seconds(attempt: Attempt, now: float) -> float:
    """Of this attempt and those before it."""
    return attempt.earlier.gpu_seconds + own_gpu_seconds(attempt, now)


def own_gpu_seconds(attempt: Attempt, now: float) -> float:
    return sum((span.gpu_seconds for span in gpu_spans(attempt, now)), 0.0)


def time_spent(attempt: Attempt, now: float) -> dict[str, float]:
    """Seconds that this attempt spent waiting for GPUs, starting, and running."""
    end = attempt.ended_at or now
    pods = list(attempt.pods.values())
    first = _earliest(pod for pod in pods if pod.started_at) or _earliest(pods)
    placed = min((first.placed_at if first else None) or end, end)
    started = min((first.started_at if first else None) or end, end)
    was_suspended = attempt.wait or len(pods) > attempt.job_field("num_nodes") or attempt.seen.unseen_seconds
    running = seconds_running(pods, end) + attempt.seen.unseen_seconds if was_suspended else end - started
    starting = started - placed
    spans = {"waiting": end - attempt.requested_at - starting - running, "starting": starting, "running": running}
    return {phase: round(max(span, 0.0), 1) for phase, span in spans.items()}


def seconds_running(pods: Iterable[PodFacts], now: float) -> float:
    """For how long any of them ran."""
    total, until = 0.0, 0.0
    for start, end in sorted((pod.started_at, pod.ended_at or now) for pod in pods if pod.started_at):
        total, until = total + max(end - max(start, until), 0.0), max(until, end)
    return total


def _earliest(pods: Iterable[PodFacts]) -> PodFacts | None:
    return min((pod for pod in pods if pod.placed_at), key=lambda pod: pod.placed_at or 0.0, default=None)
