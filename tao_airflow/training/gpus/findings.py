"""Says why GPUs are wasted. Most signs must last, so that compiling, a validation or a save is no finding."""

from collections.abc import Callable, Collection, Iterator
from statistics import mean, median
from typing import NamedTuple

from tao_airflow.state.gpus import THROTTLED, Finding
from tao_airflow.training.gpus.history import SPAN_SECONDS, Gpu, GpuHistory, Rank, Tally, merged

IDLE_SECONDS = 1800
_SOON_SECONDS, _LASTING_SECONDS = 600, 1500
_LOW, _VERY_LOW, _BEHIND = 0.7, 0.4, 0.75
_NOTABLE_LOSS = 0.12
_FULL, _MOSTLY_FREE, _UNTOUCHED = 0.97, 0.15, 0.02
_SLOWDOWNS = {"heat": "heat", "power": "the power supply's brake", "hardware": "the hardware's own protection"}


class _Seen(NamedTuple):
    number: int
    rank: Rank
    gpu: int
    track: Gpu
    recent: Tally
    whole: Tally

    @property
    def place(self) -> str:
        return f"GPU {self.gpu} of {_rank(self.number, self.rank)}"

    def finding(self, kind: str, message: str, suggestion: str) -> Finding:
        where = self.rank.node
        return Finding(kind=kind, rank=self.number, gpu=self.gpu, node=where, message=message, suggestion=suggestion)


def find(history: GpuHistory, ranks: Collection[int], without_progress: float) -> list[Finding]:
    """Of the `ranks` that should be at work. `without_progress` is the seconds since the job's last step or output."""
    gpus = [
        _Seen(number, rank, index, gpu, gpu.recent(), gpu.whole())
        for number, rank in sorted(history.ranks.items())
        if number in ranks
        for index, gpu in rank.gpus.items()
    ]
    faults = list(_faults(history))
    if standstill := _idle(history, ranks) or _stuck(history, ranks, without_progress):
        return [*faults, standstill]
    unused = _unused(gpus)
    used = [each for each in gpus if not any(each is other for other in unused) and each.recent.total("utilization")]
    slow = list(_throttled(gpus)) or _starved(used) or _straggler(used) or _underused(used)
    found = [*faults, *_some_unused(unused, gpus), *slow, *_saving(used)]
    return found + _memory(used, is_sound=not found)


def _rank(number: int, rank: Rank) -> str:
    return f"rank {number}" + f" on {rank.node}" * bool(rank.node)


def _minutes(seconds: float) -> str:
    return f"{seconds / 60:.0f} minutes"


def _faults(history: GpuHistory) -> Iterator[Finding]:
    for number, rank in history.ranks.items():
        if rank.fault:
            message = f"There is a fault in {_rank(number, rank)}. {rank.fault}"
            fix = "Have the node checked (`nvidia-smi -q`, Xid lines in `dmesg`). A crash is retried on another node."
            yield Finding(kind="Faulty", rank=number, node=rank.node, message=message, suggestion=fix)


def _idle(history: GpuHistory, ranks: Collection[int]) -> Finding | None:
    if (seconds := history.idle_for(ranks)) < IDLE_SECONDS:
        return None
    return Finding(
        kind="Idle",
        message=f"No GPU of the job has done anything for {_minutes(seconds)}.",
        suggestion="Cancel it if it is forgotten, or do this part in a job with `gpu_count: 0`. "
        "`tao-airflow stacks` shows where it is, and `idle_timeout` ends such a job.",
    )


def _stuck(history: GpuHistory, numbers: Collection[int], without_progress: float) -> Finding | None:
    ranks = {number: history.ranks.get(number) or Rank() for number in numbers}
    still = (rank.at - (rank.spinning_since or rank.idle_since or rank.at) for rank in ranks.values())
    idle = [number for number, rank in ranks.items() if not rank.spinning_since]
    if len(idle) == len(ranks) or (seconds := min(without_progress, *still)) < _SOON_SECONDS:
        return None
    late = idle[0] if len(idle) == 1 else None
    return Finding(
        kind="Stuck",
        rank=late,
        node=None if late is None else ranks[late].node,
        message=f"For {_minutes(seconds)} the GPUs have shown full utilisation at low power, and the job no progress. "
        "That is how a wait in NCCL looks."
        + f" Rank {late} is idle, so the others may wait for it."
        * (late is not None),
        suggestion="`tao-airflow stacks` shows the rank that has not joined. `progress_timeout` retries it sooner.",
    )


