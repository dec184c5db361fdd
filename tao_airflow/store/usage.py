"""Reads what has been used, and enters in the ledger what it lacks, such as the jobs that older releases ended."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from tao_airflow.errors import DamagedFile, NewerFormat, StoreUnavailable, TaoError
from tao_airflow.state.attempt import Attempt, Phase, Role
from tao_airflow.state.lease import Holders
from tao_airflow.state.updates import LogFn
from tao_airflow.state.usage import Use, day_of
from tao_airflow.store.async_store import AsyncStore
from tao_airflow.store.progress import read_progress
from tao_airflow.store.store import Store, is_outage
from tao_airflow.training.usage import gpu_spans, known_until, rates_of, use_of

Prices = Mapping[str, float]
_JOBS_PER_WRITE, _READERS = 5000, 4


class _Found(NamedTuple):
    ended: dict[str, list[Use]]  # Of each job that will not change again.
    live: list[Use]


def job_behind(store: Store, attempt: Attempt) -> Attempt:
    """Whose account a helper's GPUs go on."""
    with suppress(DamagedFile):
        if attempt.role != Role.JOB:
            return store.find_attempt(attempt.first_id) or attempt
    return attempt


def past_uses(store: Store, attempt: Attempt, prices: Prices) -> list[Use]:
    """Of a finalized attempt and its helpers. It asks no cluster."""
    ended = [attempt]
    for helper_id in attempt.helpers:
        with suppress(DamagedFile):
            ended += [each for each in [store.find_attempt(helper_id)] if each and each.finalized]
    job = job_behind(store, attempt)
    uses = (use_of(replace(each, rates=rates_of(each, {}, prices)), job, each.requested_at) for each in ended)
    return list(filter(None, uses))


async def catch_up(store: AsyncStore, prices: Prices, now: float, log: LogFn) -> list[Use]:
    """Returns what it has not entered: the live attempts, and the rest too if the store may only be read."""
    ledger, holders = store.blocking.ledger, await store.lease_holders(now)
    checked, ids, active = await store.call(ledger.checked_ids), set(await store.ids()), await store.active_ids()
    due, left = sorted((ids - checked).union(active)), list[Use]()
    saved, checked = checked, checked & ids
    may_write = True
    for start in range(0, len(due) or 1, _JOBS_PER_WRITE):
        batch = due[start : start + _JOBS_PER_WRITE]
        shares = filter(None, (batch[reader::_READERS] for reader in range(_READERS)))
        found = await asyncio.gather(*(store.query(_read, each, prices, now, holders, log) for each in shares))
        ended = {job_id: uses for each in found for job_id, uses in each.ended.items()}
        new = [use for uses in ended.values() for use in uses]
        left += [use for each in found for use in each.live]
        try:
            if may_write:
                await store.add_uses(new, now)
                if (checked := checked | (ended.keys() & ids)) != saved:
                    await store.call(ledger.set_checked_ids, saved := checked)
        except (StoreUnavailable, NewerFormat) as error:
            log(f"Warning: the ledger of use could not be brought up to date. {error}")
            may_write = False
        left += () if may_write else new
    return left


async def read_uses(store: AsyncStore, prices: Prices, since: float, now: float, log: LogFn) -> list[Use]:
    """Each attempt that held GPUs after `since` once, and some that did not. Live ones count up to `now`."""
    # The attempts first: one that ends meanwhile is then found twice, and not never.
    others = await catch_up(store, prices, now, log)
    entered, has_set_aside = await _entered(store, since, log)
    if has_set_aside:
        others = await catch_up(store, prices, now, log)
        entered, _ = await _entered(store, since, log)
    ids = {use.id for use in others}
    ends = {use.id: use.ended_at for use in entered if use.id in ids}
    return entered + [use for use in others if ends.get(use.id, 0) < use.spans[0].start]


async def _entered(store: AsyncStore, since: float, log: LogFn) -> tuple[list[Use], bool]:
    ledger, first, set_aside = store.blocking.ledger, day_of(since), []

    def read(day: str) -> list[Use]:
        try:
            return ledger.uses(day)
        except DamagedFile as error:
            log(f"Warning: {error} Deleted jobs whose lines in it cannot be read are missing from the figures.")
            with suppress(StoreUnavailable):
                ledger.set_aside_if_damaged(day)
                set_aside.append(day)
            return []

    days = await asyncio.gather(*(store.call(read, day) for day in await store.call(ledger.days) if day >= first))
    return [use for uses in days for use in uses], bool(set_aside)


def _read(store: Store, ids: list[str], prices: Prices, now: float, holders: Holders, log: LogFn) -> _Found:
    found = _Found({}, [])
    for job_id in ids:
        try:
            if not (attempt := store.find_attempt(job_id)):  # Another tool's, whose GPUs are not known.
                found.ended[job_id] = []
            elif attempt.phase == Phase.CLEANED_UP:
                found.ended[job_id] = past_uses(store, attempt, prices) if attempt.role == Role.JOB else []
            elif gpu_spans(attempt, now):
                until = _known_until(store, attempt, holders, now)
                found.live.extend(filter(None, [use_of(attempt, job_behind(store, attempt), until)]))
        except TaoError as error:
            if is_outage(error):
                raise
            log(f"Warning: {job_id} may be left out. {error}")
    return found


def _known_until(store: Store, attempt: Attempt, holders: Holders, now: float) -> float:
    """As in the job's status. Its history is large, and tells something only of a job that nobody watches."""
    if attempt.role != Role.JOB:
        return now
    history = [] if attempt.first_id in holders else read_progress(store, attempt.id)
    return known_until(store.record(attempt.id), attempt, history, holders, now)
