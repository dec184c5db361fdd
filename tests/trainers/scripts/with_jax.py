"""Fits a line, with a shard of the data on each process. It resumes by itself."""

import os
import time
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

jax.distributed.initialize()
rank, ranks = jax.process_index(), jax.process_count()
by_rank = NamedSharding(Mesh(np.array(jax.devices()), ["data"]), PartitionSpec("data"))
x, y = (jax.make_array_from_process_local_data(by_rank, np.float32([value])) for value in (1, 2 + 2 * rank))
gradient = jax.jit(jax.grad(lambda weight, x, y: ((weight * x - y) ** 2).mean()))

saved = Path(os.environ["TAO_RESULTS_ROOT"], "weight.txt")
done, weight = map(float, saved.read_text().split()) if saved.exists() else (0, 0.0)
print(f"rank {rank} of {ranks} starts at step {done:.0f}", flush=True)
for step in range(int(done) + 1, 21):
    weight -= 0.05 * float(gradient(weight, x, y))
    if rank == 0:
        saved.with_suffix(".new").write_text(f"{step} {weight}")
        saved.with_suffix(".new").replace(saved)
    while step == 10 and not Path("/data/release").exists():
        print(f"rank {rank} waits", flush=True)
        time.sleep(1)
print(f"rank {rank} ends with {weight:.3f}", flush=True)
