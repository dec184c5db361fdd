"""Jobs side by side, in the form of a sweep's trials."""

from typing import Any

from tao_airflow.job.documents.nested import finite_or_text
from tao_airflow.reporting.differences import settings_of
from tao_airflow.reporting.status import summarise
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.stored_job import job_of
from tao_airflow.store.store import Store
from tao_airflow.training.curves import main_metric, shortened
from tao_airflow.training.directions import direction_of
from tao_airflow.training.history import curve_of
from tao_airflow.training.tao.invocation import ranked_by

_CURVE_POINTS = 400


def compare(store: Store, attempts: list[Attempt], metric: str, now: float) -> dict[str, Any]:
    """Blocks on the store. Each row's `params` are the settings in which some of the jobs differ."""
    histories = [store.progress(attempt.id) for attempt in attempts]
    pairs = list(zip(attempts, histories, strict=True))
    statuses = [summarise(store.record(attempt.id), attempt, history, now) for attempt, history in pairs]
    names = sorted({name for status in statuses for name in status["metrics"]})
    metric = metric or main_metric(ranked_by(attempts[0].job), names) or ""
    settings = [settings_of(job_of(each)) | {"code": each.code and each.code.sha256[:12]} for each in attempts]
    keys = [key for key in sorted(set().union(*settings)) if len({repr(each.get(key)) for each in settings}) > 1]
    rows: list[dict[str, Any]] = []
    for status, history, own in zip(statuses, histories, settings, strict=True):
        axis, curve = curve_of(history, metric)
        row = {name: status[name] for name in ("state", "reason", "gpu_hours")} | {"job_id": status["id"]}
        row |= {"params": {key: finite_or_text(own.get(key)) for key in keys}, "value": status["metrics"].get(metric)}
        rows.append(row | {"axis": axis, "curve": shortened(curve, _CURVE_POINTS)})
    direction = direction_of(metric)
    ranked = [row for row in rows if direction and row["state"] == "COMPLETE" and row["value"] is not None]
    return {
        "metric": metric,
        "metrics": names,
        "direction": direction,
        "keys": keys,
        "best": (min if direction == "minimize" else max)(ranked, key=lambda row: row["value"], default=None),
        "trials": rows,
    }
