"""How long `tao-airflow usage` takes over a year of jobs, from the start of its process to its end."""

import json
import os
import random
import resource
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.figures import Figure
from tao_airflow.state.usage import DAY_SECONDS, Span, Use
from tao_airflow.store.store import Store
from tests.support.stored_jobs import add_job

LIVE, UNCHECKED, RUNS = 100, 200, 5


def fill(store: Store, jobs: int) -> float:
    """As the watchers and the janitor leave it. Returns the GPU-hours of the ended jobs."""
    dice, now, uses = random.Random(0), time.time(), []
    for number in range(jobs):
        end, team = now - dice.uniform(0, 365 * DAY_SECONDS), dice.randrange(50)
        start, tags = end - dice.lognormvariate(8, 1.5), {"project": f"project-{dice.randrange(200)}"}
        pods = range(dice.choice([1, 1, 1, 2, 4]))
        spans = tuple(Span(start + pod, end + pod, 8, "NVIDIA-H100-80GB-HBM3", 2.5) for pod in pods)
        whose = f"team-{team}", f"user-{dice.randrange(500)}", f"dag_{team}", "https://airflow.example.com"
        uses.append(Use(f"dino-train-{number:06x}", spans[-1].end, *whose, tags, dice.random(), spans))
    store.ledger.add(uses, now)
    store.ledger.set_checked_ids(use.id for use in uses)
    (records := Path(store.location, "jobs")).mkdir()
    for use in uses:  # They are listed, and never read.
        (records / f"{use.id}.json").touch()
    return sum(span.gpu_seconds for use in uses for span in use.spans) / 3600


async def measure(folder: Path, quick: bool) -> list[Figure]:
    jobs, store = 2000 if quick else 100_000, Store(str(folder / "store"))
    hours = fill(store, jobs)
    (teams := folder / "teams.yaml").write_text("prices: {default: 1.0}")
    environment = os.environ | {"AIRFLOW__TAO__STORE": store.location, "AIRFLOW__TAO__TEAMS": str(teams)}
    for number in range(LIVE):
        add_job(store, f"live-{number}", "RUNNING", hours=0.01)

    def timed(*arguments: str) -> tuple[float, str]:
        command, began = [sys.executable, "-m", "tao_airflow.cli", *arguments], time.perf_counter()
        output = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout
        return time.perf_counter() - began, output

    ours, processor = [], []
    for run in range(RUNS):
        for number in range(UNCHECKED):
            add_job(store, f"ended-{run}-{number}")
        hours += 2 * UNCHECKED
        before = _cpu_of_children()
        seconds, output = timed("usage", "--json")
        assert 0 <= sum(row["gpu_hours"] for row in json.loads(output)) - hours < LIVE
        ours.append(seconds)
        processor.append(_cpu_of_children() - before)
    return [Figure(f"`usage` over {jobs:,} jobs", "s", ours, limit=2), Figure("Its CPU", "s", processor)]


def _cpu_of_children() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
