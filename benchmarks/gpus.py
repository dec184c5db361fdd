"""The findings on simulated traces, and what sampling costs a pod and a watcher. It needs no cluster."""

# mypy: allow-untyped-defs, allow-untyped-calls

import asyncio
import json
import os
import random
import resource
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from itertools import cycle
from multiprocessing import get_context
from pathlib import Path

from benchmarks.figures import Figure
from tao_airflow.engine.launching import launch
from tao_airflow.pod.templates import script
from tao_airflow.state.updates import no_log
from tao_airflow.supervisor.supervising import supervise
from tao_airflow.training.gpus.samples import SAMPLE_SECONDS
from tao_airflow_sandbox.images import NVIDIA_SMI
from tests.support.fake.api_server import Reply
from tests.support.fake.controllers import Controllers
from tests.support.fake.world import FakeWorld, simulate
from tests.support.gpu_traces import FAULTS, Trace, line, row

_SAMPLES = 50
_WATCHED_SECONDS = 680  # Among 1,000 jobs, each one's samples are saved twice in that time.


async def measure(folder: Path, quick: bool) -> list[Figure]:
    seeds = range(12 if quick else 100)
    right = [{each.kind for each in Trace(*pair).run()[1]} == {FAULTS[pair[1]]} for pair in zip(seeds, cycle(FAULTS))]
    alarms = [bool(Trace(seed).run()[2]) for seed in seeds]
    return [
        Figure(
            "Simulated faults with just the right finding",
            "%",
            [100 * sum(right) / len(right)],
            limit=95,
            at_least=True,
        ),
        Figure("Simulated healthy runs that ever had a finding", "", [sum(alarms)], limit=0),
        Figure(
            "The sampler's CPU for 8 GPUs, without nvidia-smi's own", "% of a core", [_sampler_cpu(folder)], limit=1
        ),
        *await _watcher_costs(20 if quick else 1000),
    ]


def _sampler_cpu(folder: Path) -> float:
    """Without the pauses between samples. The stand-in answers once, as its time says nothing of the real one's."""
    once = f'[ -s "kept$#" ] || {NVIDIA_SMI} "$@" >"kept$#"; cat "kept$#"'
    (folder / "nvidia-smi").write_text(f"#!/bin/sh\n{once}\n")
    (folder / "nvidia-smi").chmod(0o755)
    (folder / "gpus").mkdir()
    turns = f"""tao_nap() {{ sleep "$1"; }}; turns=0
tao_send() {{ [ $((turns += 1)) -lt {_SAMPLES} ] || true >gpus/over; }}
tao_sample_gpus 2>/dev/null"""
    variables = {"PATH": f"{folder}:{os.defpath}", "tao_work": str(folder), "TAO_RUN_GPU_TICK": "0"}
    variables |= {"TAO_RUN_GPUS": "8", "NPROC_PER_NODE": "8"}
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run(["sh", "-c", script("part-gpus.sh") + turns], cwd=folder, env=variables, check=True, timeout=300)
    return 100 * (sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before) / (_SAMPLES * SAMPLE_SECONDS)


async def _watcher_costs(jobs: int) -> list[Figure]:
    """Each side has a fresh process, since memory is the growth of its resident size."""
    with ProcessPoolExecutor(2, get_context("spawn"), max_tasks_per_child=1) as pool:
        sides = [asyncio.wrap_future(pool.submit(_watch, jobs, gpus)) for gpus in (1, 0)]
        cpu, memory, requests = zip(*await asyncio.gather(*sides), strict=True)
    costs = [("CPU for a job's ten minutes", "ms", cpu, 1.3), ("Memory a job", "kB", memory, 1.3)]
    return [
        Figure(f"{measure}, among {jobs:,} on a fake cluster", unit, [ours], "without samples", [theirs], limit)
        for measure, unit, (ours, theirs), limit in [*costs, ("Requests a job", "", requests, 1.05)]
    ]


