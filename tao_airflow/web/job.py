"""One job: its report, its curves, its manifests, and cancelling it."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException
from msgspec import to_builtins

from tao_airflow.engine.contact import is_cluster_gone
from tao_airflow.engine.stopping import request_stop
from tao_airflow.engine.submission import manifests_of
from tao_airflow.engine.watching import close_by_force, stop_job
from tao_airflow.errors import InvalidInput, PermanentError, StopNotRecorded, TaoError, Unavailable
from tao_airflow.pod.facts import current_ranks
from tao_airflow.pod.templates import as_yaml
from tao_airflow.reporting.status import place_in_queue, summarise, with_watcher
from tao_airflow.reporting.timeline import timeline
from tao_airflow.state.attempt import Attempt, Phase
from tao_airflow.state.ids import is_id
from tao_airflow.state.outcome import canceled
from tao_airflow.state.reasons import Reason
from tao_airflow.state.record import TERMINAL, Record
from tao_airflow.state.stored_job import job_of
from tao_airflow.state.task_ref import TaskRef
from tao_airflow.store.gpus import gpu_history
from tao_airflow.store.store import Store
from tao_airflow.training.gpus import views
from tao_airflow.training.gpus.history import GpuHistory
from tao_airflow.training.metrics.curves import curves, on_one_axis
from tao_airflow.web.access import VisitorDep
from tao_airflow.web.job_list import task_of
from tao_airflow.web.service import ServiceDep

router = APIRouter(prefix="/jobs/{job_id}")


@dataclass(frozen=True)
class Job:
    record: Record
    attempt: Attempt | None

    @property
    def task(self) -> TaskRef | None:
        return _task(self.attempt)

    @property
    def own_attempt(self) -> Attempt:
        if self.attempt is None:
            raise HTTPException(409, f"Job {self.record.id} was submitted by another tool. Use that tool for this.")
        return self.attempt


async def visible_job(job_id: str, service: ServiceDep, visitor: VisitorDep) -> Job:
    """A job that the visitor may not see is answered like one that does not exist."""
    absent = HTTPException(404, "There is no such job, it was deleted, or you may not read its DAG. Check the id.")
    if not is_id(job_id):
        raise absent
    ctx, attempt = service.ctx, None
    try:
        attempt = await ctx.store.find_attempt(job_id)
        job = Job(await ctx.store.record(job_id), attempt)
    except TaoError as error:
        if isinstance(error, Unavailable) or (visitor.sees(_task(attempt)) and not isinstance(error, InvalidInput)):
            raise
        raise absent from None
    if not visitor.sees(job.task):
        raise absent
    return job


JobDep = Annotated[Job, Depends(visible_job)]


@router.get("")
async def show_job(job: JobDep, service: ServiceDep, visitor: VisitorDep) -> dict[str, Any]:
    ctx, attempt = service.ctx, job.attempt
    points = await ctx.store.progress(attempt.id) if attempt else []
    has_gpus = attempt and attempt.job_field("gpu_count")
    gpus = await ctx.store.query(gpu_history, job.record.id) if has_gpus else GpuHistory()
    attempts = await ctx.store.query(attempts_of, job)
    may_read_logs, may_cancel = await asyncio.to_thread(
        lambda: (visitor.may_read_logs(job.task), visitor.may_cancel(job.task))
    )
    summary = summarise(job.record, attempt, points, ctx.now(), await service.lease_holders())
    if attempt and job.record.state == "PENDING":
        summary |= place_in_queue(attempt, await service.waiting())
    if attempt and not attempt.outcome:
        summary = with_watcher(summary, attempt, await service.lease_holders(), ctx.now())
    if (
        attempt
        and not attempt.is_unplaced
        and job.record.state not in TERMINAL
        and (lost := await service.lost_contact(attempt.cluster, within=1))
    ):
        summary |= {"state": "UNKNOWN", "reason": None, "message": f"Contact was lost. {lost}", "suggestion": None}
        summary |= {"goodput": None, "goodput_seconds": None}
    return summary | {
        "task": task_of(job.task, visitor),
        "log_lines": summary["log_lines"] if may_read_logs else [],
        "platform": job.record.platform,
        "command": attempt and attempt.job.get("command"),
        "pods": [
            {"rank": pod.rank, "node": pod.node, "ended": bool(pod.ended_at)} for pod in current_ranks(attempt.pods)
        ]
        if attempt
        else [],
        "attempts": [
            {
                "id": each.record.id,
                "state": each.record.state,
                "transitions": to_builtins(timeline(each.record, each.attempt)),
            }
            for each in attempts
        ],
        "results_location": attempt and job_of(attempt).location_of(attempt.results_dir),
        "curves": curves(points),
        "gpu_charts": views.charts(gpus),
        "gpu_charts_along_curves": views.charts_along(gpus, on_one_axis(points)) if gpus.columns else None,
        "gpu_devices": views.rows(gpus),
        "settled": attempt.is_over if attempt else job.record.terminal_state is not None,
        "may_read_logs": bool(attempt) and may_read_logs,
        "may_cancel": bool(attempt and not attempt.outcome) and may_cancel,
        "may_force": bool(attempt and not attempt.is_over) and summary["state"] == "UNKNOWN" and may_cancel,
    }


@router.get("/manifest")
async def show_manifest(job: JobDep, service: ServiceDep) -> dict[str, Any]:
    manifests = await manifests_of(service.ctx, job.own_attempt)
    items = [manifests.job, *manifests.owned_objects]
    return {"items": items, "yaml": await asyncio.to_thread(as_yaml, items)}


@router.post("/cancel", status_code=202)
async def cancel_job(job: JobDep, service: ServiceDep, visitor: VisitorDep, force: bool = False) -> dict[str, Any]:
    """Answers once the decision is saved. If this process dies before the pods are gone, the janitor finishes."""
    if not await asyncio.to_thread(visitor.may_cancel, job.task):
        raise HTTPException(403, "Cancelling a job takes the right to edit its DAG's task instances. Ask an admin.")
    outcome = canceled(Reason.CANCELED, f"{visitor.name} cancelled it in Airflow.")
    ctx, attempt = service.ctx, await service.ctx.store.latest_attempt(job.own_attempt.id)
    if attempt.phase == Phase.CLEANED_UP:
        raise HTTPException(409, f"Job {attempt.id} has ended already, so there is nothing to cancel.")
    if await is_cluster_gone(ctx, attempt, force=force):
        await close_by_force(ctx, attempt.id, visitor.name)
    with suppress(StopNotRecorded):
        attempt = await request_stop(ctx, attempt.id, outcome)
    service.run_in_background(stop_job(service.ctx, attempt.id, outcome), f"finish cancelling job {attempt.id}")
    await visitor.audit("cancel_tao_job", job.task, job_id=attempt.id)
    return {"id": attempt.id, "state": (attempt.outcome or outcome).state}


def _task(attempt: Attempt | None) -> TaskRef | None:
    return (attempt.owner or attempt.origin) if attempt else None


def attempts_of(store: Store, job: Job) -> list[Job]:
    """First to last."""
    attempts, first, last = [job], job.attempt, job.attempt
    with suppress(PermanentError):  # Somebody has deleted old records, or one is damaged.
        while first and first.retry_of and (first := store.find_attempt(first.retry_of)):
            attempts.insert(0, Job(store.record(first.id), first))
    with suppress(PermanentError):
        while last and last.retried_by and (last := store.find_attempt(last.retried_by)):
            attempts.append(Job(store.record(last.id), last))
    return attempts
