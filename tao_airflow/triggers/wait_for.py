"""What a task waits for. The triggerer imports this on its event loop, so it imports nothing."""

from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class WaitFor:
    """Stored in Airflow's database in clear, so it holds ids and shapes only."""

    what: Literal["capacity", "preparation", "end"]
    job_id: str = ""
    cluster: list[str] | None = None
    demand: dict[str, Any] | None = None
    deadline: float | None = None
    owns_job: bool = False
    success_stops: bool = True  # False for a step whose success means that the job goes on.
    receipt: str = ""  # The trigger saves this once it will hear of a stop, and the worker stays until then.

    @property
    def receipt_note(self) -> str:
        return f"runs/{self.job_id}/trigger"
