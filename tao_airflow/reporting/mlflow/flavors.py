"""The files beside an ONNX file with which MLflow loads and serves it, as `mlflow.onnx.save_model` writes them."""

import json
import platform

import yaml

from tao_airflow.reporting.mlflow.onnx_files import OnnxModel, Tensor

MODEL_FILE = "MLmodel"
_REQUIREMENTS = ["mlflow", "onnx", "onnxruntime"]


def onnx_flavor(file: str, model: OnnxModel, run_id: str) -> dict[str, str]:
    """By name. The last one makes the folder a model."""
    python, environments = platform.python_version(), {"conda": "conda.yaml", "virtualenv": "python_env.yaml"}
    function = {"loader_module": "mlflow.onnx", "data": file, "env": environments, "python_version": python}
    described = {"flavors": {"onnx": {"data": file}, "python_function": function}, "run_id": run_id}
    signature = {"signature": {"inputs": _schema(model.inputs), "outputs": _schema(model.outputs), "params": None}}
    conda = {"channels": ["conda-forge"], "dependencies": [f"python={python}", "pip", {"pip": _REQUIREMENTS}]}
    virtualenv = {"python": python, "build_dependencies": ["pip"], "dependencies": ["-r requirements.txt"]}
    return {
        "requirements.txt": "\n".join(_REQUIREMENTS) + "\n",
        "conda.yaml": yaml.safe_dump(conda | {"name": "mlflow-env"}),
        "python_env.yaml": yaml.safe_dump(virtualenv),
        MODEL_FILE: yaml.safe_dump(described | (signature if model.inputs else {})),
    }


def _schema(tensors: list[Tensor] | None) -> str | None:
    specs = [
        {"name": each.name, "type": "tensor", "tensor-spec": {"dtype": each.dtype, "shape": each.shape}}
        for each in tensors or ()
    ]
    return json.dumps(specs) if specs else None
