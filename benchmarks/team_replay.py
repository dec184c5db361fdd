"""Replays teams' jobs through the gate's order and placement, on a cluster without delays."""

import csv
import random
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from benchmarks.simulation import SIZES, Job, Simulation
from tao_airflow.job.documents.nested import Json
from tao_airflow.state.line import drains, line_of
from tao_airflow.state.queue import GateQueue, QueueEntry
from tao_airflow.state.shares import HOUR, Account, Holding, weight_at_age

_FRONT = 60  # Of each team's line, which can grow to tens of thousands. No job further back could start.


def read_trace(path: Path) -> list[Job]:
    """Its columns are team, gpus, submitted and seconds."""
    with path.open(newline="", encoding="utf-8-sig") as file:
        rows = [row for row in csv.DictReader(file) if int(row["gpus"])]
    jobs = [
        Job(f"job-{number}", float(row["submitted"]), int(row["gpus"]), float(row["seconds"]), team=row["team"])
        for number, row in enumerate(rows)
    ]
    return sorted(jobs, key=lambda job: job.arrives)


def seeded_trace(count: int) -> list[Job]:
    """Six teams over a week. Half of the jobs take under an hour, and a few take days."""
    dice = random.Random(1)
    sizes = dice.choices(list(SIZES), [weight**3 for weight in SIZES.values()], k=count)
    arrivals = sorted(dice.uniform(0, 7 * 86400) for _ in sizes)
    return [
        Job(f"job-{number}", at, gpus, min(dice.lognormvariate(8.2, 1.3), 3 * 86400), team=f"team-{number % 6}")
        for number, (at, gpus) in enumerate(zip(arrivals, sizes, strict=True))
    ]


@dataclass
class TeamReplay(Simulation):
    """Without `shares`, in the order of a site that has no teams."""

    shares: dict[str, float] = field(default_factory=dict)
    _lines: dict[str, dict[str, Job]] = field(default_factory=lambda: defaultdict(dict))
    _recent_hours: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    def hours_by_team(self, jobs: list[Job], start: float, end: float) -> dict[str, float]:
        """Replays up to `end`, and returns the GPU-hours in which each team's jobs worked from `start` on."""
        arriving = iter(jobs)
        coming = next(arriving, None)
        while self.now < end:
            self.now += self.tick
            self._end_jobs()
            while coming and coming.arrives <= self.now:
                self._lines[coming.team][coming.id], coming = coming, next(arriving, None)
            self.waiting = self._in_order(
                [job for line in self._lines.values() for job in islice(line.values(), _FRONT)]
            )
            for job in self.start(self.decide()):
                del self._lines[job.team][job.id]
        hours = dict.fromkeys((job.team for job in jobs), 0.0)
        for job in [each for each in jobs if each.id in self.started]:
            began = self.started[job.id]
            hours[job.team] += job.gpus * max(min(began + job.seconds, end) - max(began, start), 0) / HOUR
        return hours

    def drains(self, job: Job) -> float:
        return drains(self.leads_since.get(job.id), self.now) if self.shares else super().drains(job)

    def _end_jobs(self) -> None:
        for team in self._recent_hours:
            self._recent_hours[team] *= weight_at_age(self.tick)
        for job, _ in list(self.running.values()):
            if self.started[job.id] + job.seconds <= self.now:
                self._recent_hours[job.team] += self._holding(job).recent_hours(self.now)
                del self.running[job.id]

    def _holding(self, job: Job) -> Holding:
        return Holding(team=job.team, gpus=job.gpus, since=self.started[job.id])

    def _in_order(self, jobs: list[Job]) -> list[Job]:
        by_id = {job.id: job for job in jobs}
        queue = GateQueue(
            entries={job.id: self._entry(job) for job in jobs},
            accounts={
                team: Account(share=share, day=self.now, recent_hours=self._recent_hours[team])
                for team, share in self.shares.items()
            },
            holdings={job.id: self._holding(job) for job, _ in self.running.values()},
        )
        return [by_id[key] for key in line_of(queue, queue.entries, self.now)]

    def _entry(self, job: Job) -> QueueEntry:
        own: Json = {"team": job.team, "gpus": job.gpus, "leads_since": self.leads_since.get(job.id)}
        return QueueEntry(job_id=job.id, cluster=[], demand="", since=job.arrives, **own)
