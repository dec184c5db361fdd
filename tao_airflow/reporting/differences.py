"""Jobs compared: what differs between two, and several side by side in the form of a sweep's trials."""

import base64
import difflib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tao_airflow.errors import PermanentError
from tao_airflow.job.documents.nested import finite_or_text, pointer_of, to_plain, walk
from tao_airflow.job.model import TaoJob
from tao_airflow.loading.shipping.archive import files_in
from tao_airflow.reporting.status import job_status
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.ids import is_sweep_id
from tao_airflow.state.stored_job import job_of
from tao_airflow.state.sweep import Search
from tao_airflow.store.progress import read_progress
from tao_airflow.store.store import Store
from tao_airflow.training.metric_names import direction_of, main_metric
from tao_airflow.training.metrics.curves import curve_of
from tao_airflow.training.metrics.own_lines import storable
from tao_airflow.training.metrics.thinning import shortened
from tao_airflow.training.tao.invocation import ranked_by

_MAX_DIFFED_BYTES = 256 << 10
_CURVE_POINTS = 400
_Files = dict[str, tuple[int, bytes]]


def differences(store: Store, first_id: str, second_id: str, now: float) -> dict[str, Any]:
    """Blocks on the store. `code` has a diff of each file, and the other parts both values of each key."""
    attempts = [store.latest_attempt(job_id) for job_id in (first_id, second_id)]
    jobs = [job_of(attempt) for attempt in attempts]
    has_same_code = attempts[0].code == attempts[1].code
    digests = [{"image_digest": attempt.preparation.image_digest} for attempt in attempts]
    has_digests = all(attempt.preparation.image_digest for attempt in attempts)
    return {
        "ids": [attempt.id for attempt in attempts],
        "job": _pairs(*(_leaves(_fields(job)) for job in jobs)) | (_pairs(*digests) if has_digests else {}),
        "data": _pairs(*map(_fingerprints, attempts)),
        "spec": _pairs(*(_leaves(job.spec or {}) for job in jobs)),
        "code": _file_diffs(*(_files(store, attempt, with_code=not has_same_code) for attempt in attempts)),
        "metrics": _pairs(*(job_status(store, attempt.id, now)["metrics"] for attempt in attempts)),
    }


def _fingerprints(attempt: Attempt) -> dict[str, str]:
    """Data without one is never taken for the same as another job's."""
    return {each.source: each.fingerprint or f"unknown in {attempt.id}" for each in attempt.preparation.data}


def _fields(job: TaoJob) -> dict[str, Any]:
    elsewhere = ("spec", "code", "supporting_files")
    return {name: to_plain(getattr(job, name)) for name in TaoJob.model_fields if name not in elsewhere}


def _leaves(value: Mapping[Any, Any]) -> dict[str, Any]:
    return {pointer_of(at): leaf for at, leaf in walk(value) if not isinstance(leaf, dict | list | None)}


def _pairs(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, list[Any]]:
    pairs = {key: [first.get(key), second.get(key)] for key in sorted(first.keys() | second.keys())}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1] and repr(pair[0]) != repr(pair[1])}


def _files(store: Store, attempt: Attempt, *, with_code: bool) -> _Files:
    supporting = {name: (0o755, base64.b64decode(text)) for name, text in job_of(attempt).supporting_files.items()}
    return supporting | (files_in(store.code.read(attempt.code)) if attempt.code and with_code else {})


def _file_diffs(first: _Files, second: _Files) -> dict[str, str]:
    names = [name for name in sorted(first.keys() | second.keys()) if first.get(name) != second.get(name)]
    return {storable(name): _diff(first.get(name), second.get(name)) for name in names}


def _diff(first: tuple[int, bytes] | None, second: tuple[int, bytes] | None) -> str:
    if first is None or second is None:
        return f"Only in the {'first' if first else 'second'}."
    if first[1] == second[1]:
        return f"Its mode is {first[0]:o} in the first, and {second[0]:o} in the second."
    if any(b"\0" in data or len(data) > _MAX_DIFFED_BYTES for _, data in (first, second)):
        return f"It has {len(first[1]):,} bytes in the first, and {len(second[1]):,} other ones in the second."
    before, after = (data.decode(errors="replace").split("\n") for _, data in (first, second))
    return "\n".join(list(difflib.unified_diff(before, after, lineterm=""))[2:])


def compare(store: Store, attempts: list[Attempt], metric: str, now: float) -> dict[str, Any]:
    """Blocks on the store. Each row's `params` are the settings in which some of the jobs differ."""
    histories = [read_progress(store, attempt.id) for attempt in attempts]
    statuses = [job_status(store, attempt.id, now) for attempt in attempts]
    names = sorted({name for status in statuses for name in status["metrics"]})
    search = _search_of(store, attempts)
    metric = metric or (search and search.metric) or main_metric(ranked_by(attempts[0].job), names) or ""
    settings = [_settings_of(job_of(each)) | {"code": each.code and each.code.sha256[:12]} for each in attempts]
    keys = [key for key in sorted(set().union(*settings)) if len({repr(each.get(key)) for each in settings}) > 1]
    rows: list[dict[str, Any]] = []
    for history, status, own in zip(histories, statuses, settings, strict=True):
        axis, curve = curve_of(history, metric)
        row = {name: status[name] for name in ("state", "reason")} | {"job_id": status["id"]}
        row["gpu_hours"] = status["attempt_gpu_hours"]
        row |= {"params": {key: finite_or_text(own.get(key)) for key in keys}, "value": status["metrics"].get(metric)}
        rows.append(row | {"axis": axis, "curve": shortened(curve, _CURVE_POINTS)})
    direction = search.direction if search and search.metric == metric else direction_of(metric)
    ranked = [row for row in rows if direction and row["state"] == "COMPLETE" and row["value"] is not None]
    return {
        "metric": metric,
        "metrics": names,
        "direction": direction,
        "keys": keys,
        "best": (min if direction == "minimize" else max)(ranked, key=lambda row: row["value"], default=None),
        "trials": rows,
    }


def _search_of(store: Store, attempts: list[Attempt]) -> Search | None:
    """Trials of one sweep are compared as that sweep compares them."""
    parent, *others = {attempt.job.get("parent_job") or "" for attempt in attempts}
    with suppress(PermanentError):
        if is_sweep_id(parent) and not others:
            return store.sweep(parent).search
    return None


def _settings_of(job: TaoJob) -> dict[str, Any]:
    """Every single value of the job and its spec, by its path, but for those that only label it."""
    return _leaves(_fields(job) | {"spec": job.spec} | dict.fromkeys(("name", "tags", "parent_job")))