def _unused(gpus: list[_Seen]) -> list[_Seen]:
    """One that holds a model may only be waiting while another validates, and so is given longer."""
    work = max((each.recent.total("utilization") for each in gpus), default=0)
    return [
        each
        for each in gpus
        if each.recent.mean() == 0
        and work >= _SOON_SECONDS / 4
        and each.recent.seconds() >= (_SOON_SECONDS if (each.track.peak_memory or 0) < _UNTOUCHED else IDLE_SECONDS)
    ]


def _some_unused(unused: list[_Seen], gpus: list[_Seen]) -> list[Finding]:
    if not unused:
        return []
    first = unused[0]
    message = (
        f"Only {len(gpus) - len(unused)} of {len(gpus)} GPUs worked in the last {_minutes(first.recent.seconds())}. "
        f"The first that did nothing is {first.place}."
    )
    fix = "Start a process for each GPU, as `torchrun` does, or lower `gpu_count`."
    return [first.finding("Unused", message, fix)]


def _throttled(gpus: list[_Seen]) -> Iterator[Finding]:
    """One for each node."""
    told = set()
    for each in gpus:
        share, clock = each.recent.mean("slowed") or 0, each.recent.mean("clock")
        lasts = share >= 0.5 and each.recent.total("slowed") >= _SOON_SECONDS
        if lasts and clock is not None and clock < 0.85 and each.rank.node not in told:
            told.add(each.rank.node)
            message = (
                f"{each.place} was slowed by {_SLOWDOWNS[each.track.slowdown]} for {share:.0%} of the last "
                f"{_minutes(each.recent.seconds('slowed'))}, and ran at {clock:.0%} of its clock."
            )
            yield each.finding(
                THROTTLED, message, "Have the node's cooling and power checked. A next attempt avoids it."
            )


def _stays_below(gpus: list[_Seen], limit: float) -> bool:
    """In all spans of the last half hour but one, and in none because nothing ran."""
    if not gpus or min(each.recent.seconds() for each in gpus) < _LASTING_SECONDS:
        return False
    spans = [merged(each.track.spans.get(span) or Tally() for each in gpus) for span in gpus[0].track.spans]
    uses = [span.mean() or 0 for span in spans if span.seconds() >= len(gpus) * SPAN_SECONDS / 2]
    return len(uses) > 1 and sum(not 0.01 < use < limit for use in uses) <= 1


def _by_rank(gpus: list[_Seen]) -> list[list[_Seen]]:
    return [[each for each in gpus if each.number == number] for number in sorted({each.number for each in gpus})]


def _use(gpus: list[_Seen]) -> float:
    return mean(each.recent.mean() or 0 for each in gpus)


def _at(rank: Rank, doing: str) -> str:
    return f", at {rank.places[doing]}" if doing in rank.places else ""


def _starved(used: list[_Seen]) -> list[Finding]:
    """The rank that waits most, as its peers wait for it."""
    for gpus in sorted(_by_rank(used), key=_use):
        number, rank = gpus[0].number, gpus[0].rank
        if not _stays_below(gpus, _LOW):
            continue
        lost = rank.recent()
        if (lost.mean("cpu_limit") or 0) >= _NOTABLE_LOSS:
            why = f"the pod was held at its CPU limit{_at(rank, 'loading')}"
            fix = "Raise `cpu`, or the limit that `pod_overlay` or the namespace's LimitRange sets."
        elif (lost.mean("loading") or 0) >= _NOTABLE_LOSS:
            why = f"the trainer waited for data{_at(rank, 'loading')}"
            fix = "Give the data loader more workers, with the `cpu` for them, or put the data on faster storage."
        else:
            continue
        message = f"The GPUs of {_rank(number, rank)} worked {_use(gpus):.0%} of the last half hour, while {why}."
        return [min(gpus, key=lambda each: each.recent.mean() or 0).finding("Starved", message, fix)]
    return []


