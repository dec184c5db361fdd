"""What is known about NVIDIA TAO: its networks, specs, checkpoints and actions. Pure."""
