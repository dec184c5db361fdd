"""The jobs of TAO's stages, each made from the training job and the files of the stages before it."""

import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tao_airflow.errors import InvalidInput, Refused
from tao_airflow.job.clouds import in_bucket
from tao_airflow.job.command import TAO_ACTIONS, TRAINING_STAGES, TaoCall, find_tao_call
from tao_airflow.job.documents.nested import Location, pointer_of, walk
from tao_airflow.job.documents.pointers import MISSING, get_at, steps, with_value
from tao_airflow.job.model import TaoJob
from tao_airflow.job.values import EARLIER_FILES, overlap
from tao_airflow.training.pipeline.order import ENGINE_STAGE, USUAL_STAGES
from tao_airflow.training.pipeline.stage_jobs import inherited
from tao_airflow.training.pipeline.wiring import Wiring, action_of, required_outputs, stage_schema, wiring_for
from tao_airflow.training.tao.invocation import invocation_of
from tao_airflow.training.tao.networks.catalog import RESUME_KEY, Network, find_network
from tao_airflow.training.tao.networks.schema import Type
from tao_airflow.training.tao.networks.versions import Release, release_of
from tao_airflow.training.tao.spec.interpolation import resolved_text

_NEEDS = {"retrain": "pruned", ENGINE_STAGE: "onnx_file"}
# Named after the job, because TAO refuses to overwrite an ONNX file, and a new attempt keeps the results folder.
_MAKES = {"export": ("onnx_file", "export/{job_id}.onnx"), ENGINE_STAGE: ("engine", "gen_trt_engine/{job_id}.engine")}
_UNSET = (None, "", MISSING)
_ONLY_TRAINING_IMAGE = ("pre_commands", "supporting_files", "output_folders", "requirements")
_PYTORCH_TAG = re.compile(r"(:[^:/@]+)-pyt[\d.]*$")
_FILE = re.compile(r"(?<!\$)\{(checkpoint|pruned|onnx_file|engine)\}")

# By name: `checkpoint`, `pruned`, `quantized`, `onnx_file` and `engine`. None where a stage should have left one.
StageFiles = Mapping[str, str | None]


def product(stage: str, job_id: str, results_dir: str) -> dict[str, str]:
    """The file that a finished export or gen_trt_engine has made, under the name of its XCom."""
    if stage not in _MAKES:
        return {}
    name, path = _MAKES[stage]
    return {name: f"{results_dir}/{path.format(job_id=job_id)}"}


