"""The one loop that takes a job or a sweep to its end, and the processes outside a task that host it."""
