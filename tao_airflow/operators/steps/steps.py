"""The steps as tasks take them. The single operators each run one, and TaoJobOperator runs them all."""

import asyncio
import dataclasses
from typing import Any

from airflow.sdk import BaseOperator, Context

from tao_airflow.compat.task_runner import is_dag_run_live
from tao_airflow.engine.promotion.candidates import Candidate
from tao_airflow.operators.steps.checks import CheckSteps
from tao_airflow.operators.steps.execution import Execution, WaitPolicy
from tao_airflow.operators.steps.job import JobSteps
from tao_airflow.operators.steps.promotion import PromotionSteps
from tao_airflow.operators.steps.sweep import SweepSteps
from tao_airflow.state.lease import Host
from tao_airflow.state.task_ref import TaskRef
from tao_airflow.supervisor.gc_actions import GcAction, GcOptions
from tao_airflow.supervisor.janitor import Janitor
from tao_airflow.triggers.task_state import ENDED, state_of


class Steps(Execution):
    """`tao_airflow.testing` replaces those that need a cluster or MLflow."""

    def __init__(self, task: BaseOperator, policy: WaitPolicy, context: Context, began: float | None) -> None:
        super().__init__(task, policy, context, began)
        self.checks = CheckSteps(self)
        self.job, self.sweep = JobSteps(self, self.checks), SweepSteps(self, self.checks)

    async def promote(self, candidate: Candidate) -> dict[str, Any]:
        return await PromotionSteps(self, self.checks).promote(candidate)

    async def collect_garbage(self, options: GcOptions) -> list[GcAction]:
        async def task_end(task: TaskRef) -> str | None:
            state = await state_of(task) if task.airflow == self.ref.airflow else None
            return state if state in ENDED else None

        async def run_is_live(task: TaskRef) -> bool | None:
            return await asyncio.to_thread(is_dag_run_live, task) if task.airflow == self.ref.airflow else None

        ctx = dataclasses.replace(self.ctx, host=Host.JANITOR)
        return await Janitor(ctx, options, self.log, task_end, run_is_live).collect()
