"""What is told about a sweep, alike on the command line, in XCom and on the page."""

from contextlib import suppress
from typing import Any

from msgspec import to_builtins
from msgspec.structs import replace

from tao_airflow.errors import PermanentError
from tao_airflow.reporting.status import summarise, with_watcher
from tao_airflow.state.lease import Holders
from tao_airflow.state.reasons import Reason
from tao_airflow.state.sweep import Sweep, Trial
from tao_airflow.store.progress import read_progress
from tao_airflow.store.store import Store
from tao_airflow.sweeps.rules import planned_trials
from tao_airflow.sweeps.trials import ended, so_far
from tao_airflow.training.metrics.points import Point
from tao_airflow.training.usage import gpu_seconds


def _look_at(store: Store, sweep: Sweep, trial: Trial, now: float) -> Trial:
    """Blocks on the store. The trial as its job now stands."""
    if trial.state == "RUNNING" and not trial.job_id:
        return replace(trial, state="PENDING")
    with suppress(PermanentError):
        if trial.state == "RUNNING":
            return so_far(trial, *_job_of(store, trial, now), sweep.search.metric)
    return trial


def result_of(store: Store, sweep: Sweep, trial: Trial, now: float) -> Trial:
    """Blocks on the store. For a trial whose job has ended."""
    return ended(trial, *_job_of(store, trial, now), sweep.search.metric)


def _job_of(store: Store, trial: Trial, now: float) -> tuple[dict[str, Any], list[Point]]:
    attempt = store.latest_attempt(str(trial.job_id))
    history = read_progress(store, attempt.id)
    holders = None if attempt.finalized else store.leases.holders(now)
    status = summarise(store.record(attempt.id), attempt, history, now, holders)
    if (stop := attempt.late_stop) and attempt.outcome and attempt.outcome.retriable:  # It would have gone on.
        status |= {"state": stop.state, "reason": str(stop.reason), "message": stop.message}
    return status, history


def most_gpu_hours(store: Store, sweep: Sweep, now: float) -> float:
    """Blocks on the store. For the budget, a pod that was not seen to end counts up to now."""
    hours = sum(trial.gpu_hours for trial in sweep.trials)
    for job_id in filter(None, (trial.job_id for trial in sweep.running)):
        with suppress(PermanentError):
            hours += gpu_seconds(store.latest_attempt(job_id), now) / 3600
    return hours


def sweep_status(store: Store, sweep_id: str, now: float) -> dict[str, Any]:
    """Blocks on the store."""
    return status_and_trials(store, store.sweep(sweep_id), store.leases.holders(now), now)[0]


def status_and_trials(store: Store, sweep: Sweep, holders: Holders, now: float) -> tuple[dict[str, Any], list[Trial]]:
    trials = [_look_at(store, sweep, trial, now) for trial in sweep.trials]
    return with_watcher(summarise_sweep(sweep, trials), sweep, holders, now), trials


def summarise_sweep(sweep: Sweep, trials: list[Trial]) -> dict[str, Any]:
    best, outcome = sweep.best, sweep.outcome
    begun = f"{len(trials)} of {planned_trials(sweep)} trials have begun."
    return {
        "id": sweep.id,
        "state": outcome.state if outcome else "RUNNING",
        "reason": outcome and str(outcome.reason),
        "message": outcome.message if outcome else f"Stopping. {sweep.stop.message}" if sweep.stop else begun,
        "suggestion": outcome and (outcome.suggestion or None),
        "metric": sweep.search.metric,
        "direction": sweep.search.direction,
        "seed": sweep.search.seed,
        "task": to_builtins(sweep.origin),
        "watched_by": None,
        "warnings": [],
        "gpu_hours": round(sum(trial.gpu_hours for trial in trials), 6),
        "best": best and _row(best),
        "trials": list(map(_row, trials)),
    }


def _row(trial: Trial) -> dict[str, Any]:
    """The sampler takes every stopped trial for pruned. To a reader that is only one which the sweep itself stopped."""
    was_canceled = trial.state == "PRUNED" and trial.reason not in ("", Reason.PRUNED, Reason.BUDGET_SPENT)
    fields = ("number", "job_id", "state", "params", "value", "checkpoint", "gpu_hours")
    return {name: getattr(trial, name) for name in fields} | {
        "state": "CANCELED" if was_canceled else trial.state,
        "reason": trial.reason or None,
        "message": trial.message or None,
    }
