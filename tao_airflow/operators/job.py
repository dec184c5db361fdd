"""All steps in one task."""

from typing import TYPE_CHECKING, Any

from tao_airflow.configuration import default_deferrable
from tao_airflow.operators.base import Callbacks, JobSpecOperator

if TYPE_CHECKING:
    from tao_airflow.operators.steps.steps import Steps


class TaoJobOperator(JobSpecOperator):
    """Runs a job from preflight to clean-up, and returns its id.

    :param job: A TaoJob, a dict, a job file's path or an XCom. Templated.
    :param overrides: Job fields laid over `job`. Templated.
    :param kubernetes_conn_id: The cncf provider's Connection. Templated.
    :param deferrable: Wait in the triggerer, and hold no worker slot.
    :param cancel_on_kill: Stop the job when the task is stopped, cleared or timed out.
    :param on_attempt_lost_callback: Called with the context and its `attempt` when one fails and another follows.
    """

    def __init__(
        self,
        *,
        deferrable: bool | None = None,
        cancel_on_kill: bool = True,
        on_attempt_lost_callback: Callbacks = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.deferrable = default_deferrable() if deferrable is None else deferrable
        self.cancel_on_kill, self.on_attempt_lost_callback = cancel_on_kill, on_attempt_lost_callback
        self._resolve_absent_results_to_none()

    async def _run(self, steps: "Steps") -> str:
        if job_id := await steps.job.find_own():
            await steps.job.start(job_id)
            return await steps.job.watch(job_id)
        plan = await self._plan(steps)
        with steps.checks.sharing_view(plan):
            job_id = await steps.job.open_checked(plan)
            await steps.job.start(job_id)
        return await steps.job.watch(job_id)
