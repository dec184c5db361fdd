"""What each team has a right to, and what it has used and holds. It is kept in the queue's file, for all processes."""

import math
from collections.abc import Mapping
from datetime import UTC, date, datetime
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from tao_airflow.state.usage import DAY_SECONDS

HOUR = 3600
_HALF_LIFE = 7 * DAY_SECONDS
HoursByDay = Mapping[str, float]  # GPU-hours by UTC date.


def weight_at_age(seconds: float) -> float:
    return math.pow(0.5, seconds / _HALF_LIFE)


def month_start(now: float) -> float:
    return datetime.fromtimestamp(now, UTC).replace(day=1, hour=0, minute=0, second=0, microsecond=0).timestamp()


class Account(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A team's terms, and the GPU-hours of its ended attempts. It changes with those, and else once a day."""

    share: float = 1.0
    guaranteed_gpus: int = 0
    max_gpus: int | None = None
    gpu_hours_per_month: float | None = None
    day: float = 0.0  # The start of the day on which the hours were added up.
    recent_hours: float = 0.0  # Each weighted by its age at that time.
    month_hours: float = 0.0

    def with_use(self, hours: HoursByDay, now: float) -> Self:
        today, first = now // DAY_SECONDS * DAY_SECONDS, month_start(now)
        by_start = {
            (date.fromisoformat(day) - date(1970, 1, 1)).days * DAY_SECONDS: spent for day, spent in hours.items()
        }
        recent = sum(spent * weight_at_age(today - start - DAY_SECONDS / 2) for start, spent in by_start.items())
        month = sum(spent for start, spent in by_start.items() if start >= first)
        return replace(self, day=today, recent_hours=recent, month_hours=month)


class Holding(Struct, kw_only=True, omit_defaults=True):
    """The GPUs of a submitted attempt, until its hours are in its team's account."""

    team: str
    gpus: int
    since: float
    yields_to: str = ""  # The job for whose team's guarantee it is being stopped.

    def recent_hours(self, now: float) -> float:
        return self.gpus * _HALF_LIFE / math.log(2) * (1 - weight_at_age(max(now - self.since, 0))) / HOUR

    def month_hours(self, now: float) -> float:
        return self.gpus * max(now - max(self.since, month_start(now)), 0) / HOUR


class Budget(Struct, frozen=True):
    team: str
    month: str
    used: float
    limit: float

    @property
    def is_low(self) -> bool:
        return self.used >= 0.8 * self.limit

    @property
    def is_spent(self) -> bool:
        return self.used >= self.limit

    def __str__(self) -> str:
        used = f"{self.used:,.0f}" if self.used >= 100 else f"{self.used:.3g}"
        return f"Team {self.team} has used {used} of its {self.limit:,.10g} GPU-hours for {self.month}."
