"""Which of TAO's stages a pipeline runs, and in what order."""

from collections.abc import Mapping, Sequence
from typing import Any

from tao_airflow.errors import InvalidInput
from tao_airflow.job.documents.nested import pointer_of
from tao_airflow.job.documents.validation import raise_if_errors, unknown_key
from tao_airflow.training.pipeline.wiring import action_of, release_for
from tao_airflow.training.tao.networks.catalog import Network
from tao_airflow.training.tao.networks.versions import Release

ENGINE_STAGE = "gen_trt_engine"
ALL_STAGES = ("train", "distill", "prune", "retrain", "quantize", "evaluate", "inference", "export", ENGINE_STAGE)
USUAL_STAGES = ("train", "evaluate", "export", ENGINE_STAGE)
FILE_OF = {"prune": "pruned", "quantize": "quantized", "export": "onnx_file", ENGINE_STAGE: "engine"}


def stages_of(network: Network, release: Release) -> list[str]:
    def has(stage: str) -> bool:
        return action_of(stage) in network.actions(release_for(stage, release))

    needs = {"retrain": "prune", ENGINE_STAGE: "export"}
    return [stage for stage in ALL_STAGES if has(stage) and has(needs.get(stage, stage))]


def check_stages(stages: Any, *, has_checkpoint: bool) -> tuple[str, ...]:
    """The chosen stages, in the order in which they run."""
    if isinstance(stages, str) or not isinstance(stages, Sequence):
        raise InvalidInput(
            f"stages must be a list, such as ['train', 'evaluate'], or a dict of stages, not a {type(stages).__name__}."
        )
    unknown = [str(stage) for stage in stages if stage not in ALL_STAGES]
    advice = "For commands of your own, give stages as a dict: {'prepare': {'command': ...}, 'train': {}}."
    errors = [f"{pointer_of([stage])} {unknown_key(stage, ALL_STAGES)} {advice}" for stage in unknown]
    raise_if_errors("The list of stages", errors)
    chosen = tuple(stage for stage in ALL_STAGES if stage in stages)
    if has_checkpoint and (not chosen or "train" in chosen):
        raise InvalidInput(
            "With from_checkpoint, stages must name what to do with that model, and cannot include train. "
            "To train from its weights, name it in the spec, as train.pretrained_model_path for most networks."
        )
    if not has_checkpoint and not {"train", "distill"} & {*chosen}:
        raise InvalidInput("stages must include train. To start from an existing model, pass from_checkpoint.")
    if ENGINE_STAGE in chosen and "export" not in chosen:
        raise InvalidInput(f"{ENGINE_STAGE} builds its engine from the ONNX file of export. Add export to stages.")
    check_order(chosen)
    return chosen


def check_order(chosen: Sequence[str]) -> None:
    if list(chosen) != (ordered := sorted(chosen, key=ALL_STAGES.index)):
        raise InvalidInput(f"TAO's stages run in the order {', '.join(ordered)}. Write them so.")
    if "retrain" in chosen and "prune" not in chosen:
        raise InvalidInput("retrain trains the model that prune has made. Add prune to stages.")
    if "prune" in chosen[:-1] and "retrain" not in chosen:
        raise InvalidInput("Later stages can load a pruned model only once it is retrained. Add retrain to stages.")


def check_stage_overrides(overrides: Any) -> Mapping[str, Any]:
    if not isinstance(overrides, Mapping | None):
        raise InvalidInput("stage_overrides must map stages to job fields, as in {'export': {'memory': '32Gi'}}.")
    if "train" in (overrides or {}):
        raise InvalidInput("stage_overrides cannot name train, from which the other stages derive. Use overrides.")
    unknown = [str(stage) for stage in overrides or {} if stage not in ALL_STAGES]
    raise_if_errors(
        "stage_overrides", [f"{pointer_of([stage])} {unknown_key(stage, ALL_STAGES[1:])}" for stage in unknown]
    )
    return overrides or {}
