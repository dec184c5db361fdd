"""From a fault to the next step of a real two-node PyTorch training."""

import asyncio
import json
import random
import shutil
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from benchmarks.figures import Figure
from benchmarks.latency import PRELOAD, whole_airflow
from benchmarks.rig import KUBECTL, OURS, STOCK, Rig, our_job, plain_job, rig_in, say, timed, until
from tao_airflow.job.documents.nested import Json
from tao_airflow.job.overlay_merge import merge_overlay
from tao_airflow.reporting.status import job_status
from tao_airflow.training.goodput import describe_goodput
from tao_airflow_sandbox.objects import GPUS_PER_NODE, NAMESPACE
from tests.support.airflow_api import Run
from tests.support.conda_jobs import on_two_nodes_with
from tests.support.tao import evict

FAULTS = ("eviction", "crash", "gpu_error", "hang")
_TRAINER = Path(__file__).parents[1] / "tests/torch/long_run.py"
_TORCHRUN = (
    "exec torchrun --nnodes 2 --nproc_per_node 1 --node_rank $NODE_RANK --master_addr $MASTER_ADDR --master_port 29500 "
    "/data/long_run.py /data/{who}"
)
_HANG_SECONDS = 30
_TRAINING_SECONDS = (6, 16)  # Between two faults. The range is that of the stock trigger's polls.


class Training:
    """One contender's, which notes its steps and faults in a folder on the volume."""

    def __init__(self, rig: Rig, who: str) -> None:
        self._rig, self._folder = rig, rig.sandbox.volume / who
        self._folder.mkdir()
        for name in ("steps", "faults"):
            (self._folder / name).touch()

    async def suffer(
        self, series: list[tuple[str, int, float]], on_fault: Callable[[], Awaitable[None]] | None
    ) -> list[float]:
        """The seconds that each fault cost. With `on_fault` nobody has to notice a hang."""
        job, lost = (await self._first_step_after(""))[1], []
        for fault, rank, pause in series:
            await asyncio.sleep(pause)
            struck = await self._strike(job, fault, rank)
            if on_fault:
                await on_fault()
            stepped, job = await self._first_step_after(job)
            lost.append(stepped - struck - _HANG_SECONDS * (fault == "hang" and not on_fault))
            say(f"{self._folder.name}: {fault} of rank {rank} cost {lost[-1]:.1f} s")
        (self._folder / "finish").touch()
        return lost

    async def _strike(self, job: str, fault: str, rank: int) -> float:
        if fault == "eviction":
            selector = f"job-name={job},batch.kubernetes.io/job-completion-index={rank}"
            [pod], now = await self._rig.admin.items("Pod", NAMESPACE, labelSelector=selector), time.time()
            await asyncio.to_thread(evict, self._rig.sandbox, pod)
            return now
        before = len(self._notes("faults"))
        (self._folder / f"{fault}-{rank}").touch()
        return float((await until(lambda: self._notes("faults")[before:], "the fault", every=0.01))[0][0])

    async def _first_step_after(self, job: str) -> tuple[float, str]:
        """Its time and its Job."""
        known = {note[1] for note in self._notes("steps")} if job else set()
        at, new, *_ = await until(
            lambda: next((note for note in self._notes("steps") if note[1] not in known), None), "a step", every=0.3
        )
        return float(at), new

    def _notes(self, name: str) -> list[list[str]]:
        return [line.split() for line in (self._folder / name).read_text().split("\n")[:-1]]


async def add_service(rig: Rig, who: str) -> None:
    spec = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {"training": who}}
    metadata = {"name": who, "namespace": NAMESPACE}
    await rig.admin.create({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec})


def _plain_job(who: str, name: str, **env: str) -> Json:
    return two_node_job(who, name, _TORCHRUN.format(who=who), on_two_nodes_with("torch"), **env)


