"""What is told about a job, alike on the command line, in XCom and on the page."""

from typing import Any

from msgspec import to_builtins
from msgspec.structs import asdict

from tao_airflow.job.checkpoint_patterns import is_pattern
from tao_airflow.pod.facts import current_ranks
from tao_airflow.reporting.gpus import gpu_status, idle_timeout_warning
from tao_airflow.state.attempt import Attempt, Phase
from tao_airflow.state.lease import Holders, is_unwatched, lease_id
from tao_airflow.state.line import Waiting, waiting_jobs
from tao_airflow.state.outcome import Outcome, as_sentences
from tao_airflow.state.pod_facts import ended_ranks
from tao_airflow.state.reasons import Reason
from tao_airflow.state.record import TERMINAL, Record, timestamp
from tao_airflow.state.retry import why_no_retry
from tao_airflow.state.sweep import Sweep
from tao_airflow.store.progress import read_progress
from tao_airflow.store.queue import read_queue
from tao_airflow.store.store import Store
from tao_airflow.training.checkpoints.resuming import describe_last_save, reported_checkpoint, saved_on_stop
from tao_airflow.training.checkpoints.saves import last_before
from tao_airflow.training.checkpoints.scores import metrics_of
from tao_airflow.training.goodput import goodput, reported_goodput
from tao_airflow.training.metrics.divergence import divergence_in
from tao_airflow.training.metrics.history import warnings_in
from tao_airflow.training.metrics.latest import latest_values
from tao_airflow.training.metrics.points import Point
from tao_airflow.training.metrics.tao_lines import by_epoch
from tao_airflow.training.tao.checkpoints import Checkpoint, SavedFiles, choose
from tao_airflow.training.usage import cost, gpu_seconds, known_until, own_cost, own_gpu_seconds, time_spent


def job_status(
    store: Store, job_id: str, now: float, waiting: Waiting | None = None, holders: Holders | None = None
) -> dict[str, Any]:
    """Blocks on the store. For another tool's record, the fields that only we keep are null."""
    record, attempt = store.record(job_id), store.find_attempt(job_id)
    if holders is None and attempt and not attempt.finalized:
        holders = store.leases.holders(now)
    status = summarise(record, attempt, read_progress(store, job_id) if attempt else [], now, holders)
    if attempt and record.state == "PENDING":
        status |= place_in_queue(attempt, waiting_jobs(read_queue(store, now), now) if waiting is None else waiting)
    if attempt and not attempt.outcome:
        status = with_watcher(status, attempt, holders or {}, now)
    return status


def latest_status(store: Store, job_id: str, now: float) -> dict[str, Any]:
    """Of the job's last attempt."""
    return job_status(store, store.latest_attempt(job_id).id if store.has_attempt(job_id) else job_id, now)


def place_in_queue(attempt: Attempt, waiting: Waiting) -> dict[str, Any]:
    """The fields of a status that only the queue has up to date."""
    if attempt.outcome or attempt.id not in waiting:
        return {}
    position, entry = waiting[attempt.id]
    place = {"position": position, "likely_start": entry.likely_start and timestamp(entry.likely_start)}
    if attempt.job_uid or attempt.is_unplaced:
        return place
    return place | {"reason": str(Reason.CAPACITY_GATE), "message": entry.why + attempt.avoidance.note}


def with_watcher(status: dict[str, Any], subject: Attempt | Sweep, holders: Holders, now: float) -> dict[str, Any]:
    """Adds who looks after the job or sweep, or a warning that nobody does."""
    if lease := holders.get(lease_id(subject) or ""):
        return status | {"watched_by": f"{lease.host} (process {lease.pid} on {lease.machine})"}
    if subject.outcome or not is_unwatched(subject, holders, now):
        return status
    successor = "Its task or the janitor" if subject.origin else "The janitor, or a command such as `status` or `list`,"
    warning = (
        f"Nobody is watching {subject.id}, so what is shown may be out of date, and no retry, hang rule or budget "
        f"applies. {successor} takes over."
    )
    return status | {"warnings": [*status["warnings"], warning]}


