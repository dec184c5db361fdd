"""The steps up to the submit, a task each."""

from typing import TYPE_CHECKING, Any

from tao_airflow.configuration import default_deferrable
from tao_airflow.operators.base import JobIdOperator, JobSpecOperator

if TYPE_CHECKING:
    from tao_airflow.operators.steps.steps import Steps


class TaoPreflightOperator(JobSpecOperator):
    """Checks the cluster, the permissions and all that `job` names, and fails with one report of every finding."""

    async def _run(self, steps: "Steps") -> None:
        await steps.checks.preflight(await self._plan(steps))


class TaoOpenRecordOperator(JobSpecOperator):
    """Refuses a job that can never fit, opens its record, and returns its id. Clearing it opens a new one."""

    _owner_task_id: str | None = None  # Set by the task group.

    async def _run(self, steps: "Steps") -> str:
        checked = any(isinstance(task, TaoPreflightOperator) for task in self.get_flat_relatives(upstream=True))
        return await steps.job.find_own() or await steps.job.open_record(
            await self._plan(steps), self._owner_task_id, after_preflight=checked
        )


class TaoCreateSecretOperator(JobIdOperator):
    """Puts the credentials that the job needs, if any, into its own Secret."""

    async def _run(self, steps: "Steps") -> str:
        attempt = await steps.job.attach(self.job_id)
        return await steps.job.raise_if_ended_early(await steps.job.create_secret(attempt.id))


class _Prepares(JobIdOperator):
    _success_stops = False

    def __init__(self, *, deferrable: bool | None = None, cancel_on_kill: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.deferrable = default_deferrable() if deferrable is None else deferrable
        self.cancel_on_kill = cancel_on_kill


class TaoNcclProbeOperator(_Prepares):
    """Runs a two-node all-reduce in the job's image, and passes the settings that work on to the job."""

    async def _run(self, steps: "Steps") -> str:
        attempt = await steps.job.attach(self.job_id)
        return await steps.job.raise_if_ended_early(await steps.job.run_prerequisites(attempt.id))


class TaoSubmitJobOperator(_Prepares):
    """Creates the Job, once. It first does what the steps before it have not: staging, gate, probe and Secret."""

    async def _run(self, steps: "Steps") -> str:
        attempt = await steps.job.attach(self.job_id)
        attempt = await steps.job.submit(await steps.job.run_prerequisites(attempt.id))
        await steps.stop_if_task_stopped()
        return await steps.job.raise_if_ended_early(attempt)
