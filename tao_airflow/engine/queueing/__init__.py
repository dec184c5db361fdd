"""An attempt at the gate: its entry in the queue, its wait, the nodes that it avoids and the GPUs that it reclaims."""
