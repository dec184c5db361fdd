"""How much of its monthly GPU-hours a team has used."""

from tao_airflow.context import Context
from tao_airflow.scheduling.admission.accounts import read_books
from tao_airflow.state.line import use_by_team
from tao_airflow.state.shares import Budget


async def budget_of(ctx: Context, team: str) -> Budget | None:
    """None for a team without one. The jobs that run count up to now."""
    if not ctx.settings.teams:
        return None
    queue, now = await ctx.store.queue(ctx.now()), ctx.now()
    books = await read_books(ctx, queue, audit=False)
    queue.accounts = {team: books.account_of(team, queue, now)}
    return use_by_team(queue, now)[team].budget(team, now)
