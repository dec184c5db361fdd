"""The delays around one job, under a whole Airflow. One thing happens at a time, and the contenders take turns."""

import asyncio
import json
import random
import shutil
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any

from benchmarks.figures import Figure
from benchmarks.rig import HELD, KUBECTL, OURS, STOCK, Rig, our_job, plain_job, rig_in, say, seconds, timed, until
from benchmarks.triggerer import DAGS, logged_at
from tao_airflow_sandbox.airflow_local import LocalAirflow
from tao_airflow_sandbox.objects import GPUS_PER_NODE, NAMESPACE
from tests.support.airflow_api import Run

_STOCK_POLL = 10.0
# Tasks are forked from the scheduler, and so inherit what it has imported.
PRELOAD = """
import sys

if "scheduler" in sys.argv:
    import airflow.providers.cncf.kubernetes.operators.job, airflow.sdk.definitions.decorators
    import tao_airflow.operators.job, tao_airflow.operators.steps.steps
"""


class Contest:
    def __init__(self, rig: Rig, airflow: LocalAirflow) -> None:
        self.samples: dict[tuple[str, str], list[float]] = defaultdict(list)
        self._rig, self._airflow = rig, airflow
        self._dice, self._holds = random.Random(1), 0

    async def start(self, who: str, **fields: object) -> tuple[Run, str, str]:
        """Returns the run, its Job and its hold, once the task is deferred."""
        hold = self._hold()
        run, began = await self._trigger(who, hold, **fields)
        await self._waits(run)
        created = await self._rig.job_created(who, began)
        self.samples["created", who].append(created.at - began)
        await until(lambda: created.name in self._rig.running, "the pod to run")
        return run, created.name, hold

    async def end(self, who: str, run: Run, job: str, hold: str, phase: float) -> None:
        """`phase` is how far between two polls of the stock trigger the job is to end."""
        if who == STOCK:
            last_poll = max(each.at for each in self._rig.requests(STOCK) if (each.verb, each.name) == ("get", job))
            await asyncio.sleep((last_poll + phase * _STOCK_POLL - time.time()) % _STOCK_POLL)
        else:
            await asyncio.sleep(phase)
        await self._rig.release(hold)
        succeeded = await self._succeeds(run)
        ended = self._rig.ended_at[job]
        self.samples["fired", who].append(logged_at(run.log_files(), "Trigger fired event") - ended)
        self.samples["succeeded", who].append(succeeded - ended)
        if "ended at 42" not in run.log() or run.query("select try_number from task_instance") != [(1,)]:
            raise RuntimeError(f"The task lost output or a try:\n{run.log()[-2000:]}")

    async def kubectl(self) -> None:
        rig, hold = self._rig, self._hold()
        manifest = rig.folder / "job.json"
        manifest.write_text(json.dumps(plain_job(hold, HELD, {"HOLD": hold})))
        began = time.time()
        await timed(rig.kubectl("apply", "-f", str(manifest)))
        self.samples["created", KUBECTL].append((await rig.job_created(KUBECTL, began)).at - began)
        waiting = asyncio.create_task(timed(rig.kubectl("wait", "--for=condition=complete", f"job/{hold}")))
        await until(lambda: hold in rig.running, "the pod to run")
        await rig.release(hold)
        await waiting
        self.samples["fired", KUBECTL].append(time.time() - rig.ended_at[hold])

    async def empty_task(self) -> None:
        run, began = await self._trigger("empty", "")
        await self._succeeds(run)
        self.samples["created", "empty"].append(run.xcom("train") - began)

    async def free_gpus(self) -> None:
        rig, hold = self._rig, self._hold()
        on_first_node = {"kubernetes.io/hostname": "gpu-1"}
        pod = plain_job("", "sleep 3600", {}, nodeSelector=on_first_node)["spec"]["template"]
        pod["spec"]["containers"][0]["resources"] = {"limits": {"nvidia.com/gpu": GPUS_PER_NODE}}
        pod["spec"]["nodeName"] = "gpu-1"
        await rig.admin.create(
            {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": hold, "namespace": NAMESPACE}} | pod
        )
        run, _ = await self._trigger(OURS, hold, gpu_count=GPUS_PER_NODE, node_selector=on_first_node)
        await self._waits(run)
        await asyncio.sleep(3 + self._dice.random())  # A real wait outlasts a trigger's first seconds.
        freed = time.time()
        await rig.admin.delete("Pod", NAMESPACE, hold, now=True)
        await until(lambda: "Submitted Job" in run.log(), "the job to be submitted", every=0.5)
        self.samples["freed", OURS].append((await rig.job_created(OURS, freed)).at - freed)
        await rig.release(hold)
        await self._succeeds(run)

    def _hold(self) -> str:
        self._holds += 1
        return self._rig.hold(f"{self._airflow.home.name}-{self._holds}")

    async def _trigger(self, dag_id: str, hold: str, **fields: object) -> tuple[Run, float]:
        job = our_job(HELD, env_vars={"HOLD": hold}, secrets={"HF_TOKEN": "env:BENCH_KEY"}, **fields)
        await asyncio.sleep(self._dice.random())  # Anywhere in the scheduler's loop.
        run = Run(self._airflow, dag_id, self._airflow.client.trigger(dag_id, {"job": job}).run_id)
        return run, seconds(run.query("select queued_at from dag_run")[0][0])

    async def _waits(self, run: Run) -> None:
        def has_started() -> bool:
            self._refuse_failure(run)
            return any(".trigger." in path.name for path in run.log_files())

        await until(has_started, "the trigger to start", every=0.3)

    async def _succeeds(self, run: Run) -> float:
        def end() -> list[tuple[str]]:
            self._refuse_failure(run)
            return list(run.query("select end_date from task_instance", "state = 'success'"))

        return seconds((await until(end, "the task to succeed", every=0.3))[0][0])

    def _refuse_failure(self, run: Run) -> None:
        if run.state() == "failed":
            raise RuntimeError(f"The task failed:\n{run.log()[-2000:]}")


@contextmanager
def whole_airflow(rig: Rig, name: str, settings: str, dag_ids: Sequence[str]) -> Iterator[LocalAirflow]:
    home = rig.folder / name
    for folder in ("dags", "config"):
        (home / folder).mkdir(parents=True)
    for dag_id in dag_ids:
        shutil.copy(DAGS / f"{dag_id}.py", home / "dags")
    (home / "config/airflow_local_settings.py").write_text(settings)
    environment = rig.environment | {"BENCH_KEY": "some-credential", "AIRFLOW__CORE__PARALLELISM": "2"}
    with LocalAirflow(home, home / "dags", environment) as airflow:
        for dag_id in dag_ids:
            airflow.wait_for_dag(dag_id, f"{dag_id}.py")
        yield airflow


@asynccontextmanager
async def _contest(rig: Rig, name: str, settings: str) -> AsyncIterator[Contest]:
    with whole_airflow(rig, name, settings, (OURS, STOCK, "empty")) as airflow:
        contest = Contest(rig, airflow)
        for who in (OURS, STOCK):  # The first task of a kind warms the caches of Airflow's servers.
            await contest.start(who, gpu_count=0)
        contest.samples.clear()
        yield contest


async def measure(folder: Path, quick: bool) -> list[Figure]:
    repeats = 2 if quick else 10
    async with rig_in(folder) as rig:
        rig.watch_pods()
        async with _contest(rig, "preloaded", PRELOAD) as contest:
            say("starting and ending jobs")
            started = [(who, *await contest.start(who)) for _ in range(repeats) for who in (OURS, STOCK)]
            for number, (who, run, job, hold) in enumerate(started):
                await contest.end(who, run, job, hold, phase=(number // 2 + 0.5) / repeats)
            say("kubectl, an empty task, and freed GPUs")
            for _ in range(max(repeats // 2, 1)):
                await contest.kubectl()
                await contest.empty_task()
                await contest.free_gpus()
        async with _contest(rig, "plain", "") as plain:
            say("starting jobs where nothing is preloaded")
            for who in (OURS, STOCK) * max(repeats // 2, 1):
                await plain.start(who)
    found = contest.samples

    def versus(measure: str, kind: str, other: str, **options: Any) -> Figure:
        return Figure(measure, "s", found[kind, OURS], other, found[kind, other], **options)

    task_start = found["created", "empty"]
    not_preloaded = [plain.samples["created", who] for who in (OURS, STOCK)]
    return [
        versus("Container ends → trigger fires, logs archived (mean)", "fired", STOCK, limit=0.1, by_mean=True),
        versus("The same, beside `kubectl wait` for the Job", "fired", KUBECTL, by_mean=True),
        versus("Container ends → task succeeds", "succeeded", STOCK, limit=0.6),
        versus("DAG triggered → Job created, both providers preloaded", "created", STOCK, limit=1.0),
        Figure("The same, nothing preloaded", "s", not_preloaded[0], STOCK, not_preloaded[1], limit=1.0),
        versus("The same, beside `kubectl apply`", "created", KUBECTL),
        Figure("GPUs freed → Job created", "s", found["freed", OURS], "an empty task's start", task_start, limit=1),
    ]
