"""Searches for the best learning rate and batch size, stops bad trials early, and evaluates the best model.

Watch it under **TAO jobs**, **Sweeps**. It needs the extra `sweep`.
"""

from airflow.sdk import DAG

from tao_airflow import TaoPipelineTaskGroup, TaoSweepOperator

JOB = "jobs/dino.yaml"
SPACE = {"train.optim.lr": {"low": 2e-6, "high": 2e-3, "log": True}, "dataset.batch_size": {"choices": [4, 8]}}

with DAG("tao_sweep", tags=["tao"], doc_md=__doc__):
    sweep = TaoSweepOperator(task_id="sweep", job=JOB, space={"spec": SPACE}, metric="val_mAP", trials=6, parallel=3)
    best = {"overrides": sweep.output["overrides"], "from_checkpoint": sweep.output["checkpoint"]}
    TaoPipelineTaskGroup("best", job=JOB, stages=["evaluate"], **best)
