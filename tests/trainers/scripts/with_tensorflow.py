"""Fits a line, with a shard of the data on each worker. It resumes by itself."""

import os
import time
from pathlib import Path

import tensorflow as tf

strategy = tf.distribute.MultiWorkerMirroredStrategy()
rank, ranks = int(os.environ["NODE_RANK"]), strategy.num_replicas_in_sync
saved = Path(os.environ["TAO_RESULTS_ROOT"], "weight.txt")
done, start = map(float, saved.read_text().split()) if saved.exists() else (0, 0.0)
with strategy.scope():
    weight = tf.Variable(start)


def gradient():
    with tf.GradientTape() as tape:
        loss = (weight - (2 + 2 * rank)) ** 2
    return tape.gradient(loss, weight)


@tf.function
def train():
    weight.assign_sub(0.05 * strategy.reduce("MEAN", strategy.run(gradient), axis=None))


print(f"rank {rank} of {ranks} starts at step {done:.0f}", flush=True)
for step in range(int(done) + 1, 21):
    train()
    if strategy.cluster_resolver.task_type == "chief":
        saved.with_suffix(".new").write_text(f"{step} {float(weight.numpy())}")
        saved.with_suffix(".new").replace(saved)
    while step == 10 and not Path("/data/release").exists():
        print(f"rank {rank} waits", flush=True)
        time.sleep(1)
print(f"rank {rank} ends with {float(weight.numpy()):.3f}", flush=True)