class _Printing(Controllers):
    """Pods that never end, with logs that are made as they are read, so that the fake's own share stays small."""

    def __init__(self, api, gpus):
        super().__init__(api)
        self._samples = [line([row(gpu, use) for gpu in range(gpus)]) for use in range(60, 100) if gpus]

    def on_create(self, plural, item):
        if plural == "jobs":
            pod = self._create_pod(item, 0)
            pod["spec"]["nodeName"], pod["status"]["startTime"] = "gpu-1", self._time()
            self._set_state(pod, "Running", {"running": {"startedAt": self._time()}})

    async def _run_pod(self, pod):
        pass

    def log(self, pod, query):
        """A line every ten seconds, and a sample halfway between two. Each pod has its own beat."""
        name = pod["metadata"]["labels"]["job-name"]
        dice, beats = random.Random(name), (False, True) if self._samples else (False,)

        async def stream():
            await asyncio.sleep(dice.uniform(0, SAMPLE_SECONDS))
            for is_sample in cycle(beats):
                text = f"@tao-status:{name}@{dice.choice(self._samples)}" if is_sample else "step"
                yield f"{datetime.fromtimestamp(self._api.now(), UTC).isoformat()} {text}\n".encode()
                await asyncio.sleep(SAMPLE_SECONDS / len(beats))

        return Reply(200, stream())


def _watch(jobs: int, gpus: int) -> tuple[float, float, float]:
    """CPU and requests count once all jobs are watched. Memory is the highest, less what the fake store holds."""
    figures: list[float] = []
    requests: list[object] = []

    async def scenario(world):
        def held() -> int:
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            return pages * resource.getpagesize() - sum(map(len, world.files.values()))

        world.controllers, world.faults.is_paused = _Printing(world.api, gpus), True
        first = await world.open("train", gpu_count=0)
        async with world.context() as ctx:
            await launch(ctx, first, no_log)
            ctx.shared_watches = True  # As in a triggerer.
            ids = [first, *(_copy(world, first, f"train-{number:06x}") for number in range(jobs - 1))]
            before, sizes = held(), []
            watching = [asyncio.create_task(supervise(ctx, each, no_log, no_log)) for each in ids]
            await asyncio.sleep(3 * SAMPLE_SECONDS)
            world.intercept = lambda *request: requests.append(request)
            began = time.process_time()
            for _ in range(_WATCHED_SECONDS // SAMPLE_SECONDS):
                await asyncio.sleep(SAMPLE_SECONDS)
                sizes.append(held())
            cpu = (time.process_time() - began) * 600 / _WATCHED_SECONDS
            figures.extend((1000 * cpu / jobs, (max(sizes) - before) / 1000 / jobs, len(requests) / jobs))
            assert not any(task.done() for task in watching)
            assert all([bool((await ctx.store.attempt(each)).gpus) == bool(gpus) for each in ids])
            for task in watching:
                task.cancel()
            await asyncio.wait(watching)
            raise _Measured

    with suppress(_Measured):
        simulate(scenario)
    return figures[0], figures[1], figures[2]


def _copy(world: FakeWorld, job_id: str, new_id: str) -> str:
    """Of a submitted job, in the cluster and the store. Submitting each would take longer than watching them."""
    job = world.api.objects["jobs"][job_id]
    copy = world.api.add("jobs", json.loads(json.dumps(job).replace(job_id, new_id)))
    world.controllers.on_create("jobs", copy)
    uid, new_uid = (json.dumps(each["metadata"]["uid"]).encode() for each in (job, copy))
    for key in [key for key in world.files if job_id in key]:
        data = world.files[key].replace(job_id.encode(), new_id.encode())
        world.files[key.replace(job_id, new_id)] = data.replace(uid, new_uid)
    return new_id


class _Measured(Exception):
    """Leaves the scenario without ending its jobs, which would take the fake longer than all the rest."""
