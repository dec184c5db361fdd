"""Adds samples up, so that an attempt's history has a bounded size however long it runs."""

from collections.abc import Iterable

from msgspec import Struct, field

from tao_airflow.training.gpus.samples import SAMPLE_SECONDS, Reading, Sample

SPAN_SECONDS, _SPANS = 300, 7
GAP_SECONDS = 120  # Of a longer time between two samples nothing is known.
_MOST_COLUMNS = 120
_WAITING_BELOW, _THROTTLED_FROM = 0.7, 0.5
GPU_FIGURES = ("utilization", "memory", "power", "temperature", "clock")
FIGURES = (*GPU_FIGURES, "cpu_cores", "host_memory_gib")


class Tally(Struct):
    """For each figure, the sum of its values by their seconds, and those seconds."""

    sums: dict[str, tuple[float, float]] = {}

    def add(self, values: dict[str, float | None], seconds: float) -> None:
        sums = self.sums
        for name, value in values.items():
            if value is not None:
                total, known = sums.get(name, (0.0, 0.0))
                sums[name] = (total + value * seconds, known + seconds)

    def total(self, name: str) -> float:
        return self.sums.get(name, (0.0, 0.0))[0]

    def seconds(self, name: str = "utilization") -> float:
        return self.sums.get(name, (0.0, 0.0))[1]

    def mean(self, name: str = "utilization") -> float | None:
        return self.total(name) / seconds if (seconds := self.seconds(name)) else None


def merged(tallies: Iterable[Tally]) -> Tally:
    sums: dict[str, tuple[float, float]] = {}
    for tally in tallies:
        for name, (total, known) in tally.sums.items():
            before = sums.get(name, (0.0, 0.0))
            sums[name] = (before[0] + total, before[1] + known)
    return Tally(sums)


