"""A job's output: its last lines, a search through it, and all of it as a file."""

import asyncio
from collections.abc import AsyncIterator
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Depends, HTTPException, Query
from fastapi.responses import StreamingResponse

from tao_airflow.engine.logs.viewer import MAX_MATCHES, LogView
from tao_airflow.errors import TaoError
from tao_airflow.web.access import VisitorDep
from tao_airflow.web.job import JobDep, attempts_of
from tao_airflow.web.service import ServiceDep

router = APIRouter(prefix="/jobs/{job_id}/logs")
_MAX_LINES = 5000


async def _view(job: JobDep, service: ServiceDep, visitor: VisitorDep, rank: int | None = None) -> LogView:
    attempt = job.own_attempt
    attempt = await service.ctx.store.attempt(attempt.cached_from) if attempt.cached_from else attempt
    tasks = {job.task, attempt.owner or attempt.origin} if job.own_attempt.cached_from else {job.task}
    if not await asyncio.to_thread(lambda: all(map(visitor.may_read_logs, tasks))):
        raise HTTPException(403, "Reading a job's output takes the right to read its DAG's task logs. Ask an admin.")
    return LogView(service.ctx, attempt, rank)


ViewDep = Annotated[LogView, Depends(_view)]


@router.get("")
async def tail_logs(view: ViewDep, tail: Annotated[int, Query(ge=1, le=_MAX_LINES)] = 500) -> dict[str, Any]:
    streams = await view.streams()
    lines = min(tail, max(_MAX_LINES // max(len(streams), 1), 1))
    return {"streams": [await view.tail(stream, lines) for stream in streams], "warnings": view.warnings}


@router.get("/search")
async def search_logs(
    job: JobDep,
    view: ViewDep,
    service: ServiceDep,
    q: Annotated[str, Query(min_length=1, max_length=200, pattern=r"^[^\r\n]+$")],
) -> StreamingResponse:
    """Through all attempts. JSON Lines, so that matches show as they are found and it ends when its reader leaves."""
    attempts = [each.own_attempt for each in await service.ctx.store.query(attempts_of, job)]
    attempts = [await service.ctx.store.attempt(each.cached_from) if each.cached_from else each for each in attempts]

    async def lines() -> AsyncIterator[bytes]:
        room, warnings = MAX_MATCHES, []
        for attempt in attempts:
            try:
                own = view.of(attempt)
                async for item in own.search(await own.streams(), q, room):
                    room -= len(item["matches"])
                    yield msgspec.json.encode(item | {"attempt": attempt.number}) + b"\n"
                warnings += own.warnings
            except TaoError as error:
                warnings.append(f"The search of attempt {attempt.number} ended early. {error}")
            if not room:
                break
        yield msgspec.json.encode({"done": True, "truncated": not room, "warnings": warnings}) + b"\n"

    return StreamingResponse(lines(), media_type="application/x-ndjson")


@router.get("/download")
async def download_logs(job: JobDep, view: ViewDep, rank: int | None = None) -> StreamingResponse:
    name = job.own_attempt.id + ("" if rank is None else f"-rank-{rank}")
    headers = {"Content-Disposition": f'attachment; filename="{name}.log"'}
    return StreamingResponse(view.download(await view.streams()), media_type="text/plain", headers=headers)
