"""The DAGs in dags/, and the pipeline's other paths."""

import contextlib
import json
import re
import uuid
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from tao_airflow_sandbox import demo
from tests.support.airflow_api import add_connection, add_variable, trigger
from tests.support.waiting import eventually

pytestmark = pytest.mark.timeout(1200)
PATIENCE = 900
STAGES = ("train", "evaluate", "export", "gen_trt_engine")
# The DAG and the conf of the run that `test_the_<key>_example` looks at.
EXAMPLES = {
    "training": ("tao_train", {}),
    "multi_node": ("tao_multi_node", {}),
    "single_steps": ("tao_steps", {"epochs": 2}),
    "pipeline": ("tao_pipeline", {}),
    "missed_threshold": ("tao_pipeline", {"min_map": 0.99}),
    "mapped": ("tao_mapped", {"learning_rates": [2e-6, 5, 2e-4]}),
    "own_code": ("own_code", {}),
}


def test_every_example_imports(airflow):
    examples = {path.name: path.stem for path in (Path(__file__).parents[2] / "dags").glob("*.py")}
    for name, dag_id in examples.items():
        airflow.wait_for_dag(dag_id, name)
    assert "tao_train.py" in examples
    assert not examples.keys() & airflow.client.import_errors().keys()


@pytest.fixture(scope="module")
def example_runs(request, airflow):
    """Those of the selected tests are started at once, since a DAG run mostly waits."""
    selected = {item.name for item in request.session.items}
    return {name: trigger(airflow, *run) for name, run in EXAMPLES.items() if f"test_the_{name}_example" in selected}


@pytest.fixture
def file(sandbox):
    return lambda path: on_volume(sandbox, path)


def test_the_training_example(example_runs, store, file):
    succeed(run := example_runs["training"])
    job_id, results = run.xcom("train.status"), run.xcom("train.status", "results_dir")
    assert set(run.task_states().values()) == {"success"}
    assert (store.record(job_id).state, results) == ("COMPLETE", f"/data/results/{job_id}")
    assert json.loads(file(run.xcom("train.status", "checkpoint")).read_text())["epoch"] == 5
    assert f"Job {job_id} left its results in {results}" in run.log("report")


@pytest.mark.extended
def test_the_multi_node_example(example_runs, store, file):
    succeed(run := example_runs["multi_node"])
    assert set(run.task_states().values()) == {"success"}
    assert "NCCL probe: unchecked" in run.log("train.nccl_probe")  # The stand-in's image has no PyTorch.
    ranks = [pod for pod in store.attempt(run.xcom("train.status")).pods.values() if pod.exit_code == 0]
    assert (sorted(pod.rank for pod in ranks), {pod.node for pod in ranks}) == ([0, 1], {"gpu-1", "gpu-2"})
    assert file(run.xcom("train.status", "checkpoint")).exists()


def test_the_single_steps_example(example_runs, store, file):
    succeed(run := example_runs["single_steps"])
    job_id, checkpoint = run.xcom("record"), run.xcom("status", "checkpoint")
    assert {run.xcom(step) for step in ("secret", "submit", "status", "archive", "cleanup")} == {job_id}
    assert checkpoint.startswith(f"/data/results/tao_steps/{job_id}/train/")
    assert json.loads(file(checkpoint).read_text())["epoch"] == 1
    assert store.find_attempt(job_id).finalized
    assert f"Publishing {checkpoint}" in run.log("publish")


def test_the_pipeline_example(example_runs, store, file):
    succeed(run := example_runs["pipeline"])
    train, *later = statuses = [run.xcom(f"dino.{stage}", "status") for stage in STAGES]
    assert [store.record(status["id"]).action for status in statuses] == list(STAGES)
    assert [status["parent_job"] for status in later] == [train["id"]] * 3
    assert [status["gpu_count"] for status in statuses] == [2, 1, 1, 1]
    assert len({status["results_dir"] for status in statuses}) == 4

    engine, metrics = run.xcom("dino.gen_trt_engine", "engine"), run.xcom("dino.evaluate", "metrics")
    for made in (run.xcom("dino.export", "onnx_file"), engine):
        assert file(made).read_text() == file(train["checkpoint"]).read_text()
    assert metrics["test_mAP50"] >= 0.5
    assert metrics["val_loss"] == train["metrics"]["val_loss"]
    [event] = asset_events(run)
    assert (event["engine"], event["checkpoint"], event["metrics"]) == (engine, train["checkpoint"], metrics)
    assert event["train_job_id"] == train["id"]


