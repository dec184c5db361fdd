"""Trains, evaluates and exports a classifier of handwritten digits with NVIDIA's TAO, then tests the ONNX file.

The images are scikit-learn's copy of "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak, from
the UCI Machine Learning Repository. On a sandbox, first run `tao-airflow sandbox install-tao`.
"""

import base64
from pathlib import Path
from typing import Any

import yaml
from airflow.sdk import DAG, Asset, Param

from tao_airflow import TaoJobOperator, TaoPipelineTaskGroup

HERE = Path(__file__).parent
TRAINING = "jobs/digits.yaml"


def script_job(name: str, *arguments: str, **fields: Any) -> dict[str, Any]:
    """Runs a file of scripts/ without a GPU, in the image and on the volumes of the training job."""
    training = yaml.safe_load((HERE / TRAINING).read_text())
    return {
        **{key: training[key] for key in ("image", "volumes", "results_root")},
        "supporting_files": {name: base64.b64encode((HERE / "scripts" / name).read_bytes()).decode()},
        "command": ["python", f"{{results_dir}}/{name}", *arguments],
        "gpu_count": 0,
        **fields,
    }


with DAG(
    "tao_digits",
    params={"min_accuracy": Param(0.9, "The run fails below this.", type="number", minimum=0, maximum=1)},
    max_active_runs=1,  # Runs share /data/digits.
    tags=["tao"],
    doc_md=__doc__,
):
    fetching = script_job("digits_prepare.py", "/data/digits", action="prepare")
    prepare = TaoJobOperator(task_id="prepare", job=fetching, outlets=[Asset("digits")])
    model = TaoPipelineTaskGroup(group_id="model", job=TRAINING, stages=["train", "evaluate", "export"])
    check = TaoJobOperator(
        task_id="check",
        job=script_job(
            "digits_check.py",
            "/data/digits/held_out",
            "{results_dir}/status.json",
            action="check",
            status_file="status.json",
            env_vars={"ONNX_FILE": model.onnx_file, "MIN_ACCURACY": "{{ params.min_accuracy }}"},
        ),
    )
    prepare >> model >> check
