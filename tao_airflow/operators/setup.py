"""The steps up to the submit, a task each."""

import time
from typing import TYPE_CHECKING, Any

from tao_airflow.operators.base import TakesId, TakesJob

if TYPE_CHECKING:
    from tao_airflow.operators.execution import Execution


class TaoPreflightOperator(TakesJob):
    """Checks the cluster, the permissions and all that `job` names, and fails with one report of every finding."""

    async def _run(self, execution: "Execution") -> None:
        from tao_airflow.operators import steps

        await steps.check(execution, await steps.plan_of(execution, self))


class TaoOpenRecordOperator(TakesJob):
    """Refuses a job that can never fit, opens its record, and returns its id. Clearing it opens a new one."""

    # Set by the task group.
    _owner_task_id: str | None = None
    _gate_task_id: str | None = None

    async def _run(self, execution: "Execution") -> str:
        from tao_airflow.operators import steps

        if job_id := await steps.recall(execution):
            return job_id
        waited = await execution.pull(self._gate_task_id, "waited_seconds") if self._gate_task_id else 0
        planned = await steps.plan_of(execution, self)
        return await steps.open_record(execution, planned, self._owner_task_id, time.time() - (waited or 0))


class TaoCreateSecretOperator(TakesId):
    """Puts the credentials that the job needs, if any, into its own Secret."""

    async def _run(self, execution: "Execution") -> str:
        from tao_airflow.operators import steps

        run = await steps.latest_of(execution, self)
        return await steps.not_stopped(execution, await steps.create_secret(execution, run.id))


class _Prepares(TakesId):
    _success_stops = False

    def __init__(self, *, deferrable: bool = True, cancel_on_kill: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.deferrable = deferrable
        self.cancel_on_kill = cancel_on_kill


class TaoNcclProbeOperator(_Prepares):
    """Runs a two-node all-reduce in the job's image, and passes the settings that work on to the job."""

    async def _run(self, execution: "Execution") -> str:
        from tao_airflow.operators import steps

        run = await steps.latest_of(execution, self)
        return await steps.not_stopped(execution, await steps.prepare(execution, run.id))


class TaoSubmitJobOperator(_Prepares):
    """Creates the Job, once. It first does what the steps before it have not: Secret, staging and probe."""

    async def _run(self, execution: "Execution") -> str:
        from tao_airflow.operators import steps

        run = await steps.submit(execution, (await steps.latest_of(execution, self)).id)
        await execution.heed_stop()
        return await steps.not_stopped(execution, run)
