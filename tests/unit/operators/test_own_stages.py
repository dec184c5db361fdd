"""Pipelines with commands of their own, alone and among TAO's stages."""

import subprocess

import pytest
from airflow.sdk import DAG, Asset, task

from tao_airflow import TaoJob, TaoPipelineTaskGroup
from tao_airflow.errors import InvalidInput
from tao_airflow.testing import Completes, run_dag
from tao_airflow.training.pipeline.references import References
from tao_airflow.training.pipeline.stage_jobs import with_outputs
from tao_airflow.training.pipeline.stages import Stage
from tao_airflow.transfers.instructions import source_of

JOB = {
    "image": "trainer:1",
    "gpu_count": 8,
    "num_nodes": 2,
    "volumes": [{"claim": "data", "mount_path": "/data"}],
    "results_root": "/data/results",
}
TAO = JOB | {
    "image": "nvcr.io/nvidia/tao/tao-toolkit:7.1.0-pyt",
    "command": "dino train -e {config_path}",
    "spec": {"dataset": {"val_data_sources": [{"image_dir": "/data/val", "json_file": "/data/val.json"}]}},
}
TRAIN = {"command": "torchrun train.py", "checkpoint": "step-*.pt"}
STAGES = {
    "prepare": {"command": "python prepare.py {test_set}", "gpu_count": 0, "outputs": {"test_set": "splits/test/"}},
    "train": TRAIN | {"command": "torchrun train.py {prepare.results_dir}"},
    "evaluate": {"command": "python evaluate.py {checkpoint} {test_set}", "threshold": "accuracy >= 0.9"},
    "export": {"command": ["export", "{train.checkpoint}", "{onnx_file}"], "outputs": {"onnx_file": "model.onnx"}},
}
GOOD = {"model.train": Completes(metrics={"loss": 0.1}), "model.evaluate": Completes(metrics={"accuracy": 0.95})}


def pipeline(stages=STAGES, job=JOB, takes=("checkpoint",), **arguments):
    with DAG("own") as dag:
        model = TaoPipelineTaskGroup("model", job=job, stages=stages, **arguments)
        for name in takes:
            task(lambda value: value, task_id=name)(getattr(model, name))
    return dag


def ran(dag, outcomes=GOOD, **arguments):
    run = run_dag(dag, {name: each for name, each in outcomes.items() if name in dag.task_dict}, **arguments)
    assert run.errors == {}
    return run, {name.removeprefix("model."): job for name, [job] in run.jobs.items()}


def test_each_stage_gets_the_files_of_those_before_and_the_group_hands_them_on():
    takes = ("job_id", "checkpoint", "metrics", "evaluation", "onnx_file", "files", "job_ids")
    run, jobs = ran(pipeline(takes=takes))
    ids = {name: run.xcom(f"model.{name}") for name in STAGES}
    data, model = f"/data/results/{ids['prepare']}", f"/data/results/{ids['train']}/step-1.pt"
    assert [job.command for job in jobs.values()] == [
        "python prepare.py {results_dir}/splits/test",
        f"torchrun train.py {data}",
        f"python evaluate.py {model} {data}/splits/test",
        ["export", model, "{results_dir}/model.onnx"],
    ]
    assert [(job.action, job.gpu_count, job.num_nodes) for job in jobs.values()] == [
        ("prepare", 0, 1),
        ("train", 8, 2),
        ("evaluate", 1, 1),
        ("export", 1, 1),
    ]
    files = {"checkpoint": model, "onnx_file": f"/data/results/{ids['export']}/model.onnx"}
    assert {name: run.xcom(name) for name in takes} == files | {
        "job_id": ids["train"],
        "metrics": {"loss": 0.1, "accuracy": 0.95},
        "evaluation": ids["evaluate"],
        "files": files | {"test_set": f"{data}/splits/test"},
        "job_ids": ids,
    }


def test_files_in_a_bucket_are_fetched_to_paths_that_never_change():
    run, jobs = ran(pipeline(job=JOB | {"results_root": "s3://b/r"}))
    data, model = run.xcom("model.prepare", "results_dir"), run.xcom("checkpoint")
    assert jobs["train"].inputs == {"/pipeline-inputs/prepare.results_dir": f"{data}/"}
    inputs = {
        "/pipeline-inputs/checkpoint/step-1.pt": model,
        "/pipeline-inputs/test_set/test": f"{data}/splits/test/",
    }
    assert (jobs["evaluate"].inputs, jobs["evaluate"].command) == (inputs, "python evaluate.py " + " ".join(inputs))
    assert [source_of(*each).shape for each in inputs.items()] == ["either", "folder"]


