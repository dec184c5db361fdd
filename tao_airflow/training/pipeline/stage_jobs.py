"""What a stage keeps of the pipeline's job, and what it gets for the files that it promises."""

import posixpath
import shlex
from collections.abc import Mapping
from typing import Any

from tao_airflow.job.command import SCRIPT_KEYS
from tao_airflow.job.documents.nested import holds_unresolved, is_unresolved

_ONLY_FOR_THE_COMMAND = ("post_commands", "exit_code_file", "status_file", "success_states", "resume")
_ONLY_FOR_TRAINING = ("gpu_spec_key", "nccl_probe", "checkpoint", "num_nodes", "min_nodes", "launcher")
_WITH_A_SPEC = ("spec", "spec_file", "gpu_spec_key")


def inherited(job: Mapping[str, Any], *, trains: bool, is_main: bool = False) -> dict[str, Any]:
    """`is_main` is for the stage that takes the place of the job's command."""
    dropped = _ONLY_FOR_THE_COMMAND * (not is_main) + _ONLY_FOR_TRAINING * (not trains)
    fields = {key: value for key, value in job.items() if key not in dropped}
    if not trains:
        fields |= {"num_nodes": 1, "gpu_count": 0 if job.get("gpu_count") == 0 else 1}
    return fields if is_main else with_own_folder(fields)


def with_own_folder(job: Mapping[str, Any]) -> dict[str, Any]:
    """In a fixed folder, a stage's files would change under the paths that it has handed on."""
    if job.get("resume"):
        return dict(job)
    return {"results_root" if key == "results_dir" else key: value for key, value in job.items()}


def without_spec(job: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in job.items() if key not in _WITH_A_SPEC}


def reads_spec(job: Mapping[str, Any]) -> bool:
    places = [job.get(key) for key in (*SCRIPT_KEYS, "env_vars")]
    return "{config_path}" in repr(places)


def with_outputs(job: dict[str, Any], outputs: Mapping[str, str]) -> dict[str, Any]:
    """Their folders are made first, and the job is complete only if they are all there."""
    folders, after = job.get("output_folders", []), job.get("post_commands", [])
    if not outputs or is_unresolved(folders) or is_unresolved(after) or holds_unresolved(job.get("command")):
        return job
    made = filter(None, map(posixpath.dirname, outputs.values()))
    checks = [_check_of(name, path) for name, path in outputs.items()]
    return job | {"output_folders": list(dict.fromkeys([*folders, *made])), "post_commands": [*after, *checks]}


def _check_of(name: str, path: str) -> str:
    place = f'"$TAO_RESULTS_ROOT"/{shlex.quote(path)}'
    fault = shlex.quote(f"Error: the command left no {path} in its results. Write it there, or correct outputs.{name}.")
    is_there = f'[ -n "$(ls -A {place} 2>/dev/null)" ]'
    return f"[ \"${{NODE_RANK:-0}}\" != 0 ] || {is_there} || {{ printf '%s\\n' {fault} >&2; false; }}"
