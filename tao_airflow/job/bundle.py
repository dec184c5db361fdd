"""A TAO spec-bundle, turned into the fields of a job."""

import base64
import hashlib
import posixpath
import re
import shlex
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tao_airflow.errors import InvalidInput
from tao_airflow.job.bundle_schema import Bundle, DeclaredInput, DeclaredOutput, SupportingFile
from tao_airflow.job.containers import MAIN_CONTAINER
from tao_airflow.job.documents.nested import holds_unresolved, is_unresolved, pointer_of
from tao_airflow.job.documents.pointers import get_at, steps, with_value
from tao_airflow.job.documents.validation import raise_if_errors, unknown_key, validate_into
from tao_airflow.job.model import TaoJob, tidy_fields

_MARKERS = {"mode", "declared_inputs", "declared_outputs", "compute_shape", "execution"}
_ARCHIVE = re.compile(r"\.(tar|tar\.gz|tgz)$")
# Bundles set these to what every pod has anyway.
_ALREADY_SET = {"TAO_JOB_ID": "{job_id}", "TAO_RESULTS_ROOT": "{results_dir}"}
_FILE_NAMES = {"onnx_file": "model.onnx", "trt_engine": "model.engine"}


def is_bundle(fields: Any) -> bool:
    """One stray key such as `mode` is a job's mistake, and is best reported as that."""
    return isinstance(fields, Mapping) and len(_MARKERS & fields.keys()) > 1


def bundle_to_fields(
    fields: Mapping[str, Any], *, read_file: Callable[[str], bytes], draft: bool = False
) -> dict[str, Any]:
    """The job that a bundle describes. `read_file` gets the content of a supporting file from its `source`.

    Of a draft that is not resolved yet, only the job keys that it carries are returned.
    """
    given = tidy_fields(fields, draft=draft)
    own = {key: value for key, value in given.items() if key in Bundle.model_fields and value is not None}
    carried = {key: value for key, value in given.items() if key in TaoJob.model_fields and key not in own}
    known = [*Bundle.model_fields, *TaoJob.model_fields]
    bundle = Bundle.__new__(Bundle)
    strangers = [f"{pointer_of([key])} {unknown_key(key, known)}" for key in given if key not in known]
    raise_if_errors("The bundle", [*strangers, *validate_into(bundle, own, draft=draft).values()])
    if draft and (holds_unresolved(own) or "spec_file" in carried):
        return carried
    raise_if_errors("The bundle", [*_mode_faults(bundle), *_launch_faults(bundle), *_repeats(bundle)])
    job = _job_fields(bundle)
    if files := bundle.execution.supporting_files:
        job["supporting_files"] = {file.destination: _checked(file, read_file(file.source)) for file in files}
    return _with_carried(job, carried, bundle.workdir)


def _mode_faults(bundle: Bundle) -> Iterator[str]:
    config_keys = ["spec", "config_format"]
    needed, forbidden = (config_keys, ["args"]) if bundle.mode == "config" else (["args"], config_keys)
    for key in needed:
        if getattr(bundle, key) is None:
            yield f"{key} is missing, and mode {bundle.mode} needs it. Add it."
    for key in forbidden:
        if getattr(bundle, key) is not None:
            yield f"{key} has no use in mode {bundle.mode}. Remove it, or change the mode."
    if bundle.mode == "config" and "{config_path}" not in bundle.command:
        yield "command does not name the spec, which mode config needs. Add {config_path} where its path goes."


def _launch_faults(bundle: Bundle) -> Iterator[str]:
    launch = bundle.execution.distributed
    if launch and launch.launcher == "direct" and launch.processes_per_node not in (1, bundle.compute_shape.gpus):
        yield (
            "execution.distributed.processes_per_node cannot be honoured: launcher direct starts the command once "
            "on each node, with all its GPUs. Set it to compute_shape.gpus, or use launcher torchrun."
        )
    if launch and launch.launcher == "torchrun" and re.match(r"\s*(\S*/)?torchrun\s", bundle.command):
        yield "command starts torchrun, and so does execution.distributed. Remove it there, or use launcher direct."


def _repeats(bundle: Bundle) -> Iterator[str]:
    declared: list[DeclaredInput | DeclaredOutput] = [*bundle.declared_inputs, *bundle.declared_outputs]
    for what, names in (
        ("spec_key", [entry.spec_key for entry in declared]),
        ("destination", [file.destination for file in bundle.execution.supporting_files]),
    ):
        for name, count in Counter(names).items():
            if count > 1:
                yield f"the {what} {name} is declared twice. Keep one."