def test_a_stage_differs_between_runs_only_in_the_paths_that_it_was_given():
    def as_text(run, job):
        text = repr({key: value for key, value in job.to_dict().items() if key != "parent_job"})
        for name in STAGES:
            text = text.replace(run.xcom(f"model.{name}", "results_dir"), name)
        return text

    first, second = ([as_text(run, job) for job in jobs.values()] for run, jobs in (ran(pipeline()), ran(pipeline())))
    assert first == second


def test_what_a_stage_reads_of_earlier_ones_counts_as_its_data_but_for_the_model():
    files = {"checkpoint": "/data/r/train/last.pt", "test_set": "/data/r/prepare/test/"}
    job = {"command": "score {checkpoint} {test_set} {test_set}", "results_root": "/data/r"}
    references = References(Stage("evaluate"), [], files)
    assert references.filled(job | {"data": ["/data/raw"]})["data"] == ["/data/raw", "/data/r/prepare/test"]
    assert "data" not in references.filled(job)


def test_a_missed_threshold_skips_later_stages_and_all_that_takes_the_model():
    dag = pipeline(takes=("checkpoint", "job_id", "metrics"))
    run, jobs = ran(dag, {"model.evaluate": Completes(metrics={"accuracy": 0.5})})
    assert (run.state, list(jobs)) == ("success", ["prepare", "train", "evaluate"])
    skipped = {name for name, state in run.states.items() if state == "skipped"}
    assert skipped == {"model.evaluate_threshold", "model.export", "checkpoint", "job_id", "metrics"}


@pytest.mark.parametrize(("rows", "state"), [(10, "skipped"), (1000, "success")])
def test_a_threshold_may_follow_any_stage(rows, state):
    stages = {"prepare": {"command": "prepare", "threshold": "rows >= {{ params.rows }}"}, "train": TRAIN}
    run, _ = ran(pipeline(stages), {"model.prepare": Completes(metrics={"rows": rows})}, conf={"rows": 100})
    assert run.states["model.train"] == state


def test_a_stages_threshold_is_not_met_by_an_earlier_stages_metric():
    run = run_dag(pipeline(), {"model.train": Completes(metrics={"accuracy": 1.0})})
    assert "has no finite accuracy" in str(run.errors["model.evaluate_threshold"])


@pytest.mark.parametrize(
    ("job", "stages", "judged"),
    [
        (JOB, {"train": TRAIN, "score": {"command": "score {checkpoint}"}}, "score"),
        (JOB, {"train": TRAIN, "eval": {"command": "score {checkpoint}"}, "report": {"command": "report"}}, "eval"),
        (TAO, ["train", "evaluate"], "evaluate"),
    ],
)
def test_without_export_the_pipelines_threshold_follows_the_evaluation(job, stages, judged):
    dag = pipeline(stages, job, ("evaluation",), threshold="test_mAP > 0.5", outlets=[Asset("model")])
    run, _ = ran(dag, {f"model.{judged}": Completes(metrics={"test_mAP": 0.6})})
    assert run.xcom("evaluation") == run.xcom(f"model.{judged}")
    last = "model.report" if "report" in stages else f"model.{judged}_threshold"
    assert [each.task_id for each in dag.tasks if each.outlets] == [last]
    run, _ = ran(dag, {f"model.{judged}": Completes(metrics={"test_mAP": 0.4})})
    assert run.states["evaluation"] == "skipped"


def test_own_stages_stand_among_taos():
    source = {"image_dir": "{prepare.results_dir}/images", "json_file": "{labels}"}
    stages = {
        "prepare": {"command": "python prepare.py", "outputs": {"labels": "train.json"}},
        "train": {},
        "evaluate": {"threshold": "test_mAP > 0.5", "memory": "8Gi"},
        "export": None,
        "check": TaoJob(command="python check.py", env_vars={"MODEL": "{onnx_file}"}),
    }
    dag = pipeline(stages, TAO, ("evaluation",), overrides={"spec": {"dataset": {"train_data_sources": [source]}}})
    run, jobs = ran(dag, {"model.evaluate": Completes(metrics={"test_mAP": 0.6})})
    data = run.xcom("model.prepare", "results_dir")
    assert jobs["train"].spec["dataset"]["train_data_sources"] == [
        {"image_dir": f"{data}/images", "json_file": f"{data}/train.json"}
    ]
    assert (jobs["prepare"].spec, jobs["train"].gpu_count, jobs["evaluate"].memory) == (None, 8, "8Gi")
    assert jobs["export"].spec["export"]["checkpoint"] == run.xcom("model.train", "checkpoint")
    assert jobs["check"].env_vars == {"MODEL": run.xcom("model.export", "onnx_file")}
    assert run.xcom("evaluation") == run.xcom("model.evaluate")


