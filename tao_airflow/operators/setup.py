"""The steps up to the submit, a task each."""

from typing import TYPE_CHECKING, Any

from tao_airflow.configuration import default_deferrable
from tao_airflow.operators.base import JobIdOperator, JobSpecOperator

if TYPE_CHECKING:
    from tao_airflow.engine.planning import Plan
    from tao_airflow.operators.steps.steps import Steps


class TaoPreflightOperator(JobSpecOperator):
    """Checks the cluster, the permissions and all that `job` names, and fails with one report of every finding."""

    async def _run(self, steps: "Steps") -> None:
        await steps.preflight(await self._plan(steps))


class TaoOpenRecordOperator(JobSpecOperator):
    """Refuses a job that can never fit, opens its record, and returns its id. Clearing it opens a new one."""

    # Set by the task group.
    _owner_task_id: str | None = None
    _gate_task_id: str | None = None

    async def _run(self, steps: "Steps") -> str:
        if job_id := await steps.find_previous_job():
            return job_id
        planned = await self._plan(steps)
        for task in self.upstream_list:
            is_gate = isinstance(task, JobSpecOperator) and task._opens_records
            if is_gate and (job_id := await steps.take_over_record(planned, task.task_id)):
                return job_id
        waited = await steps.pull(self._gate_task_id, "waited_seconds") if self._gate_task_id else 0
        return await self._open(steps, planned, steps.ctx.now() - (waited or 0))

    async def _open(self, steps: "Steps", plan: "Plan", requested_at: float) -> str:
        checked = any(isinstance(task, TaoPreflightOperator) for task in steps.task.get_flat_relatives(upstream=True))
        return await steps.open_record(plan, self._owner_task_id, requested_at, after_preflight=checked)


class TaoCreateSecretOperator(JobIdOperator):
    """Puts the credentials that the job needs, if any, into its own Secret."""

    async def _run(self, steps: "Steps") -> str:
        attempt = await steps.attach(self.job_id)
        return await steps.raise_if_ended_early(await steps.create_secret(attempt.id))


class _Prepares(JobIdOperator):
    _success_stops = False

    def __init__(self, *, deferrable: bool | None = None, cancel_on_kill: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.deferrable = default_deferrable() if deferrable is None else deferrable
        self.cancel_on_kill = cancel_on_kill


class TaoNcclProbeOperator(_Prepares):
    """Runs a two-node all-reduce in the job's image, and passes the settings that work on to the job."""

    async def _run(self, steps: "Steps") -> str:
        attempt = await steps.attach(self.job_id)
        return await steps.raise_if_ended_early(await steps.run_prerequisites(attempt.id))


class TaoSubmitJobOperator(_Prepares):
    """Creates the Job, once. It first does what the steps before it have not: staging, gate, probe and Secret."""

    async def _run(self, steps: "Steps") -> str:
        attempt = await steps.submit((await steps.attach(self.job_id)).id)
        await steps.stop_if_task_stopped()
        return await steps.raise_if_ended_early(attempt)
