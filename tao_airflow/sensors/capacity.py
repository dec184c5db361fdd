"""The capacity gate as a task."""

import time
from typing import TYPE_CHECKING

from tao_airflow.operators.base import TakesJob
from tao_airflow.sensors.base import TaoSensor

if TYPE_CHECKING:
    from tao_airflow.operators.execution import Execution


class TaoCapacitySensor(TakesJob, TaoSensor):
    """Waits, holding no GPU, until `job` fits, and returns the verdict. Fails at once if it never can."""

    async def _run(self, execution: "Execution") -> str:
        from tao_airflow.operators import steps

        verdict = await steps.pass_gate(execution, await steps.plan_of(execution, self))
        await execution.push(waited_seconds=round(time.time() - execution.began, 1))
        return verdict
