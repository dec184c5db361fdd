"""Changes the priority of a job that waits."""

import asyncio

from tao_airflow.context import Context
from tao_airflow.engine.queueing.queue_entries import take_priority, uses_gate
from tao_airflow.errors import InvalidInput, Refused
from tao_airflow.job.model import TaoJob
from tao_airflow.loading.teams import load_teams
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.ids import is_sweep_id


async def prioritize(ctx: Context, job_id: str, priority: int) -> Attempt:
    """Its later attempts keep the new priority."""
    if is_sweep_id(job_id):
        raise InvalidInput(f"{job_id} is a sweep. Name the job of its waiting trial, which `tao-airflow queue` shows.")
    priority = TaoJob(priority=priority).priority or 0
    attempt = await ctx.store.latest_attempt(job_id)
    if attempt.outcome or attempt.job_uid or not uses_gate(attempt):
        why = "has ended" if attempt.outcome else "has passed the gate" if uses_gate(attempt) else "has a `queue`"
        raise Refused(f"Job {attempt.id} {why}, so its priority no longer counts. See `tao-airflow queue`.")
    most = (await asyncio.to_thread(load_teams, ctx.settings.teams))[attempt.team].max_priority
    if most is not None and priority > most:
        raise Refused(f"Team {attempt.team} has max_priority {most}, so {priority} is too high. Nothing was changed.")
    attempt = await ctx.store.update_attempt(attempt.id, Attempt.prioritize, priority)
    await take_priority(ctx, attempt)
    return attempt
