"""What a job or a sweep looks like as an MLflow run."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from tao_airflow.job.credential_lint import scrub
from tao_airflow.job.documents.nested import pointer_of, walk
from tao_airflow.job.parts import Tracking
from tao_airflow.reporting.status import summarise
from tao_airflow.state.data import DataSet
from tao_airflow.state.ids import is_sweep_id
from tao_airflow.state.retry import plan_retry
from tao_airflow.state.stored_job import job_of, read_stored_job
from tao_airflow.store.gpus import gpu_history
from tao_airflow.store.store import Store
from tao_airflow.training.gpus.history import GPU_FIGURES, GpuHistory
from tao_airflow.training.metrics.curves import drawings
from tao_airflow.training.metrics.points import Point

_STATUSES = {"COMPLETE": "FINISHED", "CANCELED": "KILLED"}
_MAX_DATASET_NAME, _MAX_DATASET_DIGEST = 500, 36


class Measurement(NamedTuple):
    name: str
    step: int
    value: float
    at: float


class RunContents(NamedTuple):
    id: str  # The sweep's, or that of the job's first attempt.
    tracking: Tracking
    parent: str | None
    began: float
    params: dict[str, Any]
    tags: dict[str, Any]
    measurements: list[Measurement]
    status: str
    ended: float | None
    data: Sequence[DataSet] = ()


def contents_of(store: Store, either_id: str, now: float) -> RunContents | None:
    """Blocks on the store. None for what is not tracked."""
    return (_of_sweep if is_sweep_id(either_id) else contents_of_job)(store, either_id, now)


def contents_of_job(store: Store, job_id: str, now: float, tracking: Tracking | None = None) -> RunContents | None:
    """`tracking` takes the place of the job's own."""
    last = store.latest_attempt(job_id)
    job = job_of(last)
    if not (tracking := tracking or job.tracking):
        return None
    first, history = store.attempt(last.first_id), store.progress(last.id)
    status = summarise(store.record(last.id), last, history, now)
    params: dict[str, Any] = {name: getattr(job, name) for name in ("image", "gpu_count", "num_nodes")}
    params["command"] = job.command if isinstance(job.command, str) else json.dumps(job.command)
    params |= {
        pointer_of(("spec", *at)): leaf for at, leaf in walk(job.spec or {}) if not isinstance(leaf, dict | list)
    }
    params |= {f"env_vars.{name}": value for name, value in job.env_vars.items()}
    own = {name: status[name] for name in ("state", "reason", "attempt", "gpu_hours", "goodput", "image_digest")}
    own |= {name: status[name] for name in ("resumed_from", "cached_from")}
    own |= {"job_id": last.id, "results": job.location_of(last.results_dir), "code": last.code and last.code.sha256}
    own |= {"checkpoint": status["checkpoint"] and job.location_of(status["checkpoint"])}
    own |= {name: value for name, value in (status["task"] or {}).items() if name.endswith("_id")}
    tags: dict[str, Any] = {key: value for key, value in job.tags.items() if not key.startswith("mlflow.")}
    tags |= {f"tao.{name}": value for name, value in own.items()}
    tags["mlflow.source.git.commit"] = last.code and last.code.git_commit
    is_over = last.outcome and last.finalized and not plan_retry(last)
    return RunContents(
        id=first.id,
        tracking=tracking,
        parent=job.parent_job if is_sweep_id(job.parent_job) and store.has_sweep(str(job.parent_job)) else None,
        began=first.requested_at,
        params=scrub(params),
        tags=scrub(tags),
        measurements=measurements_of(history, last.ended_at or now)
        + (system_metrics(gpu_history(store, last.id), first.requested_at) if job.gpu_count else []),
        status=_STATUSES.get(last.outcome.state, "FAILED") if last.outcome and is_over else "RUNNING",
        ended=last.ended_at if is_over else None,
        data=last.preparation.data,
    )


def dataset_of(data: DataSet) -> dict[str, str]:
    """The source has one of the types that MLflow's client can read back."""
    source, counts = scrub(data.source), {"files": data.files, "bytes": data.size, "fingerprint": data.fingerprint}
    kind = {"s3": "s3", "gs": "gs", "": "local"}.get(source.rpartition("://")[0])
    return {
        "name": source[-_MAX_DATASET_NAME:],
        "digest": (data.fingerprint or "unknown").rpartition(":")[2][:_MAX_DATASET_DIGEST],
        "source_type": kind or "code",
        "source": json.dumps({"uri": source} if kind else {"tags": {"address": source}}),
        "profile": json.dumps({name: value for name, value in counts.items() if value is not None}),
    }


def measurements_of(history: list[Point], now: float) -> list[Measurement]:
    """In the order of their steps. Those are whole numbers, so fractions of an epoch count in thousandths."""
    found: dict[tuple[str, int], Measurement] = {}
    for drawn in drawings(history):
        scale = 1 if all(isinstance(x, int) for x in drawn.values) else 1000
        for x in sorted(drawn.values):
            step, at = round(x * scale), drawn.times.get(x, now)
            found |= {(name, step): Measurement(name, step, value, at) for name, value in drawn.values[x].items()}
    return list(found.values())


def system_metrics(history: GpuHistory, began: float) -> list[Measurement]:
    """Their step is the second of the job, so that each attempt's follow those of the one before."""
    found = []
    for number, column in sorted(history.columns.items()):
        at = history.began + number * history.column_seconds
        for figure in column.sums:
            is_share = figure in GPU_FIGURES and figure != "temperature"
            name = f"system/{'gpu_' * (figure in GPU_FIGURES)}{figure}{'_percentage' * is_share}"
            value = (column.mean(figure) or 0) * (100 if is_share else 1)
            found.append(Measurement(name, max(round(at - began), 0), round(value, 2), at))
    return found


def _of_sweep(store: Store, sweep_id: str, now: float) -> RunContents | None:
    sweep = store.sweep(sweep_id)
    job, search, best = read_stored_job(sweep.job), sweep.search, sweep.outcome and sweep.best
    if not job.tracking:
        return None
    names = ("metric", "direction", "trials", "parallel", "max_gpu_hours", "early_stop", "seed")
    tags: dict[str, Any] = {"tao.gpu_hours": round(sum(trial.gpu_hours for trial in sweep.trials), 6)}
    if best:
        tags |= {"tao.best.job_id": best.job_id, "tao.checkpoint": best.checkpoint and job.location_of(best.checkpoint)}
        tags |= {f"tao.best.{key}": value for key, value in best.params.items()}
    return RunContents(
        id=sweep.id,
        tracking=job.tracking,
        parent=None,
        began=sweep.opened_at,
        params={name: getattr(search, name) for name in names},
        tags=scrub(tags),
        measurements=[Measurement(search.metric, 0, best.value or 0, sweep.ended_at or now)] if best else [],
        status=_STATUSES.get(sweep.outcome.state, "FAILED") if sweep.outcome else "RUNNING",
        ended=sweep.ended_at,
    )