@pytest.mark.extended
def test_the_missed_threshold_example(example_runs, store, file):
    succeed(run := example_runs["missed_threshold"])
    assert [run.task_states()[f"dino.{stage}"] for stage in STAGES] == ["success", "success", "skipped", "skipped"]
    score = run.xcom("dino.evaluate", "metrics")["test_mAP50"]
    assert f"its test_mAP50 is {score}, and the threshold is test_mAP50 >= 0.99" in run.raw_log("dino.export")
    assert run.xcom("dino.export", "job_id") is None
    assert asset_events(run) == []


@pytest.mark.extended
def test_the_mapped_example(example_runs, store, file):
    succeed(run := example_runs["mapped"])
    trials = slow, reckless, good = [run.xcom("train", "status", map_index=number) for number in range(3)]
    assert [trial["state"] for trial in trials] == ["COMPLETE", "ERROR", "COMPLETE"]
    assert run.task("train", map_index=1)["state"] == "failed"
    assert {store.record(trial["id"]).parent_job for trial in trials} == {f"tao_mapped/{run.run_id}"}
    assert slow["metrics"]["val_mAP"] < good["metrics"]["val_mAP"]
    assert reckless["err_class"] == "ERR_PROGRAM"

    best = run.xcom("pick_best")
    assert (best["job_id"], best["spec_values"]) == (good["id"], {"train.optim.lr": 2e-4})
    spec = yaml.safe_load(file(best["checkpoint"]).with_name("experiment.yaml").read_text())
    assert spec["train"]["optim"]["lr"] == 2e-4


def test_the_own_code_example(example_runs, airflow):
    """Functions take XComs, run on two nodes and fail at the user's own line."""
    run = example_runs["own_code"]
    assert run.wait(PATIENCE) == "failed"
    assert run.task_states() == {"plain": "success", "describe": "success", "divide": "failed"}, run.log()[-6000:]
    assert run.xcom("describe") == [None, "é $(HOME) '\"", run.run_id, "0"]
    source = airflow.home / "dags/own_code.py"
    line = source.read_text().splitlines().index("    return len(values) / 0") + 1
    assert f'File "{source}", line {line}, in divide' in run.log("divide")
    # It fails with tries left. So short a job can cost one, if it ends before the scheduler hears of the worker's exit.
    divide = run.task("divide")
    assert divide["try_number"] <= divide["max_tries"]
    for task_id in ("plain", "describe"):
        links = airflow.client.call("GET", f"{run.path}/taskInstances/{task_id}/links")["extra_links"]
        assert links["TAO job"].endswith(f"/jobs/{run.xcom(task_id, 'job_id')}")


@pytest.mark.extended
def test_the_lightning_example_resumes_and_the_function_example_fits(airflow, sandbox, store, real_tao):
    run, functions = trigger(airflow, "tao_lightning", {"epochs": 60}), trigger(airflow, "tao_function")
    run.wait_for_task("finetune", "deferred", timeout=PATIENCE)
    first = run.xcom("finetune", "job_id")
    checkpoints = on_volume(sandbox, f"/data/results/{first}/checkpoints")
    eventually(lambda: list(checkpoints.glob("*.ckpt")), PATIENCE, "a checkpoint", interval=0.1)
    sandbox.kubectl("delete", "pod", "--namespace=tao", f"--selector=job-name={first}", "--wait=false")
    succeed(run)
    status = run.xcom("finetune", "status")
    assert (status["attempt"], status["name"], run.tries("finetune")) == (2, "mirrored-digits", 1)
    assert f"from the checkpoint path at /data/results/{first}/" in run.log("finetune")
    assert "/epoch=59-" in status["checkpoint"]
    assert status["metrics"]["val_accuracy"] > 0.9

    succeed(functions)
    assert functions.xcom("pick_best") == 0.1
    assert functions.xcom("fit", "metrics", map_index=1)["loss"] < 1e-6


@pytest.mark.extended
def test_the_demo_says_why_it_falls_back_to_the_stand_in(airflow, sandbox, tmp_path, monkeypatch):
    monkeypatch.setattr(demo.launch, "running", lambda *_, **__: contextlib.nullcontext(sandbox))
    monkeypatch.setattr(demo, "_airflow", lambda *_, **__: contextlib.nullcontext(airflow))
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    done = CliRunner().invoke(demo.demo, ["--dir", str(tmp_path), "run"], catch_exceptions=False)

    assert re.search(r"x86-64 only, and this is linux on aarch64.* goes on with the stand-in", done.stderr)
    assert "State:    COMPLETE" in done.stdout
    assert list(Path(re.search(r"Results: +(.*)", done.stdout)[1]).rglob("*.pth"))
    assert re.search(r"Last log lines:\n  \S", done.stdout)


