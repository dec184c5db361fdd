"""The capacity gate as a task."""

from typing import TYPE_CHECKING, Any

from tao_airflow.compat.operators import is_being_unmapped
from tao_airflow.errors import InvalidInput
from tao_airflow.operators.base import JobSpecOperator
from tao_airflow.operators.setup import TaoOpenRecordOperator
from tao_airflow.sensors.base import TaoSensor
from tao_airflow.state.reasons import Reason

if TYPE_CHECKING:
    from tao_airflow.operators.steps.steps import Steps


class TaoCapacitySensor(JobSpecOperator, TaoSensor):
    """Waits, holding no GPU, until the job can start, and returns the verdict. Fails at once if it never can.

    :param job_id: A job whose record is open. It waits for its turn in the queue. Templated.
    :param job: Or a job that has no record, and so no place in the queue. It waits until there is room. Templated.
    """

    template_fields = (*JobSpecOperator.template_fields, "job_id")  # type: ignore[assignment]
    cancel_on_kill = True
    _success_stops = False
    _job_is_optional = True

    def __init__(self, *, job: Any = None, job_id: Any = None, **kwargs: Any) -> None:
        super().__init__(job=job, **kwargs)
        self.job_id = job_id
        if (job is None) == (job_id is None) and not is_being_unmapped(self):
            raise InvalidInput(f"Task {self.task_id} takes either `job_id` or `job`.")

    async def _run(self, steps: "Steps") -> str:
        if steps.resumed and (left_over := await steps.job.find_own()):  # A trigger of 0.1 had a record of its own.
            await steps.job.cancel(await steps.job.attach(left_over), Reason.DONE)
            verdict = "unknown"
        elif self.job is None:
            verdict = await steps.job.pass_gate(await steps.job.attach(self.job_id))
        else:
            verdict = await self._wait_without_record(steps)
        await steps.push(waited_seconds=round(steps.ctx.now() - steps.began, 1))
        return verdict

    async def _wait_without_record(self, steps: "Steps") -> str:
        """Smaller jobs would overtake it here for ever, so it does not wait where it is about to get a place."""
        gets_place = any(isinstance(task, TaoOpenRecordOperator) for task in self.downstream_list)
        step = steps.checks.look_for_room if gets_place and not self._time_limit() else steps.checks.wait_for_room
        capacity = await step(await self._plan(steps))
        steps.log(f"Capacity: {capacity}{' It waits for its turn in a later step.' * (capacity.verdict == 'later')}")
        return "unknown" if capacity.verdict == "later" else capacity.verdict
