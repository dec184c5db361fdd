"""Starts, watches and removes helpers."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from tao_airflow.context import Context
from tao_airflow.engine.ending.cleanup import clean_up
from tao_airflow.engine.ending.finalize import check_archive, finalize, tail_of
from tao_airflow.engine.ending.usage import try_record_usage
from tao_airflow.engine.job_secret import create_secret
from tao_airflow.engine.opening import reserve_id
from tao_airflow.engine.stopping import abort_on_refusal, save_stop
from tao_airflow.engine.submission import create_job
from tao_airflow.engine.watcher import watch_to_end
from tao_airflow.errors import TaoError
from tao_airflow.job.model import TaoJob
from tao_airflow.state.attempt import Attempt, Phase, Role
from tao_airflow.state.ids import derive_id
from tao_airflow.state.outcome import Outcome, canceled
from tao_airflow.state.reasons import Reason
from tao_airflow.state.stored_job import resolved_fields
from tao_airflow.state.updates import LogFn, StatusUpdate, no_log

_DISRUPTIONS = (
    Reason.EVICTED,
    Reason.PREEMPTED,
    Reason.NODE_LOST,
    Reason.POD_DELETED,
    Reason.POD_LOST,
    Reason.ADMISSION_ERROR,
)
_MAX_TRIES = 3


async def run_prerequisite(
    ctx: Context, parent: Attempt, role: Role, key: str, make: Callable[[str], TaoJob], log: LogFn, **fields: Any
) -> Attempt:
    """A helper that must succeed before its job may start. It uses its job's Secret, and is stopped with its job."""

    def labelled(line: str | StatusUpdate) -> None:
        log(f"[{role}] {line}")

    for number in range(_MAX_TRIES):
        helper = await _open(ctx, parent, role, f"{key}/{number}", make, secret=parent.secret, **fields)
        if outcome := (await ctx.store.update_attempt(parent.id, Attempt.add_helper, helper)).outcome:
            return await stop_helper(ctx, helper.id, outcome)
        async with abort_on_refusal(partial(stop_helper, ctx, helper.id)):
            await create_job(ctx, helper)
        helper = await watch_helper(ctx, helper.id, labelled, output=labelled)
        if helper.outcome and helper.outcome.reason not in _DISRUPTIONS:
            break
    return helper


@asynccontextmanager
async def temporary_helper(
    ctx: Context, parent: Attempt, role: Role, job: TaoJob, key: str = ""
) -> AsyncIterator[Attempt]:
    """Submitted for the block, and then removed. The same `key` takes up one that a dead process has left."""
    inherited: dict[Role, dict[str, Any]] = {
        Role.CODE_WRITER: {"secret": parent.secret},
        Role.DATA_LISTER: {"secret": parent.secret},
        Role.SHELL: {"code": parent.code, "resumes": parent.resumes},
    }
    helper = await _open(ctx, parent, role, key or uuid.uuid4().hex, lambda _: job, **inherited.get(role, {}))
    try:
        if role == Role.LOG_READER:
            await ctx.store.update_attempt(parent.id, Attempt.add_helper, helper)
        # The probe reads only volumes. The others need a Secret of their own, as the job's may be gone.
        if role != Role.PATH_PROBE:
            only_reads = role in (Role.LOG_READER, Role.RESULTS_READER)
            helper = await create_secret(ctx, helper, parent if only_reads else None)
        yield await create_job(ctx, helper)
    finally:
        with suppress(TaoError):
            await remove_helper(ctx, helper.id)


async def watch_helper(ctx: Context, helper_id: str, log: LogFn = no_log, output: LogFn | None = None) -> Attempt:
    helper, drained = await watch_to_end(ctx, await ctx.store.attempt(helper_id), log, output)
    if helper.phase < Phase.FINALIZED:
        helper = await finalize(ctx, helper, await check_archive(ctx, helper, drained))
    return await clean_up(ctx, await try_record_usage(ctx, helper, log))


async def watch_until(ctx: Context, helper_id: str, seconds: float, until: Callable[[StatusUpdate], bool]) -> Attempt:
    """The helper as it stands at its end, at such an update, or after `seconds`."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds) as limit:

            def on_line(line: str | StatusUpdate) -> None:
                if isinstance(line, StatusUpdate) and until(line) and not limit.expired():
                    limit.reschedule(0)

            return await watch_helper(ctx, helper_id, on_line)
    return await ctx.store.attempt(helper_id)


async def stop_helper(ctx: Context, helper_id: str, outcome: Outcome) -> Attempt:
    await save_stop(ctx, helper_id, outcome)
    return await watch_helper(ctx, helper_id)


async def remove_helper(ctx: Context, helper_id: str) -> None:
    helper = await stop_helper(ctx, helper_id, canceled(Reason.DONE, "The helper has done its work."))
    if helper.phase == Phase.CLEANED_UP:
        await ctx.store.delete_helper(helper)


async def output_of(ctx: Context, helper: Attempt, more_lines: int = 0) -> list[str]:
    streams = helper.archive.streams.values()
    return [line for stream in streams for line in await tail_of(ctx, helper, stream, more_lines)]


def describe_state(helper: Attempt) -> str:
    if helper.outcome:
        return helper.outcome.headline
    return f"{helper.wait.reason}: {helper.wait.message}" if helper.wait else "It took too long."


async def _open(
    ctx: Context, parent: Attempt, role: Role, key: str, make: Callable[[str], TaoJob], **fields: Any
) -> Attempt:
    """`make` gives the helper's job from its id. The same `key` opens the same helper."""
    key = f"{parent.key}/{role}/{key}"
    avoidance = parent.avoidance if role == Role.NCCL_PROBE else replace(parent.avoidance, must_avoid_blamed=False)

    def draft(collisions: int) -> Attempt:
        helper_id = derive_id(f"tao-{role}", key, collisions)
        return Attempt(
            id=helper_id,
            key=key,
            role=role,
            job=resolved_fields(make(helper_id)),
            results_dir=parent.results_dir,
            namespace=parent.namespace,
            cluster=parent.cluster,
            cluster_fingerprint=parent.cluster_fingerprint,
            first_attempt=parent.first_id,
            avoidance=avoidance,
            requested_at=ctx.now(),
            waiting_since=ctx.now(),
            **fields,
        )

    return await reserve_id(ctx, draft)
