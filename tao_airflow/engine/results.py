"""Deletes a finished job's results, and nothing that is or may be another job's."""

import asyncio
from contextlib import suppress

from tao_airflow.context import Context
from tao_airflow.engine.helper_jobs.placement import beside_results
from tao_airflow.engine.helper_jobs.runner import temporary_helper, watch_helper
from tao_airflow.engine.opening import require_same_cluster
from tao_airflow.engine.records import new_record
from tao_airflow.errors import DamagedFile, Refused
from tao_airflow.job.values import overlap
from tao_airflow.state.attempt import Attempt, Role
from tao_airflow.state.retry import needs_no_more_care
from tao_airflow.state.updates import LogFn
from tao_airflow.transfers.instructions import CONFIG
from tao_airflow.transfers.ownership import deletion_conflict, is_root

_QUEUE_SECONDS = 60.0  # Somebody waits at the prompt.


async def check_deletable(ctx: Context, job_id: str) -> list[Attempt]:
    """The job's attempts, first to last. Raises Refused unless their results are theirs alone, and out of use."""
    attempts = [await ctx.store.latest_attempt(job_id)]
    while earlier := attempts[0].retry_of:
        attempts.insert(0, await ctx.store.attempt(earlier))
    attempt = attempts[-1]
    if not needs_no_more_care(attempt):
        raise Refused(
            f"Job {attempt.id} has not finished, or is due for another attempt, so its results were left alone. "
            f"Wait for it with `tao-airflow status {attempt.id} --wait`, "
            f"or stop it with `tao-airflow cancel {attempt.id}`."
        )

    async def ask(other_id: str) -> str:
        other = None
        with suppress(DamagedFile):  # Either file tells where its results are.
            other = await ctx.store.find_attempt(other_id)
        try:
            record = await ctx.store.record(other_id)
        except DamagedFile:
            if not other:
                raise
            record = new_record(other, 0)
        return deletion_conflict(attempt, record, other)

    own = {each.id for each in attempts}
    reasons = await asyncio.gather(*(ask(other) for other in await ctx.store.ids() if other not in own))
    if is_root(attempt):
        reasons.insert(0, "it is the root of a bucket or volume, or holds a mount")
    if overlap(attempt.results_dir, ctx.store.blocking.location):
        reasons.insert(0, "it overlaps the store")
    if found := [reason for reason in reasons if reason]:
        raise Refused(
            f"{attempt.results_dir} was left alone, since {'; '.join(found[:5])}. "
            "Wait for the jobs that use it to end, or delete the files that you mean by hand."
        )
    return attempts


async def delete(ctx: Context, job_id: str, log: LogFn) -> None:
    """A pod does it: only pods reach the volume, and the bucket's endpoint is the one that pods use."""
    attempts = await check_deletable(ctx, job_id)
    attempt = attempts[-1]
    await require_same_cluster(ctx, attempt)
    command = ["sh", f"{CONFIG}/remove.sh", attempt.results_dir, *(each.id for each in attempts)]
    remover = await beside_results(ctx, attempt, command, queue_timeout=_QUEUE_SECONDS)
    async with temporary_helper(ctx, attempt, Role.RESULTS_REMOVER, remover) as helper:
        outcome = (await watch_helper(ctx, helper.id, log, output=log)).outcome
    assert outcome
    if outcome.state != "COMPLETE":
        evidence = "".join(f"\n  | {line}" for line in outcome.log_lines)
        raise Refused(f"Not all of {attempt.results_dir} could be deleted. {outcome.headline}{evidence}")
    for each in attempts:
        await ctx.store.update_attempt(each.id, Attempt.mark_results_deleted)
