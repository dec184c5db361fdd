"""A job's spec as its pods get it, and the folders and files that it names."""

import posixpath
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from tao_airflow.job.command import TaoCall, find_tao_call
from tao_airflow.job.documents.nested import Location, map_texts
from tao_airflow.job.documents.pointers import MISSING, POINTER, get_at, steps, with_value
from tao_airflow.job.model import TaoJob
from tao_airflow.job.values import is_within, normal_path, overlap
from tao_airflow.training.tao.invocation import invocation_of
from tao_airflow.training.tao.networks.versions import is_deploy_image
from tao_airflow.training.tao.spec.interpolation import resolved_text
from tao_airflow.training.tao.spec.usage import used_locations

PLACEHOLDER = re.compile(r"(?<!\$)\{(config_path|job_id|results_dir)\}")
_READ_KEY = re.compile(
    r"images?_dir|json_file|classes_file|classmap|labels?_dir|checkpoint|pretrained_\w*path|resume_training_checkpoint_path"
)
_FILE_KEYS = ("json_file", "checkpoint", "resume_training_checkpoint_path")
_ALSO_READ = {"gen_trt_engine": "onnx_file", "evaluate": "trt_engine", "inference": "trt_engine"}
# Stands for the results folder before the job has an id. Being relative, it is on no volume.
UNBOUND = {"config_path": "<spec>", "job_id": "{job_id}", "results_dir": "<results>"}


def substitute(text: str, values: Mapping[str, str]) -> str:
    """Fill in `{config_path}`, `{job_id}` and `{results_dir}`, except after a `$`."""
    return PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), text)


def prepare_spec(job: TaoJob, values: Mapping[str, str]) -> dict[Any, Any]:
    """The spec that the pods get. `values` holds `config_path`, `job_id` and `results_dir`."""
    filled = map_texts(job.spec or {}, lambda text, _: substitute(text, values))
    return aligned(job, filled, values["results_dir"], gpus=job.gpu_count, nodes=job.num_nodes)


def call_with_spec(job: TaoJob) -> TaoCall | None:
    call = find_tao_call(job.command)
    return call if call and call.spec_path == "{config_path}" else None


def aligned(job: TaoJob, spec: dict[Any, Any], results_dir: str, *, gpus: int, nodes: int) -> dict[Any, Any]:
    call = call_with_spec(job)
    action = call.action if call else job.action
    shape = {"num_gpus": gpus, "gpu_ids": list(range(gpus)), "num_nodes": nodes}
    section = "train" if action == "distill" else action
    # Beyond training, only what differs from TAO's default is added.
    added: list[str] = []
    if call and section == "train":
        added = list(shape)
    elif call and section in ("evaluate", "inference"):
        added = ["num_gpus", "gpu_ids"] * (gpus > 1) + ["num_nodes"] * (nodes > 1)

    # TAO rejects a key that the action does not have.
    invocation = invocation_of(job)
    added = [key for key in added if not invocation or invocation.takes(f"{section}.{key}")]

    changes: dict[Location, Any] = {}
    if (call and (not invocation or invocation.takes("results_dir"))) or "results_dir" in spec:
        changes["results_dir",] = results_dir
    if get_at(spec, (action, "results_dir")) == MISSING:
        changes[action, "results_dir"] = posixpath.join(results_dir, _folder_name(job, action))
    if isinstance(present := spec.get(section) or {}, dict):
        changes |= {(section, key): value for key, value in shape.items() if key in present or key in added}
    if job.gpu_spec_key:
        at = steps(job.gpu_spec_key)
        beside = get_at(spec, at[:-1])
        siblings = [key for key in shape if isinstance(beside, dict) and key in beside]
        changes |= {(*at[:-1], key): shape[key] for key in siblings}
        # A spec that counts no nodes may count the GPUs of all nodes together.
        is_total = "num_nodes" not in siblings and at[:-1] != (section,) and get_at(spec, at) == gpus * nodes
        changes[at] = gpus * nodes if is_total else gpus
    for at, value in changes.items():
        spec = with_value(spec, at, value)
    return spec


