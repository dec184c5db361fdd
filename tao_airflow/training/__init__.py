"""Steps, metrics, checkpoints and goodput of any training. What holds only for NVIDIA's networks is in `tao`. Pure."""
