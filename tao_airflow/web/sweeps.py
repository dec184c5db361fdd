"""Sweeps, and any jobs compared like a sweep's trials."""

import asyncio
from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Query

from tao_airflow.errors import InvalidInput, PermanentError
from tao_airflow.reporting.differences import compare
from tao_airflow.state.lease import Holders
from tao_airflow.state.outcome import canceled
from tao_airflow.state.reasons import Reason
from tao_airflow.state.sweep import Sweep, Trial
from tao_airflow.supervisor.sweeps import stop_sweep
from tao_airflow.sweeps.status import status_and_trials
from tao_airflow.web.access import VisitorDep
from tao_airflow.web.job import Job, visible_job
from tao_airflow.web.job_list import task_of
from tao_airflow.web.service import Service, ServiceDep

router = APIRouter()
_MAX_COMPARED = 50


async def _visible_sweep(sweep_id: str, service: ServiceDep, visitor: VisitorDep) -> Sweep:
    with suppress(InvalidInput):
        if visitor.sees((sweep := await service.ctx.store.sweep(sweep_id)).origin):
            return sweep
    raise HTTPException(404, "There is no such sweep, or you may not read its DAG. Check the id in the list of sweeps.")


SweepDep = Annotated[Sweep, Depends(_visible_sweep)]


@router.get("/sweeps")
async def list_sweeps(service: ServiceDep, visitor: VisitorDep) -> dict[str, Any]:
    store, holders = service.ctx.store, await service.lease_holders()
    ids = await store.call(store.blocking.sweep_ids)
    found = await asyncio.gather(*(_line_of(service, each, holders) for each in ids))
    lines = [line | {"task": task_of(line["task"], visitor)} for line in found if line and visitor.sees(line["task"])]
    return {"sweeps": sorted(lines, key=lambda line: (line["state"] != "RUNNING", -line["opened_at"]))}


async def _line_of(service: Service, sweep_id: str, holders: Holders) -> dict[str, Any] | None:
    if sweep_id in service.ended_sweeps:
        return service.ended_sweeps[sweep_id]
    try:
        sweep = await service.ctx.store.sweep(sweep_id)
    except PermanentError:  # Its own view says what is wrong.
        return None
    line, _ = await _summary(service, sweep, holders)
    line |= {"trials": len(sweep.trials), "task": sweep.origin, "opened_at": sweep.opened_at}
    if sweep.outcome:
        service.ended_sweeps[sweep_id] = line
    return line


async def _summary(service: Service, sweep: Sweep, holders: Holders) -> tuple[dict[str, Any], list[Trial]]:
    status, trials = await service.ctx.store.query(status_and_trials, sweep, holders, service.ctx.now())
    return status | {"stopping": sweep.is_stopping}, trials


@router.get("/sweeps/{sweep_id}")
async def show_sweep(sweep: SweepDep, service: ServiceDep, visitor: VisitorDep) -> dict[str, Any]:
    summary, trials = await _summary(service, sweep, await service.lease_holders())
    for row, trial in zip(summary["trials"], trials, strict=True):
        row |= {"axis": trial.axis, "curve": trial.curve}
    may_cancel = not (sweep.stop or sweep.outcome) and await asyncio.to_thread(visitor.may_cancel, sweep.origin)
    keys = [each.key for each in sweep.search.space]
    return summary | {"keys": keys, "task": task_of(sweep.origin, visitor), "may_cancel": may_cancel}


@router.post("/sweeps/{sweep_id}/cancel", status_code=202)
async def cancel_sweep(sweep: SweepDep, service: ServiceDep, visitor: VisitorDep) -> dict[str, Any]:
    if not await asyncio.to_thread(visitor.may_cancel, sweep.origin):
        raise HTTPException(403, "Cancelling a sweep takes the right to edit its DAG's task instances. Ask an admin.")
    if sweep.outcome:
        raise HTTPException(409, f"Sweep {sweep.id} has ended already, so there is nothing to cancel.")
    outcome = canceled(Reason.CANCELED, f"{visitor.name} cancelled the sweep in Airflow.")
    await service.ctx.store.update_sweep(sweep.id, Sweep.request_stop, outcome)
    service.run_in_background(stop_sweep(service.ctx, sweep.id, outcome), f"finish cancelling sweep {sweep.id}")
    await visitor.audit("cancel_tao_sweep", sweep.origin, sweep_id=sweep.id)
    return {"id": sweep.id}


@router.get("/compare")
async def compare_jobs(
    service: ServiceDep, visitor: VisitorDep, jobs: str, metric: Annotated[str, Query(max_length=200)] = ""
) -> dict[str, Any]:
    """`jobs` are ids with commas between them."""
    if not 0 < len(ids := list(dict.fromkeys(filter(None, jobs.split(","))))) <= _MAX_COMPARED:
        raise HTTPException(400, f"From 1 to {_MAX_COMPARED} jobs can be compared. Tick them in the list of jobs.")

    async def find(job_id: str) -> Job:
        try:
            return await visible_job(job_id, service, visitor)
        except HTTPException as error:
            raise HTTPException(error.status_code, f"{job_id[:100]}: {error.detail}") from None

    found = await asyncio.gather(*map(find, ids))
    store, attempts = service.ctx.store, [job.own_attempt for job in found]
    return await store.query(compare, attempts, metric, service.ctx.now())