class Track(Struct):
    """Tallies of the last half hour, by the number of their span, and one of all the time before."""

    spans: dict[int, Tally] = {}
    earlier: Tally = field(default_factory=Tally)

    def add(self, values: dict[str, float | None], seconds: float, at: float) -> None:
        if (span := int(at // SPAN_SECONDS)) not in self.spans:
            if old := [self.spans.pop(each) for each in list(self.spans) if each <= span - _SPANS]:
                self.earlier = merged([self.earlier, *old])
            self.spans[span] = Tally()
        self.spans[span].add(values, seconds)

    def recent(self, spans: int = _SPANS) -> Tally:
        return merged(list(self.spans.values())[-spans:])

    def whole(self) -> Tally:
        return merged([self.earlier, *self.spans.values()])


class Gpu(Track):
    latest: Reading | None = None
    peak_memory: float | None = None
    slowdown: str = ""  # The last reason for lowered clocks.


class Rank(Track):
    """Its own tallies are the shares of its GPUs' time that were lost to each cause."""

    node: str | None = None
    at: float = 0.0
    gpus: dict[int, Gpu] = {}
    counters: tuple[int | None, int | None, int | None] = (None, None, None)
    idle_since: float | None = None
    spinning_since: float | None = None
    places: dict[str, str] = {}  # The last line of the job's code at which it was loading, or saving.
    fault: str = ""
    product: str = ""


class GpuHistory(Struct):
    ranks: dict[int, Rank] = {}
    began: float = 0.0
    column_seconds: int = SAMPLE_SECONDS
    columns: dict[int, Tally] = {}  # For the charts: all ranks together.

    def add(self, sample: Sample) -> None:
        """A sample that it has had, as from a second watcher, changes nothing."""
        rank = self.ranks.get(sample.rank) or self.ranks.setdefault(sample.rank, Rank())
        if (passed := sample.at - rank.at) <= 0:
            return
        if rank.node != sample.node:  # What the GPUs of its last node did says nothing of these.
            for track in (rank, *rank.gpus.values()):
                track.earlier, track.spans = track.whole(), {}
        if passed > GAP_SECONDS or rank.node != sample.node:
            passed, rank.idle_since, rank.spinning_since, rank.counters = 1.0, None, None, (None, None, None)
        self.began = self.began or sample.at
        column = self._column(sample.at)
        _note_streaks(rank, sample)
        for reading in sample.gpus:
            figures = {name: getattr(reading, name) for name in GPU_FIGURES}
            column.add(figures, passed)
            _add_reading(
                rank.gpus.get(reading.gpu) or rank.gpus.setdefault(reading.gpu, Gpu()), reading, passed, sample
            )
        if len(sample.gpus) < len(rank.gpus):  # The last figures of a GPU that is gone no longer hold.
            for number in rank.gpus.keys() - {each.gpu for each in sample.gpus}:
                rank.gpus[number].latest = Reading(number)
        counters = sample.cpu_microseconds, sample.periods, sample.throttled_periods
        cpu, periods, throttled = map(_rise, rank.counters, counters)
        memory = sample.memory_bytes and sample.memory_bytes / 2**30
        column.add({"cpu_cores": cpu and cpu / 1e6 / passed, "host_memory_gib": memory}, passed)
        rank.add(_losses(sample, (throttled or 0) / periods if periods else 0), passed, sample.at)
        rank.node, rank.at, rank.counters, rank.fault = sample.node, sample.at, counters, sample.fault
        rank.product = sample.product
        if sample.where:
            rank.places[sample.doing] = sample.where

    def idle_for(self, ranks: Iterable[int]) -> float:
        """For how long every GPU of those ranks is known to have been idle."""
        each = [self.ranks.get(number) or Rank() for number in ranks]
        return min((rank.at - (rank.idle_since or rank.at) for rank in each), default=0)

    def _column(self, at: float) -> Tally:
        while (number := max(int((at - self.began) // self.column_seconds), 0)) >= _MOST_COLUMNS:
            old, self.column_seconds = self.columns, 2 * self.column_seconds
            halves = sorted({each // 2 for each in old})
            self.columns = {
                half: merged(old[each] for each in (2 * half, 2 * half + 1) if each in old) for half in halves
            }
        return self.columns.get(number) or self.columns.setdefault(number, Tally())


def _rise(before: int | None, now: int | None) -> int | None:
    return now - before if before is not None and now is not None and now >= before else None


def _note_streaks(rank: Rank, sample: Sample) -> None:
    """Short kernels can fall between two samples, so memory that changes counts as work too."""
    before = [gpu.latest.memory for gpu in rank.gpus.values() if gpu.latest]
    is_unchanged = not before or before == [each.memory for each in sample.gpus]
    is_idle = sample.gpus and is_unchanged and all(each.utilization == 0 for each in sample.gpus)
    spins = any(each.spins for each in sample.gpus) and all(each.spins or each.utilization == 0 for each in sample.gpus)
    rank.idle_since = (rank.idle_since or sample.at) if is_idle else None
    rank.spinning_since = (rank.spinning_since or sample.at) if spins else None


def _add_reading(gpu: Gpu, reading: Reading, seconds: float, sample: Sample) -> None:
    use = reading.utilization
    values: dict[str, float | None] = {"utilization": use, "idle": None if use is None else use == 0}
    # An idle GPU lowers its clock by itself.
    values |= {"power": reading.power, "clock": reading.clock if use != 0 else None, "slowed": bool(reading.slowdown)}
    gpu.add(values, seconds, sample.at)
    gpu.latest, gpu.slowdown = reading, reading.slowdown or gpu.slowdown
    if reading.memory is not None:
        gpu.peak_memory = max(gpu.peak_memory or 0, reading.memory)


def _losses(sample: Sample, throttled: float) -> dict[str, float | None]:
    if not (uses := [each.utilization for each in sample.gpus if each.utilization is not None]):
        return {}
    use = sum(uses) / len(uses)
    lost = 1 - use if use < _WAITING_BELOW else 0
    at_limit = throttled >= _THROTTLED_FROM and sample.doing != "compiling"
    causes = {"cpu_limit": at_limit, "loading": sample.doing == "loading", "saving": sample.doing == "saving"}
    return {name: lost * applies for name, applies in causes.items()}
