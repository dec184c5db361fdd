"""A pipeline's stages as its DAG gives them: which run commands of their own, and what each hands on."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tao_airflow.errors import InvalidInput, about
from tao_airflow.job.command import TRAINING_STAGES
from tao_airflow.job.documents.nested import is_unresolved, pointer_of
from tao_airflow.job.documents.validation import nearest_key
from tao_airflow.job.model import TaoJob
from tao_airflow.job.values import read_relative_path
from tao_airflow.training.pipeline.order import ALL_STAGES, ENGINE_STAGE, FILE_OF, check_order, check_stages

STAGE_KEYS = ("outputs", "threshold")  # Its other keys are a job's.
_NAME = re.compile(r"[A-Za-z]\w{0,39}", re.ASCII)
# Placeholders, and what tasks and Asset events have already.
_TAKEN = ("checkpoint", "config_path", "job_id", "results_dir", "metrics", "status", "gpu_hours", "goodput")
_TAKEN_BY_GROUP = ("evaluation", "train_job_id", "return_value", "pruned", "quantized")


@dataclass(frozen=True)
class Stage:
    name: str
    is_own: bool = False  # It has a command of its own.
    trains: bool = False
    outputs: Mapping[str, str] = field(default_factory=dict)
    threshold: Any = None

    @classmethod
    def named(cls, name: str) -> "Stage":
        return cls(name, trains=name in TRAINING_STAGES)

    @property
    def runs_the_job(self) -> bool:
        return self.name == "train" and not self.is_own

    @property
    def is_derived(self) -> bool:
        """Whether it is another action of the job's TAO command."""
        return not self.is_own and not self.runs_the_job

    @property
    def changes_model(self) -> bool:
        return self.trains or (self.is_derived and self.name in ("prune", "quantize"))

    @property
    def files(self) -> list[str]:
        """The names of those that it hands on."""
        made = [FILE_OF[self.name]] if self.is_derived and self.name in FILE_OF else []
        return [*["checkpoint"] * self.trains, *made, *self.outputs]


def read_stages(given: Any, *, has_checkpoint: bool) -> tuple[Stage, ...]:
    """In the order in which they run. A list names TAO's stages, and a dict gives each stage its keys."""
    if not isinstance(given, Mapping):
        return tuple(map(Stage.named, check_stages(given, has_checkpoint=has_checkpoint)))
    if not given:
        raise InvalidInput("stages is empty. Give at least one, as in {'train': {'command': 'python train.py'}}.")
    stages = tuple(_read_stage(name, keys) for name, keys in given.items())
    for stage in stages:
        if stage.threshold is not None and (task := gate_of(stage.name)) in given:
            raise InvalidInput(f"{task} is the task that judges the threshold of {stage.name}. Rename that stage.")
    derived = [stage.name for stage in stages if stage.is_derived]
    check_order([stage.name for stage in stages if not stage.is_own])
    known = {"checkpoint"} if has_checkpoint else set()
    for stage in stages:
        needed = "onnx_file" if stage.name == ENGINE_STAGE else "checkpoint"
        if stage.is_derived and stage.name != "distill" and needed not in known:
            raise InvalidInput(f"TAO's {stage.name} takes the {needed} of an earlier stage. {how_to_hand_on(needed)}")
        if stage.runs_the_job and derived and any(key.startswith("spec") for key in given["train"] or {}):
            raise InvalidInput(f"The spec of train must be that of {derived[0]} too. Change it in job or overrides.")
        known |= {*stage.files}
    return stages


def gate_of(stage: str) -> str:
    return f"{stage}_threshold"


def how_to_hand_on(name: str) -> str:
    if name == "checkpoint":
        return "Put train before it, or a stage with the key `checkpoint`, or pass from_checkpoint."
    return f"Name the file in the stage that writes it, as in 'outputs': {{'{name}': 'PATH'}}."


def evaluating(stages: Sequence[Stage]) -> Stage:
    """The stage whose metrics are those of the newest model."""
    models = [at for at, stage in enumerate(stages) if stage.changes_model and "pruned" not in stage.files]
    later = stages[models[-1] + 1 :] if models else stages
    candidates = [
        *(stage for stage in later if stage.name == "evaluate"),
        *(stage for stage in later if stage.name.startswith(("eval", "test"))),
        *(stage for stage in reversed(later) if stage.threshold is not None),
    ]
    if candidates:
        return candidates[0]
    if models:
        return stages[models[-1]]
    return stages[-1] if stages[-1].is_own else stages[0]


def judged_in(stages: Sequence[Stage]) -> Stage:
    """The stage that the pipeline's own threshold follows, where there is no export for it to precede."""
    stage = evaluating(stages)
    return stages[-1] if stage.changes_model and stages[-1].is_own else stage


def _read_stage(name: Any, keys: Any) -> Stage:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise InvalidInput(
            f"{pointer_of([str(name)])} cannot name a stage. Use up to 40 letters, digits and underscores, and a "
            "letter first."
        )
    keys = keys.to_dict() if isinstance(keys, TaoJob) else {} if keys is None else keys
    with about(f"Stage {name}"):
        if not isinstance(keys, Mapping):
            raise InvalidInput(
                f"It must be a dict of job keys, such as {{'command': 'python {name}.py'}}, not a "
                f"{type(keys).__name__}. Their values may be Jinja or XComs."
            )
        for key in keys.keys() - TaoJob.model_fields.keys() - {*STAGE_KEYS}:
            if (meant := nearest_key(key, [*STAGE_KEYS, *TaoJob.model_fields])) in (*STAGE_KEYS, "command"):
                raise InvalidInput(f"{pointer_of([key])} is not a known key. Did you mean {meant}?")
        is_own = keys.get("command") is not None
        if not is_own and name not in ALL_STAGES:
            meant = nearest_key(name, list(ALL_STAGES))
            raise InvalidInput(
                f"It has no command, and is none of TAO's stages. Give it one{f', or name it {meant}' * bool(meant)}."
            )
        trains = name in TRAINING_STAGES or (is_own and keys.get("checkpoint") is not None)
        return Stage(name, is_own, trains, _read_outputs(keys.get("outputs")), keys.get("threshold"))


def _read_outputs(outputs: Any) -> dict[str, str]:
    if not isinstance(outputs, Mapping | None):
        raise InvalidInput("outputs must map names to paths in its results, as in {'onnx_file': 'model.onnx'}.")
    paths = {}
    for name, path in (outputs or {}).items():
        at = pointer_of(["outputs", str(name)])
        if name == "checkpoint":
            raise InvalidInput(f"{at} is a key of the stage itself. Write 'checkpoint': 'PATH' beside its command.")
        if not isinstance(name, str) or not _NAME.fullmatch(name) or name in _TAKEN + _TAKEN_BY_GROUP:
            raise InvalidInput(f"{at} is taken, or is no name of letters, digits and underscores. Choose another.")
        if is_unresolved(path) or re.search(r"[{*]", str(path)):
            raise InvalidInput(f"{at} must be a fixed path within the results, such as model.onnx.")
        try:
            paths[name] = read_relative_path(path) + "/" * str(path).strip().endswith("/")
        except ValueError as error:
            raise InvalidInput(f"{at} {error}") from None
    return paths
