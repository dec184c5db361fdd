"""TAO's networks. Their facts are generated into `data/`, one file each, which is read when it is first needed.

`make networks` writes those files from NVIDIA's wheels. What the wheels do not declare is in `_EXCEPTIONS`.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from tao_airflow.job.documents.nested import Location
from tao_airflow.training.tao.networks.schema import Type
from tao_airflow.training.tao.networks.versions import VERSIONS, Release

DATA = Path(__file__).with_name("data")
TRAINING_ACTIONS = ("train", "distill")
RESUME_KEY = "train.resume_training_checkpoint_path"
LATEST = "*_latest.pth"

_DETECTION_METRICS = {
    "train": ["train_loss", "val_loss", "val_mAP", "val_mAP50"],
    "evaluate": ["test_mAP", "test_mAP50"],
}
_EXCEPTIONS: dict[str, dict[str, Any]] = {
    **{name: {"metrics": _DETECTION_METRICS} for name in ("dino", "deformable_detr", "rtdetr", "grounding_dino")},
    "action_recognition": {"fallbacks": {"evaluate.test_dataset_dir": "dataset.val_dataset_dir"}},
    # MMEngine trains it. Its status lines put the iteration in `epoch`, and it resumes only when told to.
    "bevfusion": {
        "checkpoint": "epoch_*.pth",
        "resumes_from": None,
        "first_in_file_names": 1,
        "saves_last_epoch": True,
        "epoch_is_step": True,
    },
    "classification_pyt": {
        "ranked_by": ("val_acc_1", "val_acc_*"),
        "metrics": {"train": ["train_loss", "val_loss", "val_acc_*"], "evaluate": ["val_acc_*"]},
        "evaluates_on": {"dataset.val_dataset.images_dir": "dataset.test_dataset.images_dir"},
        "keeps_file": ("dataset.root_dir", "classes.txt"),
    },
    "clip": {"beside_onnx": "_weights.bin"},
    "codetr": {"ranked_by": ("val_mAP50",)},
    "dinov3": {"ranked_by": ("train_loss",), "saves_last_epoch": True},
    "mae": {"ranked_by": ("ACC_all", "val_loss", "train_loss")},
    # Its export and inference load bare backbone weights, and only log the keys that they miss.
    "nvdinov2": {"checkpoint": "student_epoch_*.pth"},
    "nvpanoptix3d": {"ranked_by": ("PRQ", "val_dpq_averages_epoch")},
    "ocdnet": {"best_file": "model_best.pth"},
    "ocrnet": {
        "best_file": "best_accuracy.pth",
        "fallbacks": {
            "evaluate.test_dataset_dir": "dataset.val_dataset_dir",
            "evaluate.test_dataset_gt_file": "dataset.val_gt_file",
        },
    },
    "optical_inspection": {"fallbacks": {"dataset.test_dataset": "dataset.validation_dataset"}},
    "pointpillars": {
        "checkpoint": "checkpoint_epoch_*",
        "resumes_from": "checkpoint_epoch_*",
        "first_in_file_names": 1,
        "max_epoch_is_count": True,
        "folder_for_each_action": False,
    },
    "pose_classification": {"fallbacks": {"evaluate.test_dataset": "dataset.val_dataset"}},
    "radio": {"ranked_by": ("knn_top1",)},
    "re_identification": {
        "fallbacks": {
            "evaluate.test_dataset": "dataset.test_dataset_dir",
            "evaluate.query_dataset": "dataset.query_dataset_dir",
        }
    },
    "video_clip": {"ranked_by": ("val/t2i_mAP",), "beside_onnx": "_weights.bin"},
}


class Action(NamedTuple):
    schema: Type | None  # None where TAO's config class cannot be built.
    multi_node: bool = False
    asserts_intervals: bool = False  # It refuses a checkpoint or validation interval above the epochs.
    reports_end: bool = False  # Its last status line says that it finished.
    loads_quantized: bool = False


@dataclass(frozen=True)
class Network:
    name: str
    images: Mapping[str, Mapping[str, Action]]  # By tag, such as 7.3.0-pyt.
    inputs: Mapping[str, list[str]]  # By action, the spec keys under which its data is named.
    ranked_by: tuple[str, ...]  # The main metric, then those to take where a run does not report it.

    metrics: Mapping[str, list[str]] = field(default_factory=dict)  # By action, where all of them are known.
    checkpoint: str = LATEST  # The files that later actions load.
    resumes_from: str | None = LATEST
    best_file: str | None = None  # Overwritten whenever the main metric improves.
    first_in_file_names: int = 0  # The number that the first epoch has there.
    saves_last_epoch: bool = False  # Whatever checkpoint_interval is.
    max_epoch_is_count: bool = False
    epoch_is_step: bool = False
    folder_for_each_action: bool = True
    fallbacks: Mapping[str, str] = field(default_factory=dict)  # For evaluate: an empty key takes another's value.
    evaluates_on: Mapping[str, str] = field(default_factory=dict)  # The key that it reads, and that of the test data.
    keeps_file: tuple[str, str] | None = None  # A folder's key, and a file that is written there if it is missing.
    beside_onnx: str | None = None  # The suffix of a file with the weights of a large model.

    def actions(self, release: Release) -> Mapping[str, Action]:
        """Where the version is uncertain and lacks this network, those of the newest one that has it."""
        versions = [release.version, *(() if release.certain else VERSIONS)]
        tags = (f"{version}-{release.image}" for version in versions)
        return next((self.images[tag] for tag in tags if tag in self.images), {})

    def reads(self, action: str, at: Location) -> bool:
        """Whether a location in the spec names data of that action."""
        return any(at[: key.count(".") + 1] == tuple(key.split(".")) for key in self.inputs.get(action, ()))

    @property
    def versions(self) -> list[str]:
        return [version for version in VERSIONS if f"{version}-pyt" in self.images]


@cache
def network_names() -> tuple[str, ...]:
    return tuple(sorted(path.stem for path in DATA.glob("*.json")))


def find_network(name: object) -> Network | None:
    return _read(name) if isinstance(name, str) and name in network_names() else None


@cache
def _read(name: str) -> Network:
    data = json.loads((DATA / f"{name}.json").read_bytes())
    schemas: dict[int, Type] = {}

    def action(facts: dict[str, Any]) -> Action:
        number = facts.pop("spec", None)
        schema = None if number is None else schemas.setdefault(number, Type(["section", number], data["sections"]))
        return Action(schema, **facts)

    images = {tag: {key: action(facts) for key, facts in actions.items()} for tag, actions in data["images"].items()}
    facts: dict[str, Any] = {"ranked_by": (data["metric"] or "val_loss",)} | _EXCEPTIONS.get(name, {})
    return Network(name, images, data["inputs"], **facts)


def first_key(schema: Type | None, pointers: Iterable[str]) -> str | None:
    """Networks differ in what they call a thing."""
    return next((pointer for pointer in pointers if schema and schema.has(pointer)), None)
