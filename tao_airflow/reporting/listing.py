"""The store's jobs and its queue, as lists."""

import asyncio
from collections.abc import Mapping
from typing import Any

from tao_airflow.reporting.status import job_status
from tao_airflow.state.line import waiting_jobs
from tao_airflow.state.record import timestamp
from tao_airflow.state.updates import LogFn
from tao_airflow.store.async_store import AsyncStore
from tao_airflow.store.store import is_outage


async def list_statuses(
    store: AsyncStore,
    now: float,
    log: LogFn,
    *,
    state: str | None,
    name: str | None,
    tags: Mapping[str, str | None],
    owner: str | None = None,
    team: str | None = None,
) -> list[dict[str, Any]]:
    """Newest first. A tag whose value is None may have any. Each has only its own GPU-hours and cost, which add up."""
    waiting, holders = waiting_jobs(await store.queue(now), now), await store.lease_holders(now)

    async def one(job_id: str) -> dict[str, Any] | None:
        try:
            return await store.query(job_status, job_id, now, waiting, holders)
        except Exception as error:
            if is_outage(error):
                raise
            log(f"Warning: {job_id} is left out. {error}")
            return None

    found = [
        job | {"gpu_hours": job["attempt_gpu_hours"], "cost": job["attempt_cost"]}
        for job in await asyncio.gather(*map(one, await store.ids()))
        if job and state in (None, job["state"]) and name in (None, job["name"])
        if owner in (None, job["owner"]) and team in (None, job["team"])
        if all(key in job["tags"] and value in (None, job["tags"][key]) for key, value in tags.items())
    ]
    return sorted(found, key=lambda job: job["submitted_at"], reverse=True)


def has_tag(tags: Mapping[str, str], typed: str) -> bool:
    """By KEY or KEY=VALUE. It is not split, since a key may hold `=` too."""
    return any(typed in (key, f"{key}={value}") for key, value in tags.items())


async def list_queue(
    store: AsyncStore, now: float, *, team: str | None = None, owner: str | None = None
) -> list[dict[str, Any]]:
    return [
        {"id": job_id, "position": position, "priority": entry.priority, "since": timestamp(entry.since)}
        | {"owner": entry.owner, "team": entry.team, "cluster": entry.cluster[0], "reason": entry.why}
        | {"likely_start": entry.likely_start and timestamp(entry.likely_start)}
        for job_id, (position, entry) in waiting_jobs(await store.queue(now), now).items()
        if team in (None, entry.team) and owner in (None, entry.owner)
    ]
