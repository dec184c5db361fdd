"""Lets one process do a piece of work for all that need it at about the same time."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import msgspec

from tao_airflow.context import Context
from tao_airflow.job.documents.nested import Json
from tao_airflow.store.store import Store

T = TypeVar("T")
_CLAIM_SECONDS = 150.0  # After this the one who claimed the work is taken for dead.
_RESULT_SECONDS = 600.0


async def once_for_all(ctx: Context, name: str, subject: Any, who: str, work: Callable[[], Awaitable[T]]) -> T:
    """The result of `work`, which is JSON. Those who give the same `subject` share it, through the file `name`."""
    key, delay = hashlib.sha256(msgspec.json.encode(subject, order="sorted")).hexdigest()[:16], 0.25

    async def enter(change: Callable[[Json], Json]) -> Json:
        def among_live(known: Json) -> Json:
            return change({each: entry for each, entry in known.items() if entry["until"] > ctx.now()})

        return await ctx.store.query(Store.update_expendable, name, dict, among_live)

    while True:
        entry = (await enter(lambda live: {key: {"by": who, "until": ctx.now() + _CLAIM_SECONDS}} | live))[key]
        if "result" in entry:
            shared: T = entry["result"]
            return shared
        if entry["by"] == who:
            break
        await asyncio.sleep(delay := min(delay * 1.5, 3))
    done: Json = {"until": 0}  # If the work fails, the next one tries.
    try:
        result = await work()
        done = {"result": result, "until": ctx.now() + _RESULT_SECONDS}
        return result
    finally:
        await enter(lambda live: live | {key: done})