def with_overrides(job: TaoJob, spec: dict[Any, Any], values: Mapping[str, str]) -> dict[Any, Any]:
    """The spec as TAO sees it after the `key=value` arguments of its command line."""
    call = find_tao_call(job.command)
    for pointer, text in call.overrides.items() if call else ():
        if not re.fullmatch(POINTER, pointer):
            continue
        at = tuple(int(step) if str(step).isdecimal() else step for step in steps(pointer))
        text = re.sub(r"\$\{?TAO_RESULTS_ROOT\b\}?", "{results_dir}", text)
        try:
            spec = with_value(spec, at, "${}" if "$" in text else substitute(text, values))
        except ValueError:
            continue
    return spec


def _folder_name(job: TaoJob, action: str) -> str:
    if is_deploy_image(job.image):
        return f"trt_{action}" if action in ("evaluate", "inference") else action
    invocation = invocation_of(job)
    return action if not invocation or invocation.network.folder_for_each_action or action == "gen_trt_engine" else ""


def _variables(job: TaoJob, values: Mapping[str, str]) -> dict[str, str]:
    own = {name: substitute(value, values) for name, value in job.env_vars.items()}
    return own | {"TAO_RESULTS_ROOT": values["results_dir"], "TAO_JOB_ID": values.get("job_id", "{job_id}")}


def action_folder(job: TaoJob, call: TaoCall, values: Mapping[str, str]) -> str | None:
    spec = prepare_spec(job, values) if call_with_spec(job) else {"results_dir": values["results_dir"]}
    spec = with_overrides(job, spec, values)
    name = _folder_name(job, call.action)
    if name and get_at(spec, (call.action, "results_dir")):
        return resolved_text(spec, (call.action, "results_dir"), _variables(job, values))
    root = resolved_text(spec, ("results_dir",), _variables(job, values))
    return root and posixpath.join(root, name)


def likely_action_folder(job: TaoJob, call: TaoCall, values: Mapping[str, str]) -> str:
    usual = posixpath.join(values["results_dir"], _folder_name(job, call.action))
    return (action_folder(job, call, values) or usual).rstrip("/")


def status_path(job: TaoJob, values: Mapping[str, str]) -> str | None:
    """Where in the pod the job's status file will be, or None if it is no TAO job and names none."""
    if job.status_file:
        return posixpath.join(values["results_dir"], substitute(job.status_file, values))
    call = find_tao_call(job.command)
    return f"{likely_action_folder(job, call, values)}/status.json" if call else None


class InputPath(NamedTuple):
    path: str
    need: Literal["any", "file", "creatable"] = "any"  # What is creatable is read, or else written.
    certain: bool = True  # That the action fails without it.


def input_paths(job: TaoJob) -> list[InputPath]:
    """The paths on the job's volumes that its action reads, and that must be there before it starts."""
    call, invocation = call_with_spec(job), invocation_of(job)
    # An earlier command may be what makes the data.
    if not call or not call.runs_first or job.pre_commands:
        return []
    spec = with_overrides(job, prepare_spec(job, UNBOUND), UNBOUND)

    def text_at(at: Location) -> str:
        return resolved_text(spec, at, _variables(job, UNBOUND)) or ""

    found = []
    for at in used_locations(job, spec):
        key = next(str(step) for step in (*reversed(at), "") if not isinstance(step, int))
        if _READ_KEY.fullmatch(key) or at == (call.action, _ALSO_READ.get(call.action)):
            found.append(InputPath(text_at(at), "file" if invocation and key in _FILE_KEYS else "any"))
        elif invocation and invocation.network.reads(call.action, at):
            found.append(InputPath(text_at(at), certain=False))
    if invocation and invocation.trains and (kept := invocation.network.keeps_file):
        found.append(InputPath(f"{text_at(steps(kept[0])) or '.'}/{kept[1]}", "creatable"))

    paths: dict[str, InputPath] = {}
    for each in sorted(found, key=lambda each: not each.certain):
        if job.volume_of(each.path) and not re.search(r"[*?\[{<]", each.path):
            paths.setdefault(normal_path(each.path), each._replace(path=normal_path(each.path)))
    return [
        each
        for path, each in paths.items()
        if not any(overlap(path, fetched) for fetched in job.inputs)
        and not (job.results_dir and is_within(path, job.results_dir))
    ]
