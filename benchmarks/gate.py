"""The capacity gate on a large cluster: real Node and Pod objects, with no kubelet or scheduler behind them."""

import asyncio
import json
import sys
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.figures import Figure
from benchmarks.rig import KUBECTL, OURS, Rig, many, our_job, plain_job, rig_in, say, timed
from benchmarks.triggerer import our_trigger, triggerer_in
from tao_airflow.context import open_context
from tao_airflow.engine.planning import Plan
from tao_airflow.job.documents.nested import Json
from tao_airflow.job.model import parse_job
from tao_airflow.scheduling.capacity import verdicts
from tao_airflow.scheduling.capacity.demand import Demand
from tao_airflow.state.lease import Host
from tao_airflow.state.sites import ClusterRef
from tao_airflow_sandbox import objects
from tao_airflow_sandbox.objects import GPUS_PER_NODE, NAMESPACE

_PODS_A_NODE, _SHAPES = 10, 8
_ONE = "one job"
_POOL = {"pool": "large"}


def _job(gpus: int) -> Json:
    return our_job("train", gpu_count=gpus, node_selector=_POOL)


def _demand(rig: Rig, gpus: int) -> Demand:
    return Plan(parse_job(_job(gpus)), ClusterRef(OURS), NAMESPACE).demand(rig.ctx.settings)


def _pod(name: str, node: int, gpus: int) -> Json:
    env = {f"SETTING_{number}": "some value" for number in range(10)}
    pod: Json = plain_job("", "train", env, nodeName=f"large-{node}")["spec"]["template"]
    pod["spec"]["containers"][0]["resources"] = {"limits": {"cpu": "4", "memory": "16Gi", "nvidia.com/gpu": gpus}}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "namespace": NAMESPACE}} | pod


async def _grow(rig: Rig, numbers: range) -> None:
    """Each node's GPUs are all taken."""

    async def add(number: int) -> None:
        node, call = objects.node(f"large-{number}"), rig.admin.client.call
        size = node["status"]["capacity"] | {"cpu": "96", "memory": "1Ti", "pods": "110"}
        node["metadata"]["labels"] |= _POOL
        node["status"] = {"capacity": size, "allocatable": size, "conditions": [{"type": "Ready", "status": "True"}]}
        await call("POST", "/api/v1/nodes", node)
        await call("PATCH", f"/api/v1/nodes/large-{number}", {"spec": {"taints": None}})
        for slot in range(_PODS_A_NODE):
            await rig.admin.create(_pod(f"pod-{number}-{slot}", number, GPUS_PER_NODE if slot == 0 else 0))

    await many(map(add, numbers))


async def _ask(wanted: Demand, expected: str = "later") -> float:
    began = time.monotonic()
    async with open_context(Host.COMMAND) as ctx:
        if (answer := await verdicts.current_verdict(ctx, ClusterRef(OURS), wanted)).verdict != expected:
            raise RuntimeError(f"The gate should have said {expected}: {answer}")
    return time.monotonic() - began


async def _churn(rig: Rig) -> None:
    """Ten changes a second that free no GPU."""
    while True:
        await rig.admin.create(_pod("passing", 0, 0))
        await asyncio.sleep(0.1)
        await rig.admin.delete("Pod", NAMESPACE, "passing", now=True)
        await asyncio.sleep(0.1)


class _Waiting(NamedTuple):
    requests: int
    store_writes: int
    cpu: float
    lag: float
    admission: float  # Seconds from a freed node to the moment that its next job's task is due to resume.


async def _store_writes(rig: Rig, window: float) -> int:
    """Each write replaces the queue's file."""
    versions, end = set(), time.monotonic() + window
    while time.monotonic() < end:
        versions.add((rig.folder / "store/queue.json").stat().st_mtime_ns)
        await asyncio.sleep(0.02)
    return len(versions) - 1


