"""`tao_airflow.testing`, on the example DAGs and on DAGs of a user's own."""

import base64
import json
import math
import sys
from pathlib import Path
from runpy import run_path

import pytest
from airflow.sdk import DAG, task, task_group
from airflow.sdk.definitions._internal.contextmanager import DagContext

from tao_airflow import TaoJobOperator, TaoJobTaskGroup, TaoPipelineTaskGroup
from tao_airflow.errors import InvalidInput
from tao_airflow.testing import Completes, Fails, run_dag
from tests.support.airflow_api import HAS_LOOPS

DAGS = Path(__file__).parents[3] / "dags"
JOB = {"image": "trainer:1", "command": "python train.py", "results_root": "s3://bucket/results"}


def example(name, monkeypatch):
    monkeypatch.setattr(DagContext, "current_autoregister_module_name", name)
    monkeypatch.setattr(DagContext, "autoregistered_dags", found := set())
    monkeypatch.setitem(sys.modules, name, sys)
    run_path(str(DAGS / f"{name}.py"))
    return next(dag for dag, _ in found if dag.dag_id == name)


@pytest.mark.parametrize(
    "name", ["tao_train", "tao_steps", "tao_multi_node", "tao_manual", "tao_digits", "tao_janitor"]
)
def test_an_example_runs_without_a_cluster(name, monkeypatch):
    run = run_dag(example(name, monkeypatch))
    assert (run.state, run.errors) == ("success", {})


def test_a_checkpoint_reaches_the_next_job(monkeypatch):
    run = run_dag(
        example("tao_lightning", monkeypatch), {"pretrain": Completes(checkpoint="a.ckpt")}, conf={"epochs": 7}
    )
    weights = f"/data/results/{run.xcom('pretrain')}/a.ckpt"
    assert run.jobs["finetune"][0].command[-3:] == ["7", "--weights", weights]


def test_the_example_sweep_evaluates_its_best_trial(monkeypatch):
    def ending(job):
        return Completes(metrics={"val_mAP": job.spec["train"]["optim"]["lr"]})

    run = run_dag(example("tao_sweep", monkeypatch), {"sweep": ending})
    rates = [job.spec["train"]["optim"]["lr"] for job in run.jobs["sweep"]]
    assert (run.errors, len(rates)) == ({}, 6)
    assert run.jobs["best.evaluate"][0].spec["train"]["optim"]["lr"] == max(rates)


def test_mapped_jobs_pass_over_a_failed_and_a_diverged_trial(monkeypatch):
    endings = {2e-5: Completes(metrics={"val_mAP": 0.2}), 2e-4: Fails("OOMKilled")}
    diverged = Completes(metrics={"val_mAP": 0.9, "train_loss": math.nan})
    run = run_dag(
        example("tao_mapped", monkeypatch),
        {"train": lambda job: endings.get(job.spec["train"]["optim"]["lr"], diverged)},
    )
    assert (run.state, run.states["train"], run.xcom("pick_best", "metrics")) == ("success", "failed", {"val_mAP": 0.2})


def test_mapped_functions_return_what_the_test_says(monkeypatch):
    returned = iter([{"rate": 0.001, "loss": 2}, {"rate": 0.1, "loss": 1}])
    dag = example("tao_function", monkeypatch)
    run = run_dag(dag, {"fit": lambda job: Completes(returns=next(returned))})
    assert (run.errors, run.xcom("pick_best"), run.jobs["fit"][0].name) == ({}, 0.1, "fit")
    assert dag.task_dict["fit"].retries == 2


def test_a_function_takes_job_keys_context_and_overrides():
    @task.tao(job=JOB | {"command": "unused"}, gpu_count=2, queue={"kueue": "team"}, retries=5)
    def train(value, ds=None) -> dict[str, int]:
        return {"value": value}

    with DAG("functions") as dag:
        first = train(1)
        train.override(task_id="second", num_nodes=2, queue="celery")(first["value"])
    run = run_dag(dag, {"train": Completes(returns={"value": 7})})
    [job], second = run.jobs["second"], dag.task_dict["second"]
    call = json.loads(base64.b64decode(job.supporting_files["tao-function/call.json"]))
    assert (call["args"], list(call["kwargs"])) == ([7], ["ds"])
    assert (job.gpu_count, job.num_nodes, job.queue.kueue, second.queue, second.retries) == (2, 2, "team", "celery", 5)
    with pytest.raises(InvalidInput, match="takes no `command`"):
        task.tao(command="true")(train.function)


def test_a_job_is_checked_for_real_and_a_failure_reaches_the_run():
    with DAG("checked") as dag:
        TaoJobOperator(task_id="wrong", job=JOB, overrides={"memory": "{{ var.value.memory }}"})
        TaoJobTaskGroup("train", job=JOB) >> task(task_id="after")(lambda: 1)()
    run = run_dag(dag, {"train": Fails("Evicted", "It is gone.")}, variables={"memory": "16"})
    assert "memory is ambiguous" in str(run.errors["wrong"])
    assert "Evicted: It is gone." in str(run.errors["train.status"])
    assert (run.state, run.states["train.cleanup"], run.states["after"]) == ("failed", "success", "upstream_failed")
    with pytest.raises(InvalidInput, match="has no task or group trian"):
        run_dag(dag, {"trian": Completes()})


