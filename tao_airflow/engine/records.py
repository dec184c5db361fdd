"""Writes a job's record, which has NVIDIA's format."""

import asyncio
from contextlib import suppress

from tao_airflow.context import Context
from tao_airflow.errors import DamagedFile, InvalidInput, TaoError
from tao_airflow.job.credential_lint import scrub
from tao_airflow.state.attempt import Attempt, Role
from tao_airflow.state.record import ErrClass, Record, State, Transition, timestamp
from tao_airflow.state.stored_job import job_of


def new_record(attempt: Attempt, now: float) -> Record:
    job, code = job_of(attempt), f" Its code has {attempt.code}." if attempt.code else ""
    return Record(
        schema_version=1,
        id=attempt.id,
        platform="kubernetes",
        backend_ref=None,
        image=job.image,
        network_arch=job.network_arch,
        action=job.action,
        results_dir=attempt.results_dir,
        storage_tier=job.storage_tier,
        upload_excludes=job.upload_excludes,
        submitted_at=timestamp(now),
        transitions=[Transition(timestamp(now), "PENDING", f"The record is open.{code}", "agent")],
        terminal_state=None,
        retry_of=attempt.retry_of,
        parent_job=job.parent_job,
        redacted=True,
    )


async def record_transition(
    ctx: Context, attempt: Attempt, state: State, message: str, err_class: ErrClass | None = None
) -> None:
    if attempt.role == Role.JOB:
        transition = Transition(timestamp(ctx.now()), state, scrub(message), ctx.source)
        backend_ref = attempt.backend_ref if attempt.job_uid else None

        def add(record: Record) -> None:
            record.image = attempt.job["image"] if attempt.sites else record.image  # It may differ by cluster.
            record.results_dir = attempt.results_dir  # A cached job gets another's.
            record.add_transition(transition, err_class=err_class, backend_ref=backend_ref)

        try:
            await ctx.store.update_record(attempt.id, add)
        except (DamagedFile, InvalidInput):  # The attempt holds all of it but the history.
            await ctx.store.repair_record(new_record(attempt, attempt.opened_at or attempt.requested_at))
            await ctx.store.update_record(attempt.id, add)


async def close_record(ctx: Context, attempt: Attempt) -> None:
    assert attempt.outcome
    await record_transition(ctx, attempt, attempt.outcome.state, attempt.outcome.headline, attempt.outcome.err_class)


async def record_lost_contact(ctx: Context, attempt: Attempt, error: TaoError) -> None:
    """Whoever reaches the cluster next records the true state again."""
    with suppress(TaoError, TimeoutError):
        async with asyncio.timeout(5):
            is_known = attempt.role != Role.JOB or (await ctx.store.record(attempt.id)).state == "UNKNOWN"
            if not is_known:
                message = f"Contact was lost, and the job may still be running. {error}"
                await record_transition(ctx, attempt, "UNKNOWN", message)


async def mark_for_notice(ctx: Context, attempt: Attempt) -> None:
    """Before a failed attempt counts as cleaned up, after which nothing else would lead the janitor to it."""
    if ctx.settings.notify and attempt.role == Role.JOB and attempt.outcome and attempt.outcome.state == "ERROR":
        with suppress(TaoError):
            await ctx.store.call(ctx.store.blocking.notices.mark_unnoticed, attempt.id)
