"""Which values of a TAO spec an action reads. One spec often serves several actions."""

import re
from typing import Any

from tao_airflow.job.command import TAO_ACTIONS, TRAINING_STAGES
from tao_airflow.job.documents.nested import Location, walk
from tao_airflow.job.documents.pointers import MISSING, get_at
from tao_airflow.job.model import TaoJob
from tao_airflow.training.tao.networks.versions import is_deploy_image

_SPLIT = re.compile(r"(train|val|test|infer|quant|pred)[a-z]*_")
_SPLITS = {"evaluate": ("test",), "inference": ("infer", "pred"), "quantize": ("quant",)} | dict.fromkeys(
    TRAINING_STAGES, ("train", "val")
)


def used_locations(job: TaoJob, spec: dict[Any, Any]) -> list[Location]:
    """Of the scalars that the job's action is sure to care about."""
    return [at for at, value in walk(spec) if at and not isinstance(value, dict | list) and _is_used(job, spec, at)]


def _is_used(job: TaoJob, spec: dict[Any, Any], at: Location) -> bool:
    if job.action not in TAO_ACTIONS:
        return True
    section, key = at[0], str(at[1]) if len(at) > 1 else ""
    if section in TAO_ACTIONS and section != job.action:
        return section == "train" and job.action in TRAINING_STAGES
    if section == "dataset":
        return _is_used_data(job.action, spec, key)
    if section == "model" and "pretrained" in str(at[-1]):
        return job.action in TRAINING_STAGES
    if section in ("evaluate", "inference") and key in ("checkpoint", "trt_engine"):
        return (key == "trt_engine") == is_deploy_image(job.image)
    if section == "gen_trt_engine" and "calibration" in at:
        return str(get_at(spec, (section, "tensorrt", "data_type"))).lower() == "int8"
    return True


def _is_used_data(action: str, spec: dict[Any, Any], key: str) -> bool:
    if action in ("export", "gen_trt_engine"):
        return key == "num_classes"
    split = _SPLIT.match(key)
    if split and action == "evaluate" and key in ("val_dataset", "test_dataset"):
        # Networks differ in which of the two they evaluate on, so a usable one excuses the other.
        other = get_at(spec, ("dataset", "val_dataset" if key == "test_dataset" else "test_dataset"))
        return other is None or any(value == MISSING for _, value in walk(other))
    return not split or split[1] in _SPLITS.get(action, ())
