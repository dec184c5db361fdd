"""Whether teams get their shares under backlog, and what a round of the gate costs with many of them.

BENCH_TRACE names a CSV file to replay beside the seeded trace.
"""

import asyncio
import math
import os
import random
import time
import timeit
from dataclasses import asdict, replace
from pathlib import Path

from benchmarks.figures import Figure
from benchmarks.rig import OURS, Rig, our_job, rig_in, say, until
from benchmarks.simulation import GPU, GPUS_PER_NODE, SIZES, Job
from benchmarks.team_replay import TeamReplay, read_trace, seeded_trace
from tao_airflow.engine.planning import plan_job
from tao_airflow.engine.watching import stop_job
from tao_airflow.job.documents.nested import Json
from tao_airflow.job.model import parse_job
from tao_airflow.scheduling.admission.decision import decide
from tao_airflow.scheduling.admission.pools import judge_demand
from tao_airflow.scheduling.admission.rounds import ClusterState
from tao_airflow.scheduling.capacity.demand import Demand, demand_of
from tao_airflow.scheduling.capacity.view import ClusterView, slim_node, slim_pod
from tao_airflow.state import labels
from tao_airflow.state.outcome import canceled
from tao_airflow.state.queue import GateQueue, QueueEntry, demand_key
from tao_airflow.state.reasons import Reason
from tao_airflow.state.shares import Account, Holding
from tao_airflow.state.updates import no_log
from tao_airflow.supervisor.jobs import look_after_job
from tao_airflow.supervisor.submitting import open_checked
from tests.support import builders, trainers

_LOAD, _TRACE = 2, "BENCH_TRACE"
_BY_ARRIVAL = "without teams"


def _flooded(jobs: list[Job], team: str) -> list[Job]:
    return [replace(job, id=f"{job.id}-{copy}") for job in jobs for copy in range(10 if job.team == team else 1)]


def _replayed(name: str, jobs: list[Job], rounds: int) -> list[Figure]:
    """Work arrives twice as fast as it can be done. The first tenth, in which the backlog builds up, is not counted."""
    end = jobs[-1].arrives
    nodes = math.ceil(sum(job.gpus * job.seconds for job in jobs) / end / _LOAD / GPUS_PER_NODE)
    shares = {team: 1.0 + number % 3 for number, team in enumerate(sorted({job.team for job in jobs}))}
    figures, name = [], f"{name} on {nodes} nodes"
    for case, trace in ((name, jobs), (f"{name}, one team tenfold", _flooded(jobs, next(iter(shares))))):
        errors, in_use = [], []
        for given in (shares, {}):
            say(f"{case}: {len(trace):,} jobs, {'by shares' if given else _BY_ARRIVAL}")
            hours = TeamReplay(nodes, end / rounds, shares=given).hours_by_team(trace, end / 10, end)
            due = {team: sum(hours.values()) * share / sum(shares.values()) for team, share in shares.items()}
            errors.append([100 * max(abs(hours[team] / due[team] - 1) for team in shares)])
            in_use.append([100 * sum(hours.values()) / (nodes * GPUS_PER_NODE * 0.9 * end / 3600)])
        figures += [
            Figure(f"{case}: the team furthest from its share", "%", errors[0], limit=5),
            Figure(f"The same, {_BY_ARRIVAL}", "%", errors[1]),
            Figure(f"{case}: GPU time in use", "%", in_use[0], limit=95, at_least=True),
            Figure(f"The same, {_BY_ARRIVAL}", "%", in_use[1]),
        ]
    return figures


