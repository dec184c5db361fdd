"""What a pipeline must know about a TAO network. Each network is a row of data, and users can pass their own."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field

from tao_airflow.model import job_values as kind
from tao_airflow.model.errors import InvalidInput
from tao_airflow.model.faults import Part, fill, refuse
from tao_airflow.model.plain import show, to_plain

_ROWS: dict[str, dict[str, Any]] = {
    "dino": {
        "metrics": {
            "train": ["train_loss", "val_loss", "val_mAP", "val_mAP50"],
            "evaluate": ["test_mAP", "test_mAP50"],
        },
        "fallbacks": {"dataset.test_data_sources": "dataset.val_data_sources[0]"},
    },
    "classification_pyt": {
        "metrics": {"train": ["train_loss", "val_loss", "val_acc_*"], "evaluate": ["val_acc_*"]},
        "fallbacks": {"dataset.test_dataset": "dataset.val_dataset"},
    },
}


class Network(Part):
    """`docs/pipelines.md` describes the keys. The defaults are what most of TAO's networks expect."""

    evaluate: dict[kind.Pointer, Any] = Field(default={"evaluate.checkpoint": "{checkpoint}"})
    export: dict[kind.Pointer, Any] = Field(
        default={"export.checkpoint": "{checkpoint}", "export.onnx_file": "{onnx_file}"}
    )
    gen_trt_engine: dict[kind.Pointer, Any] = Field(
        default={"gen_trt_engine.onnx_file": "{onnx_file}", "gen_trt_engine.trt_engine": "{engine}"}
    )
    checkpoint: kind.RelativePath | None = None
    fallbacks: dict[kind.Pointer, kind.Pointer] = Field(default_factory=dict)
    metrics: dict[str, list[str]] = Field(default_factory=dict)


def read_network(row: Any) -> Network:
    if not isinstance(row, Mapping):
        raise InvalidInput(
            f"network must be a dict, not a {type(row).__name__}. The network's name comes from the job's command."
        )
    network = Network.__new__(Network)
    refuse("The network", fill(network, to_plain(row)).values())
    return network


def network_for(name: str, row: Any = None) -> Network:
    """A user's row lies over ours, key by key."""
    if row is None and name not in _ROWS:
        raise InvalidInput(
            f"A pipeline knows the networks {' and '.join(_ROWS)}, but not {show([name])}. Pass network={{}} if it "
            "takes evaluate.checkpoint, export.checkpoint and export.onnx_file as they do, or a row with its own keys."
        )
    return read_network(_ROWS.get(name, {}) | read_network({} if row is None else row).given())
