"""Sends itself SIGTERM in its third step. With `listens`, it uses its library's way to save on that."""

import itertools
import os
import signal
import sys
import time

library, listens = sys.argv[1], "listens" in sys.argv
if library == "jax":
    import jax
    from jax.experimental.multihost_utils import reached_preemption_sync_point

    jax.distributed.initialize()

    def save_if_stopped(step):
        if reached_preemption_sync_point(step):
            print("saved", flush=True)
            sys.exit(0)
else:
    import tensorflow as tf
    from tensorflow.python.distribute.failure_handling import failure_handling_util

    failure_handling_util.on_gcp = lambda: False  # It would ask the network.
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    if listens:
        experimental = tf.distribute.experimental
        config = experimental.TerminationConfig(save_fn=lambda: print("saved", flush=True), exit_fn=lambda: os._exit(0))
        handler = experimental.PreemptionCheckpointHandler(
            strategy.cluster_resolver, tf.train.Checkpoint(), os.environ["TAO_RESULTS_ROOT"], config
        )

    def save_if_stopped(step):
        handler.run(lambda: None)


for step in itertools.count():
    if listens:
        save_if_stopped(step)
    if step == 2:
        signal.raise_signal(signal.SIGTERM)
        if not listens:
            sys.exit("swallowed")
    time.sleep(0.1)