def _round_seconds(waiters: int, teams: int, nodes: int) -> list[float]:
    """On a full cluster, with jobs of five sizes, and a guarantee and a max_gpus for each team."""
    dice, now = random.Random(1), time.time()
    names = [f"node-{number}" for number in range(nodes)]
    pods = [builders.pod(f"{name}-{each}", name, 2) for name in names for each in range(GPUS_PER_NODE // 2)]
    for pod in pods:
        pod["metadata"] |= {
            "namespace": "tao",
            "labels": {labels.STORE: "store", labels.JOB_ID: pod["metadata"]["name"]},
        }
    view = ClusterView([slim_node(builders.node(name)) for name in names], map(slim_pod, pods), quotas=[])
    demands = [asdict(demand_of(builders.job(math.ceil(gpus / 8), min(gpus, 8)), GPU)) for gpus in SIZES]
    judged = {demand_key(each): judge_demand(Demand(**each), view, autoscaled=False) for each in demands}
    account = Account(guaranteed_gpus=8, max_gpus=64, day=now)
    queue = GateQueue(accounts={f"team-{number}": account for number in range(teams)})
    for pod in pods:
        queue.holdings[pod["metadata"]["name"]] = Holding(team=dice.choice(list(queue.accounts)), gpus=2, since=now)
    for number in range(waiters):
        gpus, demand = dice.choice(list(zip(SIZES, demands, strict=True)))
        own: Json = {"team": f"team-{number % teams}", "gpus": gpus, "demand": demand_key(demand)}
        queue.join(str(number), QueueEntry(job_id=str(number), cluster=["a"], since=number, **own), demand, now)
    state = ClusterState(["a"], view, judged, "store")
    return timeit.repeat(lambda: decide(queue, queue.entries.keys(), state, now), number=1, repeat=5)


async def _take_back(rig: Rig, number: int) -> tuple[float, int]:
    """The seconds until the claimant's command runs, and the steps that the borrower makes twice."""

    async def start(command: str, team: str, **fields: object) -> tuple[str, asyncio.Task[None]]:
        job = parse_job(our_job(command, team=team, gpu_count=GPUS_PER_NODE, **fields))
        attempt = await open_checked(rig.ctx, await plan_job(rig.ctx, job, OURS), no_log)
        return attempt.id, asyncio.create_task(look_after_job(rig.ctx, attempt.id, no_log))

    steps, began = rig.sandbox.volume / f"{number}.steps", rig.sandbox.volume / f"{number}.began"
    script = trainers.job(STEPS=100_000, STEP_SECONDS=0.2, STEPS_FILE=f"/data/{steps.name}")
    borrower, watching = await start("python with_lightning.py", "speech", num_nodes=2, **script)
    await until(lambda: len(trainers.steps_in(steps)) > 30, "the borrower's steps")
    asked = time.time()
    _, claiming = await start(f"touch /data/{began.name}", "vision")
    await until(began.exists, "the claimant's start")
    before = trainers.steps_in(steps)
    first = (await until(lambda: trainers.steps_in(steps)[len(before) :], "the borrower to resume"))[0]
    await asyncio.gather(claiming, watching, stop_job(rig.ctx, borrower, canceled(Reason.CANCELED, "It is measured.")))
    return began.stat().st_mtime - asked, before[-1] + 1 - first


async def measure(folder: Path, quick: bool) -> list[Figure]:
    (file := folder / "teams.yaml").write_text("teams: {vision: {guaranteed_gpus: 8}, speech: {}}")
    async with rig_in(folder) as rig:
        rig.ctx.settings = replace(rig.ctx.settings, teams=str(file))
        seconds, steps = zip(*[await _take_back(rig, number) for number in range(1 if quick else 3)], strict=True)
    figures = [
        Figure(
            "A job within its guarantee is submitted → it runs, with the borrower's save", "s", [*seconds], limit=15
        ),
        Figure("Steps that the borrower loses, at most", "", [max(steps)], limit=1),
        Figure("One round with 10,000 waiters of 50 teams", "s", _round_seconds(10_000, 50, 100), limit=1),
    ]
    for count in (3000,) if quick else (3000, 30_000):
        figures += _replayed("Seeded trace", seeded_trace(count), 4000)
    if path := os.environ.get(_TRACE):
        figures += _replayed(Path(path).name, read_trace(Path(path)), 2000)
    return figures
