"""The capacity gate as a task."""

from typing import TYPE_CHECKING

from tao_airflow.compat.operators import mapped_group_id
from tao_airflow.operators.base import JobSpecOperator
from tao_airflow.operators.setup import TaoOpenRecordOperator
from tao_airflow.sensors.base import TaoSensor

if TYPE_CHECKING:
    from tao_airflow.operators.steps.steps import Steps


class TaoCapacitySensor(JobSpecOperator, TaoSensor):
    """Waits, holding no GPU, until it is the turn of `job`, and returns the verdict. Fails at once if it never fits.

    A place in the queue takes an id, so it opens the record on behalf of the TaoOpenRecordOperator that follows it.
    """

    cancel_on_kill = True
    _success_stops = False
    _opens_records = True

    async def _run(self, steps: "Steps") -> str:
        verdict = "now" if await steps.has_own_job() else await self._pass_gate(steps)
        await steps.push(waited_seconds=round(steps.ctx.now() - steps.began, 1))
        return verdict

    async def _pass_gate(self, steps: "Steps") -> str:
        record = self._record_task()
        if record and not await steps.will_run(record.task_id):
            record = None
        if record and (job_id := await steps.find_previous_job()):
            return await steps.pass_gate(job_id)
        plan = await self._plan(steps)
        if not record or plan.job.queue or plan.job.needs_staging:
            return await steps.wait_for_room(plan)
        with steps.sharing_view(plan):
            return await steps.pass_gate(await record._open(steps, plan, steps.began))

    def _record_task(self) -> TaoOpenRecordOperator | None:
        """The one that this gate is for."""
        records = [task for task in self.downstream_list if isinstance(task, TaoOpenRecordOperator)]
        if len(records) != 1 or not self.do_xcom_push:
            return None
        return records[0] if mapped_group_id(records[0]) == mapped_group_id(self) else None
