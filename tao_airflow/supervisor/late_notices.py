"""The janitor's work on notices: those that no watcher has lived to write, and those that could not be sent."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from tao_airflow.context import Context
from tao_airflow.errors import Refused
from tao_airflow.reporting.notices.sending import deliver, describe, save
from tao_airflow.state.notice import Letter
from tao_airflow.supervisor.gc_actions import GcAction
from tao_airflow.supervisor.notices import notices_of, save_budgets, save_end

_PAUSE_SECONDS = 1.0  # Slack takes one message a second.
_MAX_POSTS = 60  # In one run.


async def send_late_notices(ctx: Context, *, dry_run: bool) -> list[GcAction]:
    """A webhook that is down is no failure, and is asked only once."""
    if not ctx.settings.notify:
        return []
    store, notices = ctx.store, ctx.store.blocking.notices
    actions = [] if dry_run else await _save_missing(ctx)
    down: set[str] = set()
    posts = 0
    for letter in await store.call(notices.unsent):
        title = letter.notice.title
        if await store.call(notices.is_stale, letter, ctx.now()):
            if not dry_run:
                await store.call(notices.close, letter)
            actions.append(GcAction("notice", "delete", f"{title}. That could not be sent for a day."))
        elif letter.conn_id not in down and posts < _MAX_POSTS:
            await asyncio.sleep(_PAUSE_SECONDS if posts and not dry_run else 0)
            posts += 1
            try:
                if dry_run or await deliver(ctx, letter):
                    actions.append(GcAction("notice", "send", f"{title}."))
            except Exception as error:
                if not isinstance(error, Refused):  # A refusal may be of this notice alone.
                    down.add(letter.conn_id)
                actions.append(GcAction("notice", "skip", describe(error)))
    return actions


async def _save_missing(ctx: Context) -> list[GcAction]:
    async def save_live(job_id: str) -> list[Letter]:
        attempt = await ctx.store.find_attempt(job_id)
        return await save(ctx, ctx.settings.notify, notices_of(ctx, attempt, queue) if attempt else [])

    queue = await ctx.store.queue(ctx.now())
    ended = await ctx.store.call(ctx.store.blocking.notices.unnoticed_ids)
    work: list[Callable[[], Awaitable[list[Letter]]]] = [
        *(partial(save_end, ctx, either_id) for either_id in ended),
        *(partial(save_live, job_id) for job_id in await ctx.store.active_ids()),
        partial(save_budgets, ctx),
    ]
    results = await asyncio.gather(*(each() for each in work), return_exceptions=True)
    problems = sorted({describe(each) for each in results if isinstance(each, Exception)})
    return [GcAction("notice", "skip", problem) for problem in problems]
