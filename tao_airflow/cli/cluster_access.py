"""For commands that reach the cluster. Importing this loads the Kubernetes client and the job's class."""

import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from tao_airflow.cli.output import live_progress, log, show_end, show_id
from tao_airflow.cli.running import airflow_quieted, looking_after, run_async, with_store
from tao_airflow.configuration import read_settings
from tao_airflow.context import Context
from tao_airflow.engine.planning import Plan
from tao_airflow.job.kubeflow import FindRuntime
from tao_airflow.kube.training_runtimes import runtimes_at
from tao_airflow.reporting.status import latest_status
from tao_airflow.scheduling.capacity.feed import capacity_feed
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.lease import Host
from tao_airflow.supervisor import submitting

T = TypeVar("T")


def with_context(work: Callable[[Context], Awaitable[T]], *, patient: bool = False) -> T:
    return run_async(submitting.with_context(Host.COMMAND, work, patient=patient))


def cluster_runtimes(conn_id: str) -> FindRuntime:
    return airflow_quieted()(runtimes_at(conn_id, read_settings(), Host.COMMAND))


def submit_plan(make_plan: Callable[[Context], Awaitable[Plan]], *, wait: bool) -> None:
    """Prints the id as soon as there is one, and exits as the job does."""
    opened: list[str] = []

    async def start(ctx: Context) -> None:
        plan = await submitting.planned(ctx, make_plan(ctx), log)
        with capacity_feed(ctx, plan.cluster):
            with live_progress() as log_live:
                attempt = await submitting.open_checked(ctx, plan, log_live)
            opened.append(attempt.id)
            show_id(attempt.id)  # Between two displays, whose last line it would otherwise join.
            with live_progress() as log_live:
                await submitting.start(ctx, attempt, log_live)

    with looking_after(opened):
        with_context(start, patient=wait)
        if wait:
            follow(opened[0])
    show_end(with_store(lambda store: store.query(latest_status, opened[0], time.time())))


def follow(either_id: str) -> None:
    with live_progress() as log_live:
        with_context(lambda ctx: submitting.follow(ctx, either_id, log_live), patient=True)


def refresh(attempt: Attempt) -> None:
    with_context(lambda ctx: submitting.refresh(ctx, attempt, log))
