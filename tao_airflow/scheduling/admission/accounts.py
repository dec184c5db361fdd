"""Keeps the teams' accounts and holdings in the queue true to the teams file, the ledger and the attempts."""

from contextlib import suppress
from dataclasses import dataclass, field

from tao_airflow.context import Context
from tao_airflow.errors import InvalidInput, PermanentError
from tao_airflow.job.teams import Teams
from tao_airflow.loading.teams import load_teams
from tao_airflow.state.attempt import Attempt, Phase, Role
from tao_airflow.state.line import use_by_team
from tao_airflow.state.queue import GateQueue
from tao_airflow.state.shares import Account, Budget, Holding


@dataclass(frozen=True)
class Books:
    """What was read for one round of the gate."""

    teams: Teams | None  # None if the file is broken, which leaves the terms as they last were.
    hours: dict[str, dict[str, float]]
    missing: dict[str, Holding] = field(default_factory=dict)
    ended: frozenset[str] = frozenset()

    def enter(self, queue: GateQueue, now: float) -> None:
        if self.teams is not None and not self.teams.teams:
            queue.accounts = {}
        elif self.teams or queue.accounts:
            queue.holdings = {
                key: each for key, each in (self.missing | queue.holdings).items() if key not in self.ended
            }
            queue.accounts = {team: self.account_of(team, queue, now) for team in sorted(queue.teams())}

    def account_of(self, team: str, queue: GateQueue, now: float) -> Account:
        account, hours = queue.accounts.get(team, Account()), self.hours.get(team, {})
        if self.teams:
            terms = ("share", "guaranteed_gpus", "max_gpus", "gpu_hours_per_month")
            account = Account(**{name: getattr(self.teams[team], name) for name in terms})
        return account.with_use(hours, now)


async def read_books(ctx: Context, queue: GateQueue, *, audit: bool) -> Books:
    """An `audit` also finds the holdings that a failed write, or a lost queue, left wrong."""
    teams = None
    with suppress(InvalidInput):
        teams = await ctx.store.call(load_teams, ctx.settings.teams)
    if not audit:
        return Books(teams, await ctx.store.team_hours())
    active, missing = set(await ctx.store.active_ids()), {}
    for job_id in active - queue.holdings.keys() - {entry.job_id for entry in queue.entries.values()}:
        with suppress(PermanentError):
            if (attempt := await ctx.store.find_attempt(job_id)) and (holding := _holding_of(attempt)):
                missing[job_id] = holding
    return Books(teams, await ctx.store.team_hours(), missing, frozenset(queue.holdings.keys() - active))


async def budget_of(ctx: Context, team: str) -> Budget | None:
    """None for a team without one. The jobs that run count up to now."""
    if not ctx.settings.teams:
        return None
    queue, now = await ctx.store.queue(ctx.now()), ctx.now()
    books = await read_books(ctx, queue, audit=False)
    queue.accounts = {team: books.account_of(team, queue, now)}
    return use_by_team(queue, now)[team].budget(team, now)


def _holding_of(attempt: Attempt) -> Holding | None:
    placed = [pod.placed_at for pod in attempt.pods.values() if pod.placed_at and not pod.ended_at]
    is_queued = attempt.job.get("queue") and not placed
    if attempt.role != Role.JOB or attempt.phase != Phase.SUBMITTED or not attempt.submitted_at or is_queued:
        return None
    gpus = attempt.gpus_per_pod * (len(placed) or attempt.job_field("num_nodes"))
    return Holding(team=attempt.team, gpus=gpus, since=min(placed, default=attempt.submitted_at))
