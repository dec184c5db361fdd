"""Sends each notice once. It is saved first, so what a process cannot send is left to the janitor."""

import asyncio
import uuid
from functools import partial
from importlib import import_module

from tao_airflow.compat.webhooks import Webhook, check_conn_id, find_webhook
from tao_airflow.context import Context
from tao_airflow.errors import TaoError
from tao_airflow.reporting.notices import slack
from tao_airflow.state.notice import Letter, Notice


async def save(ctx: Context, conn_id: str, notices: list[Notice]) -> list[Letter]:
    """Those that were not sent before."""
    add = partial(ctx.store.call, ctx.store.blocking.notices.add)
    return [letter for notice in notices if (letter := await add(check_conn_id(conn_id), notice, ctx.now()))]


async def deliver(ctx: Context, letter: Letter) -> bool:
    """False if another process has sent it, or is doing so."""
    notices, me = ctx.store.blocking.notices, uuid.uuid4().hex
    webhook, link = await asyncio.to_thread(_look_up, letter.conn_id, letter.notice)
    if not await ctx.store.call(notices.claim, letter, me, ctx.now()):
        return False
    try:
        await slack.post(webhook, slack.payload_of(letter.notice, link))
    except TaoError as error:
        await ctx.store.call(partial(notices.release, letter, me, may_have_arrived=isinstance(error, slack.NoAnswer)))
        raise
    await ctx.store.call(notices.close, letter)
    return True


async def post_unsaved(conn_id: str, notice: Notice) -> None:
    """For a caller whose store fails."""
    webhook, link = await asyncio.to_thread(_look_up, conn_id, notice)
    await slack.post(webhook, slack.payload_of(notice, link))


def _look_up(conn_id: str, notice: Notice) -> tuple[Webhook, str | None]:
    """Both import Airflow, which most commands are spared."""
    webhook, addresses = find_webhook(conn_id), import_module("tao_airflow.addresses")
    return webhook, None if notice.page is None else addresses.page_url(notice.page, notice.airflow)


def describe(error: Exception) -> str:
    """Only our own messages are known not to quote a webhook's URL."""
    return str(error) if isinstance(error, TaoError) else f"{type(error).__name__} was raised."
