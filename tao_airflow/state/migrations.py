"""What earlier releases meant by the fields that they left out of an attempt. None of this ever changes."""

from typing import Any

from tao_airflow.job.command import infer_names

# The first release stored only the job's fields that were given, and these were its defaults.
FORMAT_1_DEFAULTS: dict[str, Any] = {
    "config_format": "yaml",
    "gpu_count": 1,
    "num_nodes": 1,
    "shm_size": "16Gi",
    "gpu_resource": "nvidia.com/gpu",
    "master_port": 29500,
    "ttl_seconds_after_finished": 3600,
    "start_timeout": 600,
    "grace_period": 120,
    "post_scope": "leader",
}


def with_retry_rules(stored: dict[str, Any]) -> dict[str, Any]:
    """Before 0.2.0 they followed from the job's other keys. A job keeps those under which it was submitted."""
    job = stored.get("job")
    if not isinstance(job, dict) or ("runs_once" in stored and "infra_retries" in job):
        return stored
    retries, grows = job.get("infra_retries"), False
    if retries is None:
        trains = (job.get("action") or infer_names(job.get("command", ""))[1]) == "train"
        is_long = "checkpoint" in job or any(map(job.get, ("code", "progress_timeout", "min_nodes", "launcher")))
        retries, grows = 3 if trains or is_long else 0, bool(job.get("max_memory"))
    runs_again = retries or grows or any(job.get(key) is not None for key in ("queue", "priority", "priority_class"))
    return {"runs_once": not runs_again} | stored | {"job": job | {"infra_retries": retries}}
