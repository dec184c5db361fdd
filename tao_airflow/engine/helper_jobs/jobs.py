"""The small jobs that run on a job's behalf, derived from it so that they meet the same nodes, volumes and user."""

import math
from typing import Any

from tao_airflow.job.clouds import CLOUDS
from tao_airflow.job.containers import FETCH_CONTAINER, MAIN_CONTAINER
from tao_airflow.job.model import TaoJob
from tao_airflow.job.overlay import main_container_entries
from tao_airflow.job.overlay_merge import merge_overlay
from tao_airflow.state.stored_job import read_stored_job
from tao_airflow.transfers.containers import borrowed_settings
from tao_airflow.transfers.instructions import CONFIG, is_transfer_variable

_SHARED = (
    "image",
    "volumes",
    "results_root",
    "results_dir",
    "image_pull_secret",
    "node_selector",
    "tolerations",
    "service_account",
    "start_timeout",
    "allow_literals",
    "queue",
    "queue_timeout",
)
_FOR_NCCL = (
    "gpu_count",
    "gpu_resource",
    "cpu",
    "memory",
    "shm_size",
    "master_port",
    "env_vars",
    "priority_class",
)
_FOR_COPY = (
    *("env_vars", "secrets", "spec", "config_format", "inputs", "requirements", "cpu", "memory", "shm_size"),
    *(cloud.conn_key for cloud in CLOUDS),
)
_BRIEF = {"ttl_seconds_after_finished": 0, "grace_period": 5, "infra_retries": 0, "nccl_probe": False}
_MAX_PULL_SECONDS = 4 * 3600
_VISIBLE_GPUS = "NVIDIA_VISIBLE_DEVICES"  # With it NVIDIA's runtime gives a pod GPUs that it has not asked for.

# Tried in turn, the least harmful first. NCCL_IB_DISABLE alone leaves a plugin such as Amazon's EFA on.
_SINGLE_REMEDIES = (
    {"NCCL_SOCKET_IFNAME": "eth0"},
    {"NCCL_MNNVL_ENABLE": "0"},
    {"NCCL_P2P_DISABLE": "1"},
    {"NCCL_IB_DISABLE": "1", "NCCL_NET": "Socket"},
)
NCCL_REMEDIES = (*_SINGLE_REMEDIES, {name: value for each in _SINGLE_REMEDIES for name, value in each.items()})


def _shared(job: TaoJob, *more: str) -> dict[str, Any]:
    return {key: value for key, value in job.to_dict().items() if key in (*_SHARED, *more)}


def without_gpus(job: TaoJob, command: list[str], **fields: Any) -> TaoJob:
    spec = {key: value for key, value in (job.pod_overlay.get("spec") or {}).items() if key != "initContainers"}
    main = [each for each in spec.pop("containers", None) or () if each.get("name") == MAIN_CONTAINER]
    spec = merge_overlay(spec, {"resources": None, "resourceClaims": None, "priorityClassName": None})
    spec["containers"] = [_without_own_gpus(container) for container in main]
    # A quota on CPU or memory refuses pods that state none.
    small = {key: amount for key, amount in {"cpu": "250m", "memory": "512Mi"}.items() if getattr(job, key)}
    own = {"command": command, "gpu_count": 0, "pod_overlay": job.pod_overlay | {"spec": spec}}
    return read_stored_job(_shared(job) | _BRIEF | small | own | fields)


def _without_own_gpus(container: dict[str, Any]) -> dict[str, Any]:
    variables = [each for each in container.get("env") or () if each.get("name") != _VISIBLE_GPUS]
    return merge_overlay(container, {"resources": None, "env": None}) | ({"env": variables} if variables else {})


def for_transfers(job: TaoJob, image: str, command: list[str], **fields: Any) -> TaoJob:
    """A helper in the transfer image, with what the job has for reaching its storage and nothing else."""
    overlay = without_gpus(job, command).pod_overlay
    main: dict[str, Any] = next(iter(overlay["spec"]["containers"]), {})
    container = {"name": MAIN_CONTAINER, **borrowed_settings(overlay["spec"], main)}
    own = {
        "image": image,
        **{cloud.conn_key: getattr(job, cloud.conn_key) for cloud in CLOUDS},
        "env_vars": {name: value for name, value in job.env_vars.items() if is_transfer_variable(name)},
        "secrets": {name: value for name, value in job.secrets.items() if is_transfer_variable(name)},
        "pod_overlay": overlay | {"spec": overlay["spec"] | {"containers": [container]}},
    }
    return without_gpus(job, command, **own | fields)


def copy_of_pod(job: TaoJob, command: list[str]) -> TaoJob:
    """All that the job's command would find, but its GPUs and its peers."""
    variables = {name: value for name, value in job.env_vars.items() if name != _VISIBLE_GPUS}
    return without_gpus(job, command, **_shared(job, *_FOR_COPY) | {"env_vars": variables})


def nccl_probe(job: TaoJob, seconds: float, probe_id: str) -> TaoJob:
    # On one node the probe would not cross the network.
    apart = {"labelSelector": {"matchLabels": {"job-name": probe_id}}, "topologyKey": "kubernetes.io/hostname"}
    preference = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "podAffinityTerm": apart}]}
    spec = job.pod_overlay.get("spec") or {}
    changes: dict[str, Any] = {"affinity": {"podAntiAffinity": preference}}
    if job.storage_tier != "A":  # The probe fetches nothing, so changes to that container would stand alone.
        spec = spec | {
            "initContainers": [one for one in spec.get("initContainers", ()) if one["name"] != FETCH_CONTAINER]
        }
    own = {
        "command": ["python3", f"{CONFIG}/nccl_probe.py", str(seconds)],
        "run_timeout": math.ceil(seconds) + _MAX_PULL_SECONDS,
        "num_nodes": min(job.num_nodes, 2),
        "pod_overlay": job.pod_overlay | {"spec": merge_overlay(spec, changes)},
    }
    fields = _shared(job, *_FOR_NCCL) | _BRIEF | own
    fields["env_vars"] = {name: value for name, value in job.env_vars.items() if "{config_path}" not in value}
    return read_stored_job(fields)


def probe_word(lines: list[str]) -> str:
    """The worst that any rank of the NCCL probe said. One may hang after another has passed."""
    said = [line[line.index("NCCL_PROBE_") :] for line in lines if "NCCL_PROBE_" in line]
    return next(
        (word for kind in ("BAD", "SKIPPED", "HUNG", "OK") for word in said if word.startswith(f"NCCL_PROBE_{kind}")),
        "",
    )


def nccl_trials(job: TaoJob) -> list[dict[str, str]]:
    """No settings first, then each remedy, less what the user has set."""
    overlaid = (entry.get("name") for entry in main_container_entries(job.pod_overlay, "env"))
    taken = {*job.env_vars, *job.secrets, *overlaid}
    if taken & (network := {"NCCL_IB_DISABLE", "NCCL_NET"}):  # Either would undo the user's choice in the other.
        taken |= network
    trials: list[dict[str, str]] = [{}]
    for remedy in NCCL_REMEDIES:
        trial = {name: value for name, value in remedy.items() if name not in taken}
        if trial not in trials:
            trials.append(trial)
    return trials
