"""What a run of the janitor is asked for, and what it reports."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from tao_airflow.errors import InvalidInput, TaoError


@dataclass(frozen=True)
class GcOptions:
    dry_run: bool = False
    unsubmitted_after: float = 86400.0  # Seconds for which a record may stay open without a Job.
    watch_for: float = 5.0  # Seconds for which it looks after unwatched jobs, before it hands them on.
    older_than: float | None = None  # Seconds since their end, after which jobs are deleted. Else [tao] keep_for.
    results: bool = False  # Those jobs' results go with them.

    def __post_init__(self) -> None:
        if self.results and self.older_than is None:
            raise InvalidInput("Results are deleted only with an age, as in `gc --older-than 90d --results`.")


@dataclass(frozen=True)
class GcAction:
    subject: str
    action: str
    why: str
    failed: bool = False
    bytes: int | None = None  # What a deletion frees, where that is known.

    def __str__(self) -> str:
        size = "" if self.bytes is None else f" {self.bytes:,} bytes"
        return f"{self.subject}: {self.action}{size} ({self.why})"


async def guarded(subject: str, work: Callable[[], Awaitable[list[GcAction] | None]]) -> list[GcAction]:
    """Whatever is wrong with one job or cluster, the others are cared for."""
    try:
        return await work() or []
    except Exception as error:
        return [GcAction(subject, "skip", str(error) if isinstance(error, TaoError) else repr(error), failed=True)]
