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
from tao_airflow.web.job import JobDep
from tao_airflow.web.service import ServiceDep

router = APIRouter(prefix="/jobs/{job_id}/logs")
_MAX_LINES = 5000


async def _view(job: JobDep, service: ServiceDep, visitor: VisitorDep, rank: int | None = None) -> LogView:
    attempt = job.own_attempt
    if not await asyncio.to_thread(visitor.may_read_logs, job.task):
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
    view: ViewDep, q: Annotated[str, Query(min_length=1, max_length=200, pattern=r"^[^\r\n]+$")]
) -> StreamingResponse:
    """JSON Lines, so that matches show as they are found and the search ends when its reader leaves."""
    streams = await view.streams()

    async def lines() -> AsyncIterator[bytes]:
        count = 0
        try:
            async for item in view.search(streams, q):
                count += len(item["matches"])
                yield msgspec.json.encode(item) + b"\n"
        except TaoError as error:
            view.warnings.append(f"The search ended early. {error}")
        yield msgspec.json.encode({"done": True, "truncated": count >= MAX_MATCHES, "warnings": view.warnings}) + b"\n"

    return StreamingResponse(lines(), media_type="application/x-ndjson")


@router.get("/download")
async def download_logs(job: JobDep, view: ViewDep, rank: int | None = None) -> StreamingResponse:
    name = job.own_attempt.id + ("" if rank is None else f"-rank-{rank}")
    headers = {"Content-Disposition": f'attachment; filename="{name}.log"'}
    return StreamingResponse(view.download(await view.streams()), media_type="text/plain", headers=headers)
