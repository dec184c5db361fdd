"""Trains once for each learning rate, and picks the best model. A failed trial does not fail the run."""

from collections.abc import Sequence
from typing import Any

from airflow.sdk import DAG, Param, get_current_context, task
from airflow.sdk.exceptions import AirflowFailException

from tao_airflow import TaoJobOperator

METRIC, BEST = "val_mAP", max
RATE = {"type": "number", "exclusiveMinimum": 0}


@task
def plan_trials() -> list[dict[str, Any]]:
    """One set of overrides for each trial. `parent_job` ties their records together."""
    context = get_current_context()
    sweep = f"{context['dag'].dag_id}/{context['run_id']}"
    return [
        {"parent_job": sweep, "spec_values": {"train.optim.lr": rate}} for rate in context["params"]["learning_rates"]
    ]


# This task ends the DAG, so it alone decides whether the run succeeds.
@task(trigger_rule="all_done", multiple_outputs=True)
def pick_best(trials: list[dict[str, Any]] | None, statuses: Sequence[dict[str, Any]]) -> dict[str, Any]:
    scored = [status for status in statuses if status["state"] == "COMPLETE" and METRIC in status["metrics"]]
    if not trials or not scored:
        raise AirflowFailException(f"No trial completed with the metric {METRIC}. The trials' logs say why.")
    scores = {status["task"]["map_index"]: status["metrics"][METRIC] for status in scored}
    for number, trial in enumerate(trials):
        print(f"Trial {number} with {trial['spec_values']}: {METRIC} {scores.get(number, 'is missing')}")
    best = BEST(scored, key=lambda status: status["metrics"][METRIC])
    return {
        "job_id": best["id"],
        "checkpoint": best["checkpoint"],
        "metrics": best["metrics"],
        "spec_values": trials[best["task"]["map_index"]]["spec_values"],
    }


with DAG(
    "tao_mapped",
    params={"learning_rates": Param([2e-5, 2e-4, 2e-3], type="array", items=RATE, minItems=1, maxItems=16)},
    tags=["tao"],
    doc_md=__doc__,
):
    trials = plan_trials()
    train = TaoJobOperator.partial(task_id="train", job="jobs/dino.yaml").expand(overrides=trials)
    pick_best(trials, train.output["status"])
