"""Which keys of TAO's spec carry a model from one stage to the next. Users can pass a row of their own."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field

from tao_airflow.errors import InvalidInput
from tao_airflow.job import values as field_types
from tao_airflow.job.documents.nested import pointer_of, to_plain
from tao_airflow.job.documents.validation import StrictModel, nearest_key, validated
from tao_airflow.training.tao.networks.catalog import Network, find_network, first_key, network_names
from tao_airflow.training.tao.networks.schema import Type
from tao_airflow.training.tao.networks.versions import Release

# For each value of a stage, the keys that networks have for it. The first is the usual one.
_KEYS: dict[str, dict[str, tuple[str, ...]]] = {
    "distill": {"{checkpoint}": ("distill.pretrained_teacher_model_path",)},
    "prune": {"{checkpoint}": ("prune.checkpoint", "prune.model")},
    "retrain": {"{pruned}": ("model.pruned_graph_path", "train.pruned_model_path")},
    "quantize": {"{checkpoint}": ("quantize.model_path",)},
    "evaluate": {"{checkpoint}": ("evaluate.checkpoint",)},
    "inference": {"{checkpoint}": ("inference.checkpoint",)},
    "export": {"{checkpoint}": ("export.checkpoint",), "{onnx_file}": ("export.onnx_file", "export.onnx_file_2d")},
    "gen_trt_engine": {
        "{onnx_file}": ("gen_trt_engine.onnx_file",),
        "{engine}": ("gen_trt_engine.trt_engine", "gen_trt_engine.save_engine"),
    },
}
# Set where the network has them.
_FURTHER_KEYS: dict[str, dict[str, Any]] = {
    "prune": {"prune.pruned_file": "{results_dir}/prune/pruned_{job_id}.pth"},
    "retrain": {"model.load_pruned_graph": True},
    "export": {"export.onnx_file_2d": "{onnx_file}"},
}
_PLOTS = ("evaluate.output_sampled_matches_plot", "evaluate.output_cmc_curve_plot")

StageValues = dict[field_types.Pointer, Any]


class Wiring(StrictModel):
    """`docs/pipelines.md` describes the keys."""

    distill: StageValues = Field(default_factory=dict)
    prune: StageValues = Field(default_factory=dict)
    retrain: StageValues = Field(default_factory=dict)
    quantize: StageValues = Field(default_factory=dict)
    evaluate: StageValues = Field(default_factory=dict)
    inference: StageValues = Field(default_factory=dict)
    export: StageValues = Field(default_factory=dict)
    gen_trt_engine: StageValues = Field(default_factory=dict)
    checkpoint: field_types.RelativePath | None = None
    fallbacks: dict[field_types.Pointer, field_types.Pointer] = Field(default_factory=dict)
    metrics: dict[str, list[str]] = Field(default_factory=dict)


def read_wiring(row: Any) -> Wiring:
    if not isinstance(row, Mapping):
        raise InvalidInput(
            f"network must be a dict, not a {type(row).__name__}. The network's name comes from the job's command."
        )
    return validated(Wiring, to_plain(row), "The network")


def action_of(stage: str) -> str:
    """TAO has no action that retrains: it trains, given a pruned model."""
    return "train" if stage == "retrain" else stage


def release_for(stage: str, release: Release) -> Release:
    return release._replace(image="deploy" if stage == "gen_trt_engine" else "pyt")


def stage_schema(network: Network | None, release: Release, stage: str) -> Type | None:
    action = network.actions(release_for(stage, release)).get(action_of(stage)) if network else None
    return action.schema if action else None


def wiring_for(name: str, release: Release, row: Any) -> Wiring:
    """A user's row lies over ours, key by key."""
    network = find_network(name)
    if row is None and network is None:
        meant = nearest_key(name, list(network_names()))
        raise InvalidInput(
            f"{pointer_of([name])} is none of TAO's networks.{f' Did you mean {meant}?' if meant else ''} Pass "
            "network={} if it takes evaluate.checkpoint, export.checkpoint and export.onnx_file as they do, or a row "
            "with its own keys."
        )
    ours: dict[str, Any] = {stage: _stage_values(stage, stage_schema(network, release, stage)) for stage in _KEYS}
    if network:
        usual = {} if network.evaluates_on else _test_data_fallbacks(stage_schema(network, release, "evaluate"))
        ours |= {"fallbacks": usual | dict(network.fallbacks), "metrics": dict(network.metrics)}
    return Wiring.model_construct(**ours | (read_wiring(row).given() if row else {}))


def _stage_values(stage: str, schema: Type | None) -> dict[str, Any]:
    values = {first_key(schema, keys) or keys[0]: value for value, keys in _KEYS[stage].items()}
    return values | {key: value for key, value in _FURTHER_KEYS.get(stage, {}).items() if first_key(schema, [key])}


def _test_data_fallbacks(schema: Type | None) -> dict[str, str]:
    fallbacks = {}
    for test, validation in (("test_data_sources", "val_data_sources"), ("test_dataset", "val_dataset")):
        target, source = (schema.field_at(("dataset", key)) if schema else None for key in (test, validation))
        if target and source and target.type.name != "list" and source.type.name == "list":
            fallbacks[f"dataset.{test}"] = f"dataset.{validation}[0]"
        elif target and source and str(target.type).removesuffix(" | None") == str(source.type).removesuffix(" | None"):
            fallbacks[f"dataset.{test}"] = f"dataset.{validation}"
    return fallbacks


def required_outputs(schema: Type | None) -> dict[str, str]:
    """Files that evaluate fails without a path for."""
    return {key: f"{{results_dir}}/evaluate/{key.partition('.')[2]}.png" for key in _PLOTS if first_key(schema, [key])}
