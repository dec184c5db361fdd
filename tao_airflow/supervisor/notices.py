"""The notices of `[tao] notify`. They go out beside the care of jobs, which never waits for them."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

from msgspec.structs import replace

from tao_airflow.concurrency import meanwhile
from tao_airflow.context import Context
from tao_airflow.loading.teams import load_teams
from tao_airflow.reporting.notices.contents import budget_notices, end_notice, live_notices
from tao_airflow.reporting.notices.sending import deliver, describe, save
from tao_airflow.scheduling.admission.accounts import budget_of
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.ids import is_sweep_id
from tao_airflow.state.notice import NOTICE_SECONDS, Letter, Notice
from tao_airflow.state.queue import GateQueue
from tao_airflow.state.sweep import Sweep
from tao_airflow.state.updates import LogFn

_EVERY_SECONDS = 120.0
Saving = Callable[[], Awaitable[list[Letter]]]


def notify(ctx: Context, notice: Notice, log: LogFn) -> None:
    _send_later(ctx, partial(save, ctx, ctx.settings.notify, [notice]), log)


def notify_of_end(ctx: Context, either_id: str, log: LogFn) -> None:
    """For an attempt or a sweep. Nothing is sent if it has not ended, or ended well."""
    _send_later(ctx, partial(save_end, ctx, either_id), log)


def notify_of_budget(ctx: Context, team: str, log: LogFn) -> None:
    _send_later(ctx, partial(save_budgets, ctx, team), log)


def notifying_meanwhile(ctx: Context, job_id: str, log: LogFn) -> AbstractContextManager[object]:
    """Of a long wait and of idle GPUs. Each is tried once."""
    tried: set[str] = set()

    async def save_news() -> list[Letter]:
        attempt = await ctx.store.attempt(job_id)
        news = [each for each in notices_of(ctx, attempt) if each.key not in tried]
        if news and attempt.is_at_gate:  # The queue can be large, and is read only for a notice that is due.
            news = notices_of(ctx, attempt, await ctx.store.queue(ctx.now()))
        letters = await save(ctx, ctx.settings.notify, news)
        tried.update(each.key for each in news)
        return letters

    async def keep_looking() -> None:
        while True:
            await asyncio.sleep(min(_EVERY_SECONDS, max(ctx.settings.notify_after_waiting, 1)))
            await _send(ctx, save_news, log)

    return meanwhile(keep_looking()) if ctx.settings.notify else nullcontext()


def notices_of(ctx: Context, attempt: Attempt, queue: GateQueue | None = None) -> list[Notice]:
    notices = live_notices(attempt, ctx.now(), ctx.settings.notify_after_waiting, queue)
    return [replace(each, may_pass=True) for each in notices]


async def save_end(ctx: Context, either_id: str) -> list[Letter]:
    store, letters = ctx.store, []
    subject: Attempt | Sweep | None
    if is_sweep_id(either_id):
        is_kept = await store.call(store.blocking.has_sweep, either_id)
        subject = await store.sweep(either_id) if is_kept else None
    else:
        subject = await store.find_attempt(either_id)
    if subject and not subject.ended_at:
        return []
    if subject and ctx.now() - (subject.ended_at or 0) < NOTICE_SECONDS and (notice := end_notice(subject)):
        letters = await save(ctx, ctx.settings.notify, [notice])
    await store.call(store.blocking.notices.mark_noticed, either_id)
    return letters


async def save_budgets(ctx: Context, only_team: str | None = None) -> list[Letter]:
    teams = (await asyncio.to_thread(load_teams, ctx.settings.teams)).teams
    names = [name for name, team in teams.items() if team.gpu_hours_per_month and only_team in (None, name)]
    budgets = [await budget_of(ctx, name) for name in names]
    return await save(ctx, ctx.settings.notify, [notice for each in budgets for notice in budget_notices(each)])


def _send_later(ctx: Context, saving: Saving, log: LogFn) -> None:
    if ctx.settings.notify:
        ctx.start_errand(_send(ctx, saving, log))


async def _send(ctx: Context, saving: Saving, log: LogFn) -> None:
    try:
        for letter in await saving():
            await deliver(ctx, letter)
    except Exception as error:
        log(f"Warning: a notice is left to the janitor, or to `tao-airflow gc`. {describe(error)}")
