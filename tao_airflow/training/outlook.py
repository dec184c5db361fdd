"""What lies ahead for a running attempt: when it ends, and what a stop would cost it."""

from tao_airflow.job.command import TRAINING_STAGES, find_tao_call
from tao_airflow.state.attempt import Attempt
from tao_airflow.training.metrics.points import Point, by_source, is_from_hook

_RESTART_SECONDS = 120
_MIN_MEASURED_SECONDS = 30


def seconds_lost_by_stop(attempt: Attempt, history: list[Point], now: float) -> float | None:
    """An upper bound, with the time to start again. None if nothing shows that it could resume."""
    started = min((pod.started_at for pod in attempt.pods.values() if pod.started_at), default=now)
    if attempt.runs_once:
        return None
    if find_tao_call(attempt.job["command"]):
        return _RESTART_SECONDS if attempt.job.get("action") in TRAINING_STAGES else None
    has_stepped_aside = any("steps aside" in point.get("warning", "") for point in history)
    if any("step" in point and is_from_hook(point) for point in history) and not has_stepped_aside:
        return _RESTART_SECONDS
    return _RESTART_SECONDS + max(now - started, 0) if attempt.job.get("checkpoint") else None


def likely_end(history: list[Point], since: float) -> float | None:
    """At the pace of its steps, or else its epochs, from `since` on. None unless it has said how many there are."""
    for axis in ("step", "epoch"):
        for points in by_source(history):
            # TAO's own steps begin again in each epoch.
            usable = [each for each in points if axis in each and (axis == "epoch" or "own" in each)]
            timed = [
                each for each in usable if each.get("at", 0) >= since and each.get("stage") == usable[-1].get("stage")
            ]
            last_count = next((each[f"max_{axis}"] for each in reversed(usable) if f"max_{axis}" in each), None)
            if not timed or not isinstance(last_count, int | float):
                continue
            seconds, done = timed[-1]["at"] - timed[0]["at"], timed[-1][axis] - timed[0][axis]
            if seconds >= _MIN_MEASURED_SECONDS and done > 0 and timed[-1][axis] <= last_count:
                return float(timed[-1]["at"] + (last_count - timed[-1][axis]) * seconds / done)
    return None