def summarise(
    record: Record, attempt: Attempt | None, points: list[Point], now: float, holders: Holders | None = None
) -> dict[str, Any]:
    """Without `holders`, the job is taken to be watched."""
    now = known_until(record, attempt, points, holders, now) if attempt else now
    progress = latest_values(points)
    outcome = attempt.outcome if attempt else None
    cause = outcome or (attempt.wait if attempt else None)
    last_word = record.transitions[-1].message if record.transitions else ""
    stopping = (
        "Stopping. " if outcome and attempt and attempt.phase < Phase.FINALIZED and record.state not in TERMINAL else ""
    )
    checkpoint = checkpoint_of(attempt, points) if attempt else Checkpoint(None)
    ended = ended_ranks(current_ranks(attempt.pods)) if attempt and not cause and record.state == "RUNNING" else ""
    if record.state == "UNKNOWN" and not outcome:
        cause = None  # What it last waited for is no longer known to hold.
    no_retry, last_save = (why_no_retry(attempt), describe_last_save(attempt)) if attempt else ("", "")
    has_checkpoint = checkpoint.path and attempt and not attempt.results_deleted
    metrics, diverged = _metrics(attempt, points, progress, checkpoint)
    counts = ["epoch", "max_epoch", "eta", *(("step", "max_step") if "own" in progress else ())]
    counts += ["stage"] if progress.get("stage") else []
    warnings = [attempt and attempt.cleanup.error, progress.get("damage"), progress.get("unusable"), diverged]
    warnings += attempt.preparation.data_warnings if attempt else []
    parts = reported_goodput(attempt, points, now) if attempt and record.state != "UNKNOWN" else {}
    return {
        "id": record.id,
        "name": attempt and attempt.job.get("name"),
        "tags": attempt.job.get("tags", {}) if attempt else {},
        "owner": attempt and attempt.user,
        "team": attempt and attempt.team,
        "cluster": attempt.cluster.conn_id if attempt and not attempt.is_unplaced else None,
        "passed_over": {site.name: site.note for site in attempt.sites if site.note} if attempt else {},
        "state": record.state,
        "err_class": record.err_class,
        "reason": str(cause.reason) if cause else None,
        "message": as_sentences(stopping + cause.message, checkpoint.note, last_save, no_retry)
        if cause
        else f"{last_word} {ended}".strip(),
        "suggestion": (cause.suggestion or None)
        if isinstance(cause, Outcome) or (cause and cause.needs_help)
        else None,
        "position": None,
        "likely_start": None,
        "rank": outcome and outcome.rank,
        "node": outcome and outcome.node,
        "exit_code": outcome and outcome.exit_code,
        "log_lines": list(outcome.log_lines) if outcome else [],
        "warnings": list(
            filter(None, (*warnings, *warnings_in(points), _nccl_warning(attempt), idle_timeout_warning(attempt, now)))
        ),
        "results_dir": record.results_dir,
        "backend_ref": record.backend_ref,
        "image": record.image,
        "image_digest": attempt and attempt.preparation.image_digest,
        "data": to_builtins(attempt.preparation.data) if attempt else [],
        "code": asdict(attempt.code) if attempt and attempt.code else None,
        "storage_tier": record.storage_tier,
        "submitted_at": record.submitted_at,
        "attempt": attempt and attempt.number,
        "retry_of": record.retry_of,
        "parent_job": record.parent_job,
        "resumed_from": (attempt.resumed_from or attempt.resumes or None) if attempt else None,
        "cached_from": (attempt.cached_from or None) if attempt else None,
        "cache_miss": (attempt.preparation.cache_note or None) if attempt else None,
        "task": to_builtins(attempt.owner or attempt.origin) if attempt else None,
        "watched_by": None,
        "num_nodes": attempt and attempt.job_field("num_nodes"),
        "gpu_count": attempt and attempt.job_field("gpu_count"),
        "progress": {key: progress[key] for key in counts if key in progress} or None,
        "metrics": metrics,
        "checkpoint": f"{record.results_dir}/{checkpoint.path}" if has_checkpoint else None,
        "checkpoint_epoch": checkpoint.epoch,
        "saved_on_stop": attempt and saved_on_stop(attempt),
        "gpu_hours": attempt and round(gpu_seconds(attempt, now) / 3600, 6),
        "attempt_gpu_hours": attempt and round(own_gpu_seconds(attempt, now) / 3600, 6),
        "cost": attempt and cost(attempt, now),
        "attempt_cost": attempt and own_cost(attempt, now),
        "gpus": gpu_status(attempt),
        "seconds": attempt and time_spent(attempt, now),
        "goodput": goodput(parts),
        "goodput_seconds": parts or None,
    }