def two_node_job(who: str, name: str, command: str, packages: Json, **env: str) -> Json:
    """An Indexed Job with the image and variables of `packages`, whose pods are known through the Service `who`."""
    job = plain_job(name, command, {}, subdomain=who)
    job["spec"] |= {"completionMode": "Indexed", "completions": 2, "parallelism": 2}
    pod, overlay = job["spec"]["template"]["spec"], packages.get("pod_overlay", {}).get("spec", {})
    own_name = {"name": "TAO_JOB_ID", "valueFrom": {"fieldRef": {"fieldPath": "metadata.labels['job-name']"}}}
    rank = {"fieldRef": {"fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
    variables = packages["env_vars"] | env | {"MASTER_ADDR": f"$(TAO_JOB_ID)-0.{who}"}
    container = overlay.get("containers", [{}])[0] | {
        "name": "base",
        "image": packages["image"],
        "resources": {"limits": {"nvidia.com/gpu": str(GPUS_PER_NODE)}},
        "env": [own_name, {"name": "NODE_RANK", "valueFrom": rank}]
        + [{"name": name, "value": value} for name, value in variables.items()],
    }
    job["spec"]["template"] = {
        "metadata": {"labels": {"training": who}},
        "spec": merge_overlay(pod, {"containers": [container], "volumes": overlay.get("volumes", [])}),
    }
    return job


async def _by_kubectl(rig: Rig, series: list[tuple[str, int, float]]) -> list[float]:
    names, manifest = [f"floor-{number}" for number in range(len(series) + 1)], rig.folder / "floor.json"
    running: list[str] = []

    async def replace_job() -> None:
        manifest.write_text(json.dumps(_plain_job(KUBECTL, names.pop(0))))
        deletes = [timed(rig.kubectl("delete", "job", name, "--wait=false")) for name in running]
        await asyncio.gather(*deletes, timed(rig.kubectl("create", "--validate=false", "-f", str(manifest))))
        running[:] = [json.loads(manifest.read_text())["metadata"]["name"]]

    training = Training(rig, KUBECTL)
    await replace_job()
    lost = await training.suffer(series, replace_job)
    await timed(rig.kubectl("wait", "--for=condition=complete", f"job/{running[0]}"))
    return lost


async def _by_airflow(rig: Rig, run: Callable[[], Run], who: str, series: list[tuple[str, int, float]]) -> list[float]:
    training, started = Training(rig, who), run()
    lost = await training.suffer(series, None)
    await until(lambda: started.state() == "success", f"the task of {who} to succeed", every=1)
    return lost


async def measure(folder: Path, quick: bool) -> list[Figure]:
    dice = random.Random(1)
    faults = [fault for _ in range(1 if quick else 3) for fault in dice.sample(FAULTS, len(FAULTS))]
    series = [(fault, dice.randrange(2), dice.uniform(*_TRAINING_SECONDS)) for fault in faults]
    async with rig_in(folder) as rig:
        shutil.copy(_TRAINER, rig.sandbox.volume)
        for who in (STOCK, KUBECTL):
            await add_service(rig, who)
        stock = _plain_job(STOCK, STOCK, COLLECTIVE_TIMEOUT=str(_HANG_SECONDS))
        pod_file = folder / "stock-pod.json"
        pod_file.write_text(json.dumps({"apiVersion": "v1", "kind": "Pod", **stock["spec"]["template"]}))
        own = {"gpu_count": GPUS_PER_NODE, "checkpoint": "last.pt", "progress_timeout": _HANG_SECONDS}
        job = our_job(_TORCHRUN.format(who=OURS), **on_two_nodes_with("torch"), **own)
        with whole_airflow(rig, "airflow", PRELOAD, (OURS, "stock_retrying")) as airflow:

            def trigger(dag_id: str, conf: Json) -> Callable[[], Run]:
                return lambda: Run(airflow, dag_id, airflow.client.trigger(dag_id, conf).run_id)

            theirs = await _by_airflow(rig, trigger("stock_retrying", {"pod": str(pod_file)}), STOCK, series)
            ours = await _by_airflow(rig, trigger(OURS, {"job": job}), OURS, series)
            floor = await _by_kubectl(rig, series)
        report = job_status(rig.store, rig.store.latest_attempt(rig.store.ids()[0]).id, time.time())
        say(f"our own report: {describe_goodput(report['goodput_seconds'])}")
    return _figures(faults, ours, floor, theirs)


def _figures(faults: list[str], ours: list[float], floor: list[float], stock: list[float]) -> list[Figure]:
    def of(fault: str, samples: list[float]) -> list[float]:
        return [seconds for each, seconds in zip(faults, samples, strict=True) if each == fault]

    def added(samples: list[float]) -> list[float]:
        return [own - least for own, least in zip(samples, floor, strict=True)]

    return [
        Figure("A fault → the next training step (mean)", "s", ours, "the floor", floor, limit=1.5, by_mean=True),
        Figure("What that adds to the floor (mean)", "s", added(ours), STOCK, added(stock), limit=0.25, by_mean=True),
        *(
            Figure(f"The next step after {name}", "s", of(fault, ours), "the floor", of(fault, floor))
            for fault, name in zip(FAULTS, ("an eviction", "a crash", "a GPU error", "a hang"), strict=True)
        ),
    ]
