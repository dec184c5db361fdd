"""Simulated GPUs: seeded runs with noise, healthy or with one fault, as the lines that a pod sends."""

import random

from tao_airflow.training.gpus.findings import find
from tao_airflow.training.gpus.history import GpuHistory
from tao_airflow.training.gpus.samples import read_sample

BEGAN = 1_800_000_000
FAULTS = {
    "sleeps": "Idle",
    "takes one GPU": "Unused",
    "waits for data": "Starved",
    "is at its CPU limit": "Starved",
    "saves slowly": "SlowSaves",
    "has a slow clock": "Straggler",
    "has a late rank": "Straggler",
    "overheats": "Throttled",
    "fills its memory": "MemoryFull",
    "needs little memory": "MemoryFree",
    "hangs": "Stuck",
    "has small kernels": "Underused",
}


def row(gpu, use=100, memory=0.6, power=0.9, clock=1.0, slowdown="", traffic=40):
    figures = [gpu, use, traffic, memory * 81559, 81559, power * 700, 700, 60, clock * 1980, 1980]
    return ",".join("" if each is None else str(round(each)) for each in figures) + f",{slowdown}"


def line(rows, doing="", counters=",,,", where=""):
    return f"gpus {counters}|{' '.join(rows)}|{doing}||{where}"


class Trace:
    """It starts, compiles, and then trains with validations and saves. A fault that can, begins later."""

    def __init__(self, seed, fault=None):
        self.fault, self.dice = fault, random.Random(f"{seed}{fault}")
        dice, has_peers = self.dice, fault in ("takes one GPU", "has a slow clock", "has a late rank", "hangs")
        self.ranks, self.gpus = dice.choice([(1, 2), (1, 8), (2, 4), (4, 2), *[(1, 1)] * (not has_peers)])
        self.odd = dice.randrange(self.ranks), dice.randrange(self.gpus)
        self.start, self.compiling = dice.uniform(20, 300), dice.uniform(0, 600)
        self.epoch = dice.uniform(600, 2400)
        self.validation = dice.uniform(0.03, 0.2)
        self.saving = dice.uniform(0.2, 0.4) if fault == "saves slowly" else dice.uniform(0.005, 0.07)
        self.validates_alone = dice.random() < 0.4
        self.use, self.power, self.clock = dice.uniform(78, 100), dice.uniform(0.55, 0.98), dice.uniform(0.8, 1)
        memories = {"fills its memory": (0.975, 0.999), "needs little memory": (0.03, 0.14)}
        self.memory = dice.uniform(*memories.get(fault, (0.2, 0.95)))
        self.severity = dice.uniform(0.35, 0.65)
        self.onset = self.start + self.compiling + dice.uniform(0, 1200)
        self.seconds = self.onset + dice.uniform(2400, 5400)

    def phase(self, at):
        if (trained := at - self.start - self.compiling) < 0:
            return "starting" if at < self.start else "compiling"
        left = 1 - trained % self.epoch / self.epoch
        return "saving" if left < self.saving else "validating" if left < self.saving + self.validation else "training"

    def state(self, at, rank, gpu):
        dice, phase, fault = self.dice, self.phase(at), self.fault if at > self.onset else None
        idle = {"use": 0, "power": 0.1, "clock": 0.17, "memory": self.memory}
        if phase == "starting" or (self.fault == "takes one GPU" and (rank or gpu)):
            return idle | {"memory": 0}
        if fault == "sleeps":
            return idle
        waiting = {"use": 100, "power": dice.gauss(0.19, 0.02), "traffic": 0, "memory": self.memory}
        if fault == "hangs":
            return idle if (rank, gpu) == self.odd else waiting
        use, power, clock, slowdown = self.use, self.power, self.clock, ""
        if phase in ("compiling", "saving"):
            use = dice.choice([0, 0, 0, 8])
        elif phase == "validating" and self.validates_alone and (rank or gpu):
            return waiting
        elif phase == "validating":
            use *= 0.6
        if fault in ("waits for data", "is at its CPU limit"):
            use *= self.severity * dice.uniform(0.3, 1.5)
        elif fault == "has small kernels":
            use *= self.severity / 2
        elif fault == "has a late rank" and (rank, gpu) == self.odd:
            use *= self.severity
        elif fault in ("has a slow clock", "overheats") and (rank, gpu) == self.odd and dice.random() < 0.9:
            clock, slowdown = clock * self.severity, "heat" * (fault == "overheats")
        elif dice.random() < 0.01:
            slowdown = "hardware"  # Drivers also report that as the clock changes.
        use = use and min(max(dice.gauss(use, 6), 0), 100)
        power = max(dice.gauss(0.12 + (power - 0.12) * use / 100, 0.04), 0.08)
        return {"use": use, "power": power, "clock": clock, "slowdown": slowdown, "memory": self.memory}

    def doing(self, at, use):
        """A stack shows a cause only for the share of the time that it takes."""
        if (phase := self.phase(at)) in ("compiling", "saving"):
            return phase
        loads = phase != "training" or (at > self.onset and self.fault in ("waits for data", "is at its CPU limit"))
        return "loading" if loads and self.dice.random() > use / 100 + 0.1 else "other"

    def samples(self):
        at, periods, throttled, waits, doing = 0.0, 0, 0, [0] * self.ranks, [""] * self.ranks
        while (at := at + self.dice.uniform(10, 11)) < self.seconds:
            is_limited = self.phase(at) == "compiling" or (self.fault == "is at its CPU limit" and at > self.onset)
            periods += 100
            throttled += self.dice.randint(55, 100) if is_limited else self.dice.randint(0, 10)
            for rank in range(self.ranks):
                states = [self.state(at, rank, gpu) for gpu in range(self.gpus)]
                use = sum(each["use"] for each in states) / self.gpus
                waits[rank] = waits[rank] + 1 if use < 70 else 0
                if waits[rank] % 6 == 1 or not waits[rank]:
                    doing[rank] = self.doing(at, use) if waits[rank] else ""
                rows = [row(gpu, **state) for gpu, state in enumerate(states)]
                text = line(
                    rows, doing[rank], f"{periods * 400_000},{periods},{throttled},{2**34}", "train.py:7 in main"
                )
                if self.dice.random() > 0.02:
                    yield read_sample(text.encode(), rank, f"gpu-{rank + 1}", BEGAN + at)

    def run(self):
        """The history, the findings at its end, and the kinds that were found at any time."""
        history, found, ever, due = GpuHistory(), [], set(), 0
        for sample in self.samples():
            history.add(sample)
            if sample.at > due:
                stopped = sample.at - BEGAN - self.onset if self.fault in ("hangs", "sleeps") else 0
                found, due = find(history, range(self.ranks), stopped), sample.at + 120
                ever |= {each.kind for each in found}
        return history, found, ever
