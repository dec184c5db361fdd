"""Where a job's processes are: groups those that are alike, and finds the rank that differs."""

import re
from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

LOG_PREFIX = "tao: stacks: "
_MAX_FRAMES_SHOWN, _MAX_NAMED = 12, 8
_FRAME = re.compile(r'  File "(.*)", line (\S+) in (.*)')
_PROCESS = re.compile(r"process (\d+) (\S) (\S+) (\S+) (\S+) (.*)")
_WHY = {
    "native": "It is not Python.",
    "stopped": "It was stopped by a signal or a debugger.",
    "silent": "It did not answer the signal, as in a call into a driver or a file system that does not return.",
    "unhooked": "Its Python did not load the hook: the command replaces PYTHONPATH, passes -E, -I or -S, "
    "or was submitted by an older release.",
}
# Processes that only start, feed or tidy up after those that train.
_AUXILIARY_FRAME = re.compile(
    r"torch/distributed/(?:launcher|run\.py)|in _worker_loop$|resource_tracker\.py|^/tao/config/mpi\.py"
    r"|core/entrypoint\.py|accelerate/commands/|deepspeed/launcher/|torch/_inductor/compile_worker"
)
_AUXILIARY_PROGRAMS = ("sh", "bash", "dash", "ash", "tee", "mpirun", "mpiexec", "prterun", "prted", "orted")
_COLLECTIVE = re.compile(r"torch/(?:distributed|autograd|nn/parallel|cuda)/|horovod/|deepspeed/comm/")


class Process(Struct, kw_only=True):
    rank: int  # Of its pod.
    node: str | None
    pid: int
    name: str
    state: str = "S"  # As `ps` shows it.
    worker: int | None = None  # The rank that torchrun or MPI gave it.
    waits_in: str = ""  # The kernel's function.
    frames: list[str] = []  # The innermost first.
    why_no_stack: str = ""

    @property
    def place(self) -> tuple[str, ...]:
        return tuple(self.frames) or (f"{self.name}: {self.why_no_stack}",)

    @property
    def trains(self) -> bool:
        if not self.frames:
            return self.name not in _AUXILIARY_PROGRAMS and not self.name.startswith(("hydra_", "mpiexec."))
        return not any(map(_AUXILIARY_FRAME.search, self.frames))


class Group(Struct):
    ranks: list[int]
    workers: list[int]
    processes: int
    frames: list[str]  # Without a stack, one line that says why.


class Stacks(Struct, kw_only=True):
    """`problems` says for each rank that could not be asked why not."""

    at: float
    summary: str = ""
    odd_rank: int | None = None
    groups: list[Group] = []
    processes: list[Process] = []
    problems: list[str] = []

    def lines(self) -> list[str]:
        lines = [self.summary, *(each for each in self.problems[:_MAX_NAMED] if each not in self.summary)]
        for group in self.groups:
            workers = f" ({_named('worker', group.workers)})" if group.workers else ""
            more = len(group.frames) - _MAX_FRAMES_SHOWN
            lines += [
                f"{_named('Rank', group.ranks)}{workers}:",
                *(f"  {each}" for each in group.frames[:_MAX_FRAMES_SHOWN]),
            ]
            lines += [f"  and {more} more"] * (more > 0)
        return lines


def read_processes(text: str, rank: int, node: str | None) -> list[Process]:
    """From the output of `templates/pod/stacks.sh`."""
    processes: list[Process] = []
    for line in text.splitlines():
        if found := _PROCESS.fullmatch(line):
            pid, state, worker, channel, why, name = found.groups()
            process = Process(
                rank=rank, node=node, pid=int(pid), name=name, state=state, why_no_stack=_WHY.get(why, "")
            )
            process.worker, process.waits_in = int(worker) if worker.isdecimal() else None, channel.strip("-0")
            processes.append(process)
        elif processes and (frame := _FRAME.fullmatch(line)):
            processes[-1].frames.append(f"{frame[1]}:{frame[2]} in {frame[3]}")
    return processes


def compare(processes: list[Process], problems: list[str], now: float) -> Stacks:
    training = [each for each in processes if each.trains]
    # A program that Python has started says less than the line that started it.
    training = [each for each in training if each.why_no_stack != _WHY["native"]] or training
    groups = _grouped(training)
    stacks = Stacks(at=now, processes=processes, problems=problems)
    stacks.groups = [_group(each) for each in (*groups, *_grouped(each for each in processes if _feeds(each)))]
    if not any(each.frames or each.why_no_stack in (_WHY["stopped"], _WHY["silent"]) for each in training):
        why = problems[0] if problems else training[0].why_no_stack if training else "Only a shell is running."
        stacks.summary = f"No stacks could be taken. {why}"
    elif len(groups) == 1:
        where = "It is at" if len(training) == 1 else "All its processes are at"
        stacks.summary = f"{where} {_where(training[0])}"
    elif odd := _odd_ones(groups):
        ranks = sorted({each.rank for each in odd})
        stacks.odd_rank = ranks[0] if len(ranks) == 1 else None
        who = _named("Rank", ranks) + (
            f" (worker {odd[0].worker})" if len(odd) == 1 and odd[0].worker is not None else ""
        )
        stacks.summary = f"{who} differ{'s' * (len(ranks) == 1)} from the rest, at {_where(odd[0])}"
    else:
        stacks.summary = f"Its processes are in {len(groups)} different places, and none stands out."
    return stacks


def _feeds(process: Process) -> bool:
    return any(frame.endswith("in _worker_loop") for frame in process.frames)


def _grouped(processes: Iterable[Process]) -> list[list[Process]]:
    """The smallest first."""
    groups = defaultdict(list)
    for process in processes:
        groups[process.place].append(process)
    return sorted(groups.values(), key=len)


def _group(alike: list[Process]) -> Group:
    workers = sorted({each.worker for each in alike if each.worker is not None})
    return Group(sorted({each.rank for each in alike}), workers, len(alike), list(alike[0].place))


def _odd_ones(groups: list[list[Process]]) -> list[Process]:
    """Those that do not answer; else those outside a majority; else those that the rest wait for in a collective."""
    everyone = [process for group in groups for process in group]
    stuck = [each for each in everyone if each.why_no_stack in (_WHY["stopped"], _WHY["silent"])]
    if 0 < len(stuck) < len(everyone):
        return stuck
    ranks = {each.rank for each in everyone}  # A process that every rank has tells nothing.
    if 2 * len(groups[-1]) > len(everyone):
        rest = [group for group in groups[:-1] if len(ranks) == 1 or {each.rank for each in group} != ranks]
        return [process for group in rest for process in group]
    outside = [each for each in everyone if not any(map(_COLLECTIVE.search, each.frames[:3]))]
    return outside if len(outside) < len(everyone) else []


def _where(process: Process) -> str:
    return (
        f"{process.frames[0]}." if process.frames else f"process {process.pid} ({process.name}). {process.why_no_stack}"
    )


def _named(noun: str, numbers: list[int]) -> str:
    listed = ", ".join(map(str, numbers[:_MAX_NAMED])) + ", …" * (len(numbers) > _MAX_NAMED)
    return f"{noun}{'s' * (len(numbers) > 1)} {listed}"
