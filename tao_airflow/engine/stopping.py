"""The decision to stop a job. Whoever watches it next carries that out."""

import dataclasses
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

from tao_airflow.context import Context
from tao_airflow.engine.contact import require_same_cluster
from tao_airflow.engine.deadline import STORE_PATIENCE_SECONDS, stop_in_cluster
from tao_airflow.engine.observer import observe_once
from tao_airflow.engine.planning import default_target
from tao_airflow.errors import (
    DamagedFile,
    InvalidInput,
    MissingConnection,
    NewerFormat,
    Refused,
    StopNotRecorded,
    StoreUnavailable,
    TaoError,
)
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.outcome import Outcome
from tao_airflow.state.reasons import Reason
from tao_airflow.state.sites import ClusterRef

_STORE_FAULTS = (StoreUnavailable, DamagedFile, NewerFormat, MissingConnection)
Place = tuple[ClusterRef, str]


async def request_stop(ctx: Context, job_id: str, outcome: Outcome, place: Place | None = None) -> Attempt:
    """GPUs are freed also where the store fails, and `StopNotRecorded` then says so.

    `place` is the cluster and namespace to look in if the store cannot even be read.
    """
    impatient = dataclasses.replace(ctx, store=ctx.store.within(STORE_PATIENCE_SECONDS))
    try:
        return await save_stop(impatient, job_id, outcome)
    except _STORE_FAULTS as error:
        fault = error
    with suppress(*_STORE_FAULTS):
        attempt = await ctx.store.within(0).latest_attempt(job_id)
        job_id, place = attempt.first_id, (attempt.cluster, attempt.namespace)
    cluster, namespace = place or await default_target(ctx, ClusterRef().conn_id)
    if not (names := await stop_in_cluster(ctx.clusters[cluster], namespace, job_id, outcome)):
        raise type(fault)(f"{fault} No running Job of {job_id} was found in namespace {namespace}.")
    raise StopNotRecorded(
        f"The pods of {', '.join(names)} are being stopped, but that is not recorded yet. The next watcher, `status` "
        f"or janitor that can use the store does that. {fault}"
    )


async def save_stop(ctx: Context, job_id: str, outcome: Outcome) -> Attempt:
    """Saves it for the job's last attempt, and rules out another. A job that has finished keeps its outcome."""
    attempt = await ctx.store.attempt(job_id)
    while True:
        if not attempt.outcome:
            await require_same_cluster(ctx, attempt)
            await observe_once(ctx, attempt)
        attempt = await ctx.store.update_attempt(attempt.id, Attempt.stop, outcome)
        if not attempt.retried_by:
            return attempt
        attempt = await ctx.store.attempt(attempt.retried_by)


@asynccontextmanager
async def abort_on_refusal(stop: Callable[[Outcome], Awaitable[object]]) -> AsyncIterator[None]:
    """A refusal between the record and the submit ends the record and leaves nothing in the cluster."""
    try:
        yield
    except (InvalidInput, Refused) as error:
        with suppress(TaoError):
            await stop(Outcome("ERROR", Reason.NOT_SUBMITTED, str(error), err_class="ERR_PROGRAM"))
        raise
