"""What an attempt's GPUs have done, in short. The history that it is drawn from has a file of its own."""

from msgspec import Struct

THROTTLED = "Throttled"


class Finding(Struct, frozen=True, kw_only=True):
    kind: str
    rank: int | None = None
    gpu: int | None = None
    node: str | None = None
    message: str
    suggestion: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.message} Fix: {self.suggestion}"


class GpuUse(Struct, frozen=True):
    utilization: float | None = None  # The mean.
    memory: float | None = None  # The peak.
    idle_gpu_hours: float | None = None
    findings: tuple[Finding, ...] = ()
    working: int | None = None  # How many have been at work in the last minutes.
    product: str | None = None  # As nvidia-smi names them, if they are all alike.

    @property
    def throttled_nodes(self) -> list[str]:
        return [each.node for each in self.findings if each.kind == THROTTLED and each.node]
