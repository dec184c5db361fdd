"""A job's spec: what is wrong with it, the copy that its pods get, and the paths that it names."""

import posixpath
import re
from collections.abc import Iterator, Mapping
from typing import Any

from tao_airflow.model.documents import dump_document
from tao_airflow.model.faults import refuse
from tao_airflow.model.job import TaoJob
from tao_airflow.model.job_checks import RANK_VARIABLES
from tao_airflow.model.job_command import TaoCall, find_tao_call
from tao_airflow.model.job_overlay import main_container_entries
from tao_airflow.model.job_values import is_within, normal_path, overlap
from tao_airflow.model.plain import Location, holds_unresolved, show, walk
from tao_airflow.model.pointers import MISSING, POINTER, get_at, steps, with_value
from tao_airflow.rules.spec_usage import references, resolved_text, runs_on_tensorrt, used_values

# With the supporting files, it must fit the 1 MiB of a ConfigMap.
MAX_SPEC_BYTES = 256 * 1024

_PLACEHOLDER = re.compile(r"(?<!\$)\{(config_path|job_id|results_dir)\}")
_REQUIRED_VARIABLE = re.compile(r"""(?<!\\)\$\{\s*oc\.env:\s*["']?(\w+)["']?\s*\}""")
_ALWAYS_SET = {"TAO_JOB_ID", "TAO_RESULTS_ROOT", "HOME", "HOSTNAME", "PATH", *RANK_VARIABLES}
_READ_KEY = re.compile(
    r"images?_dir|json_file|classes_file|classmap|labels?_dir|checkpoint|pretrained_\w*path|resume_training_checkpoint_path"
)
_ALSO_READ = {"gen_trt_engine": "onnx_file", "evaluate": "trt_engine", "inference": "trt_engine"}
# Stands for the results folder before the job has an id. Being relative, it is on no volume.
_UNBOUND = {"config_path": "<spec>", "job_id": "{job_id}", "results_dir": "<results>"}


def substitute(text: str, values: Mapping[str, str]) -> str:
    """Fill in `{config_path}`, `{job_id}` and `{results_dir}`, except after a `$`."""
    return _PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), text)


def check_spec(job: TaoJob, *, draft: bool = False) -> None:
    """Raise InvalidInput for a spec on which the action would fail. A draft is spared what site defaults may mend."""
    faults = list(dotted_keys(job.spec))
    decisive = [job.command, job.action, job.image, job.gpu_spec_key, job.spec_file]
    if not draft or (job.command and not holds_unresolved(decisive)):
        if job.spec is None and not job.spec_file:
            faults += _needs_of_a_spec(job)
        elif isinstance(job.spec, dict):
            faults += _missing_values(job, job.spec)
    if job.spec is not None and not draft:
        faults += [*_unset_variables(job), *_lost_results(job), *_too_large(job)]
    refuse("The spec", faults)


def dotted_keys(spec: Any) -> Iterator[str]:
    for at, _ in walk(spec):
        if at and isinstance(at[-1], str) and "." in at[-1]:
            head, _, tail = show(at[-1:]).partition(".")
            yield (
                f"{show(('spec', *at[:-1]))} has the dotted key {head}.{tail}, which TAO takes for one name. "
                f"Nest it: {{{head}: {{{tail}: ...}}}}."
            )


def _needs_of_a_spec(job: TaoJob) -> Iterator[str]:
    for at, text in walk({key: getattr(job, key) for key in ("command", "pre_commands", "post_commands", "env_vars")}):
        if isinstance(text, str) and "config_path" in _PLACEHOLDER.findall(text):
            yield f"{show(at)} uses {{config_path}}, but the job has no spec. Add spec or spec_file."
    if job.gpu_spec_key:
        yield "gpu_spec_key points into a spec, but the job has none. Add spec or spec_file, or remove the key."


def _missing_values(job: TaoJob, spec: dict[Any, Any]) -> Iterator[str]:
    # What the job fills in does not depend on its shape, which a draft may not know yet.
    spec = _with_overrides(job, _aligned(job, spec, _UNBOUND["results_dir"], gpus=1, nodes=1), _UNBOUND)
    pending = [at for at, _ in used_values(job, spec)]
    seen = set(pending)
    for at in pending:
        value = get_at(spec, at)
        if isinstance(value, str) and value == MISSING:
            yield f"{show(('spec', *at))} is still ???, and {job.action} needs it. Give it a value, or null for none."
        elif isinstance(value, str):
            fresh = [target for target in references(value, at) if target not in seen]
            seen.update(fresh)
            pending += fresh


def _unset_variables(job: TaoJob) -> Iterator[str]:
    if main_container_entries(job.pod_overlay, "envFrom"):
        return
    overlaid = {str(entry.get("name")) for entry in main_container_entries(job.pod_overlay, "env")}
    known = _ALWAYS_SET | overlaid | job.secrets.keys() | job.env_vars.keys()
    for at, value in walk(job.spec, ("spec",)):
        for name in _REQUIRED_VARIABLE.findall(value) if isinstance(value, str) else ():
            if name not in known:
                yield (
                    f"{show(at)} reads the variable {name}, which is in neither secrets nor env_vars. "
                    f"Add it to one of them, or give a default: ${{oc.env:{name},default}}."
                )


