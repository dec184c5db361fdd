"""Who looks after which jobs. Each process says so in one file, however many jobs it has.

A lease excludes nobody, since several processes may look after one job. It only tells when none does.
"""

from msgspec import Struct

from tao_airflow.state.attempt import FORMAT_VERSION, Attempt, Role
from tao_airflow.state.reasons import OpenEnum
from tao_airflow.state.sweep import Sweep

LEASE_SECONDS = 60.0


class Host(OpenEnum):
    """The kind of process, as messages name it."""

    WORKER = "worker"
    TRIGGERER = "triggerer"
    COMMAND = "command line"
    CLIENT = "client"
    BACKGROUND = "background process"
    JANITOR = "janitor"
    API_SERVER = "API server"

    @property
    def serves_tasks(self) -> bool:
        return self in (Host.WORKER, Host.TRIGGERER)

    @property
    def is_interactive(self) -> bool:
        """It has a person's own settings and variables, which are not those of any DAG."""
        return self in (Host.COMMAND, Host.CLIENT)


class Lease(Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    host: Host
    machine: str
    pid_namespace: str
    pid: int
    until: float
    ids: list[str]  # Of sweeps, and of jobs' first attempts.


Holders = dict[str, Lease]  # By lease id.


def lease_id(subject: Attempt | Sweep) -> str | None:
    """None if it needs nobody: it is over, or the task that is to submit it has yet to."""
    if isinstance(subject, Sweep):
        return None if subject.outcome else subject.id
    is_under_way = subject.role == Role.JOB and not subject.is_over and (subject.job_uid or subject.is_due_for_submit)
    return subject.first_id if is_under_way else None


def is_unwatched(subject: Attempt | Sweep, holders: Holders, now: float) -> bool:
    """A DAG's job is in nobody's hands for a moment, as it goes from one task or process to the next."""
    began = subject.opened_at if isinstance(subject, Sweep) else subject.submitted_at or subject.requested_at
    is_changing_hands = subject.origin and now < began + LEASE_SECONDS
    return (name := lease_id(subject)) is not None and name not in holders and not is_changing_hands
