"""What is stored of a sweep: what to search, and every trial so far. Times are seconds since the epoch."""

from typing import Any, Literal

from msgspec import Struct

from tao_airflow.job.requester import DEFAULT_TEAM
from tao_airflow.state.attempt import FORMAT_VERSION
from tao_airflow.state.attempt_parts import SecretFacts
from tao_airflow.state.code import Code
from tao_airflow.state.data import Listing
from tao_airflow.state.outcome import Outcome
from tao_airflow.state.sites import ClusterRef, Site
from tao_airflow.state.task_ref import TaskRef

Direction = Literal["maximize", "minimize"]
# PENDING and UNKNOWN are only seen in a look at a trial that is stored as RUNNING.
TrialState = Literal["PENDING", "RUNNING", "UNKNOWN", "COMPLETE", "PRUNED", "ERROR"]
Curve = list[tuple[int | float, float]]  # The metric by step or epoch.


class Dimension(Struct, frozen=True, omit_defaults=True):
    """One value that is varied. It has `choices`, or else a range, which is of whole numbers if its bounds are."""

    part: Literal["spec", "env_vars"]
    key: str
    choices: list[Any] = []
    low: int | float = 0
    high: int | float = 0
    log: bool = False
    step: int | float | None = None


class Search(Struct, frozen=True):
    space: list[Dimension]
    metric: str
    direction: Direction
    trials: int
    parallel: int
    max_gpu_hours: float | None
    early_stop: bool
    seed: int


class Trial(Struct, omit_defaults=True):
    """It is saved before its job is opened, and its number fixes that job's id."""

    number: int
    params: dict[str, Any]
    asked_at: float
    job_id: str | None = None  # Its first attempt, and its last once it has ended.
    state: TrialState = "RUNNING"
    reason: str = ""
    message: str = ""
    value: float | None = None
    checkpoint: str | None = None
    gpu_hours: float = 0.0
    has_other_metrics: bool = False  # It reported some, but not the sweep's.
    axis: str = ""
    curve: Curve = []


class Sweep(Struct, kw_only=True):
    """Change it only through its methods, in `update_sweep`. They are safe to repeat, and in a race."""

    format_version: int = FORMAT_VERSION
    id: str
    key: str  # The request that the id was derived from.
    search: Search
    job: dict[str, Any]  # As an attempt stores it.
    namespace: str
    cluster: ClusterRef
    cluster_fingerprint: list[str] = []
    sites: list[Site] = []  # If its trials may run on several clusters.
    code: Code | None = None
    secret: SecretFacts = SecretFacts()  # With it, a process that lacks the job's credentials can submit trials.
    inputs_ready: bool = False
    input_data: Listing = Listing()  # As its first trial found it.
    origin: TaskRef | None = None  # It ends with that task.
    user: str | None = None
    team: str = DEFAULT_TEAM
    opened_at: float
    trials: list[Trial] = []
    stop: Outcome | None = None  # Why its trials are to be stopped, and no more started.
    outcome: Outcome | None = None
    ended_at: float | None = None

    @property
    def running(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.state == "RUNNING"]

    @property
    def is_unplaced(self) -> bool:
        """Each trial chooses its own cluster."""
        return bool(self.sites)

    may_move = is_unplaced

    def set_site(self, site: Site) -> None:
        self.sites = [site if each.name == site.name else each for each in self.sites]

    @property
    def is_stopping(self) -> bool:
        return bool(self.stop and not self.outcome)

    @property
    def best(self) -> Trial | None:
        """Of equally good ones, the first."""
        sign = -1 if self.search.direction == "maximize" else 1
        complete = [trial for trial in self.trials if trial.state == "COMPLETE"]
        return min(complete, key=lambda trial: sign * (trial.value or 0), default=None)

    def add_trial(self, trial: Trial) -> None:
        if trial.number == len(self.trials) and not self.stop and not self.outcome:
            self.trials.append(trial)

    def set_job_id(self, number: int, job_id: str) -> None:
        self.trials[number].job_id = self.trials[number].job_id or job_id

    def end_trial(self, ended: Trial) -> None:
        """One that has got a job meanwhile does not end without it."""
        saved = self.trials[ended.number]
        if saved.state == "RUNNING" and (ended.job_id or not saved.job_id):
            self.trials[ended.number] = ended

    def set_secret(self, secret: SecretFacts) -> None:
        self.secret = secret

    def forget_secret(self) -> None:
        self.secret = SecretFacts()

    def mark_staged(self, job_changes: dict[str, Any], input_data: Listing) -> None:
        if not self.inputs_ready:
            self.job, self.inputs_ready, self.input_data = self.job | job_changes, True, input_data

    def request_stop(self, outcome: Outcome) -> None:
        self.stop = self.stop or outcome

    def end(self, outcome: Outcome, trials_seen: int, now: float) -> None:
        if not self.outcome and len(self.trials) == trials_seen:
            self.outcome, self.ended_at = outcome, now
