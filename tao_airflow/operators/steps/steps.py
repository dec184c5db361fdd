"""The steps as tasks take them. The single operators each run one, and TaoJobOperator runs them all."""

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
from tao_airflow.supervisor.janitor import Janitor
from tao_airflow.supervisor.outages import through_outages
from tao_airflow.supervisor.supervising import stop_job_or_sweep
from tao_airflow.training.goodput import describe_goodput
from tao_airflow.triggers.task_state import ENDED, state_of, task_ref
from tao_airflow.triggers.wait_for import WaitFor

from functools import cached_property
from tao_airflow.operators.steps.checks import CheckSteps
from tao_airflow.operators.steps.job import JobSteps
from tao_airflow.operators.steps.sweep import SweepSteps
from tao_airflow.supervisor.gc_actions import GcAction
from tao_airflow.supervisor.gc_actions import GcOptions
from tao_airflow.state.lease import Host
import dataclasses


class Steps(Execution):
    """`tao_airflow.testing` replaces those that need a cluster or MLflow."""

    @cached_property
    def checks(self) -> CheckSteps:
        return CheckSteps(self)

    @cached_property
    def job(self) -> JobSteps:
        return JobSteps(self, self.checks)

    @cached_property
    def sweep(self) -> SweepSteps:
        return SweepSteps(self, self.checks)

    async def promote(self, job_id: str, conn_id: str, **wishes: Any) -> dict[str, Any]:
        model = await registry.candidate_of(self.ctx, job_id, conn_id, **wishes)
        return await registry.promote(self.ctx, conn_id, model, self.log)

    async def collect_garbage(self, options: GcOptions) -> list[GcAction]:
        async def task_end(task: TaskRef) -> str | None:
            state = await state_of(task) if task.airflow == self.ref.airflow else None
            return state if state in ENDED else None

        return await Janitor(dataclasses.replace(self.ctx, host=Host.JANITOR), options, self.log, task_end).collect()
