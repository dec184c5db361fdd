"""What an attempt has used, as the ledger keeps it. Times are seconds since the epoch, and days are UTC's."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import date, timedelta

from msgspec import Struct

DAY_SECONDS = 86400
TeamHours = dict[str, dict[str, float]]  # By team and then by day, as YYYY-MM-DD.


class Rate(Struct, frozen=True, omit_defaults=True):
    """Of one node's GPUs."""

    product: str | None = None
    price: float | None = None  # Of a GPU-hour.


class Span(Struct, frozen=True, array_like=True, gc=False):
    """A stretch of time in which GPUs of one kind were held."""

    start: float
    end: float
    gpus: int
    product: str | None = None
    price: float | None = None

    @property
    def gpu_seconds(self) -> float:
        return (self.end - self.start) * self.gpus

    def hours_by_day(self, since: float = 0, until: float = math.inf) -> Iterator[tuple[int, float]]:
        """Days count from the epoch."""
        start, end = max(self.start, since), min(self.end, until)
        for day in range(int(start // DAY_SECONDS), int(end // DAY_SECONDS) + 1):
            if (seconds := min(end, (day + 1) * DAY_SECONDS) - max(start, day * DAY_SECONDS)) > 0:
                yield day, seconds * self.gpus / 3600


class Use(Struct, frozen=True, array_like=True, gc=False):
    """A line of the ledger. A new field goes last, with a default."""

    id: str
    ended_at: float
    team: str
    owner: str | None
    dag_id: str | None
    airflow: str  # As in `TaskRef`.
    tags: dict[str, str]
    idle_gpu_hours: float | None
    spans: tuple[Span, ...]
    cluster: str | None = None  # The Connection's id.

    @property
    def key(self) -> tuple[str, float]:
        """The id of a deleted job can be given again."""
        return self.id, self.ended_at


def day_name(day: int) -> str:
    return (date(1970, 1, 1) + timedelta(days=day)).isoformat()


def day_of(at: float) -> str:
    return day_name(int(at // DAY_SECONDS))


def hours_of_teams(uses: Iterable[Use]) -> TeamHours:
    hours: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for use in uses:
        for span in use.spans:
            for day, held in span.hours_by_day():
                hours[use.team][day] += held
    return {team: {day_name(day): round(held, 6) for day, held in days.items()} for team, days in hours.items()}
