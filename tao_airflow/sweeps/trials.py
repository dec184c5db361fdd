"""A trial's job, and what that job's state makes of the trial."""

from typing import Any

from msgspec.structs import replace

from tao_airflow.job.documents.pointers import steps, with_value
from tao_airflow.job.model import TaoJob
from tao_airflow.loading.sweeps import overrides_of
from tao_airflow.state.reasons import Reason
from tao_airflow.state.stored_job import read_stored_job
from tao_airflow.state.sweep import Sweep, Trial
from tao_airflow.training.metrics.curves import curve_of
from tao_airflow.training.metrics.divergence import divergence_in
from tao_airflow.training.metrics.latest import latest_values
from tao_airflow.training.metrics.points import Point
from tao_airflow.training.metrics.thinning import shortened


def trial_job(sweep: Sweep, trial: Trial) -> TaoJob:
    job, overrides = read_stored_job(sweep.job), overrides_of(sweep.search.space, trial.params)
    spec = job.spec
    for pointer, value in overrides["spec_values"].items():
        spec = with_value(spec, steps(pointer), value)
    own = {"spec": spec, "env_vars": job.env_vars | overrides["env_vars"], "parent_job": sweep.id}
    return job.model_copy(update=own | {"tags": job.tags | {"sweep": sweep.id, "trial": str(trial.number)}})


def so_far(trial: Trial, status: dict[str, Any], history: list[Point], metric: str) -> Trial:
    axis, curve = curve_of(history, metric)
    value = curve[-1][1] if curve else None
    if status["state"] in ("PENDING", "UNKNOWN"):
        trial = replace(trial, state=status["state"], reason=status["reason"] or "", message=status["message"])
    return replace(
        trial, job_id=status["id"], gpu_hours=status["gpu_hours"], axis=axis, curve=shortened(curve), value=value
    )


def ended(trial: Trial, status: dict[str, Any], history: list[Point], metric: str) -> Trial:
    """A complete trial's value is that of the checkpoint that it hands on."""
    trial = replace(so_far(trial, status, history, metric), reason=status["reason"], message=status["message"][:500])
    if status["state"] == "CANCELED" and status["reason"] != Reason.DIVERGED:
        return replace(trial, state="PRUNED")
    if status["state"] != "COMPLETE":
        return replace(trial, state="ERROR", value=None)
    if (value := status["metrics"].get(metric)) is None:
        latest, reason = latest_values(history), Reason.NO_METRIC
        if metric in latest.get("not_finite", ()) or divergence_in(history):
            reason, message = Reason.DIVERGED, f"{metric} has no finite last value."
        elif metric in latest.get("unknown", ()):
            message = f"The last report of {metric} had no number."
        elif metric in latest.get("kpi", ()):
            message = f"No {metric} is known of {status['checkpoint']}. Save a checkpoint when it is measured."
        else:
            others = ", ".join(latest.get("kpi", ()))
            trial.has_other_metrics = bool(others)
            message = f"The job reported no {metric}, only {others or 'its exit code'}."
        return replace(trial, state="ERROR", value=None, reason=str(reason), message=message[:500])
    return replace(trial, state="COMPLETE", value=value, checkpoint=status["checkpoint"], reason="", message="")


def describe(trial: Trial) -> str:
    return f"Trial {trial.number} ({', '.join(f'{key}={value}' for key, value in trial.params.items())})"
