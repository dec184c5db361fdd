"""What preflight and the capacity gate answer."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Check:
    """One finding of preflight. `unchecked` means that it could not be looked at, never that it passed."""

    name: str
    status: Literal["passed", "warning", "failed", "unchecked"]
    message: str
    remedy: str = ""

    def __str__(self) -> str:
        return f"{self.status}: {self.name}: {self.message}" + (f" Fix: {self.remedy}" if self.remedy else "")


@dataclass(frozen=True)
class Capacity:
    """Whether a job's pods can be placed. `details` has a line for each node that cannot take one."""

    verdict: Literal["now", "later", "never", "unknown"]
    reason: str
    details: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    def __str__(self) -> str:
        return "\n  ".join((f"{self.verdict}: {self.reason}", *self.details, *self.warnings))
