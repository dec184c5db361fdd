"""What a run of the janitor is asked for, and what it reports."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from tao_airflow.errors import TaoError


@dataclass(frozen=True)
class GcOptions:
    dry_run: bool = False
    unsubmitted_after: float = 86400.0  # Seconds for which a record may stay open without a Job.
    watch_for: float = 5.0  # Seconds for which it looks after unwatched jobs, before it hands them on.


@dataclass(frozen=True)
class GcAction:
    subject: str
    action: str
    why: str
    failed: bool = False

    def __str__(self) -> str:
        return f"{self.subject}: {self.action} ({self.why})"


async def guarded(subject: str, work: Callable[[], Awaitable[list[GcAction]]]) -> list[GcAction]:
    """Whatever is wrong with one job or cluster, the others are cared for."""
    try:
        return await work()
    except Exception as error:
        return [GcAction(subject, "skip", str(error) if isinstance(error, TaoError) else repr(error), failed=True)]