def test_a_stage_after_quantize_gets_the_model_that_the_group_hands_on():
    stages = {"train": {}, "quantize": {}, "evaluate": {"command": "score {checkpoint}"}}
    run, jobs = ran(
        pipeline(
            stages,
            TAO
            | {"command": "classification_pyt train -e {config_path}", "spec": {"a": None}, "tao_version": "custom"},
        )
    )
    assert jobs["evaluate"].command == f"score {run.xcom('checkpoint')}"


def test_a_second_training_gives_the_newest_model_and_its_metrics():
    stages = {"train": TRAIN, "tune": {"command": "tune {checkpoint}", "checkpoint": "tuned.pt"}}
    run, jobs = ran(pipeline(stages, takes=("checkpoint", "metrics", "job_id")))
    assert (run.xcom("checkpoint"), run.xcom("metrics")) == (f"/data/results/{run.xcom('job_id')}/tuned.pt", {})
    assert (jobs["tune"].command, jobs["tune"].gpu_count) == (f"tune {run.xcom('model.train', 'checkpoint')}", 8)


def test_an_older_model_is_not_evaluated_in_place_of_one_that_a_hook_found():
    stages = {"train": TRAIN, "tune": {"command": "tune {checkpoint}"}, "evaluate": {"command": "score {checkpoint}"}}
    run = run_dag(pipeline(stages), {"model.tune": Completes(checkpoint="checkpoint-9")})
    assert "Give it 'checkpoint': 'latest'" in str(run.errors["model.evaluate"])


def test_training_that_left_no_checkpoint_fails_the_stage_that_needs_it():
    run = run_dag(pipeline(), {"model.train": Completes(checkpoint=None)})
    assert "left no checkpoint" in str(run.errors["model.evaluate"])


def test_a_pipeline_goes_on_from_a_checkpoint():
    _, jobs = ran(pipeline({"train": TRAIN | {"command": "tune {checkpoint}"}}, from_checkpoint="/data/old.pt"))
    assert jobs["train"].command == "tune /data/old.pt"


def test_train_runs_the_jobs_command_and_only_a_stage_that_reads_the_spec_gets_it():
    job = JOB | TRAIN | {"spec": {"weights": "a"}, "post_commands": ["notify"], "results_dir": "/data/fixed"}
    del job["results_root"]
    stages = {"train": {}, "evaluate": {"command": "score {config_path}", "spec": {"model": "{checkpoint}"}}}
    run, jobs = ran(pipeline(stages | {"report": {"command": "report"}}, job))
    assert [(each.spec, each.post_commands) for each in jobs.values()] == [
        ({"weights": "a"}, ["notify"]),
        ({"weights": "a", "model": run.xcom("checkpoint")}, []),
        (None, []),
    ]
    assert {(each.results_root, each.results_dir) for each in jobs.values()} == {("/data/fixed", None)}


def test_a_spec_for_all_stages_may_name_what_only_later_ones_have():
    stages = {"train": TRAIN | {"command": "fit {config_path}"}, "evaluate": {"command": "score {config_path}"}}
    run, jobs = ran(pipeline(stages, JOB | {"spec": {"test": {"model": "{checkpoint}"}}}))
    assert jobs["evaluate"].spec == {"test": {"model": run.xcom("checkpoint")}}


def test_other_braces_stay_as_they_are():
    command = "awk '{print}' ${checkpoint} {a,b} {epoch}-{os.sep} {job_id} {results_dir}"
    _, jobs = ran(pipeline({"train": TRAIN, "report": {"command": command}}))
    assert jobs["report"].command == command


def test_a_path_never_becomes_shell_syntax():
    odd = {"model.train": Completes(checkpoint="a b;$(c).pt")}
    listed = {"command": ["score", "{checkpoint}"], "env_vars": {"MODEL": "{checkpoint}"}}
    run, jobs = ran(pipeline({"train": TRAIN, "evaluate": listed}), odd)
    assert jobs["evaluate"].command[1] == jobs["evaluate"].env_vars["MODEL"] == run.xcom("checkpoint")
    assert "the shell would read part of" in str(run_dag(pipeline(), odd).errors["model.evaluate"])


@pytest.mark.parametrize(("made", "code"), [("it's here/a.onnx", 0), ("it's here/other", 1)])
def test_a_stage_fails_without_a_file_that_it_promised(tmp_path, made, code):
    job = with_outputs({}, {"model": "it's here/a.onnx", "folder": "it's here/"})
    [folder] = job["output_folders"]
    (tmp_path / folder).mkdir()
    (tmp_path / made).write_text("weights")
    script, env = " && ".join(f"({each})" for each in job["post_commands"]), {"TAO_RESULTS_ROOT": str(tmp_path)}
    done = subprocess.run(["/bin/sh", "-c", script], env=env, capture_output=True, text=True, check=False)
    assert (done.returncode, "left no it's here/a.onnx" in done.stderr) == (code, bool(code))


