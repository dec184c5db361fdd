"""Trains a model with the ordinary PyTorch Lightning script in trainer/, and fine-tunes it on mirrored digits.

A job that loses its pod resumes by itself. On a sandbox, first run `tao-airflow sandbox install-tao`.
"""

from airflow.sdk import DAG, Param

from tao_airflow import TaoJobOperator

with DAG("tao_lightning", params={"epochs": Param(10, type="integer", minimum=1)}, tags=["tao"], doc_md=__doc__):
    pretrain = TaoJobOperator(
        task_id="pretrain",
        job="jobs/lightning.yaml",
        overrides={"name": "digits", "command": "python train.py --epochs 3"},
    )
    weights = pretrain.output["checkpoint"]
    TaoJobOperator(
        task_id="finetune",
        job="jobs/lightning.yaml",
        overrides={
            "name": "mirrored-digits",
            "command": ["python", "train.py", "--mirrored", "--epochs", "{{ params.epochs }}", "--weights", weights],
        },
    )
