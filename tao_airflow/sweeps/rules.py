"""Whether a sweep starts another trial, which is its best, and how it ends."""

import math
import re

from tao_airflow.state.outcome import Outcome
from tao_airflow.state.reasons import Reason
from tao_airflow.state.sweep import Dimension, Search, Sweep, Trial
from tao_airflow.training.metric_names import words_of

# A space may well be half bad, so more failures are borne once a trial has shown that the job can run.
_ALIKE_FAILURES_AT_FIRST, _ALIKE_FAILURES = 4, 8
_UNITS = {
    *("epoch", "epochs", "nepochs", "step", "steps", "nsteps", "timesteps", "iter", "iters", "niter", "iterations"),
    *("updates", "episodes", "rounds", "tokens", "samples", "batches", "duration", "time", "hours", "minutes"),
}
_OF_A_LENGTH = {
    *("n", "nb", "num", "number", "of", "count", "max", "total", "limit", "per", "boost"),
    *("train", "training", "trainer", "pretrain", "finetune", "ft", "sft", "solver"),
}
_FIX = "Correct the job or the metric, or narrow the space."


def prunes(search: Search) -> bool:
    """A long training starts more slowly than a short one, whose schedule ends sooner."""
    return search.early_stop and not any(_is_length(dimension.key) for dimension in search.space)


def _is_length(key: str) -> bool:
    words = words_of(re.split(r"[./]", key)[-1])
    return bool(words & _UNITS) and words <= _UNITS | _OF_A_LENGTH


def planned_trials(sweep: Sweep) -> int:
    """Fewer than were asked for where the space has no more points."""
    return int(min(sweep.search.trials, math.prod(map(_size, sweep.search.space))))


def _size(dimension: Dimension) -> float:
    if dimension.choices or dimension.low == dimension.high:
        return len(dimension.choices) or 1
    step = dimension.step or (1 if isinstance(dimension.low, int) else None)
    return math.floor((dimension.high - dimension.low) / step + 1e-9) + 1 if step else math.inf


def wants_more(sweep: Sweep) -> bool:
    spent, budget = sum(trial.gpu_hours for trial in sweep.trials), sweep.search.max_gpu_hours or math.inf
    has_room = len(sweep.trials) < planned_trials(sweep) and spent < budget
    return has_room and not (sweep.stop or sweep.outcome or alike_failures(sweep))


def alike_failures(sweep: Sweep) -> list[Trial]:
    """The first run of trials that failed in the same way, if it is long enough to start no more."""
    run: list[Trial] = []
    has_worked = any(trial.state in ("COMPLETE", "PRUNED") for trial in sweep.trials)
    for trial in sweep.trials:
        if trial.state != "ERROR":
            run = []
        elif not has_worked and trial.has_other_metrics:  # Each further one would cost a whole training.
            return [trial]
        else:
            run = [*run, trial] if run and _failure(run[0]) == _failure(trial) else [trial]
        if len(run) == (_ALIKE_FAILURES if has_worked else _ALIKE_FAILURES_AT_FIRST):
            return run
    return []


def _failure(trial: Trial) -> tuple[str, str]:
    return trial.reason, re.sub(r"[0-9][-+.0-9e]*", "", trial.message.replace(trial.job_id or "\0", ""))


def outcome_of(sweep: Sweep) -> Outcome:
    """For one that runs no trial, and wants no more."""
    best, stop = sweep.best, sweep.stop
    if stop and stop.reason != Reason.BUDGET_SPENT:
        return stop
    run = alike_failures(sweep)
    failed = ""
    if run:
        which = f"Trials {run[0].number} to {run[-1].number} all failed in the same way." if run[1:] else ""
        failed = f"{which or 'No more trials were started.'} {_told(run[-1])}"
    if best:
        found = f"Trial {best.number} is the best of {len(sweep.trials)}, with {sweep.search.metric} {best.value:.6g}."
        return Outcome("COMPLETE", Reason.COMPLETED, f"{found} {stop.message if stop else failed}".strip())
    if run:
        return Outcome("ERROR", Reason.TRIALS_FAILED, failed, _FIX, "ERR_PROGRAM")
    if stop:
        fix = "Raise max_gpu_hours, or lower parallel."
        return Outcome("ERROR", stop.reason, f"No trial was complete. {stop.message}", fix, "ERR_PROGRAM")
    message = f"No trial was complete. {_told(sweep.trials[-1])}"
    return Outcome("ERROR", Reason.TRIALS_FAILED, message, _FIX, "ERR_PROGRAM")


def _told(trial: Trial) -> str:
    return f"The last was job {trial.job_id}. {trial.reason}: {trial.message}"


def seconds_within_budget(sweep: Sweep, gpu_hours: float, gpus: int) -> float:
    """How long `gpus` may run on before they must be told to stop, which takes up to their grace period."""
    if not (budget := sweep.search.max_gpu_hours):
        return math.inf
    for_stopping = min(gpus * (sweep.job["grace_period"] + 10), budget * 3600 / 2)
    left = (budget - gpu_hours) * 3600 - for_stopping
    return left / gpus if gpus else (math.inf if left > 0 else 0)
