"""What is known about NVIDIA TAO: its networks, specs, checkpoints, progress and pipelines. Pure."""
