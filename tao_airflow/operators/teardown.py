"""The steps after a job, a task each. None of them changes the outcome of a job that has ended."""

from typing import TYPE_CHECKING

from tao_airflow.operators.base import JobIdOperator
from tao_airflow.state.reasons import Reason

if TYPE_CHECKING:
    from tao_airflow.operators.steps.steps import Steps


class TaoArchiveLogsOperator(JobIdOperator):
    """Fills in the output that nobody saw, from the pods' own copies, once the job has ended."""

    async def _run(self, steps: "Steps") -> str:
        return await steps.job.archive(await steps.job.attach(self.job_id))


class TaoCancelJobOperator(JobIdOperator):
    """Stops the job, saves its logs, and waits until its pods are gone."""

    _reason = Reason.CANCELED

    async def _run(self, steps: "Steps") -> str:
        return await steps.job.cancel(await steps.job.attach(self.job_id), self._reason)


class TaoCleanupOperator(TaoCancelJobOperator):
    """The teardown: leaves nothing of the job in the cluster but a finished Job with its TTL. It stops a live job."""

    _reason = Reason.TASK_STOPPED
