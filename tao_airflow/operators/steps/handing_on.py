"""What a task logs, pushes, returns and tells its callback once an attempt of its job has ended."""

import asyncio
import json
import tempfile
from collections.abc import Callable
from typing import Any

from airflow.sdk import BaseOperator

from tao_airflow.engine.inspection.copying import fetch_results
from tao_airflow.engine.logs.follower import returned_file
from tao_airflow.errors import Refused
from tao_airflow.loading.shipping import function
from tao_airflow.operators.steps.execution import Execution
from tao_airflow.reporting.status import checkpoint_of, job_status, summarise
from tao_airflow.state.attempt import Attempt
from tao_airflow.training.goodput import describe_goodput


async def hand_on(run: Execution, attempt: Attempt, advice: str = "") -> str:
    """Fails the task, with `advice`, unless the job is complete. Returns the id of the job that made the results."""
    record, points = await run.ctx.store.record(attempt.id), await run.ctx.store.progress(attempt.id)
    run.ended = attempt
    status = summarise(record, attempt, points, run.ctx.now())
    products = {key: status[key] for key in ("results_dir", "metrics", "checkpoint", "gpu_hours")}
    await run.push(**products, goodput=status["goodput"], status=status)
    times = ", ".join(f"{seconds:g} s {name}" for name, seconds in status["seconds"].items())
    run.log(f"Job {attempt.id} is {status['state']}: {times}; {status['gpu_hours']:.3g} GPU-hours over all attempts.")
    if status["goodput"] is not None:
        run.log(f"Goodput: {describe_goodput(status['goodput_seconds'])}.")
    for warning in status["warnings"]:
        run.task.log.warning("%s", warning)
    if attempt.outcome and attempt.outcome.state == "COMPLETE" and attempt.outcome.suggestion:
        run.task.log.warning("%s %s", attempt.outcome.message, attempt.outcome.suggestion)
    if note := checkpoint_of(attempt, points).note:
        run.log(note)
    if not attempt.outcome or attempt.outcome.state != "COMPLETE":
        raise Refused(f"Job {attempt.id}: {attempt.outcome}{advice}")
    if attempt.cached_from:
        run.log(attempt.outcome.message)
    maker = attempt.cached_from or attempt.id  # Files may be named after it, and a model's version is its.
    run.describe_asset_events({"job_id": maker, **products} | ({"cached": True} if attempt.cached_from else {}))
    return maker


async def returned_by(run: Execution, job_id: str) -> Any:
    """What the function of a complete job returned. If the log's end was lost, it is read from the results."""
    text = await run.ctx.store.read_json(returned_file(job_id))
    with tempfile.TemporaryDirectory() as folder:
        if text is None:
            copy = await fetch_results(run.ctx, job_id, f"{function.FOLDER}/returned.json", folder, run.log)
            text = await asyncio.to_thread(copy.read_text)
    return json.loads(text)


def callbacks_of(task: BaseOperator) -> list[Callable[[Any], object]]:
    given = getattr(task, "on_attempt_lost_callback", None) or []
    return list(given) if isinstance(given, list | tuple) else [given]


async def tell_lost_attempts(run: Execution, latest: Attempt) -> None:
    """Once for each, unless the worker dies in between. A callback that fails is logged, as Airflow's own are."""
    ctx, task = run.ctx, run.task
    callbacks, who, lost = callbacks_of(task), f"{task.dag_id}.{task.task_id}", [latest]
    while callbacks and (job_id := lost[-1].retry_of):
        if not (earlier := await ctx.store.find_attempt(job_id)) or who in earlier.loss_told_by:
            break
        lost.append(earlier)
    for attempt in reversed(lost[1:]):
        status = await ctx.store.query(job_status, attempt.id, ctx.now())
        told: dict[str, Any] = {**run.context, "attempt": status, "next_job_id": attempt.retried_by}
        for callback in callbacks:
            try:
                await asyncio.to_thread(callback, dict(told))
            except Exception:
                task.log.exception("on_attempt_lost_callback failed for %s. The job goes on.", attempt.id)
        await ctx.store.update_attempt(attempt.id, Attempt.mark_loss_told, who)
