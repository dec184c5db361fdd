"""A task's callback for attempts that were lost and followed by another."""

import asyncio
from collections.abc import Callable
from typing import Any

from airflow.sdk import BaseOperator
from airflow.sdk import Context as TaskContext

from tao_airflow.context import Context
from tao_airflow.reporting.status import job_status
from tao_airflow.state.attempt import Attempt


def callbacks_of(task: BaseOperator) -> list[Callable[[Any], object]]:
    given = getattr(task, "on_attempt_lost_callback", None) or []
    return list(given) if isinstance(given, list | tuple) else [given]


async def tell_lost_attempts(ctx: Context, latest: Attempt, task: BaseOperator, context: TaskContext) -> None:
    """Once for each, unless the worker dies in between. A callback that fails is logged, as Airflow's own are."""
    callbacks, who, lost = callbacks_of(task), f"{task.dag_id}.{task.task_id}", [latest]
    while callbacks and (job_id := lost[-1].retry_of):
        if not (earlier := await ctx.store.find_attempt(job_id)) or who in earlier.loss_told_by:
            break
        lost.append(earlier)
    for attempt in reversed(lost[1:]):
        status = await ctx.store.query(job_status, attempt.id, ctx.now())
        told: dict[str, Any] = {**context, "attempt": status, "next_job_id": attempt.retried_by}
        for callback in callbacks:
            try:
                await asyncio.to_thread(callback, dict(told))
            except Exception:
                task.log.exception("on_attempt_lost_callback failed for %s. The job goes on.", attempt.id)
        await ctx.store.update_attempt(attempt.id, Attempt.mark_loss_told, who)
