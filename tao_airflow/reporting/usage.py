"""GPU-hours, idle GPU-hours and cost within a period, by team, owner, DAG, cluster or tag."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import UTC, date, datetime
from operator import attrgetter
from typing import Any, Self

from tao_airflow.errors import InvalidInput
from tao_airflow.state.updates import LogFn
from tao_airflow.state.usage import DAY_SECONDS, Use, day_name
from tao_airflow.store.async_store import AsyncStore
from tao_airflow.store.usage import Prices, read_uses
from tao_airflow.training.usage import price_of

FIGURES = ("gpu_hours", "idle_gpu_hours", "cost", "unpriced_gpu_hours")
Moment = str | date | None
_FIELDS = {"team": "team", "owner": "owner", "dag": "dag_id", "cluster": "cluster"}
_MOST_DAYS, _MOST_SERIES = 93, 5


@dataclass(frozen=True)
class UsageQuery:
    by: str
    group_of: Callable[[Use], str | None]
    since: float
    until: float  # The first moment that does not count, so that adjoining periods add up.

    @classmethod
    def parse(cls, by: str, since: Moment, until: Moment) -> Self:
        start, end = max(_seconds("since", since, 0), 0), _seconds("until", until, math.inf)
        if end <= start:
            raise InvalidInput(
                f"The period is empty: until ({until}) is not after since ({since or '1970-01-01'}). "
                "A date means the start of its day, so give the day after the last that is to count."
            )
        if by in _FIELDS:
            return cls(by, attrgetter(_FIELDS[by]), start, end)
        if by.startswith("tag:") and (key := by.removeprefix("tag:")):
            return cls(by, lambda use: use.tags.get(key), start, end)
        raise InvalidInput(f"Usage cannot be grouped by {by[:80]!r}. Give team, owner, dag, cluster or tag:KEY.")


def _seconds(name: str, given: Moment, otherwise: float) -> float:
    if not given:
        return otherwise
    try:
        moment = datetime.fromisoformat(str(given).strip())
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except ValueError:
        raise InvalidInput(
            f"{name} is {str(given)[:80]!r}, which is no date. Write it as 2026-03-01 or 2026-03-01T08:00."
        ) from None


@dataclass(slots=True)
class _Sum:
    hours: float = 0.0
    idle: float | None = None
    cost: float | None = None
    unpriced: float = 0.0


async def report_usage(
    store: AsyncStore, query: UsageQuery, prices: Prices, now: float, log: LogFn
) -> list[dict[str, Any]]:
    uses = await read_uses(store, prices, min(query.since, now), now, log)
    return await asyncio.to_thread(usage_rows, uses, query, prices)


def usage_rows(uses: Iterable[Use], query: UsageQuery, prices: Prices) -> list[dict[str, Any]]:
    """The largest first. `prices` are for the hours that were recorded without one."""
    sums: dict[str | None, _Sum] = defaultdict(_Sum)
    since, until = query.since, query.until
    for use in uses:
        within = 0.0
        for span in use.spans:
            if (hours := (min(span.end, until) - max(span.start, since)) * span.gpus / 3600) > 0:
                total, within = sums[query.group_of(use)], within + hours
                total.hours += hours
                if (price := price_of(span.product, prices) if span.price is None else span.price) is None:
                    total.unpriced += hours
                else:
                    total.cost = (total.cost or 0) + hours * price
        if within and use.idle_gpu_hours is not None:  # When they were idle is not kept.
            share = within * 3600 / sum(span.gpu_seconds for span in use.spans)
            total.idle = (total.idle or 0) + use.idle_gpu_hours * share
    ranked = sorted(sums.items(), key=lambda item: (-round(item[1].hours, 6), item[0] or ""))
    return [
        {query.by: group}
        | dict(zip(FIGURES, map(_rounded, (each.hours, each.idle, each.cost, each.unpriced)), strict=True))
        for group, each in ranked
    ]


def usage_chart(uses: Iterable[Use], query: UsageQuery, groups: list[str | None]) -> dict[str, Any]:
    """GPU-hours by day, or over a long time by month. The first of `groups` have a series each, the rest one."""
    named = groups if len(groups) <= _MOST_SERIES + 1 else groups[:_MOST_SERIES]
    places = {group: place for place, group in enumerate(named)}
    held: dict[tuple[int, int], float] = defaultdict(float)
    for use in uses:
        place = places.get(query.group_of(use), len(named))
        for span in use.spans:
            for day, hours in span.hours_by_day(query.since, query.until):
                held[day, place] += hours
    first, last = min(held, default=(0, 0))[0], max(held, default=(-1, 0))[0]
    if held and last - query.since // DAY_SECONDS < _MOST_DAYS:
        first = int(query.since // DAY_SECONDS)
    step = "day" if last - first < _MOST_DAYS else "month"
    label_of = {day: day_name(day)[: 10 if step == "day" else 7] for day in range(first, last + 1)}
    series = [dict.fromkeys(label_of.values(), 0.0) for _ in range(len(named) + (named != groups))]
    for (day, place), hours in held.items():
        series[place][label_of[day]] += hours
    values = [[round(hours, 6) for hours in each.values()] for each in series]
    return {"step": step, "x": sorted(set(label_of.values())), "groups": named, "series": values}


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 6)
