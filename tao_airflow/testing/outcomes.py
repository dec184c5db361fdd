"""How a test wants a job to end."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tao_airflow.job.model import TaoJob
from tao_airflow.state.record import ErrClass


@dataclass(frozen=True, kw_only=True)
class Completes:
    """`checkpoint` is a path in the results. By default a training, or a job with `checkpoint`, has a made-up one.

    `returns` is the value of a `@task.tao` function. A task that runs no job returns it without being run.
    """

    metrics: Mapping[str, float] = field(default_factory=dict)
    checkpoint: str | None = ""
    returns: Any = None


@dataclass(frozen=True)
class Fails:
    """The end of the job's last attempt."""

    reason: str = "ExitCode"
    message: str = "The test has it fail."
    err_class: ErrClass = "ERR_PROGRAM"


Ending = Completes | Fails
ChosenEnding = Ending | Callable[[TaoJob], Ending]
