"""One job: its report, its curves, its manifests, and cancelling it."""

import asyncio
import json
from dataclasses import dataclass
from typing import Annotated, Any

from airflow.models.log import Log
from airflow.utils.session import create_session
from fastapi import APIRouter, Depends, HTTPException
from msgspec import to_builtins

from tao_airflow.lifecycle.reports import history, summarise
from tao_airflow.lifecycle.stopping import canceled, request_stop, stop
from tao_airflow.lifecycle.submission import manifests_of
from tao_airflow.model.errors import InvalidInput, TaoError, Unavailable
from tao_airflow.model.ids import is_id
from tao_airflow.model.record import Record
from tao_airflow.model.run import Run, TaskRef
from tao_airflow.rules.curves import curves
from tao_airflow.rules.pod_facts import current_ranks
from tao_airflow.rules.templates import as_yaml
from tao_airflow.store.store import Store
from tao_airflow.web.access import VisitorDep
from tao_airflow.web.job_list import task_of
from tao_airflow.web.service import ServiceDep

router = APIRouter(prefix="/jobs/{job_id}")


@dataclass(frozen=True)
class Job:
    record: Record
    run: Run | None

    @property
    def task(self) -> TaskRef | None:
        return _task(self.run)

    @property
    def own_run(self) -> Run:
        if self.run is None:
            raise HTTPException(409, f"Job {self.record.id} was submitted by another tool. Use that tool for this.")
        return self.run


async def _visible_job(job_id: str, service: ServiceDep, visitor: VisitorDep) -> Job:
    """A job that the visitor may not see is answered like one that does not exist."""
    absent = HTTPException(404, "There is no such job, or you may not read its DAG. Check the id in the list of jobs.")
    if not is_id(job_id):
        raise absent
    site, run = service.site, None
    try:
        run = await site.stored(site.store.find_run, job_id)
        job = Job(await site.stored(site.store.record, job_id), run)
    except TaoError as error:
        if isinstance(error, Unavailable) or (visitor.sees(_task(run)) and not isinstance(error, InvalidInput)):
            raise
        raise absent from None
    if not visitor.sees(job.task):
        raise absent
    return job


JobDep = Annotated[Job, Depends(_visible_job)]


@router.get("")
async def show_job(job: JobDep, service: ServiceDep, visitor: VisitorDep) -> dict[str, Any]:
    site, run = service.site, job.run
    points = await site.stored(history, site.store, run.id) if run else []
    attempts = await site.stored(_attempts, site.store, job)
    may_read_logs, may_cancel = await asyncio.to_thread(
        lambda: (visitor.may_read_logs(job.task), visitor.may_cancel(job.task))
    )
    summary = summarise(job.record, run, points)
    return summary | {
        "task": task_of(job.task, visitor),
        "log_lines": summary["log_lines"] if may_read_logs else [],
        "platform": job.record.platform,
        "command": run and run.job.get("command"),
        "pods": [{"rank": pod.rank, "node": pod.node} for pod in current_ranks(run.pods)] if run else [],
        "attempts": [
            {"id": each.id, "state": each.state, "transitions": to_builtins(each.transitions)} for each in attempts
        ],
        "curves": curves(points),
        "settled": run.settled if run else job.record.terminal_state is not None,
        "may_read_logs": bool(run) and may_read_logs,
        "may_cancel": bool(run and not run.outcome) and may_cancel,
    }


@router.get("/manifest")
async def show_manifest(job: JobDep, service: ServiceDep) -> dict[str, Any]:
    manifests = await manifests_of(service.site, job.own_run)
    items = [manifests.job, *manifests.companions]
    return {"items": items, "yaml": await asyncio.to_thread(as_yaml, items)}


@router.post("/cancel", status_code=202)
async def cancel_job(job: JobDep, service: ServiceDep, visitor: VisitorDep) -> dict[str, Any]:
    """Answers once the decision is saved. If this process dies before the pods are gone, the janitor finishes."""
    if not await asyncio.to_thread(visitor.may_cancel, job.task):
        raise HTTPException(403, "Cancelling a job takes the right to edit its DAG's task instances. Ask an admin.")
    outcome = canceled("Canceled", f"{visitor.name} cancelled it in Airflow.")
    run = await request_stop(service.site, job.own_run.id, outcome)
    service.carry_on(stop(service.site, run.id, outcome), f"finish cancelling job {run.id}")
    await asyncio.to_thread(_audit, run, job.task if job.task and visitor.is_local(job.task) else None, visitor.name)
    return {"id": run.id, "state": (run.outcome or outcome).state}


def _task(run: Run | None) -> TaskRef | None:
    return (run.owner or run.origin) if run else None


def _attempts(store: Store, job: Job) -> list[Record]:
    """The records of all attempts, first to last."""
    records, first, last = [job.record], job.run, job.run
    try:
        while first and first.retry_of and (first := store.find_run(first.retry_of)):
            records.insert(0, store.record(first.id))
    except InvalidInput:  # Somebody has deleted old records.
        pass
    while last and last.retried_by and (last := store.find_run(last.retried_by)):
        records.append(store.record(last.id))
    return records


def _audit(run: Run, task: TaskRef | None, user: str) -> None:
    where: dict[str, Any] = {"dag_id": task.dag_id, "run_id": task.run_id, "task_id": task.task_id} if task else {}
    with create_session() as session:
        session.add(Log(event="cancel_tao_job", owner=user, extra=json.dumps({"job_id": run.id}), **where))
