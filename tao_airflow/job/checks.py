"""Errors that lie between a job's fields."""

import re
from collections.abc import Iterator

from tao_airflow.job.clouds import is_whole_bucket
from tao_airflow.job.command import as_line, find_tao_call, uses_torchrun
from tao_airflow.job.fields import JobFields
from tao_airflow.job.parts import OWN_FOLDERS
from tao_airflow.job.quantity import parse_quantity
from tao_airflow.job.requirements import path_errors, token_errors
from tao_airflow.job.values import is_within, overlap

RANK_VARIABLES = (
    "WORLD_SIZE",
    "NODE_RANK",
    "MASTER_ADDR",
    "MASTER_PORT",
    "NNODES",
    "NPROC_PER_NODE",
    "NUM_GPU_PER_NODE",
)

_FIXED_RENDEZVOUS = re.compile(r"\s--(?:standalone\b|nnodes[= ]+[\"']?\d+(?![\d:])|rdzv[-_]backend[= ]+static\b)")
_SYSTEM_TREES = ("/bin", "/boot", "/dev", "/etc", "/lib", "/lib32", "/lib64", "/proc", "/run", "/sbin", "/sys", "/usr")
# An input may lie below these, but not take their place.
_SYSTEM_FOLDERS = ("/", "/home", "/opt", "/root", "/tmp", "/var")


def _missing(job: JobFields) -> Iterator[str]:
    if not job.image:
        yield "image is missing. Name the container image to run."
    if not job.command:
        yield "command is missing. Give one, such as `dino train -e {config_path}`."
    if not job.results_root and not job.results_dir:
        yield (
            "results_root is missing, so the results would be lost with the pod. "
            "Set results_root (or results_dir) to a path on a mounted volume, or to s3://bucket/prefix."
        )


def _results(job: JobFields, *, draft: bool) -> Iterator[str]:
    if job.results_root and job.results_dir:
        yield "results_root and results_dir are both set. Keep results_root for a folder per job, or results_dir."
    for key, place in (("results_root", job.results_root), ("results_dir", job.results_dir)):
        mount = job.mount_of(place) if place else None
        if mount and mount.read_only:
            yield f"{key} {place} is on the read-only mount {mount.path}. Use a writable volume."
        elif mount and not mount.durable:
            yield f"{key} {place} is on {mount.path}, which is lost with the pod. Use a claim, NFS or a bucket."
        elif not mount and place and place.startswith("/") and (job.volumes or not draft):
            mounted = ", ".join(each.path for each in job.mounts) or "none"
            yield (
                f"{key} {place} is on no mounted volume (mounted: {mounted}), so the results would be lost with "
                "the pod. Add the volume to `volumes`, or use s3://bucket/prefix."
            )
    if job.resume and job.results_root and job.command and not find_tao_call(job.command):
        yield "resume goes on from the checkpoints in a results_dir. Set that in place of results_root."
    if job.results_dir and is_whole_bucket(job.results_dir):
        yield f"results_dir is a whole bucket. Add a prefix, as in {job.results_dir}/run-1, or use results_root."


def _mounts(job: JobFields) -> Iterator[str]:
    paths = [volume.mount_path for volume in job.volumes]
    for path in sorted({path for path in paths if paths.count(path) > 1}):
        yield f"volumes mounts {path} twice. Give each volume a mount_path of its own."


def _inputs(job: JobFields) -> Iterator[str]:
    results = job.results_root or job.results_dir
    # Sorted by parts, a folder comes just before what it holds.
    paths = sorted(job.inputs, key=lambda path: path.split("/"))
    for path, following in zip(paths, [*paths[1:], ""], strict=False):
        mount = job.mount_of(path)
        hidden = [other.path for other in job.mounts if other.path != path and is_within(other.path, path)]
        if is_within(following, path):
            yield f"inputs {path} and {following} overlap. Give each a path of its own."
        if results and overlap(path, results):
            yield f"inputs {path} overlaps the results in {results}. Fetch it to another folder."
        if mount and mount.read_only:
            yield f"inputs {path} is on the read-only mount {mount.path}. Fetch it to another folder."
        if hidden:
            yield f"inputs {path} holds the mount {hidden[0]}. Fetch it to another folder."
        if path in _SYSTEM_FOLDERS or (not mount and any(is_within(path, top) for top in _SYSTEM_TREES + OWN_FOLDERS)):
            yield f"inputs {path} is a place that the pod needs for itself. Use a path such as /inputs/data."


