"""Functions as jobs, and an operator of a user's own."""

import os

from airflow.sdk import DAG, task

from tao_airflow import TaoJobOperator

JOB = {
    "image": "sandbox.local/stand-in-trainer:1",
    "volumes": [{"claim": "tao-data", "mount_path": "/data"}],
    "results_root": "/data/results",
}


class TeamOperator(TaoJobOperator):
    pass


@task.tao(job=JOB, num_nodes=2, nccl_probe=False)
def describe(checkpoint, text, run_id=None):
    return [checkpoint, text, run_id, os.environ["NODE_RANK"]]


@task.tao(job=JOB)
def divide(values):
    return len(values) / 0


with DAG("own_code"):
    plain = TeamOperator(task_id="plain", job=JOB | {"command": "true"})
    divide(describe(plain.output["checkpoint"], "é $(HOME) '\""))
