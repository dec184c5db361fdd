"""The small Jobs that run on a job's behalf: probes, staging and the log reader."""
