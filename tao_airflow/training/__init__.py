"""Steps, metrics, checkpoints and goodput of any training. `tao` has the facts of NVIDIA's networks. Pure."""
