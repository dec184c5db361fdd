"""Who looks after which jobs. Each process says so in one file, however many jobs it has.

A lease excludes nobody, since several processes may look after one job. It only tells when none does.
"""

from msgspec import Struct

from tao_airflow.state.attempt import FORMAT_VERSION
from tao_airflow.state.reasons import OpenEnum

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