async def _waiting(rig: Rig, count: int, node: int, window: float) -> _Waiting:
    """The first in line takes a whole node."""
    gpus = [GPUS_PER_NODE - number % _SHAPES for number in range(count)]
    jobs = [(await rig.open(f"{count}-{number}", _job(each))).id for number, each in enumerate(gpus)]
    async with triggerer_in(rig, f"gates-{count}") as triggerer:
        # A first trigger loads the modules, which is no cost of the cluster's size.
        await triggerer.all_resumed(triggerer.defer([our_trigger("no-such-job")]))
        began = time.time()
        await triggerer.all_say(tasks := triggerer.defer([our_trigger(job, "gate") for job in jobs]), "Capacity:")
        churn = asyncio.create_task(_churn(rig))
        cpu, writes = await asyncio.gather(triggerer.cpu_share(window), _store_writes(rig, window))
        # A watch is renewed every two minutes or so, however many wait.
        requests, freed = sum(each.verb != "watch" for each in rig.requests(OURS, began)), time.time()
        await rig.admin.delete("Pod", NAMESPACE, f"pod-{node}-0", now=True)
        await triggerer.all_resumed(tasks[:1])
        churn.cancel()
        await rig.admin.create(_pod(f"pod-{node}-0", node, GPUS_PER_NODE))
        found = _Waiting(requests, writes, cpu, triggerer.worst_lag(began), triggerer.last_resumed_at() - freed)
    (rig.folder / "store/queue.json").unlink()
    return found


async def measure(folder: Path, quick: bool) -> list[Figure]:
    nodes, waiters, repeats, window = (50, 20, 1, 16) if quick else (1000, 500, 3, 45)
    async with rig_in(folder) as rig:
        for program in ("controllers", "scheduler"):  # They would find the nodes silent, and evict their pods.
            rig.sandbox.supervisor.kill(program)
        wanted, job_file = _demand(rig, GPUS_PER_NODE), folder / "job.json"
        job_file.write_text(json.dumps(_job(GPUS_PER_NODE)))
        empty = median([await _ask(wanted, "never") for _ in range(7)])
        await _grow(rig, range(nodes // 10))
        small = [await _ask(wanted) - empty for _ in range(7)]
        say(f"growing the cluster to {nodes} nodes")
        await _grow(rig, range(nodes // 10, nodes))
        large, ours, kubectl = [], [], []
        for _ in range(repeats):
            large.append(await _ask(wanted) - empty)
            command = ["capacity", str(job_file), f"--kubernetes-conn-id={OURS}"]
            ours.append(await timed([sys.executable, "-m", "tao_airflow.cli", *command]))
            kubectl.append(await timed(rig.kubectl("get", "nodes,pods", "--all-namespaces", "--output=json")))
        say("waiting at the gate")
        one, all_ = await _waiting(rig, 1, 1, window), await _waiting(rig, waiters, 2, window)
    size = f"{nodes:,} nodes and {nodes * _PODS_A_NODE:,} pods"
    return [
        Figure(f"`tao-airflow capacity` on {size}", "s", ours, f"`{KUBECTL} get nodes,pods -A -o json`", kubectl, 1.0),
        Figure(
            "The gate alone, less its time on an empty cluster",
            "s",
            large,
            "ten times a tenth of that size",
            [10 * median(small)],
            1.2,
        ),
        Figure(
            f"API requests of {waiters} jobs of {_SHAPES} shapes at the gate",
            "",
            [all_.requests],
            _ONE,
            [one.requests],
            1.2,
        ),
        Figure(f"Their writes to the store in {window} s", "", [all_.store_writes], _ONE, [one.store_writes]),
        Figure("Their CPU, at ten pod changes a second", "% of a core", [all_.cpu], _ONE, [one.cpu]),
        Figure("Their worst event-loop lag, the first list included", "s", [all_.lag], limit=0.2),
        Figure("A node is freed → the first one's task is due to resume", "s", [all_.admission], limit=2),
    ]
