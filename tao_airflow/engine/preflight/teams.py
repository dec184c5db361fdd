"""Whether the teams file can be read, and what is left of the job's budget."""

import asyncio

from tao_airflow.context import Context
from tao_airflow.engine.planning import Plan
from tao_airflow.errors import InvalidInput
from tao_airflow.loading.teams import load_teams
from tao_airflow.scheduling.admission.accounts import budget_of
from tao_airflow.state.checks import Check

_RAISE_IT = "Raise gpu_hours_per_month in [tao] teams, or wait for the next month."


async def check_team(ctx: Context, plan: Plan | None) -> list[Check]:
    if not ctx.settings.teams:
        return []
    try:
        teams = await asyncio.to_thread(load_teams, ctx.settings.teams)
    except InvalidInput as error:
        return [Check("teams", "failed", str(error), "No job is submitted until it is corrected.")]
    if not plan:
        return [Check("teams", "passed", f"The teams are: {', '.join(teams.teams) or 'none'}.")]
    budget = await budget_of(ctx, plan.team) if await asyncio.to_thread(plan.gpus, ctx.settings) else None
    if not budget or not budget.is_low:
        return [Check("teams", "passed", f"The job belongs to team {plan.team}. {budget or ''}".strip())]
    if not budget.is_spent:
        return [Check("teams", "warning", f"{budget} No new job starts once they are spent.", _RAISE_IT)]
    if plan.job.queue:  # It would not wait at the gate.
        return [Check("teams", "failed", str(budget), _RAISE_IT)]
    return [Check("teams", "warning", f"{budget} The job will wait.", _RAISE_IT)]