def _nccl_warning(attempt: Attempt | None) -> str:
    if not attempt or not attempt.preparation.nccl_env:
        return ""
    settings = " ".join(f"{name}={value}" for name, value in attempt.preparation.nccl_env.items())
    return f"The NCCL probe passed only with {settings}, which can make training much slower. Have the network checked."


def _metrics(
    attempt: Attempt | None, points: list[Point], progress: Point, checkpoint: Checkpoint
) -> tuple[dict[str, float], str]:
    """With a warning about NaN. A diverged run's earlier values must pass no threshold, and win no comparison."""
    metrics = progress.get("kpi", {}) if checkpoint.metrics is None else checkpoint.metrics
    if not attempt or not attempt.outcome or not (progress.get("not_finite") or progress.get("unknown")):
        return metrics, ""
    if not (divergence := divergence_in(points)):
        if losses := ", ".join([name for name in progress["not_finite"] if "loss" in name.lower()][:10]):
            return metrics, f"{losses} ended on NaN or infinity, but the training has not diverged."
        absent = ", ".join([name for name in progress["unknown"] if name not in metrics and "cut" not in progress][:10])
        return metrics, absent and f"The last report of {absent} had no number. Leave out what a line does not measure."
    warning = "" if attempt.outcome.reason == Reason.DIVERGED else f"The run has diverged: {divergence.evidence}."
    if attempt.job.get("on_divergence") != "ignore":
        return {}, warning
    is_last = checkpoint.metrics is None
    return {name: value for name, value in metrics.items() if not is_last or name not in divergence.losses}, warning


def checkpoint_of(attempt: Attempt, points: list[Point]) -> Checkpoint:
    """A job that is not complete hands nothing on, so it shows its last values and where it would resume."""
    progress = latest_values(points)
    latest_link = reported_checkpoint(attempt) or None
    if attempt.outcome and attempt.outcome.reason == Reason.DIVERGED and (divergence := divergence_in(points)):
        return Checkpoint(last_before(points, divergence))
    if not attempt.outcome or attempt.outcome.state != "COMPLETE":
        return Checkpoint(latest_link)
    files = SavedFiles(progress["saved_files"], progress["link_target"]) if "saved_files" in progress else None
    chosen = choose(attempt.job, latest_link, files, by_epoch(points) if files else [])
    has_reported = any(pod.lines is not None for pod in attempt.pods.values() if not pod.rank)
    if not (chosen.path or files or has_reported) and is_pattern(attempt.job.get("checkpoint")):
        return Checkpoint(
            None, note="No checkpoint is handed on: the pod was gone before its report was read. Look in the results."
        )
    if files or not chosen.path or (metrics := metrics_of(chosen.path, points)) is None:
        return chosen
    note = f"{chosen.path} was saved before the training's end, so the metrics are only those known to be its own."
    return chosen._replace(metrics=metrics, note=note)