def after_train(**keys):
    return {"stages": {"train": TRAIN, "evaluate": {"command": "score"} | keys}}


FAULTS = [
    (after_train(command="score {chekpoint}"), r"Stage evaluate: command uses \{chekpoint\}.*can use \{checkpoint\}"),
    (after_train(command="score {trian.results_dir}"), "no stage hands on"),
    (after_train(env_vars={"A": "{train.model}"}), "env_vars.A uses {train.model}"),
    (after_train(command="score {onnx_file}"), "'outputs': {'onnx_file'"),
    (after_train(command="score {config_path}"), "has no spec"),
    (after_train(memory=16), "Stage evaluate: .*memory"),
    (after_train(threshold="accuracy = 1"), "threshold must be"),
    ({"stages": {"evaluate": {"command": "score {checkpoint}"}, "train": TRAIN}}, "known only after stage train"),
    ({"stages": {"fit": {"command": "fit"}, "test": {"command": "score {checkpoint}"}}}, "with the key `checkpoint`"),
    ({"job": JOB | {"results_root": "/data/my results"}}, "Stage train: .*the shell would read"),
    ({"stages": {"train": TRAIN}, "from_checkpoint": "/data/old.pt"}, "No stage takes from_checkpoint"),
    ({"job": JOB | TRAIN, "stages": None}, "give each stage after train a command of its own"),
    ({"job": JOB | TRAIN, "stages": {"train": {}, "evaluate": {}}}, "a command of its own"),
    ({"job": TAO, "stages": {"train": {"threshold": "test_mAP > 1"}, "evaluate": {}}}, "val_mAP50. Use one of"),
    ({"job": TAO, "stages": {"train": {}, "export": {"threshold": "a > 1"}}}, "needs metrics"),
]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *FAULTS,
        ({"stages": {}}, "stages is empty"),
        ({"stages": {"my stage": TRAIN}}, "cannot name a stage"),
        ({"stages": {"train": "python train.py"}}, "must be a dict of job keys"),
        ({"stages": {"train": {}}}, "Stage train has no command, and the job has none"),
        ({"stages": {"prepare": {"gpu_count": 0}}}, "Stage prepare: It has no command"),
        ({"stages": ["prepare", "train"]}, "give stages as a dict"),
        ({"stages": STAGES | {"evaluate_threshold": TRAIN}}, "Rename that stage"),
        ({"stage_overrides": {"export": {}}}, "Move its keys"),
        (after_train(treshold="a > 1"), "Did you mean threshold"),
        (after_train(outputs=["a"]), "outputs must map"),
        (after_train(outputs={"metrics": "a"}), "outputs.metrics is taken"),
        (after_train(outputs={"checkpoint": "a"}), "key of the stage itself"),
        (after_train(outputs={"a": "../a"}), "must be a relative path"),
        (after_train(outputs={"a": "{{ ds }}.onnx"}), "must be a fixed path"),
        (after_train(threshold="a > 1") | {"threshold": "a > 2"}, "Keep one"),
        ({"job": TAO, "stages": {"train": {}, "export": {}, "evaluate": {}}}, "order train, evaluate, export"),
        ({"job": TAO, "stages": {"evaluate": {}}}, "takes the checkpoint of an earlier stage"),
        ({"job": TAO, "stages": {"train": {"spec": {"a": 1}}, "export": {}}}, "Change it in job or overrides"),
    ],
)
def test_a_mistake_is_refused_when_the_dag_is_parsed(arguments, message):
    with pytest.raises(InvalidInput, match=f"(?s)Pipeline model: .*{message}"):
        pipeline(**arguments)


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"command": "score {{ params.a }}"}, "no stage hands on"), ({"threshold": "{{ params.a }}"}, "threshold must")],
)
def test_what_was_unknown_at_parsing_is_refused_before_the_first_job(keys, message):
    run = run_dag(pipeline(**after_train(**keys)), conf={"a": "{train.model}"})
    assert message in str(run.errors["model.train"])
    assert run.jobs == {}


def test_the_job_and_a_stages_values_may_be_xcoms():
    with DAG("own") as dag:
        job, command = (task(lambda value: value, task_id=name)(value) for name, value in (("a", JOB), ("b", "fit")))
        stages = {"train": TRAIN | {"command": command, "outputs": {"log": "log.txt"}}}
        TaoPipelineTaskGroup("model", job=job, stages=stages | {"test": {"command": ["score", command, "{log}"]}})
    run, jobs = ran(dag)
    assert jobs["test"].command == ["score", "fit", run.xcom("model.train", "log")]
