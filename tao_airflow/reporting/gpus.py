"""What is told about GPUs: in a job's status, and of all that run."""

from typing import Any

from msgspec.structs import asdict

from tao_airflow.errors import PermanentError
from tao_airflow.state.attempt import Attempt, Role
from tao_airflow.store.gpus import gpu_history
from tao_airflow.store.store import Store
from tao_airflow.training.gpus.views import rows
from tao_airflow.training.usage import time_spent

_FIRST_SAVE_SECONDS = 600  # A process that watches many jobs takes minutes.


def gpu_status(attempt: Attempt | None) -> dict[str, Any] | None:
    if not attempt or not (use := attempt.gpus):
        return None
    figures = {"utilization": use.utilization, "memory": use.memory, "idle_gpu_hours": use.idle_gpu_hours}
    return figures | {"findings": [asdict(each) for each in use.findings]}


def idle_timeout_warning(attempt: Attempt | None, now: float) -> str:
    """A limit that cannot work must not pass for one that was never reached."""
    if not attempt or not attempt.job_field("gpu_count") or not (limit := attempt.job_field("idle_timeout")):
        return ""
    is_measured = attempt.gpus and attempt.gpus.utilization is not None
    if is_measured or time_spent(attempt, now)["running"] < max(limit, _FIRST_SAVE_SECONDS):
        return ""
    return (
        "`idle_timeout` cannot end this job, as no utilisation of its GPUs is known: nvidia-smi does not answer, "
        "or they are MIG devices. Limit it with `run_timeout`."
    )


def gpus_of_jobs(store: Store, job_id: str | None) -> list[dict[str, Any]]:
    """Blocks on the store. Of one job's last attempt, or of every job that holds GPUs."""
    attempts = (
        [store.latest_attempt(job_id)]
        if job_id
        else filter(None, (_holder(store, each) for each in store.active_ids()))
    )
    return [
        {"id": each.id, "gpus": gpu_status(each), "devices": rows(gpu_history(store, each.id))} for each in attempts
    ]


def _holder(store: Store, job_id: str) -> Attempt | None:
    try:
        attempt = store.attempt(job_id)
    except PermanentError:
        return None
    runs = attempt.role == Role.JOB and attempt.pods and not attempt.outcome and not attempt.wait
    return attempt if runs and attempt.job_field("gpu_count") else None
