"""The steps after a job, a task each. None of them changes the verdict of a job that has ended."""

from typing import TYPE_CHECKING

from tao_airflow.operators.base import TakesId

if TYPE_CHECKING:
    from tao_airflow.operators.execution import Execution


class TaoArchiveLogsOperator(TakesId):
    """Fills in the output that nobody saw, from the pods' own copies, and seals the archive of a job that has ended."""

    async def _run(self, execution: "Execution") -> str:
        from tao_airflow.operators import steps

        return (await steps.archive(execution, await steps.latest_of(execution, self))).id


class TaoCancelJobOperator(TakesId):
    """Stops the job, saves its logs, and waits until its pods are gone."""

    _reason = "Canceled"

    async def _run(self, execution: "Execution") -> str:
        from tao_airflow.operators import steps

        return await steps.cancel(execution, await steps.latest_of(execution, self), self._reason)


class TaoCleanupOperator(TaoCancelJobOperator):
    """The teardown: leaves nothing of the job in the cluster but a finished Job with its TTL. It stops a live job."""

    _reason = "TaskStopped"
