"""Whether a job fits on a cluster, judged by itself. `admission` puts the jobs that wait in order."""