@pytest.mark.extended
def test_a_classifier_is_exported_again_after_a_clear_and_by_another_pipeline(airflow, sandbox, store):
    add_variable(airflow, "pipeline_key", "a-key-for-the-model")
    folder = uuid.uuid4().hex + "{{ 6 * 7 }}"
    run = trigger(airflow, "pipeline_classifier", {"folder": folder})
    succeed(run)
    training, checkpoint = run.xcom("model.train"), run.xcom("model.train", "checkpoint")
    first = run.xcom("model.export", "onnx_file")
    assert first.startswith(f"/data/results/{folder}/")

    run.clear("model.export")
    succeed(run)
    second = run.xcom("model.export", "onnx_file")
    assert second != first
    assert run.xcom("model.train") == training
    for exported in (first, second):
        assert on_volume(sandbox, exported).read_text() == on_volume(sandbox, checkpoint).read_text()
    spec = yaml.safe_load(on_volume(sandbox, second).with_name("experiment.yaml").read_text())
    assert (spec["dataset"]["num_classes"], spec["encryption_key"]) == (5, "${oc.env:MODEL_KEY}")
    assert store.find_attempt(run.xcom("model.export")).secret.masked == ["MODEL_KEY"]

    existing = on_volume(sandbox, f"/data/{uuid.uuid4().hex}.pth")
    existing.write_text(on_volume(sandbox, checkpoint).read_text())
    untrained = trigger(airflow, "pipeline_from_checkpoint", {"checkpoint": f"/data/{existing.name}"})
    succeed(untrained)
    assert untrained.xcom("model.evaluate", "metrics") == {"val_acc_1": pytest.approx(0.77, abs=0.02)}
    assert on_volume(sandbox, untrained.xcom("model.export", "onnx_file")).read_text() == existing.read_text()


@pytest.mark.extended
def test_a_cached_pipeline_runs_only_the_stages_from_a_change_on(airflow):
    def night(variant):
        succeed(run := trigger(airflow, "pipeline_cached", {"folder": folder, "variant": variant}))
        reasons = [run.xcom(f"model.{stage}", "status")["reason"] for stage in ("train", "export")]
        return reasons, run.xcom("model.train"), run.xcom("model.export", "onnx_file")

    folder = uuid.uuid4().hex
    first, same, changed = map(night, "aab")
    assert same == (["Cached", "Cached"], *first[1:])
    assert (changed[:2], changed[2] != first[2]) == ((["Cached", "Completed"], first[1]), True)


@pytest.mark.extended
def test_a_pipeline_hands_its_files_on_through_s3(airflow, sandbox, minio):
    connection = json.loads(minio.connection(f"http://{sandbox.expose(minio.port)}"))
    add_connection(airflow, "pipeline_bucket", **connection)
    bucket = minio.bucket()
    run = trigger(airflow, "pipeline_on_s3", {"bucket": bucket})
    succeed(run)

    def model(task_id, key):
        name = run.xcom(task_id, key).removeprefix(f"s3://{bucket}/")
        return json.load(minio.client.get_object(Bucket=bucket, Key=name)["Body"])

    trained = model("model.train", "checkpoint")
    assert trained["epoch"] == 1
    assert model("model.export", "onnx_file") == model("model.gen_trt_engine", "engine") == trained
    assert run.xcom("model.evaluate", "metrics")["test_mAP50"] > 0.5


@pytest.mark.extended
def test_own_commands_hand_on_files_and_folders_and_pass_their_threshold(airflow, sandbox, minio):
    connection = json.loads(minio.connection(f"http://{sandbox.expose(minio.port)}"))
    add_connection(airflow, "own_pipeline_bucket", **connection)
    bucket = minio.bucket()
    succeed(run := trigger(airflow, "pipeline_of_own_commands", {"bucket": bucket, "least": 0.9}))
    [event] = asset_events(run)
    assert (event["metrics"], event["train_job_id"]) == ({"accuracy": 0.95}, run.xcom("model.train"))
    assert event["checkpoint"] == run.xcom("model.evaluate_threshold", "checkpoint")
    assert event["checkpoint"] == run.xcom("model.train", "results_dir") + "/step-1"
    report = minio.client.get_object(Bucket=bucket, Key=event["report"].removeprefix(f"s3://{bucket}/"))
    assert report["Body"].read() == b"0.95\n"


def succeed(run):
    assert run.wait(PATIENCE) == "success", f"{run.task_states()}\n{run.log()[-6000:]}"


def on_volume(sandbox, path):
    return sandbox.volume / Path(path).relative_to("/data")


def asset_events(run):
    """Airflow's route for these answers 500 while a run that an event has triggered is still queued."""
    events = "(select extra, source_dag_id as dag_id, source_run_id as run_id from asset_event)"
    return [json.loads(extra) for (extra,) in run.query(f"select extra from {events}")]