def _straggler(used: list[_Seen]) -> list[Finding]:
    """Peers that wait for a GPU stay at full utilisation, and draw less power than it does."""
    gpus = [each for each in used if each.recent.seconds() >= _LASTING_SECONDS]
    signs: list[tuple[str, Callable[[float], float], str]] = [
        ("clock", float, "ran at {:.0%} of its clock, and its peers at {:.0%}"),
        ("utilization", float, "worked {:.0%} of the time, and its peers {:.0%}"),
        ("power", lambda share: 1 / share, "drew {:.0%} of its power, while its peers waited for it at {:.0%}"),
    ]
    for figure, score, words in signs:
        values = [(value, each) for each in gpus if (value := each.recent.mean(figure))]
        values.sort(key=lambda pair: score(pair[0]))
        if len(values) < 2:
            continue
        (worst, seen), usual = values[0], median(value for value, _ in values[len(values) // 2 :])
        behind = [each for value, each in values if score(value) < _BEHIND * score(usual)]
        peers_work = figure != "utilization" or usual >= _LOW
        if behind and peers_work and _lags_throughout(seen, values[-1][1], figure, score):
            others = f" {len(behind) - 1} more are like it." * (len(behind) > 1)
            message = f"In the last half hour {seen.place} {words.format(worst, usual)}.{others}"
            fix = "Give all ranks an equal share of the work. If they have one, have that node checked."
            return [seen.finding("Straggler", message, fix)]
    return []


def _lags_throughout(slow: _Seen, fast: _Seen, figure: str, score: Callable[[float], float]) -> bool:
    """And not only while one rank validates or saves."""
    pairs = [
        (tally.mean(figure), fast.track.spans.get(span, Tally()).mean(figure))
        for span, tally in slow.track.spans.items()
    ]
    return sum(score(own) >= 0.85 * score(other) for own, other in pairs if own and other) <= 1


def _underused(used: list[_Seen]) -> list[Finding]:
    if not _stays_below(used, _VERY_LOW) or _saving(used):
        return []
    message = f"The GPUs worked only {_use(used):.0%} of the last half hour{_at(used[0].rank, '')}."
    fix = "Try a larger batch, and look for work on the CPU between steps. `tao-airflow stacks` shows where it is."
    return [Finding(kind="Underused", message=message, suggestion=fix)]


def _saving(used: list[_Seen]) -> list[Finding]:
    for first, *_ in _by_rank(used):
        lost = first.rank.whole()
        if lost.seconds("saving") >= IDLE_SECONDS and (share := lost.mean("saving") or 0) >= _NOTABLE_LOSS:
            message = f"Saving has taken {share:.0%} of the GPUs' time{_at(first.rank, 'saving')}."
            fix = "Save less often, in the background, or to faster storage."
            return [Finding(kind="SlowSaves", rank=first.number, node=first.rank.node, message=message, suggestion=fix)]
    return []


def _memory(used: list[_Seen], *, is_sound: bool) -> list[Finding]:
    fullest = max(used, key=lambda each: each.track.peak_memory or 0, default=None)
    if not fullest or not (peak := fullest.track.peak_memory):
        return []
    if peak >= _FULL:
        fix = "A longer sample may not fit. Lower the batch size, unless the framework takes all memory in advance."
        return [fullest.finding("MemoryFull", f"{fullest.place} has used {peak:.0%} of its memory.", fix)]
    if peak < _MOSTLY_FREE and is_sound and fullest.whole.total("utilization") >= _LASTING_SECONDS:
        message, fix = (
            f"No GPU has used more than {peak:.0%} of its memory.",
            "Try a larger batch, or fewer or smaller GPUs.",
        )
        return [Finding(kind="MemoryFree", message=message, suggestion=fix)]
    return []
