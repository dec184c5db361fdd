"""Waits out an outage of any length. A task that failed instead would in the end take its healthy job along."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from tao_airflow.context import Context
from tao_airflow.errors import StoreUnavailable, Unavailable
from tao_airflow.kube.client import TransientApiError
from tao_airflow.state.updates import LogFn
from tao_airflow.store.store import is_about_one_file

T = TypeVar("T")
_MAX_PAUSE_SECONDS = 15.0
_REMIND_SECONDS = 3600.0


async def through_outages(
    ctx: Context, work: Callable[[], Awaitable[T]], log: LogFn, deadline: float | None = None
) -> T:
    """`work` must be one that can be repeated. What the cluster denies is no outage, and is raised."""
    told_at = None
    while True:
        try:
            return await work()
        except Unavailable as error:
            if not _is_outage(error) or (deadline and ctx.now() >= deadline):
                raise
            if told_at is None or ctx.now() >= told_at + _REMIND_SECONDS:
                told_at = ctx.now()
                log(f"{error} Still waiting. If its cluster is gone for good, run `tao-airflow cancel --force`.")
        await asyncio.sleep(min(ctx.outage_timeout, _MAX_PAUSE_SECONDS))


def _is_outage(error: BaseException) -> bool:
    is_stores = isinstance(error, StoreUnavailable) and not is_about_one_file(error)
    return is_stores or isinstance(error, TransientApiError)
