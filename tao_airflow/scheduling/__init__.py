"""Whether a job fits on a cluster, and whose turn it is."""
