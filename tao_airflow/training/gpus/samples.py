"""Reads the lines that `templates/pod/part-gpus.sh` sends. What is not known is None."""

from typing import NamedTuple

MARK = b"gpus "
SAMPLE_SECONDS = 10
_MOST_GPUS, _MOST_TEXT = 64, 300
_HOTTEST = 200
_OVERSHOOT = 2  # Power and clock can pass their limits for a moment.
_SLOWDOWNS = ("heat", "power", "hardware")


class Reading(NamedTuple):
    """Of one GPU. Shares are from 0 to 1: power of its limit, and the clock of its highest."""

    gpu: int
    utilization: float | None = None
    traffic: float | None = None  # The share of the time in which its memory was read or written.
    memory: float | None = None
    power: float | None = None
    temperature: float | None = None
    clock: float | None = None
    slowdown: str = ""

    @property
    def spins(self) -> bool:
        """As in a wait for a peer in NCCL. `tao_is_at_work` has the same rule."""
        if self.utilization is None or self.power is None:
            return False
        return self.utilization >= 0.9 and self.power < (0.5 if self.traffic == 0 else 0.3)


class Sample(NamedTuple):
    """Of one pod. The three counters only ever rise."""

    rank: int
    node: str | None
    at: float
    gpus: list[Reading]
    cpu_microseconds: int | None = None
    periods: int | None = None
    throttled_periods: int | None = None
    memory_bytes: int | None = None
    doing: str = ""  # What the trainer's stack showed while the GPUs waited.
    fault: str = ""
    where: str = ""
    product: str = ""  # As the label nvidia.com/gpu.product has it.


def read_sample(line: bytes, rank: int, node: str | None, at: float) -> Sample | None:
    try:
        pod, rows, doing, fault, where = line.removeprefix(MARK).decode(errors="replace").split("|", 4)
        cpu, periods, throttled, memory = _numbers(pod.split(","))
        gpus = [_reading(row.split(",")) for row in rows.split()[:_MOST_GPUS]]
    except (ValueError, IndexError):
        return None
    doing = doing if doing in ("loading", "saving", "compiling") else ""
    product = _text(rows.partition(",name=")[2].partition(" ")[0].strip("-"))
    return Sample(rank, node, at, gpus, cpu, periods, throttled, memory, doing, _text(fault), _text(where), product)


def _reading(values: list[str]) -> Reading:
    gpu, use, traffic, used, total, power, most_power, temperature, clock, most_clock = _numbers(values[:10])
    if gpu is None or gpu >= _MOST_GPUS:
        raise ValueError(gpu)
    heat = temperature if temperature is not None and temperature < _HOTTEST else None
    of_card = heat, _share(clock, most_clock, _OVERSHOOT), values[10] if values[10] in _SLOWDOWNS else ""
    if "mig" in values[11:]:  # The other figures would be those of all the card's tenants.
        return Reading(gpu, None, None, None, None, *of_card)
    shares = _share(use, 100), _share(traffic, 100), _share(used, total), _share(power, most_power, _OVERSHOOT)
    return Reading(gpu, *shares, *of_card)


def _numbers(texts: list[str]) -> list[int | None]:
    return [int(text) if text.isdecimal() and len(text) < 19 else None for text in texts]


def _share(part: int | None, whole: int | None, most: int = 1) -> float | None:
    """A figure that cannot be true is not known."""
    if part is None or not whole or part > most * whole:
        return None
    return part / whole if part < whole else 1.0


def _text(text: str) -> str:
    return "".join(filter(str.isprintable, text[:_MOST_TEXT])) if text else ""
