"""The `[tao]` settings, described once for Airflow's configuration reference and for the code that reads them."""

from dataclasses import dataclass, field
from typing import Any, TypeVar

T = TypeVar("T")


def _setting(default: T, description: str, *, variable: str | None = None) -> T:
    """`variable` is the name in NVIDIA's recipe, read when the Airflow setting is empty."""
    return field(default=default, metadata={"description": description, "variable": variable})


@dataclass(frozen=True)
class Settings:
    store: str = _setting(
        "~/.tao",
        "Where records and logs are kept: a folder, or s3://conn_id@bucket/prefix (or gs://, az://).",
        variable="TAO_STATE_DIR",
    )
    store_is_shared: bool = _setting(
        False, "Vouch that every worker and triggerer sees the same store folder, where preflight cannot tell."
    )
    namespace: str = _setting(
        "default", "The namespace of jobs that name none, unless the Connection does.", variable="TAO_K8S_NAMESPACE"
    )
    context: str = _setting("", "The kubeconfig context, unless the Connection names one.", variable="TAO_K8S_CONTEXT")
    job_defaults: dict[str, Any] = field(
        default_factory=dict,
        metadata={"description": "A JSON object of job fields that every job starts from.", "variable": None},
    )
    job_folders: tuple[str, ...] = _setting(
        (), "Comma-separated folders, besides the DAG bundle, from which DAGs may read job and spec files."
    )
    failure_rules: str = _setting("", "A file of the site's own rules for explaining a failed job's output.")
    teams: str = _setting("", "A file of teams, with their shares, limits and members, and the prices of GPUs.")
    notify: str = _setting("", "The Connection of a Slack webhook that is told of failures, idle GPUs and budgets.")
    notify_after_waiting: float = _setting(7200.0, "Seconds after which that webhook is told that a job still waits.")
    runtime_class: str = _setting("", "The runtimeClassName of every pod, probes included.")
    autoscaled: bool = _setting(False, "GPU nodes are added on demand: submit jobs although no node fits them now.")
    skip_node_runtime_check: bool = _setting(
        False, "Do not check driver, CUDA and Container Toolkit versions.", variable="TAO_K8S_SKIP_NODE_RUNTIME_CHECK"
    )
    probe_paths: bool = _setting(
        True, "Let pods without GPUs prove inputs readable and results writable, and list a TAO spec's paths."
    )
    transfer_image: str = _setting("docker.io/rclone/rclone:1.73.3", "An image with a shell and a static rclone.")
    outage_timeout: float = _setting(900.0, "Seconds for which a silent API server or store is waited for.")
    gang_timeout: float = _setting(30.0, "Seconds for which a partly placed multi-node job keeps its GPUs.")
    avoid_node_for: float = _setting(21600.0, "Seconds for which all jobs avoid a node that a failed job has blamed.")
    keep_for: str = _setting(
        "", "The age, such as 90d, at which the janitor deletes ended jobs, but not their results. Empty: never."
    )
    nccl_probe_timeout: float = _setting(120.0, "Seconds after which one try of the NCCL probe counts as hung.")
    nccl_probe_cache: float = _setting(604800.0, "Seconds for which a passed NCCL probe is remembered.")


# Someone is waiting for the answer. Only waits, follows and cancels sit out a long outage.
INTERACTIVE_OUTAGE_SECONDS = 10.0
# What made the NCCL probe pass may slow training, so it is used for no longer than this without another probe.
NCCL_WORKAROUND_SECONDS = 3600.0
