"""Runs a Python function as a job for each learning rate, and picks the best from what they return.

On a sandbox, first run `tao-airflow sandbox install-tao`.
"""

import json
import os
from pathlib import Path

from airflow.sdk import DAG, task

PLACE = {"volumes": [{"claim": "tao-data", "mount_path": "/data"}], "results_root": "/data/results"}


@task
def learning_rates() -> list[float]:
    return [0.001, 0.1]


@task.tao(image="sandbox.local/tao-cpu:7.3.0-pyt", python="python", gpu_count=1, **PLACE)
def fit(rate: float, steps: int) -> dict[str, float]:
    import torch

    torch.manual_seed(0)
    inputs, model = torch.randn(256, 4), torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    for step in range(steps):
        loss = torch.nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        with Path(os.environ["TAO_METRICS_FILE"]).open("a") as file:
            print(json.dumps({"step": step, "loss": loss.item()}), file=file)
    return {"rate": rate, "loss": loss.item()}


@task
def pick_best(fits: list[dict[str, float]]) -> float:
    return min(fits, key=lambda each: each["loss"])["rate"]


with DAG("tao_function", tags=["tao"], doc_md=__doc__):
    pick_best(fit.override(multiple_outputs=False).partial(steps=100).expand(rate=learning_rates()))
