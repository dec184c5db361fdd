"""What evictions cost an unmodified script for the real Trainer and the real Lightning."""

import asyncio
import json
import random
import runpy
import shutil
import time
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean

from benchmarks.figures import Figure
from benchmarks.latency import PRELOAD, whole_airflow
from benchmarks.recovery import add_service, two_node_job
from benchmarks.rig import OURS, STOCK, Rig, our_job, rig_in, say, until
from tao_airflow.job.documents.nested import Json
from tao_airflow_sandbox.airflow_local import LocalAirflow
from tao_airflow_sandbox.objects import GPUS_PER_NODE, NAMESPACE
from tests.support import trainers
from tests.support.airflow_api import Run
from tests.support.tao import evict

SCRIPTS = {"Trainer": "with_trainer", "Lightning": "with_lightning"}
TORCHRUN = "torchrun --nproc_per_node 1"  # The job takes whole nodes, which share two cores.
_STEPS_APART, _STEP_SECONDS = 24, 0.1
_STOCK_COMMAND = "exec torchrun --nnodes 2 --node_rank $NODE_RANK --master_addr $MASTER_ADDR --master_port 29500"
_FAULT_EVERY, _SAVE_SECONDS, _WEEKS_NODES = 6 * 3600, 30, 4
_RULE = runpy.run_path(str(Path(__file__).parents[1] / "templates/pod/hook_interval.py"))


@dataclass
class Suffered:
    steps: list[float] = field(default_factory=list)  # Made twice, after each eviction.
    seconds: list[float] = field(default_factory=list)  # From each to the next attempt's first step.
    weights: str = ""


class Contest:
    def __init__(self, rig: Rig, airflow: LocalAirflow, script: str, series: list[tuple[int, int]]) -> None:
        self._rig, self._airflow, self._script, self._series = rig, airflow, script, series

    def _start(self, dag_id: str, conf: Json) -> Run:
        return Run(self._airflow, dag_id, self._airflow.client.trigger(dag_id, conf).run_id)

    def _fields(self, who: str, **variables: object) -> Json:
        steps = _STEPS_APART * (len(self._series) + 2)
        place = f"/data/{who}-{self._script}"
        fields: Json = trainers.job(
            STEPS=steps, STEPS_FILE=f"{place}.steps", WEIGHTS_FILE=f"{place}.weights", **variables
        )
        del fields["code"]
        return fields

    def _start_ours(self, command: str, fields: Json) -> Run:
        return self._start(OURS, {"job": our_job(command, num_nodes=2, gpu_count=GPUS_PER_NODE, **fields)})

    async def undisturbed(self) -> Suffered:
        run = self._start_ours(
            f"{TORCHRUN} /data/scripts/{self._script}.py", self._fields("calm") | {"framework_hooks": False}
        )
        return await self._suffer("calm", run, [])

    async def ours(self) -> Suffered:
        run = self._start_ours(
            f"{TORCHRUN} /data/scripts/{self._script}.py", self._fields(OURS, STEP_SECONDS=_STEP_SECONDS)
        )
        return await self._suffer(OURS, run, self._series)

    async def stock(self) -> Suffered:
        """Its script is given the lines that resume from its own last checkpoint."""
        results = f"/data/stock-{self._script}"
        fields = self._fields(STOCK, STEP_SECONDS=_STEP_SECONDS, RESUMES=1, NNODES=2, TAO_RESULTS_ROOT=results)
        job = two_node_job(STOCK, STOCK, f"{_STOCK_COMMAND} /data/scripts/{self._script}.py", fields)
        pod_file = self._rig.folder / "stock-pod.json"
        pod_file.write_text(json.dumps({"apiVersion": "v1", "kind": "Pod", **job["spec"]["template"]}))
        return await self._suffer(STOCK, self._start("stock_retrying", {"pod": str(pod_file)}), self._series)

    async def _suffer(self, who: str, run: Run, series: list[tuple[int, int]]) -> Suffered:
        notes, suffered = self._rig.sandbox.volume / f"{who}-{self._script}.steps", Suffered()

        async def strike(step: int, rank: int) -> None:
            await until(lambda: trainers.steps_in(notes)[-1:] >= [step], f"step {step}", every=0.02)
            selector = f"batch.kubernetes.io/job-completion-index={rank}"
            pods = await self._rig.admin.items(
                "Pod", NAMESPACE, labelSelector=selector, fieldSelector="status.phase=Running"
            )
            pod, struck = max(pods, key=lambda pod: pod["metadata"]["creationTimestamp"]), time.time()
            await asyncio.to_thread(evict, self._rig.sandbox, pod)
            await until(lambda: time.time() - notes.stat().st_mtime > 3, "the training to stop")
            before = trainers.steps_in(notes)
            first = (await until(lambda: trainers.steps_in(notes)[len(before) :], "a step", every=0.05))[0]
            suffered.steps.append(before[-1] + 1 - first)
            suffered.seconds.append(time.time() - struck)
            say(f"{who}: {suffered.steps[-1]} steps and {suffered.seconds[-1]:.1f} s lost at step {before[-1]}")

        for step, rank in series:
            await strike(step, rank)
        await _success_of(run)
        suffered.weights = notes.with_suffix(".weights").read_text()
        return suffered


