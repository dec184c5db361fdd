"""A job that names several clusters: where it may run, where it starts, and when it moves."""