def _lost_results(job: TaoJob) -> Iterator[str]:
    call = _call_with_spec(job)
    folder = call and _action_folder(job, call, _UNBOUND)
    if call and folder and folder.startswith("/") and "{" not in folder:
        mount = job.mount_of(folder)
        if not mount or not mount.durable or mount.read_only:
            yield (
                f"{call.action} would write to {show([folder])}, which is on no writable volume, so its results would "
                "be lost. Remove that results_dir from the spec or command, or start it with {results_dir}."
            )


def _too_large(job: TaoJob) -> Iterator[str]:
    size = len(dump_document(prepare_spec(job, _UNBOUND), job.config_format).encode())
    if size > MAX_SPEC_BYTES:
        yield f"it takes {size // 1024} KiB, and the limit is {MAX_SPEC_BYTES // 1024} KiB. Put bulk data on a volume."


def prepare_spec(job: TaoJob, values: Mapping[str, str]) -> dict[Any, Any]:
    """The spec that the pods get. `values` holds `config_path`, `job_id` and `results_dir`."""

    def filled(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: filled(item) for key, item in value.items()}
        if isinstance(value, list):
            return [filled(item) for item in value]
        return substitute(value, values) if isinstance(value, str) else value

    return _aligned(job, filled(job.spec or {}), values["results_dir"], gpus=job.gpu_count, nodes=job.num_nodes)


def _call_with_spec(job: TaoJob) -> TaoCall | None:
    call = find_tao_call(job.command)
    return call if call and call.spec_path == "{config_path}" else None


def _aligned(job: TaoJob, spec: dict[Any, Any], results_dir: str, *, gpus: int, nodes: int) -> dict[Any, Any]:
    call = _call_with_spec(job)
    action = call.action if call else job.action
    shape = {"num_gpus": gpus, "gpu_ids": list(range(gpus)), "num_nodes": nodes}
    section = "train" if action == "distill" else action
    # TAO rejects keys that an action does not have, so beyond training only what differs from its default is added.
    added: list[str] = []
    if call and section == "train":
        added = list(shape)
    elif call and section in ("evaluate", "inference"):
        added = ["num_gpus", "gpu_ids"] * (gpus > 1) + ["num_nodes"] * (nodes > 1)

    changes: dict[Location, Any] = {}
    if call or "results_dir" in spec:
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


def _with_overrides(job: TaoJob, spec: dict[Any, Any], values: Mapping[str, str]) -> dict[Any, Any]:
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
    return f"trt_{action}" if action in ("evaluate", "inference") and runs_on_tensorrt(job) else action


def _variables(job: TaoJob, values: Mapping[str, str]) -> dict[str, str]:
    own = {name: substitute(value, values) for name, value in job.env_vars.items()}
    return own | {"TAO_RESULTS_ROOT": values["results_dir"], "TAO_JOB_ID": values.get("job_id", "{job_id}")}


def _action_folder(job: TaoJob, call: TaoCall, values: Mapping[str, str]) -> str | None:
    spec = prepare_spec(job, values) if _call_with_spec(job) else {"results_dir": values["results_dir"]}
    spec = _with_overrides(job, spec, values)
    if get_at(spec, (call.action, "results_dir")):
        return resolved_text(spec, (call.action, "results_dir"), _variables(job, values))
    root = resolved_text(spec, ("results_dir",), _variables(job, values))
    return root and posixpath.join(root, _folder_name(job, call.action))


def status_path(job: TaoJob, values: Mapping[str, str]) -> str | None:
    """Where in the pod the job's status file will be, or None if it is no TAO job and names none."""
    if job.status_file:
        return posixpath.join(values["results_dir"], substitute(job.status_file, values))
    call = find_tao_call(job.command)
    if not call:
        return None
    usual = posixpath.join(values["results_dir"], _folder_name(job, call.action))
    return posixpath.join(_action_folder(job, call, values) or usual, "status.json")


def input_paths(job: TaoJob) -> list[str]:
    """The paths on the job's volumes that its action is sure to read, and that must be there before it starts."""
    call = _call_with_spec(job)
    # An earlier command may be what makes the data.
    if not call or not call.runs_first or job.pre_commands:
        return []
    spec = _with_overrides(job, prepare_spec(job, _UNBOUND), _UNBOUND)
    paths = []
    for at, _ in used_values(job, spec):
        key = next(str(step) for step in (*reversed(at), "") if not isinstance(step, int))
        is_read = _READ_KEY.fullmatch(key) or at == (call.action, _ALSO_READ.get(call.action))
        text = resolved_text(spec, at, _variables(job, _UNBOUND)) if is_read else None
        if text and job.volume_of(text) and not re.search(r"[*?\[{<]", text):
            paths.append(normal_path(text))
    return [
        path
        for path in dict.fromkeys(paths)
        if not any(overlap(path, fetched) for fetched in job.inputs)
        and not (job.results_dir and is_within(path, job.results_dir))
    ]