def _data(job: JobFields, *, draft: bool) -> Iterator[str]:
    results = job.results_root or job.results_dir
    for path in job.data:
        mount = job.mount_of(path)
        if any(is_within(path, each) for each in job.inputs):
            continue  # It says that the job reads no more than that.
        if fetched := [each for each in job.inputs if overlap(path, each)]:
            yield f"data {path} holds the input {fetched[0]}, which has a fingerprint of its own. Name paths beside it."
        elif results and (is_within(results, path) or (job.results_dir and is_within(path, results))):
            yield f"data {path} overlaps the results in {results}, which the job changes. Name only what it reads."
        elif not (mount and mount.durable) and (job.volumes or not draft):
            yield f"data {path} is on no mounted volume. Add the volume to `volumes`, or fetch it with `inputs`."


def _variables(job: JobFields) -> Iterator[str]:
    for name in sorted(job.env_vars.keys() & job.secrets.keys()):
        yield f"{name} is in both env_vars and secrets. Keep one."
    for field, names in (("env_vars", job.env_vars), ("secrets", job.secrets)):
        for name in RANK_VARIABLES:
            if job.num_nodes > 1 and name in names:
                yield f"{field}.{name} is set for each rank of a multi-node job. Remove it."


def _elastic(job: JobFields) -> Iterator[str]:
    if not job.min_nodes:
        return
    if call := find_tao_call(job.command):
        yield (
            f"min_nodes cannot be used with TAO's `{call.network} {call.action}`. It reads the number of nodes once, "
            "and its batch size and learning-rate schedule follow from that. Remove min_nodes; a lost node is retried."
        )
    elif job.launcher:
        yield f"min_nodes cannot be used with launcher: {job.launcher}, which ends when a rank does. Remove either."
    elif job.command and not uses_torchrun(job.command):
        yield "min_nodes needs torchrun, which restarts the workers when nodes come and go. Name it in the command."
    elif fixed := _FIXED_RENDEZVOUS.search(as_line(job.command)):
        yield f"min_nodes sets torchrun's nodes and rendezvous, which `{fixed[0].strip()}` would undo. Remove it."
    if job.queue:
        yield f"min_nodes cannot be used with {job.queue.title}, which admits all nodes or none. Set `queue: null`."
    if job.post_commands and job.post_scope == "all":
        yield "min_nodes cannot be used with post_scope: all, since the job ends with its first pod. Use leader."


def errors_between_fields(job: JobFields, unknown: set[str], *, draft: bool) -> Iterator[str]:
    """`unknown` names the fields left out of `job` because they are unresolved or faulty. Their absence is no fault."""

    def is_final(*fields: str) -> bool:
        """Site defaults and overrides may supply what a draft leaves out."""
        return not draft and unknown.isdisjoint(fields)

    if is_final("image", "command", "results_root", "results_dir"):
        yield from _missing(job)
    if unknown.isdisjoint(("volumes", "pod_overlay")):
        yield from _results(job, draft=draft)
        yield from _inputs(job)
        yield from _data(job, draft=draft)
    yield from _mounts(job)
    for path in job.optional_inputs:
        if path not in job.inputs and is_final("inputs"):
            yield f"optional_inputs names {path}, which is no key of inputs. Add it there, or remove it."
    if job.max_memory and job.memory and parse_quantity(job.max_memory) < parse_quantity(job.memory):
        yield f"max_memory {job.max_memory} is below memory {job.memory}. Raise it, or leave it out."
    if job.max_memory and not job.memory and is_final("memory"):
        yield "max_memory needs memory, the amount that the first attempt gets. Set memory too."
    if not any(name.startswith("requirements") for name in job.allow_literals):
        yield from token_errors(job.requirements)
    if not job.code and is_final("code"):
        yield from path_errors(job.requirements)
    yield from _variables(job)
    yield from _elastic(job)
    if job.min_nodes and job.min_nodes > job.num_nodes and is_final("num_nodes"):
        yield f"min_nodes {job.min_nodes} is above num_nodes {job.num_nodes}, its most. Raise num_nodes."
    if job.launcher == "mpi" and find_tao_call(job.command) and "mpi" not in str(job.command):
        yield "launcher: mpi runs the command on the first pod only, and TAO starts its own ranks. Remove launcher."
