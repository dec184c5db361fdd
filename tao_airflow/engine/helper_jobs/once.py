"""Lets one process do a piece of work for all that need it at about the same time."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

import msgspec

from tao_airflow.context import Context
from tao_airflow.errors import DamagedFile
from tao_airflow.job.documents.nested import Json

T = TypeVar("T")
_CLAIM_SECONDS = 150.0  # After this the one who claimed the work is taken for dead.
_RESULT_SECONDS = 600.0


async def once_for_all(ctx: Context, name: str, subject: Any, who: str, work: Callable[[], Awaitable[T]]) -> T:
    """The result of `work`, which is JSON. Those who give the same `subject` share it, through the file `name`."""
    key, delay = hashlib.sha256(msgspec.json.encode(subject, order="sorted")).hexdigest()[:16], 0.25

    def change(own: Json, known: Json | None, *, overwrite: bool) -> Json:
        live = {each: entry for each, entry in (known or {}).items() if entry["until"] > ctx.now()}
        return live | {key: own} if overwrite or key not in live else live

    while True:
        claim = {"by": who, "until": ctx.now() + _CLAIM_SECONDS}
        try:
            entry = (await ctx.store.update_json(name, partial(change, claim, overwrite=False)))[key]
        except DamagedFile:
            await ctx.store.replace_json(name, {})
            continue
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
        await ctx.store.update_json(name, partial(change, done, overwrite=True))