def _job_fields(bundle: Bundle) -> dict[str, Any]:
    execution, completion = bundle.execution, bundle.execution.completion
    paths: dict[str, str] = {}
    for entry in bundle.declared_inputs:
        paths.setdefault(_address(entry), _pod_path(entry))
    required = {_address(entry) for entry in bundle.declared_inputs if not entry.optional}
    fetched = {address: path for address, path in paths.items() if not address.startswith("/")}
    outputs = [(entry, _output_path(entry, bundle.spec)) for entry in bundle.declared_outputs]
    folders = [path if entry.type == "folder" else posixpath.dirname(path) for entry, path in outputs]

    spec = bundle.spec
    if spec is not None:
        for entry in bundle.declared_inputs:
            spec = with_value(spec, steps(entry.spec_key), paths[_address(entry)])
        for output, path in outputs:
            spec = with_value(spec, steps(output.spec_key), f"{{results_dir}}/{path}".rstrip("/"))

    fields = {
        "image": bundle.image,
        "network_arch": bundle.network_arch,
        "action": bundle.action,
        "command": _command(bundle, [_staged(argument, fetched) for argument in bundle.args or ()]),
        "spec": spec,
        "config_format": bundle.config_format,
        "gpu_count": bundle.compute_shape.gpus,
        "num_nodes": bundle.compute_shape.nodes,
        "inputs": {path: address for address, path in fetched.items()} or None,
        "optional_inputs": [path for address, path in fetched.items() if address not in required] or None,
        "output_folders": [folder for folder in dict.fromkeys(folders) if folder] or None,
        "env_vars": {name: value for name, value in execution.environment.items() if _ALREADY_SET.get(name) != value}
        or None,
        "pre_commands": execution.pre_commands,
        "post_commands": execution.post_commands,
        "post_scope": execution.post_scope,
        "exit_code_file": completion and completion.child_exit_code_path,
        "status_file": completion and completion.structured_status_path,
        "success_states": completion and completion.success_states,
    }
    return {key: value for key, value in fields.items() if value is not None}


def _address(entry: DeclaredInput) -> str:
    is_folder = entry.type == "folder" and "://" in entry.uri and not _ARCHIVE.search(entry.uri)
    return entry.uri.rstrip("/") + "/" if is_folder else entry.uri


def _folder_name(spec_key: str) -> str:
    return re.sub(r"[^\w.-]", "_", ".".join(map(str, steps(spec_key))))


def _pod_path(entry: DeclaredInput) -> str:
    if entry.uri.startswith("/"):
        return entry.uri
    name = _ARCHIVE.sub("", posixpath.basename(entry.uri.rstrip("/")))
    return f"/inputs/{_folder_name(entry.spec_key)}/{name.strip('.') or 'data'}"


def _output_path(entry: DeclaredOutput, spec: dict[Any, Any] | None) -> str:
    """Where an output goes, relative to the results folder."""
    if entry.spec_key == "results_dir":
        return ""
    at = steps(entry.spec_key)
    stated = str(get_at(spec, at) or "")
    placed = re.fullmatch(r"\$?\{results_dir\}((?:/\w[\w.-]*)*)/?", stated)
    if placed and (placed[1] or entry.type == "folder"):
        return placed[1].lstrip("/")
    if entry.type == "folder":
        return _folder_name(entry.spec_key)
    name = posixpath.basename(stated)
    if not re.match(r"\w", name):
        name = _FILE_NAMES.get(at[-1], str(at[-1]))
    return f"{_folder_name(entry.spec_key)}/{name}"


def _staged(argument: str, fetched: dict[str, str]) -> str:
    """With no spec to point into, an argument that is an input's address becomes the input's path."""
    for address, path in fetched.items():
        for spelling in (address, address.rstrip("/")):
            if argument == spelling or argument.endswith("=" + spelling):
                return argument.removesuffix(spelling) + path
    return argument


def _command(bundle: Bundle, args: list[str]) -> str:
    script = bundle.command.strip()
    command = " ".join([script, *map(shlex.quote, args)])
    launch = bundle.execution.distributed
    if not launch or launch.launcher == "direct":
        return command
    # One process for each GPU stays so when the GPU count is overridden.
    per_gpu = launch.processes_per_node == bundle.compute_shape.gpus
    processes = '"$NPROC_PER_NODE"' if per_gpu else launch.processes_per_node
    if re.match(r"-m\s|\S+\.py(\s|$)", script):
        target = command
    elif re.search(r"[;&|<>()$`\n]|^\w+=", script):
        target = f"--no-python bash -c {shlex.quote(command)}"
    else:
        target = f"--no-python {command}"
    return (
        f'torchrun --nnodes "$NNODES" --nproc-per-node {processes} --node-rank "$NODE_RANK" '
        f'--master-addr "$MASTER_ADDR" --master-port "$MASTER_PORT" {target}'
    )


def _checked(file: SupportingFile, content: bytes) -> str:
    # A checkout on Windows changes line ends, and with them the checksum.
    for candidate in (content, content.replace(b"\r\n", b"\n")):
        if hashlib.sha256(candidate).hexdigest() == file.sha256.lower():
            return base64.b64encode(candidate).decode()
    raise InvalidInput(
        f"The supporting file {file.source} has the SHA-256 {hashlib.sha256(content).hexdigest()}, not the "
        f"{file.sha256} that the bundle states. Restore the file, or correct the bundle."
    )


def _with_carried(job: dict[str, Any], carried: dict[str, Any], workdir: str | None) -> dict[str, Any]:
    errors = []
    for key, value in carried.items():
        if key not in job or is_unresolved(value):
            job[key] = value
        elif isinstance(value, list) and isinstance(job[key], list):
            job[key] = [*job[key], *value]
        elif isinstance(value, dict) and isinstance(job[key], dict) and not value.keys() & job[key].keys():
            job[key] = {**job[key], **value}
        else:
            errors.append(f"{key} repeats what the bundle's own keys say. Remove it, or pass it as an override.")
    raise_if_errors("The bundle", errors)
    containers = get_at(job, ("pod_overlay", "spec", "containers")) or []
    if workdir and isinstance(containers, list) and not is_unresolved(job.get("pod_overlay")):
        names = [get_at(container, ("name",)) for container in containers]
        at = ("pod_overlay", "spec", "containers", [*names, MAIN_CONTAINER].index(MAIN_CONTAINER))
        job = with_value(with_value(job, (*at, "name"), MAIN_CONTAINER), (*at, "workingDir"), workdir)
    return job
