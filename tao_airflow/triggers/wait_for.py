"""What a task waits for. The triggerer imports this on its event loop, so it imports nothing."""

from dataclasses import dataclass
from typing import Any, Literal

# Deferred tasks hold this in Airflow's database, with the fields of WaitFor, so neither may be renamed.
TRIGGER_CLASSPATH = "tao_airflow.triggers.trigger.TaoTrigger"


@dataclass(frozen=True)
class WaitFor:
    """It is stored in clear, so it holds ids and shapes only."""

    what: Literal["capacity", "gate", "preparation", "end", "sweep"]
    job_id: str = ""  # Or a sweep's. A wait for capacity has no record, and no place in line.
    cluster: list[str] | None = None
    demand: dict[str, Any] | None = None
    deadline: float | None = None
    owns_job: bool = False
    success_stops: bool = True  # False for a step whose success means that the job goes on.
    each_attempt: bool = False  # The task is to resume after each retry, and not only at the job's end.
    receipt: str = ""  # A token that the trigger saves to acknowledge its start.

    @property
    def receipt_file(self) -> str:
        return f"runs/{self.job_id}/trigger"
