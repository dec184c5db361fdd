"""Watching a job as a task."""

from typing import TYPE_CHECKING, Any

from tao_airflow.operators.base import Callbacks, JobIdOperator
from tao_airflow.sensors.base import TaoSensor

if TYPE_CHECKING:
    from tao_airflow.operators.steps.steps import Steps


class TaoJobSensor(JobIdOperator, TaoSensor):
    """Watches a job to its end, with its output live in the task log, and returns the last attempt's id.

    :param job_id: The job-record id. Templated.
    :param deferrable: Wait in the triggerer, and hold no worker slot.
    :param cancel_on_kill: Stop the job when this task is stopped, cleared or timed out.
    :param on_attempt_lost_callback: Called with the context and its `attempt` when one fails and another follows.
    """

    def __init__(
        self, *, cancel_on_kill: bool = False, on_attempt_lost_callback: Callbacks = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.cancel_on_kill, self.on_attempt_lost_callback = cancel_on_kill, on_attempt_lost_callback
        self._resolve_absent_results_to_none()

    async def _run(self, steps: "Steps") -> str:
        attempt = await steps.job.attach(self.job_id)
        if self.cancel_on_kill:
            await steps.job.own(attempt)
        return await steps.job.watch(attempt.id)
