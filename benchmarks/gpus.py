"""The findings on simulated traces, and what sampling costs a pod and a watcher. It needs no cluster."""

import asyncio
import gc
import os
import resource
import subprocess
import time
import tracemalloc
from itertools import cycle
from pathlib import Path

from benchmarks.figures import Figure
from tao_airflow.engine.launching import launch
from tao_airflow.pod.templates import script
from tao_airflow.state.updates import no_log
from tao_airflow.supervisor.supervising import supervise
from tao_airflow.training.gpus.samples import SAMPLE_SECONDS
from tao_airflow_sandbox.images import NVIDIA_SMI
from tests.support.fake.world import simulate
from tests.support.gpu_traces import FAULTS, Trace, line, row

_SAMPLES = 50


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
        *await asyncio.to_thread(_watcher_costs, 20 if quick else 100),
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


def _watcher_costs(jobs: int) -> list[Figure]:
    """On the fake API server, whose own work is in both figures."""
    _watch(2, is_sampled=True)  # Imports and templates.
    cpu, requests, _ = zip(*(_watch(jobs, is_sampled=each) for each in (True, False)), strict=True)
    tracemalloc.start()
    *_, memory = zip(*(_watch(jobs // 4, is_sampled=each) for each in (True, False)), strict=True)
    tracemalloc.stop()
    costs = [("CPU for a job's ten minutes", "ms", cpu, 1.3), ("Memory a job", "kB", memory, 1.3)]
    return [
        Figure(f"{measure}, on a fake cluster", unit, [ours], "without samples", [theirs], limit)
        for measure, unit, (ours, theirs), limit in [*costs, ("Requests a job", "", requests, 1.05)]
    ]


def _watch(jobs: int, *, is_sampled: bool) -> tuple[float, float, float]:
    """Each prints a line every ten seconds."""
    figures: list[float] = []
    requests: list[object] = []

    async def scenario(world):  # type: ignore[no-untyped-def]
        def command_of(pod):  # type: ignore[no-untyped-def]
            sample = f"echo @tao-status:{pod['metadata']['labels']['job-name']}@{line([row(0)])}; "
            return f"echo step; {sample * is_sampled}sleep 10; " * 60 + "exit 0"

        world.controllers.command_of = command_of
        ids = [await world.open("train", key=str(number), gpu_count=0) for number in range(jobs)]
        world.intercept = lambda *request: requests.append(request)
        async with world.context() as ctx:
            await asyncio.gather(*(launch(ctx, each, no_log) for each in ids))
            gc.collect()
            began, held = time.process_time(), tracemalloc.get_traced_memory()[0]
            watching = asyncio.gather(*(supervise(ctx, each, no_log, no_log) for each in ids))
            await asyncio.sleep(500)
            gc.collect()
            held = tracemalloc.get_traced_memory()[0] - held
            await watching
        figures.extend((1000 * (time.process_time() - began) / jobs, len(requests) / jobs, held / 1000 / jobs))

    simulate(scenario)
    return figures[0], figures[1], figures[2]
