"""The jobs that follow a training job in a pipeline: evaluate, export and gen_trt_engine."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tao_airflow.model.errors import InvalidInput, Refused
from tao_airflow.model.faults import refuse, unknown_key
from tao_airflow.model.job import TaoJob
from tao_airflow.model.job_command import TaoCall, find_tao_call
from tao_airflow.model.job_values import overlap
from tao_airflow.model.plain import Location, show, walk
from tao_airflow.model.pointers import get_at, steps, with_value
from tao_airflow.rules.networks import Network
from tao_airflow.rules.spec_usage import resolved_text

STAGES = ("train", "evaluate", "export", "gen_trt_engine")
ENGINE_STAGE = "gen_trt_engine"

_NEEDS = {"evaluate": "checkpoint", "export": "checkpoint", ENGINE_STAGE: "onnx_file"}
# Named after the job, because TAO refuses to overwrite an ONNX file, and a new attempt keeps the results folder.
_MAKES = {"export": ("onnx_file", "export/{job_id}.onnx"), ENGINE_STAGE: ("engine", "gen_trt_engine/{job_id}.engine")}
_FETCHED = "/pipeline-inputs"
_ONLY_TRAINING = ("gpu_spec_key", "nccl_probe", "post_commands", "exit_code_file", "status_file", "success_states")
_ONLY_TRAINING_IMAGE = ("pre_commands", "supporting_files", "output_folders")
_PYTORCH_TAG = re.compile(r"(:[^:/@]+)-pyt[\d.]*$")
_FILE = re.compile(r"(?<!\$)\{(checkpoint|onnx_file|engine)\}")


def check_stages(stages: Any) -> tuple[str, ...]:
    """The chosen stages, in the order in which they run."""
    if isinstance(stages, str) or not isinstance(stages, Sequence):
        raise InvalidInput(f"stages must be a list, such as ['train', 'evaluate'], not a {type(stages).__name__}.")
    faults = [f"{show([str(stage)])} {unknown_key(str(stage), STAGES)}" for stage in stages if stage not in STAGES]
    refuse("The list of stages", faults)
    if "train" not in stages:
        raise InvalidInput("stages must include train. For one action on an existing model, use TaoJobOperator.")
    if ENGINE_STAGE in stages and "export" not in stages:
        raise InvalidInput(f"{ENGINE_STAGE} builds its engine from the ONNX file of export. Add export to stages.")
    return tuple(stage for stage in STAGES if stage in stages)


def check_stage_overrides(overrides: Any) -> Mapping[str, Any]:
    if not isinstance(overrides, Mapping | None):
        raise InvalidInput("stage_overrides must map stages to job fields, as in {'export': {'memory': '32Gi'}}.")
    if "train" in (overrides or {}):
        raise InvalidInput("stage_overrides cannot name train, from which the other stages derive. Use overrides.")
    unknown = [str(stage) for stage in overrides or {} if stage not in STAGES]
    refuse("stage_overrides", [f"{show([stage])} {unknown_key(stage, STAGES[1:])}" for stage in unknown])
    return overrides or {}


def training_call(job: TaoJob) -> TaoCall:
    call = find_tao_call(job.command)
    if not call or call.action != "train" or call.spec_path != "{config_path}":
        raise InvalidInput(
            "A pipeline starts from a TAO training job with a spec. Write its command like "
            "`dino train -e {config_path}`."
        )
    return call


def product(stage: str, job_id: str, results_dir: str) -> dict[str, str]:
    """The file that a finished export or gen_trt_engine has made, under the name of its XCom."""
    if stage not in _MAKES:
        return {}
    name, path = _MAKES[stage]
    return {name: f"{results_dir}/{path.format(job_id=job_id)}"}


def stage_fields(job: TaoJob, stage: str, network: Network, files: Mapping[str, str]) -> dict[str, Any]:
    """A stage's job, from the training job and the `files` that earlier stages made."""
    dropped = (*_ONLY_TRAINING, *(_ONLY_TRAINING_IMAGE if stage == ENGINE_STAGE else ()))
    fields = {key: value for key, value in job.to_dict().items() if key not in dropped}
    fields |= {"command": _command(job, stage), "action": stage, "num_nodes": 1, "gpu_count": min(job.gpu_count, 1)}
    if "results_dir" in fields:
        fields["results_root"] = fields.pop("results_dir")
    if stage == ENGINE_STAGE and job.image:
        fields["image"] = _PYTORCH_TAG.sub(r"\1-deploy", job.image)
    if (source := _source(stage, files)).startswith("s3://"):
        fields["inputs"] = job.inputs | {_in_pod(source): source}

    spec = job.spec or {}
    values = _wiring(stage, network, files)
    if stage == "evaluate":
        values |= {target: get_at(spec, steps(other)) for target, other in fallbacks_taken(spec, network).items()}
    if get_at(spec, (stage, "gpu_id")):
        values[f"{stage}.gpu_id"] = 0
    for pointer, value in values.items():
        spec = with_value(spec, steps(pointer), value)
    return fields | {"spec": spec}


