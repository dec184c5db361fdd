"""What the hooks take of the step rate of the real Trainer and the real Lightning, on two nodes."""

import json
import math
import shutil
from pathlib import Path

from benchmarks.figures import Figure
from benchmarks.rig import our_job, rig_in
from benchmarks.trainers import SCRIPTS, TORCHRUN
from tao_airflow.supervisor.jobs import look_after_job
from tao_airflow_sandbox.objects import GPUS_PER_NODE
from tests.support import trainers


def bounds_of_median(samples: list[float]) -> list[float]:
    """Its 95% confidence interval, whatever the distribution."""
    outside = max(math.floor(len(samples) / 2 - 0.98 * math.sqrt(len(samples))) - 1, 0)
    return [sorted(samples)[at] for at in (outside, -1 - outside)]


async def measure(folder: Path, quick: bool) -> list[Figure]:
    figures, fields = [], trainers.job()
    del fields["code"]
    async with rig_in(folder) as rig:
        shutil.copy(Path(__file__).with_name("step_turns.py"), rig.sandbox.volume)
        for name, script in SCRIPTS.items():
            command = f"{TORCHRUN} /data/step_turns.py {script} {5 if quick else 100} /data/{script}.json"
            job = await rig.submit(name, our_job(command, num_nodes=2, gpu_count=GPUS_PER_NODE, **fields))
            log: list[object] = []
            await look_after_job(rig.ctx, job, log.append, log.append)
            if not (rates := rig.sandbox.volume / f"{script}.json").exists():
                raise RuntimeError("\n".join(["The job failed.", *map(str, log[-40:])]))
            for clock, (hooked, plain) in zip(("second", "CPU second"), json.loads(rates.read_text()), strict=True):
                costs = [100 * (1 - ours / theirs) for ours, theirs in zip(hooked, plain, strict=True)]
                low, high = bounds_of_median(costs)
                figures += [
                    Figure(f"{name}: steps a {clock}", "", hooked, "without the hook", plain),
                    Figure(f"{name}: the hook's cost in those (95%: {low:.1f} to {high:.1f})", "%", costs, limit=1),
                ]
    return figures