@dataclass(frozen=True)
class TaoJobs:
    job: TaoJob
    call: TaoCall
    network: Network | None
    release: Release
    wiring: Wiring

    @classmethod
    def of(cls, job: TaoJob, row: Any, *, trains: bool) -> "TaoJobs":
        call = find_tao_call(job.command)
        if not call or call.spec_path != "{config_path}" or (trains and call.action != "train"):
            raise InvalidInput(
                "A pipeline of TAO's stages starts from a TAO training job with a spec. Write its command like "
                "`dino train -e {config_path}`, or give each stage after train a command of its own, as in "
                "stages={'train': {}, 'evaluate': {'command': 'python evaluate.py {checkpoint}'}}."
            )
        release = release_of(job.image, job.tao_version, "train")
        return cls(job, call, find_network(call.network), release, wiring_for(call.network, release, row))

    def fields(self, stage: str, files: StageFiles, student: Any = None) -> dict[str, Any]:
        """A stage's job. `student` is the spec's `model` after an earlier stage has distilled it."""
        job, trains = self.job, stage in TRAINING_STAGES
        dropped = _ONLY_TRAINING_IMAGE * (stage == ENGINE_STAGE)
        fields = {key: value for key, value in inherited(job.to_dict(), trains=trains).items() if key not in dropped}
        fields |= {"command": self._command(stage), "action": stage}
        if not self._action_has(stage, "multi_node"):
            fields["num_nodes"] = 1
        if stage == ENGINE_STAGE and job.image:
            fields["image"] = _PYTORCH_TAG.sub(r"\1-deploy", job.image)
        return fields | self._fetched(stage, files) | {"spec": self._spec(stage, files, student)}

    def _spec(self, stage: str, files: StageFiles, student: Any) -> dict[Any, Any]:
        spec, schema = self.job.spec or {}, self._schema(stage)
        values: dict[str, Any] = {} if student is None else {"model": student}
        if stage == "evaluate":
            values |= {key: path for key, path in required_outputs(schema).items() if not _is_set(spec, key)}
            values |= {target: get_at(spec, steps(other)) for target, other in self.data_moved().items()}
        if stage == "distill" and schema and not _is_set(spec, "distill.teacher") and spec.get("model"):
            teacher = schema.field_at(("distill", "teacher"))
            if teacher and teacher.type.fields:
                values["distill.teacher"] = _without_unknown(spec["model"], teacher.type)
        if stage in TRAINING_STAGES and get_at(spec, steps(RESUME_KEY)):
            values[RESUME_KEY] = None  # That checkpoint is of the model before this stage.
        if get_at(spec, (stage, "gpu_id")):
            values[f"{stage}.gpu_id"] = 0
        for pointer, value in (values | self.wired(stage, files)).items():
            spec = with_value(spec, steps(pointer), value)
        # The deploy image has an older copy of the config classes, and refuses the keys that only training has.
        return _without_unknown(spec, schema, self._schema("train")) if stage == ENGINE_STAGE and schema else spec

    def data_moved(self) -> dict[str, str]:
        """For evaluate: the keys that get another key's value, so that it runs on test data or else validation data."""
        spec = self.job.spec or {}
        test_data = self.network.evaluates_on if self.network else {}
        moved = {target: other for target, other in test_data.items() if get_at(spec, steps(other)) not in _UNSET}
        for target, other in self.wiring.fallbacks.items():
            if not _is_set(spec, target) and _is_set(spec, other):
                moved[target] = other
        return moved

    def wired(self, stage: str, files: StageFiles) -> dict[str, Any]:
        """The values in the spec that the pipeline must be the one to set."""
        paths = {name: _in_pod(path) for name, path in self._sources(stage, files).items()}
        paths |= product(stage, "{job_id}", "{results_dir}")

        def filled(found: re.Match[str]) -> str:
            if found[1] not in paths:
                raise InvalidInput(
                    f"The network's {stage} uses {found[0]}, but that stage has only {', '.join(paths)}."
                )
            return paths[found[1]]

        row = dict(getattr(self.wiring, stage)) if paths else {}
        if "pruned" in paths:
            row |= {key: value for key, value in self.wiring.retrain.items() if key.startswith("model.")}
        if self.takes_quantized(stage, files):
            row[f"{stage}.is_quantized"] = True
        schema, folder = self._schema(stage), f"{action_of(stage)}.results_dir"
        own_folder = {folder: f"{{results_dir}}/{action_of(stage)}"} if not schema or schema.has(folder) else {}
        return own_folder | {
            key: _FILE.sub(filled, each) if isinstance(each, str) else each for key, each in row.items()
        }

    def takes_quantized(self, stage: str, files: StageFiles) -> bool:
        return "quantized" in files and self._action_has(stage, "loads_quantized")

    def _sources(self, stage: str, files: StageFiles) -> dict[str, str]:
        needed = _NEEDS.get(stage, "checkpoint")
        if stage == "distill" and needed not in files:
            return {}  # As the first stage, it has its teacher from the spec.
        sources = {needed: files.get("quantized" if self.takes_quantized(stage, files) else needed)}
        if "pruned" in files and stage != ENGINE_STAGE and any(key.startswith("model.") for key in self.wiring.retrain):
            sources["pruned"] = files["pruned"]
        if not all(sources.values()):
            raise Refused(
                "An earlier stage left no checkpoint, such as a *_latest.pth, among its results; its log may say why. "
                "If the model has another name, pass network={'checkpoint': 'train/NAME'} and clear this task; "
                "training is kept."
            )
        return {name: str(path) for name, path in sources.items()}

    def _fetched(self, stage: str, files: StageFiles) -> dict[str, Any]:
        remote = {name: path for name, path in self._sources(stage, files).items() if in_bucket(path)}
        inputs = {_in_pod(path): path for path in remote.values()}
        optional = {}
        if "onnx_file" in remote and self.network and self.network.beside_onnx:
            weights = remote["onnx_file"].removesuffix(".onnx") + self.network.beside_onnx
            optional[_in_pod(weights)] = weights
        fields = {
            "inputs": self.job.inputs | inputs | optional,
            "optional_inputs": [*self.job.optional_inputs, *optional],
        }
        return fields if inputs else {}

    def check_wiring(self, job: TaoJob, stage: str, files: StageFiles) -> None:
        """For a stage's job after the user's overrides, which must leave its files where the next stage looks."""
        call = find_tao_call(job.command)
        changed = [
            pointer
            for pointer, value in self.wired(stage, files).items()
            if get_at(job.spec, steps(pointer)) != value or (call and pointer in call.overrides)
        ]
        if changed:
            raise InvalidInput(
                f"The pipeline sets {', '.join(changed)} itself. Remove that from the command and from stage_overrides."
            )

    def _schema(self, stage: str) -> Type | None:
        return stage_schema(self.network, self.release, stage)

    def _action_has(self, stage: str, trait: str) -> bool:
        action = self.network.actions(self.release).get(action_of(stage)) if self.network else None
        return bool(action and getattr(action, trait))

    def _command(self, stage: str) -> str | list[str]:
        """The job's command with another action, so that its `key=value` arguments hold for every stage."""
        program, command = re.escape(self.call.program), self.job.command
        action = re.compile(rf"""((?<![\w.]){program}["']?[\s\\\0]+["']?){re.escape(self.call.action)}\b""")
        parts = action.split(command if isinstance(command, str) else "\0".join(command))
        if len(parts) != 3 or re.search(r"[;&|\n]", parts[2].replace("\\\n", " ").rstrip()):
            raise InvalidInput(
                "Every stage runs the job's command with its own action, so the call of TAO must end the command. "
                "Move what follows it to post_commands, which run after training only."
            )
        text = f"{parts[0]}{parts[1]}{action_of(stage)}{parts[2]}"
        return text if isinstance(command, str) else text.split("\0")