def fallbacks_taken(spec: Mapping[Any, Any], network: Network) -> dict[str, str]:
    """TAO's templates leave what is not set empty."""

    def is_set(pointer: str) -> bool:
        return any(value and not isinstance(value, dict | list) for _, value in walk(get_at(spec, steps(pointer))))

    return {target: other for target, other in network.fallbacks.items() if not is_set(target) and is_set(other)}


def check_wiring(job: TaoJob, stage: str, network: Network, files: Mapping[str, str]) -> None:
    """For a stage's job after the user's overrides, which must leave its files where the next stage looks."""
    call = find_tao_call(job.command)
    changed = [
        pointer
        for pointer, value in _wiring(stage, network, files).items()
        if get_at(job.spec, steps(pointer)) != value or (call and pointer in call.overrides)
    ]
    if changed:
        raise InvalidInput(
            f"The pipeline sets {', '.join(changed)} itself. Remove that from the command and from stage_overrides."
        )


def check_deploy_image(image: str) -> None:
    """For a pipeline whose stage_overrides name no image for the engine."""
    if not _PYTORCH_TAG.search(image):
        raise InvalidInput(
            f"The engine is built in TAO's -deploy image, whose name cannot be told from {show([image])}: that does "
            f"not end in -pyt. Pass stage_overrides={{'{ENGINE_STAGE}': {{'image': ...}}}}, or leave the stage out."
        )


def without_unread_inputs(job: TaoJob) -> dict[str, Any]:
    """A stage holds its GPU while it fetches, so it does not fetch the data that only other stages read."""
    spec = job.spec or {}
    paths = [(at, resolved_text(spec, at, job.env_vars) or "") for at, value in walk(spec) if isinstance(value, str)]
    elsewhere = repr([job.command, job.env_vars])

    def is_needed(path: str) -> bool:
        users = [at for at, text in paths if text.startswith("/") and overlap(text, path)]
        unread = users and all(_is_unread(job.action, at) for at in users)
        return bool(job.pre_commands) or path in elsewhere or not unread

    inputs = {path: address for path, address in job.inputs.items() if is_needed(path)}
    return job.to_dict() | {"inputs": inputs, "optional_inputs": [at for at in job.optional_inputs if at in inputs]}


def _is_unread(stage: str, at: Location) -> bool:
    if at[0] == "dataset" and len(at) > 1:
        return str(at[1]).startswith("train_" if stage == "evaluate" else ("train_", "val_", "test_", "infer_"))
    return at[0] in STAGES and at[0] != stage


def _source(stage: str, files: Mapping[str, str]) -> str:
    if not (source := files.get(_NEEDS[stage])):
        raise Refused(
            "Training left no *_latest.pth among its results. If this network saves its model under another name, "
            "pass network={'checkpoint': 'train/NAME'} and clear this task; training is kept."
        )
    return source


def _in_pod(source: str) -> str:
    return f"{_FETCHED}/{posixpath.basename(source)}" if source.startswith("s3://") else source


def _wiring(stage: str, network: Network, files: Mapping[str, str]) -> dict[str, Any]:
    paths = {_NEEDS[stage]: _in_pod(_source(stage, files))} | product(stage, "{job_id}", "{results_dir}")

    def filled(found: re.Match[str]) -> str:
        if found[1] not in paths:
            raise InvalidInput(f"The network's {stage} uses {found[0]}, but that stage has only {', '.join(paths)}.")
        return paths[found[1]]

    row = getattr(network, stage).items()
    values = {pointer: _FILE.sub(filled, value) if isinstance(value, str) else value for pointer, value in row}
    return {f"{stage}.results_dir": f"{{results_dir}}/{stage}"} | values


def _command(job: TaoJob, stage: str) -> str | list[str]:
    """The training command with another action, so that its `key=value` arguments hold for every stage."""
    action = re.compile(rf"""(\b{re.escape(training_call(job).network)}(?:\.py)?["']?[\s\\\0]+["']?)train\b""")
    text = job.command if isinstance(job.command, str) else "\0".join(job.command)
    parts = action.split(text)
    if len(parts) != 3 or re.search(r"[;&|\n]", parts[2].replace("\\\n", " ").rstrip()):
        raise InvalidInput(
            "Every stage runs the job's command with its own action, so the call of TAO must end the command. "
            "Move what follows it to post_commands, which run after training only."
        )
    text = f"{parts[0]}{parts[1]}{stage}{parts[2]}"
    return text if isinstance(job.command, str) else text.split("\0")
