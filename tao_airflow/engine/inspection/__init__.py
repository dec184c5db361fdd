"""Looking into a job on request: its output, its stacks, its pod and its results."""
