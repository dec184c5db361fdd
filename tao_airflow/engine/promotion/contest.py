"""Gives a version the alias if it beats the holder on the same data."""

from typing import Any

from tao_airflow.context import Context
from tao_airflow.engine.promotion.candidates import Candidate
from tao_airflow.engine.promotion.registering import mark, protect
from tao_airflow.reporting.mlflow.aliases import Alias
from tao_airflow.reporting.mlflow.api import Mlflow
from tao_airflow.reporting.mlflow.registry import Version, get_version
from tao_airflow.state.updates import LogFn


async def contest(
    ctx: Context, mlflow: Mlflow, candidate: Candidate, version: Version, log: LogFn, *, since: float | None = None
) -> dict[str, Any] | Version:
    """The verdict, or the holder if that has no score to compare with. `holder_metrics` are no older than `since`."""
    goal = candidate.goal
    alias = Alias(ctx, mlflow, goal.name, goal.alias)
    while True:
        decision, holder = await alias.settle()
        if holder == version.number:
            log(f"Version {holder} of {goal.name} holds @{goal.alias} already.")
            return verdict_of(candidate, holder, None) | {"promoted": True}
        to_beat, against = None, "" if goal.minimum is None else f", and the minimum is {goal.minimum:.6g}"
        if holder:
            rival = await get_version(mlflow, goal.name, holder)
            await mark(ctx, mlflow, rival)  # It may have been promoted before there were marks.
            is_new = since is not None and decision.version == holder and decision.at > since
            if (to_beat := _value_of(rival, candidate, is_new=is_new)) is None:
                return rival
            against = f", and version {holder} has {to_beat:.6g}"
        if is_winner := candidate.wins_against(to_beat):
            await protect(ctx, mlflow, candidate, version)
            if not await alias.move(decision, holder, version.number):
                continue
        said = f"It {'is now' if is_winner else 'does not become'} @{goal.alias}."
        log(f"Version {version.number} of {goal.name} has {goal.metric} {candidate.value:.6g}{against}. {said}")
        return verdict_of(candidate, version.number, to_beat)


def verdict_of(candidate: Candidate, number: str, to_beat: float | None) -> dict[str, Any]:
    values = {"value": candidate.value, "holder_value": to_beat}
    return {"name": candidate.goal.name, "version": number, "promoted": candidate.wins_against(to_beat), **values}


def _value_of(holder: Version, candidate: Candidate, *, is_new: bool) -> float | None:
    """`holder_metrics` may be those of the version from which a new holder has taken over."""
    if candidate.holder_metrics and not is_new:
        return candidate.holder_metrics[candidate.goal.metric]
    return next((value for basis in candidate.bases if (value := holder.score(basis)) is not None), None)
