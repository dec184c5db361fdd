"""What a watcher checks while a Job runs: its placement, its size, its GPUs and its signs of life."""