def test_branches_mapped_groups_absent_results_and_stand_ins_for_other_tasks():
    @task_group
    def each(job):
        task(task_id="receive")(lambda value: [value])(TaoJobTaskGroup("train", job=job).checkpoint)

    with DAG("flows") as dag:
        jobs = task(task_id="jobs")(lambda: 1 / 0)()
        choice = task.branch(task_id="choice")(lambda: "jobs")()
        choice >> [jobs, task(task_id="other")(lambda: 1)()]
        each.expand(job=jobs)
    run = run_dag(dag, {"jobs": Completes(returns=[JOB, JOB | {"checkpoint": "*.pt"}])})
    assert (run.errors, run.states["other"]) == ({}, "skipped")
    assert run.xcom("each.receive") == [[None], [f"s3://bucket/results/{run.xcom('each.train.status')[1]}/1.pt"]]


@pytest.mark.parametrize(("loss", "state"), [(0.1, "success"), (math.nan, "upstream_failed")])
def test_a_diverged_model_passes_no_threshold(loss, state):
    with DAG("gated") as dag:
        dag.fileloc = str(DAGS / "gated.py")
        TaoPipelineTaskGroup("model", job="jobs/dino.yaml", stages=["train", "export"], threshold="val_mAP > 0.5")
    run = run_dag(dag, {"model.train": Completes(metrics={"val_mAP": 0.9, "val_loss": loss})})
    assert run.states["model.export"] == state


def test_a_subclass_keeps_its_link_to_the_page():
    class Mine(TaoJobOperator):
        pass

    with DAG("subclass") as dag:
        [link] = Mine(task_id="train", job=JOB).operator_extra_links
    run = run_dag(dag)
    assert (link.name, run.xcom("train", link.xcom_key)) == (
        "TAO job",
        f"/plugin/tao-jobs/tao/jobs/{run.xcom('train')}",
    )


def test_the_best_trial_is_evaluated_exported_and_promoted(monkeypatch):
    def trained(job):
        return Completes(metrics={"val_acc_1": job.spec["train"]["optim"]["lr"]})

    outcomes = {"sweep": trained, "winner": Completes(metrics={"val_acc_1": 0.9})}
    run = run_dag(example("tao_best_model", monkeypatch), outcomes, conf={"trials": 3})
    assert (run.errors, run.xcom("promote")["value"], len(run.jobs["sweep"])) == ({}, 0.9, 3)
    best, evaluated = run.xcom("sweep", "best"), run.jobs["winner.evaluate"][0].spec
    assert best["value"] == max(job.spec["train"]["optim"]["lr"] for job in run.jobs["sweep"])
    assert (evaluated["evaluate"]["checkpoint"], evaluated["train"]["optim"]["lr"]) == (
        best["checkpoint"],
        best["value"],
    )
    assert run.jobs["winner.evaluate"][0].tracking.experiment == "digits"  # From the sweep's own overrides.


@pytest.mark.parametrize(("accuracy", "promoted"), [(0.9, True), (0.5, False)])
def test_the_nightly_example_scores_on_held_out_data_from_the_bucket(monkeypatch, accuracy, promoted):
    run = run_dag(example("tao_nightly", monkeypatch), {"model.evaluate": Completes(metrics={"val_acc_1": accuracy})})
    assert (run.errors, run.xcom("promote")["promoted"]) == ({}, promoted)
    jobs = [run.jobs[f"model.{stage}"][0] for stage in ("train", "evaluate", "export")]
    assert all(job.cache and job.inputs == {"/data/nightly-digits": "s3://datasets/digits/"} for job in jobs)
    assert jobs[1].spec["dataset"]["val_dataset"]["images_dir"] == "/data/nightly-digits/held_out"


def test_data_that_arrives_during_a_sweep_starts_only_one_more(monkeypatch):
    """Before Airflow 3.4 there is no such choice, and events are always batched."""
    assert getattr(example("tao_best_model", monkeypatch).timetable, "batch_asset_events", True)


@pytest.mark.extended
@pytest.mark.skipif(not HAS_LOOPS, reason="Loops came with Airflow 3.4.")
def test_a_loop_is_refused_until_its_gate_has_an_outcome():
    @task_group
    def rounds():
        TaoJobOperator(task_id="train", job=JOB)

    with DAG("looped") as dag:
        gate = rounds.loop(max_iterations=2).gate_task_id
    with pytest.raises(InvalidInput, match=f"give {gate} the outcome"):
        run_dag(dag)
    run = run_dag(dag, {gate: Completes()})
    assert (run.state, len(run.jobs["rounds.train"])) == ("success", 1)
