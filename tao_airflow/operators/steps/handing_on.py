"""What a task logs, pushes and returns once its job has ended."""

import asyncio
import json
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractContextManager, asynccontextmanager, suppress
from dataclasses import asdict
from functools import partial
from typing import Any

from airflow.sdk import Asset
from msgspec.structs import replace

from tao_airflow.engine import admitting, launching
from tao_airflow.engine.admitting import Passage
from tao_airflow.engine.diagnosis.assessment import queue_timeout
from tao_airflow.engine.helper_jobs.log_recovery import fill_gaps_again
from tao_airflow.engine.helper_jobs.path_probe import ProbeKeys
from tao_airflow.engine.inspection.copying import fetch_results
from tao_airflow.engine.logs.follower import returned_file
from tao_airflow.engine.opening import left_to_queue, open_attempt, record_refusal, refuse_never
from tao_airflow.engine.planning import Plan, plan_job
from tao_airflow.engine.preflight.checks import preflight, refuse_failures
from tao_airflow.engine.watching import refresh_job, stop_job, watch_attempt
from tao_airflow.errors import DamagedFile, Refused, TaoError, Unavailable
from tao_airflow.job.model import TaoJob
from tao_airflow.loading.shipping import function
from tao_airflow.operators.steps.callbacks import callbacks_of, tell_lost_attempts
from tao_airflow.operators.steps.execution import Execution
from tao_airflow.operators.steps.saved_state import load_state, save_state
from tao_airflow.pod.manifests import lint_manifest
from tao_airflow.pod.templates import as_yaml
from tao_airflow.reporting.mlflow import registry
from tao_airflow.reporting.mlflow.runs import track_briefly
from tao_airflow.reporting.status import checkpoint_of, summarise
from tao_airflow.scheduling.capacity import verdicts
from tao_airflow.scheduling.capacity.feed import capacity_feed
from tao_airflow.scheduling.capacity.fit import CapacityVerdict
from tao_airflow.state.attempt import Attempt, Phase, TaskRef
from tao_airflow.state.ids import check_id, is_id, is_sweep_id
from tao_airflow.state.outcome import Outcome, canceled
from tao_airflow.state.reasons import Reason
from tao_airflow.state.sweep import Sweep
from tao_airflow.supervisor.janitor import GcAction, Janitor
from tao_airflow.supervisor.outages import through_outages
from tao_airflow.supervisor.supervising import stop_job_or_sweep
from tao_airflow.training.goodput import describe_goodput
from tao_airflow.triggers.task_state import ENDED, state_of, task_ref
from tao_airflow.triggers.wait_for import WaitFor


async def hand_on(run: Execution, attempt: Attempt, advice: str = "") -> str:
    """Fails the task, with `advice`, unless the job is complete."""
    record, points = await run.ctx.store.record(attempt.id), await run.ctx.store.progress(attempt.id)
    status = summarise(record, attempt, points, run.ctx.now())
    products = {key: status[key] for key in ("results_dir", "metrics", "checkpoint", "gpu_hours")}
    await run.push(**products, goodput=status["goodput"], status=status)
    times = ", ".join(f"{seconds:g} s {name}" for name, seconds in status["seconds"].items())
    run.log(
        f"Job {attempt.id} is {status['state']}: {times}; {status['gpu_hours']:.3g} GPU-hours over all attempts."
    )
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
    describe_asset_events(run, {"job_id": attempt.id, **products})
    return attempt.id


def describe_asset_events(run: Execution, extra: dict[str, Any]) -> None:
    for outlet in run.task.outlets:
        if isinstance(outlet, Asset):
            run.context["outlet_events"][outlet].extra = dict(extra)


async def returned_by(run: Execution, job_id: str) -> Any:
    """What the function of a complete job returned. If the log's end was lost, it is read from the results."""
    text = await run.ctx.store.read_json(returned_file(job_id))
    with tempfile.TemporaryDirectory() as folder:
        if text is None:
            copy = await fetch_results(run.ctx, job_id, f"{function.FOLDER}/returned.json", folder, run.log)
            text = await asyncio.to_thread(copy.read_text)
    return json.loads(text)

