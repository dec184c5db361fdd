"""Watching a job as a task."""

from typing import TYPE_CHECKING, Any

from tao_airflow.operators.base import JobIdOperator
from tao_airflow.sensors.base import TaoSensor

if TYPE_CHECKING:
    from tao_airflow.tasks.steps import Steps


class TaoJobSensor(JobIdOperator, TaoSensor):
    """Watches a job to its end, with its output live in the task log, and returns the last attempt's id.

    :param job_id: The job-record id. Templated.
    :param deferrable: Wait in the triggerer, and hold no worker slot.
    :param cancel_on_kill: Stop the job when this task is stopped, cleared or timed out.
    """

    def __init__(self, *, cancel_on_kill: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.cancel_on_kill = cancel_on_kill
        self._resolve_absent_results_to_none()

    async def _run(self, steps: "Steps") -> str:
        attempt = await steps.attach(self.job_id)
        if self.cancel_on_kill:
            await steps.own(attempt)
        return await steps.run_with_retries(attempt.id)
