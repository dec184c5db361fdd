"""The site's teams: whose jobs are theirs, what they may ask for, and what a GPU-hour costs."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from tao_airflow.errors import Refused
from tao_airflow.job import values
from tao_airflow.job.documents.validation import StrictModel, nearest_key
from tao_airflow.job.model import TaoJob
from tao_airflow.job.requester import DEFAULT_TEAM, Requester

_CAPPED_TIMEOUTS = {"run_timeout": "max_run_timeout", "idle_timeout": "idle_timeout"}


def _amount(least: float) -> BeforeValidator:
    def read(value: Any) -> float:
        kind = f"a number, {least:g} or more"
        if (number := values.read_number(value, kind)) < least:
            raise ValueError(f"must be {kind}.")
        return number

    return BeforeValidator(read)


def _without_blanks(part: Any) -> Any:
    """In YAML a key with nothing after it is null."""
    if isinstance(part, dict):
        return {key: value for key, value in part.items() if value is not None}
    return {} if part is None else part


_Names = Annotated[list[values.ShortLine], BeforeValidator(lambda names: [names] if isinstance(names, str) else names)]


class Team(StrictModel):
    share: Annotated[float, _amount(0.001)] = 1.0
    guaranteed_gpus: Annotated[int, values.whole(0)] = 0
    max_gpus: Annotated[int, values.whole(0)] | None = None
    gpu_hours_per_month: Annotated[float, _amount(0)] | None = None
    max_priority: Annotated[int, values.whole(-1_000_000_000, 1_000_000_000)] | None = None
    max_run_timeout: Annotated[int, values.seconds(rounded=True)] | None = None
    idle_timeout: Annotated[float, values.seconds()] | None = None
    dags: _Names = Field(default_factory=list)
    users: _Names = Field(default_factory=list)

    def has_dag(self, dag_id: str | None) -> bool:
        return dag_id is not None and any(fnmatchcase(dag_id, pattern) for pattern in self.dags)

    def admits(self, requester: Requester) -> bool:
        return not (self.dags or self.users) or self.has_dag(requester.dag_id) or requester.user in self.users


class Teams(StrictModel):
    teams: dict[values.ShortLine, Annotated[Team, BeforeValidator(_without_blanks)]] = Field(default_factory=dict)
    prices: dict[values.ShortLine, Annotated[float, _amount(0)]] = Field(default_factory=dict)

    def __getitem__(self, name: str) -> Team:
        """One that the file does not have, or no longer has, has a share of 1 and no limit."""
        return self.teams.get(name) or Team()

    def usual_team(self, requester: Requester) -> str:
        """The first that lists the DAG, else the first that lists the user."""
        by_dag = (name for name, team in self.teams.items() if team.has_dag(requester.dag_id))
        by_user = (name for name, team in self.teams.items() if requester.user in team.users)
        return next(by_dag, None) or next(by_user, DEFAULT_TEAM)

    def team_of(self, requester: Requester, named: str | None) -> str:
        usual = self.usual_team(requester)
        if named and self.teams and named != usual:
            self._require_member(requester, named, usual)
        elif usual == DEFAULT_TEAM and not self[usual].admits(requester):
            raise Refused(
                f"No team lists {requester}, and the team {DEFAULT_TEAM} takes only "
                "those that it lists. Name a team with `team`, or ask to be added to one in [tao] teams."
            )
        return named or usual

    def _require_member(self, requester: Requester, named: str, usual: str) -> None:
        fix = f"Remove `team`, and the job belongs to team {usual}, or ask for a change of [tao] teams."
        if named not in self.teams:
            meant = nearest_key(named, list(self.teams))
            raise Refused(f"There is no team {named}. {f'Did you mean {meant}?' if meant else fix}")
        if not self[named].admits(requester):
            raise Refused(f"Team {named} does not list {requester}. {fix}")


def within_limits(job: TaoJob, name: str, team: Team, gpus: int, defaults: Mapping[str, Any]) -> TaoJob:
    """With the team's timeouts where it has none. `gpus` are the fewest that it can run on, `defaults` the site's."""
    if faults := list(_excesses(job, team, gpus, defaults)):
        raise Refused(f"The job is over a limit of team {name}. {' '.join(faults)} [tao] teams sets the limits.")
    given = {key: getattr(job, key) or getattr(team, limit) for key, limit in _CAPPED_TIMEOUTS.items()}
    if job.priority is None and team.max_priority is not None and team.max_priority < 0:
        given["priority"] = team.max_priority
    return job.model_copy(update={key: value for key, value in given.items() if value != getattr(job, key)})


def _excesses(job: TaoJob, team: Team, gpus: int, defaults: Mapping[str, Any]) -> Iterator[str]:
    if team.max_gpus is not None and gpus > team.max_gpus:
        yield f"It needs {gpus} GPUs, and max_gpus is {team.max_gpus}: ask for fewer."
    if gpus and team.gpu_hours_per_month == 0:
        yield "It needs GPUs, and gpu_hours_per_month is 0."
    for key, limit in ({"priority": "max_priority"} | _CAPPED_TIMEOUTS).items():
        asked, most = getattr(job, key), getattr(team, limit)
        if asked is not None and most is not None and asked > most:
            yield f"Its {key} is {asked:.10g}, and the team's {limit} is {most:.10g}: lower it."
    pod = job.pod_overlay.get("spec", {})
    named_class = pod.get("priorityClassName", job.priority_class)
    if team.max_priority is not None and named_class not in (None, defaults.get("priority_class")):
        yield f"Its PriorityClass {named_class} would outrank max_priority, which is {team.max_priority}: remove it."
    if team.max_run_timeout and "activeDeadlineSeconds" in pod:
        yield f"Its pod_overlay sets a deadline, and max_run_timeout is {team.max_run_timeout}: use run_timeout."
    grace = pod.get("terminationGracePeriodSeconds") or job.grace_period
    if team.max_run_timeout and isinstance(grace, int | float):
        usual = TaoJob(grace_period=defaults.get("grace_period")).grace_period
        if grace > max(team.max_run_timeout, usual):  # A program that ignores SIGTERM runs on for so long.
            yield f"Its grace period is {grace}, and the team's max_run_timeout is {team.max_run_timeout}: lower it."