def without_unread_inputs(job: TaoJob) -> dict[str, Any]:
    """A stage holds its GPU while it fetches, so it does not fetch the data that only other stages read."""
    spec, invocation = job.spec or {}, invocation_of(job)
    paths = [(at, resolved_text(spec, at, job.env_vars) or "") for at, value in walk(spec) if isinstance(value, str)]
    elsewhere = repr([job.command, job.env_vars])

    def is_read(at: Location) -> bool:
        return not _is_of_other_stages(job.action, at) or bool(invocation and invocation.network.reads(job.action, at))

    def is_needed(path: str) -> bool:
        users = [at for at, text in paths if text.startswith("/") and overlap(text, path)]
        return bool(job.pre_commands) or path in elsewhere or not users or any(map(is_read, users))

    inputs = {path: address for path, address in job.inputs.items() if is_needed(path)}
    return job.to_dict() | {"inputs": inputs, "optional_inputs": [at for at in job.optional_inputs if at in inputs]}


def _is_of_other_stages(stage: str, at: Location) -> bool:
    if at[0] == "dataset" and len(at) > 1:
        splits = ("train_",) if stage == "evaluate" else ("train_", "val_", "test_", "infer_")
        return stage in USUAL_STAGES and str(at[1]).startswith(splits)
    return at[0] in TAO_ACTIONS and at[0] != stage and not (at[0] == "train" and stage in TRAINING_STAGES)


def check_single_file(spec: Any, stage: str) -> None:
    """Refuses the settings with which a stage does not make the one file that the next stage takes."""
    if stage == "quantize" and get_at(spec, steps("quantize.backend")) == "modelopt.onnx":
        raise InvalidInput(
            "quantize.backend modelopt.onnx takes an ONNX file, and a pipeline quantizes before it exports. "
            "Choose another backend, or quantize the pipeline's onnx_file with TaoJobOperator."
        )
    if stage == "export" and get_at(spec, steps("export.encoder_type")) == "separate":
        raise InvalidInput(
            "export.encoder_type separate writes two ONNX files, and a pipeline hands on one. "
            "Set it to combined, or export the pipeline's checkpoint with TaoJobOperator."
        )


def check_deploy_image(image: str) -> None:
    """For a pipeline whose stage_overrides name no image for the engine."""
    if not _PYTORCH_TAG.search(image):
        raise InvalidInput(
            f"The engine is built in TAO's -deploy image, whose name cannot be told from {pointer_of([image])}: "
            "that does not end in -pyt. "
            f"Pass stage_overrides={{'{ENGINE_STAGE}': {{'image': ...}}}}, or leave the stage out."
        )


def _is_set(spec: Mapping[Any, Any], pointer: str) -> bool:
    """TAO's templates leave what is not set empty."""
    return any(value and not isinstance(value, dict | list) for _, value in walk(get_at(spec, steps(pointer))))


def _without_unknown(value: Any, kind: Type, known_to: Type | None = None) -> Any:
    """Without the keys that `kind` lacks. With `known_to`, a key that this lacks too is a mistake, and is left in."""
    if not isinstance(value, dict) or not kind.fields:
        return value
    others = known_to.fields if known_to else {}
    return {
        key: _without_unknown(item, kind.fields[key].type, others[key].type if key in others else None)
        if key in kind.fields
        else item
        for key, item in value.items()
        if key in kind.fields or (known_to and key not in others)
    }


def _in_pod(source: str) -> str:
    return f"{EARLIER_FILES}/{posixpath.basename(source)}" if in_bucket(source) else source
