"""How commands run their coroutines, and the options that several share."""

import asyncio
import os
import sys
from collections.abc import Callable, Coroutine
from contextlib import closing, redirect_stdout, suppress
from typing import Any, TypeVar

import click

from tao_airflow.configuration import read_settings
from tao_airflow.errors import TaoError
from tao_airflow.settings import INTERACTIVE_OUTAGE_SECONDS
from tao_airflow.store.async_store import AsyncStore
from tao_airflow.store.store import Store

T = TypeVar("T")


def run_async(work: Coroutine[Any, Any, T]) -> T:
    # Airflow, once imported, logs to stdout.
    os.environ.setdefault("AIRFLOW__LOGGING__LOGGING_LEVEL", "CRITICAL")
    with redirect_stdout(sys.stderr):
        return asyncio.run(work)


def with_store(work: Callable[[AsyncStore], Coroutine[Any, Any, T]]) -> T:
    settings = read_settings()
    timeout = min(settings.outage_timeout, INTERACTIVE_OUTAGE_SECONDS)
    with closing(AsyncStore(Store(settings.store), timeout)) as store:
        return run_async(work(store))


def _complete_id(ctx: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    with suppress(TaoError):
        return [job_id for job_id in with_store(AsyncStore.ids) if job_id.startswith(typed)]
    return []


job_id_argument = click.argument("job_id", metavar="ID", shell_complete=_complete_id)
exact_option = click.option("--exact", is_flag=True, help="This very attempt, and not the job's latest.")
