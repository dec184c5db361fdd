"""Who asks for a job."""

import getpass
import os
from typing import NamedTuple

DEFAULT_TEAM = "default"  # Of a job that no team claims.


class Requester(NamedTuple):
    user: str
    dag_id: str | None = None

    def __str__(self) -> str:
        return f"the DAG {self.dag_id} or the user {self.user}" if self.dag_id else f"the user {self.user}"


def local_user() -> Requester:
    try:
        return Requester(getpass.getuser())
    except (KeyError, OSError):  # A container may run under a number that has no name.
        return Requester(str(os.getuid()))
