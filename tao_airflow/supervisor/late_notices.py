"""The janitor's work on notices: those that no watcher has lived to write, and those that could not be sent."""

import asyncio

from tao_airflow.context import Context
from tao_airflow.errors import Refused
from tao_airflow.reporting.notices.sending import deliver, describe, save
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.notice import Notice
from tao_airflow.supervisor.gc_actions import GcAction
from tao_airflow.supervisor.notices import notices_of, save_budgets, save_end

_PAUSE_SECONDS = 1.0  # Slack takes one message a second.
_MAX_POSTS = 60  # In one run.


async def send_late_notices(ctx: Context, *, dry_run: bool) -> list[GcAction]:
    """A webhook that is down is no failure, and is asked only once."""
    if not ctx.settings.notify:
        return []
    store, notices = ctx.store, ctx.store.blocking.notices
    live, problems = await _live_notices(ctx)
    actions = [] if dry_run else await _save_missing(ctx, live, problems)
    still_true = {each.key for each in live}
    down: set[str] = set()
    posts = 0
    for letter in await store.call(notices.unsent):
        title = letter.notice.title
        if await store.call(notices.is_stale, letter, ctx.now()):
            if not dry_run:
                await store.call(notices.close, letter)
            actions.append(GcAction("notice", "delete", f"{title}. That could not be sent for a day."))
        elif letter.notice.may_pass and letter.notice.key not in still_true and not problems:
            if not dry_run:
                await store.call(notices.discard, letter)
            actions.append(GcAction("notice", "delete", f"{title}. That is no longer so."))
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


async def _live_notices(ctx: Context) -> tuple[list[Notice], list[Exception]]:
    """Those that the unfinished jobs call for now, and what kept any job from being read."""
    queue = await ctx.store.queue(ctx.now())
    found = await asyncio.gather(*map(ctx.store.find_attempt, await ctx.store.active_ids()), return_exceptions=True)
    live = [notice for each in found if isinstance(each, Attempt) for notice in notices_of(ctx, each, queue)]
    return live, [each for each in found if isinstance(each, Exception)]


async def _save_missing(ctx: Context, live: list[Notice], problems: list[Exception]) -> list[GcAction]:
    ended = await ctx.store.call(ctx.store.blocking.notices.unnoticed_ids)
    results = await asyncio.gather(
        *(save_end(ctx, either_id) for either_id in ended),
        *(save(ctx, ctx.settings.notify, [notice]) for notice in live),
        save_budgets(ctx),
        return_exceptions=True,
    )
    messages = sorted({describe(each) for each in (*problems, *results) if isinstance(each, Exception)})
    return [GcAction("notice", "skip", message) for message in messages]