async def _success_of(run: Run) -> None:
    if await until(lambda: {run.state()} & {"success", "failed"}, "the task to end", every=1) != {"success"}:
        raise RuntimeError(f"The task failed.\n{run.log()[-3000:]}")


def week_goodput(recovery_seconds: float, *, crashes: bool) -> float:
    """In percent, with a fault every six hours. An eviction leaves time for a save, and a crash does not."""
    week = 7 * 86400
    interval = _RULE["best_interval"](
        _SAVE_SECONDS, _RULE["fault_seconds"](_WEEKS_NODES, crashes * week / _FAULT_EVERY, week)
    )
    saves = 1 + (_FAULT_EVERY - _RULE["best_interval"](None, week)) // (interval + _SAVE_SECONDS)
    lost = recovery_seconds + saves * _SAVE_SECONDS + (interval / 2 if crashes else _SAVE_SECONDS)
    return float(100 * (1 - lost / _FAULT_EVERY))


async def measure(folder: Path, quick: bool) -> list[Figure]:
    dice, figures, recoveries = random.Random(1), [], []
    series = [(_STEPS_APART * each + dice.randrange(12), dice.randrange(2)) for each in range(1, 3 if quick else 21)]
    async with rig_in(folder) as rig:
        shutil.copytree(trainers.SCRIPTS, rig.sandbox.volume / "scripts")
        await add_service(rig, STOCK)
        with whole_airflow(rig, "airflow", PRELOAD, (OURS, "stock_retrying")) as airflow:
            for name, script in SCRIPTS.items():
                contest = Contest(rig, airflow, script, series)
                calm, ours, stock = await contest.undisturbed(), await contest.ours(), await contest.stock()
                same = [[float(each.weights == calm.weights)] for each in (ours, stock)]
                figures += [
                    Figure(
                        f"{name}: steps lost to an eviction (mean)", "", ours.steps, STOCK, stock.steps, by_mean=True
                    ),
                    Figure(f"{name}: the most to any", "", [max(ours.steps)], limit=1),
                    Figure(f"{name}: eviction → next step", "s", ours.seconds, STOCK, stock.seconds),
                    Figure(f"{name}: ends with the undisturbed weights", "", same[0], limit=1, at_least=True),
                    Figure(f"{name}: the same, under stock", "", same[1]),
                ]
                recoveries += ours.seconds
    weeks = [[week_goodput(mean(recoveries), crashes=crashes)] for crashes in (False, True)]
    return [
        *figures,
        Figure("Goodput of a week with an eviction every six hours", "%", weeks[0], limit=99, at_least=True),
        Figure("The same, with crashes", "%", weeks[1]),
    ]
