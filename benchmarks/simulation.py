"""Replays a workload through the gate's pure queue, on a cluster without delays."""

import heapq
import math
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache

from tao_airflow.scheduling.admission.schedule import Admitted, Blocked, Holder, Need, Pool, Shape, Waiter, schedule

GPU, GPUS_PER_NODE = "nvidia.com/gpu", 8
# GPUs, and how often a job has that many.
SIZES = {1: 6, 2: 5, 4: 4, 8: 3, 16: 2}


@dataclass(frozen=True)
class Job:
    id: str
    arrives: float
    gpus: int
    seconds: float
    limit: float = math.inf  # Its run_timeout.
    priority: int = 0
    team: str = ""

    @property
    def pods(self) -> int:
        return math.ceil(self.gpus / GPUS_PER_NODE)

    @property
    def gpus_a_pod(self) -> int:
        return self.gpus // self.pods


def workload(seed: int, jobs: int, nodes: int, seconds: tuple[int, int], load: float) -> list[Job]:
    """Work arrives `load` times as fast as the cluster can do it. Each run_timeout is a fifth too long."""
    dice = random.Random(seed)
    sizes = [size for size, weight in SIZES.items() for _ in range(math.ceil(jobs * weight / sum(SIZES.values())))]
    drawn = [(gpus, dice.randint(*seconds)) for gpus in dice.sample(sizes, jobs)]
    gap = sum(gpus * length for gpus, length in drawn) / (nodes * GPUS_PER_NODE * load) / jobs
    return [
        Job(f"job-{number}", number * gap, gpus, length, math.ceil(1.2 * length))
        for number, (gpus, length) in enumerate(drawn)
    ]


def share_in_use(jobs: Sequence[Job], nodes: int, last_end: float) -> float:
    """Percent of the GPU time from the first arrival to the last end in which jobs worked."""
    return 100 * sum(job.gpus * job.seconds for job in jobs) / (nodes * GPUS_PER_NODE * last_end)


@dataclass
class Simulation:
    """With a `tick`, events are gathered into rounds that far apart."""

    nodes: int
    tick: float = 0.0
    now: float = 0.0
    waiting: list[Job] = field(default_factory=list)
    running: dict[str, tuple[Job, list[str]]] = field(default_factory=dict)
    started: dict[str, float] = field(default_factory=dict)
    leads_since: dict[str, float] = field(default_factory=dict)
    round_seconds: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        names = [f"node-{number}" for number in range(self.nodes)]
        self._names = names
        self._shape = cache(lambda pods, gpus: Shape(Need(names, {GPU: gpus}, pods), (), GPU))

    def run(
        self, jobs: Sequence[Job], on_round: Callable[[dict[str, Admitted | Blocked]], None] | None = None
    ) -> float:
        """Returns when the last job ended. `on_round` sees each round's decisions before they take effect."""
        events = [(job.arrives, number, job) for number, job in enumerate(jobs)]
        heapq.heapify(events)
        order = {job.id: number for number, job in enumerate(jobs)}
        while events:
            self.now = math.ceil(events[0][0] / self.tick) * self.tick if self.tick else events[0][0]
            while events and events[0][0] <= self.now:
                _, _, job = heapq.heappop(events)
                if not self.running.pop(job.id, None):
                    self.waiting.append(job)
            self.waiting.sort(key=lambda job: (-job.priority, job.arrives))
            decisions = self.decide()
            if on_round:
                on_round(decisions)
            for job in self.start(decisions):
                heapq.heappush(events, (self.now + job.seconds, order[job.id], job))
            self.waiting = [job for job in self.waiting if job.id not in self.started]
        return self.now

    def start(self, decisions: dict[str, Admitted | Blocked]) -> list[Job]:
        """Returns those that were admitted."""
        for job in self.waiting:
            if isinstance(decision := decisions[job.id], Admitted):
                self.running[job.id], self.started[job.id] = (job, decision.nodes), self.now
            elif decision.idles_gpus:
                self.leads_since.setdefault(job.id, self.now)
        return [job for job in self.waiting if job.id in self.started]

    def drains(self, job: Job) -> float:
        return math.inf

    def decide(self) -> dict[str, Admitted | Blocked]:
        began = time.perf_counter()
        pools = {name: Pool(name, {GPU: GPUS_PER_NODE}) for name in self._names}
        for job, nodes in self.running.values():
            ends_at = None if math.isinf(job.limit) else self.started[job.id] + job.limit
            for node in nodes:
                pools[node].give(Holder(job.id, {GPU: job.gpus_a_pod}, True, ends_at))
        waiters = [
            Waiter(job.id, self._shape(job.pods, job.gpus_a_pod), job.limit, self.drains(job)) for job in self.waiting
        ]
        decisions = schedule(waiters, pools, self.now)
        self.round_seconds.append(time.perf_counter() - began)
        return decisions
