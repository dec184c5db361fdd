"""The list of jobs."""

from collections import Counter
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Query

from tao_airflow.reporting.index import IndexEntry
from tao_airflow.reporting.listing import has_tag
from tao_airflow.state.lease import Holders
from tao_airflow.state.line import Waiting
from tao_airflow.state.record import TERMINAL, State
from tao_airflow.state.task_ref import TaskRef
from tao_airflow.web.access import Visitor, VisitorDep
from tao_airflow.web.service import ServiceDep

router = APIRouter()


@router.get("/jobs")
async def list_jobs(
    service: ServiceDep,
    visitor: VisitorDep,
    state: State | None = None,
    dag_id: str = "",
    run_id: str = "",
    name: str = "",
    owner: str = "",
    team: str = "",
    tag: Annotated[list[str] | None, Query()] = None,
    q: Annotated[str, Query(max_length=200)] = "",
    offset: Annotated[int, Query(ge=0)] = 0,
    limit: Annotated[int, Query(ge=1, le=500)] = 50,
) -> dict[str, Any]:
    entries, up_to_date = await service.index.entries()
    clusters = {entry.cluster for entry in entries if entry.cluster}
    lost = {cluster for cluster in clusters if await service.lost_contact(cluster, within=0)}
    visible = [
        msgspec.structs.replace(entry, state="UNKNOWN")
        if entry.cluster in lost and entry.state not in TERMINAL
        else entry
        for entry in entries
        if visitor.sees(entry.task)
    ]
    words = q.lower().split()
    found = [
        entry
        for entry in visible
        if _matches(entry, dag_id, run_id, words) and _is_labelled(entry, name, tag or [])
        if owner in ("", entry.owner) and team in ("", entry.team)
    ]
    chosen = [entry for entry in found if state in (None, entry.state)]
    # A job that has run for a week must not sink below those that came and went since.
    chosen.sort(key=lambda entry: (entry.state in TERMINAL, -entry.submitted_at, entry.id))
    waiting = await service.waiting() if any(entry.state == "PENDING" for entry in chosen) else {}
    holders = await service.lease_holders() if any(entry.lease_id for entry in chosen) else {}
    return {
        "jobs": [row_of(entry, visitor, waiting, holders) for entry in chosen[offset : offset + limit]],
        "total": len(chosen),
        "states": dict(Counter(entry.state for entry in found)),
        "dag_ids": sorted({entry.task.dag_id for entry in visible if entry.task}),
        "up_to_date": up_to_date,
    }


def row_of(entry: IndexEntry, visitor: Visitor, waiting: Waiting, holders: Holders) -> dict[str, Any]:
    position, _ = waiting.get(entry.id, (None, None)) if entry.state == "PENDING" else (None, None)
    row = msgspec.structs.asdict(entry) | {"task": task_of(entry.task, visitor), "position": position}
    del row["final"], row["message"], row["helpers"], row["cluster"], row["lease_id"], row["avoiding"]
    del row["working_gpus"]
    row["cluster"] = row.pop("conn_id")
    return row | {"unwatched": entry.is_unwatched(holders)}


def task_of(task: TaskRef | None, visitor: Visitor) -> dict[str, Any] | None:
    return msgspec.structs.asdict(task) | {"local": visitor.is_local(task)} if task else None


def _is_labelled(entry: IndexEntry, name: str, tags: list[str]) -> bool:
    return name in ("", entry.name) and all(has_tag(entry.tags, tag) for tag in tags if tag)


def _matches(entry: IndexEntry, dag_id: str, run_id: str, words: list[str]) -> bool:
    dag, run, task = (entry.task.dag_id, entry.task.run_id, entry.task.task_id) if entry.task else ("", "", "")
    if dag_id not in ("", dag) or run_id not in ("", run):
        return False
    if not words:
        return True
    text = f"{entry.id} {dag} {run} {task} {entry.image} {entry.reason or ''} {entry.name or ''}"
    tags = [f"{key}={value}" for key, value in entry.tags.items()]
    text = " ".join([text, entry.owner or "", entry.team or "", entry.conn_id or "", *tags]).lower()
    return all(word in text for word in words)
