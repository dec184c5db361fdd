"""Why an attempt waits, and how it ended."""

from typing import Literal

from msgspec import Struct

from tao_airflow.state.reasons import Reason
from tao_airflow.state.record import ErrClass, State

_WITHOUT_PODS = (
    Reason.CAPACITY_GATE,
    Reason.QUEUED,
    Reason.INADMISSIBLE,
    Reason.DEACTIVATED,
    Reason.SUSPENDED,
    Reason.SUSPENDED_FOR_GANG,
)


class Wait(Struct, frozen=True):
    """Why a job is not running. `queue` counts toward queue_timeout, `stuck` toward start_timeout, `busy` to none."""

    kind: Literal["queue", "stuck", "busy"]
    reason: Reason
    message: str
    suggestion: str = ""

    def continues(self, earlier: "Wait | None") -> bool:
        """Whether start_timeout's clock runs on. It does between the tries of a failing pull."""
        if earlier is None or earlier.reason != self.reason:
            return False
        return self.reason not in (Reason.STARTING, Reason.INITIALIZING) or earlier.kind == self.kind

    @property
    def is_about_pods(self) -> bool:
        """And is more than the first step of an ordinary start."""
        return self.reason not in (Reason.STARTING, *_WITHOUT_PODS)

    @property
    def needs_help(self) -> bool:
        """An ordinary start has a suggestion too, for the day that it times out."""
        return bool(self.suggestion) and self.reason not in (Reason.STARTING, Reason.INITIALIZING)


class Outcome(Struct, frozen=True, omit_defaults=True):
    """How an attempt ended, and why."""

    state: State
    reason: Reason
    message: str
    suggestion: str = ""
    err_class: ErrClass | None = None
    retriable: bool = False
    blames_node: bool = False
    rank: int | None = None
    node: str | None = None
    exit_code: int | None = None
    log_lines: tuple[str, ...] = ()
    refused_checkpoint: str = ""  # The next attempt is to pass over it.
    provisional: bool = False  # The failure is certain; its cause waits for the last log lines.

    @property
    def headline(self) -> str:
        where = "" if self.rank is None else f" (rank {self.rank}" + (f" on {self.node})" if self.node else ")")
        return f"{self.reason}: {self.message}{where}"

    def __str__(self) -> str:
        title = f"{self.state} [{self.err_class}]" if self.err_class else self.state
        evidence = [f"  | {line}" for line in self.log_lines]
        return "\n".join(
            [f"{title} {self.headline}", *evidence, *([f"Fix: {self.suggestion}"] * bool(self.suggestion))]
        )


def canceled(reason: Reason, message: str) -> Outcome:
    return Outcome("CANCELED", reason, message)


def as_sentences(*parts: str | None) -> str:
    """A message may end in the words of Kubernetes or of a log, which have no full stop before what we add."""
    said = [part for part in parts if part]
    return " ".join([part if part.endswith((".", "!", "?", "…")) else f"{part}." for part in said[:-1]] + said[-1:])
