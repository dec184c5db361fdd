"""Pipelines of every network, with their further actions, and from an existing model."""

from pathlib import Path

import pytest
from airflow.sdk import DAG

from tao_airflow import TaoPipelineTaskGroup
from tao_airflow.errors import InvalidInput
from tao_airflow.loading.jobs import load_job
from tao_airflow.loading.pipelines import Pipeline
from tao_airflow.training.pipeline.order import ALL_STAGES, stages_of
from tao_airflow.training.pipeline.threshold import read_threshold
from tao_airflow.training.tao.networks.catalog import find_network, network_names
from tao_airflow.training.tao.networks.versions import VERSIONS, Release

FILES = {"checkpoint": "/data/model.pth"}


def job(network, spec=None, **others):
    fields = {"image": "tao:7.3.0-pyt", "command": f"{network} train -e {{config_path}}", "results_root": "s3://b/r"}
    return fields | {"spec": spec or {}} | others


def stage(name, fields, files=FILES, stages=None, overrides=None):
    pipeline = Pipeline(stages or ("train", name), overrides, None, None, Path(), None)
    return pipeline.job_of(name, load_job(fields, base=Path()), files)


def tasks(fields, **arguments):
    with DAG("pipeline"):
        group = TaoPipelineTaskGroup("model", job=fields, **arguments)
    return [task.task_id.removeprefix("model.") for task in group.topological_sort()]


@pytest.mark.parametrize("version", VERSIONS)
def test_every_stage_of_every_network_gets_a_spec_that_its_version_takes(version):
    checked = set()
    for name in network_names():
        if "train" in (stages := stages_of(find_network(name), Release(version, "pyt", certain=True))):
            training = load_job(job(name, image=f"tao:{version}-pyt"), base=Path())
            assert Pipeline(tuple(stages), None, None, None, Path(), None).check(training) == []
            checked.update(stages)
    assert checked == set(ALL_STAGES)


@pytest.mark.parametrize(
    ("network", "expected"),
    [
        ("segformer", ["train", "evaluate", "export", "gen_trt_engine"]),
        ("re_identification", ["train", "evaluate", "export"]),
        ("mal", ["train", "evaluate"]),
        ("nvdinov2", ["train", "export", "gen_trt_engine"]),
    ],
)
def test_a_pipeline_has_the_stages_that_its_network_has(network, expected):
    assert tasks(job(network)) == expected


@pytest.mark.parametrize(
    ("fields", "arguments", "said"),
    [
        (job("mal"), {"stages": ["train", "export"]}, "mal has no export in TAO 7.3.0. Choose stages among train, "),
        (job("mal"), {"network": {}}, "mal has no export and no gen_trt_engine"),
        (job("dino"), {"stages": ["train", "prune", "retrain"]}, "dino has no prune and no retrain"),
        (job("ocrnet"), {"stages": ["train", "prune", "export"]}, "Add retrain"),
        (job("ocrnet"), {"stages": ["train", "retrain"]}, "Add prune"),
        (job("clip", {"export": {"encoder_type": "separate"}}), {}, "writes two ONNX files"),
        (job("dino"), {"from_checkpoint": "/data/a.pth", "stages": ["train"]}, "cannot include train"),
        (job("dino"), {"from_checkpoint": "a.pth"}, "from_checkpoint must be a file on one of"),
        (job("dino"), {"from_checkpoint": "/a", "stages": ["export"], "threshold": "test_mAP > 0"}, "Add evaluate"),
        (job("dino", {"train": {"lr": 1}}), {"from_checkpoint": "/a"}, "Stage evaluate: .*Did you mean train.optim.lr"),
    ],
)
def test_what_the_network_cannot_do_is_refused_when_the_dag_is_parsed(fields, arguments, said):
    with pytest.raises(InvalidInput, match=said):
        tasks(fields, **arguments)


def test_an_image_of_unknown_version_is_only_warned_of_a_stage():
    training = load_job(job("mal", image="mine:1"), base=Path())
    [warning] = Pipeline(("train", "export"), None, None, None, Path(), None).check(training)
    assert "mal has no export" in warning


def test_an_existing_model_needs_no_training_data():
    untrainable = job("dino", {"dataset": {"train_data_sources": [{"image_dir": "???"}]}})
    assert tasks(untrainable, from_checkpoint="{{ params.model }}") == ["evaluate", "export", "gen_trt_engine"]
    pipeline = Pipeline(("export",), None, None, None, Path(), None, "s3://models/old.pth")
    export = pipeline.job_of("export", load_job(untrainable, base=Path(), runs=False), pipeline.first_files())
    assert export.inputs == {export.spec["export"]["checkpoint"]: "s3://models/old.pth"}


def test_a_classifier_is_evaluated_on_its_test_data_where_it_has_any():
    def evaluated_on(test):
        data = {"val_dataset": {"images_dir": "/val"}, "test_dataset": {"images_dir": test}}
        return stage("evaluate", job("classification_pyt", {"dataset": data})).spec["dataset"]["val_dataset"]

    assert [evaluated_on(test)["images_dir"] for test in ("/test", "", "???")] == ["/test", "/val", "/val"]


@pytest.mark.parametrize(
    ("network", "dataset", "section", "key", "expected"),
    [
        ("rtdetr", {"val_data_sources": {"json_file": "/a"}}, "dataset", "test_data_sources", {"json_file": "/a"}),
        ("deformable_detr", {"val_data_sources": [{"a": "/a"}]}, "dataset", "test_data_sources", {"a": "/a"}),
        ("ocrnet", {"val_dataset_dir": "/a"}, "evaluate", "test_dataset_dir", "/a"),
    ],
)
def test_each_network_finds_the_validation_data_under_its_own_key(network, dataset, section, key, expected):
    assert stage("evaluate", job(network, {"dataset": dataset})).spec[section][key] == expected


def test_a_pruned_model_is_retrained_and_its_graph_goes_to_the_later_stages():
    fields = job("ocdnet", {"train": {"resume_training_checkpoint_path": "/old.pth"}}, gpu_count=4, checkpoint="best")
    stages, files = ("train", "prune", "retrain", "export"), FILES | {"pruned": "/data/pruned.pth"}
    retrain, export = (stage(name, fields, files, stages) for name in stages[2:])
    assert (retrain.command, retrain.action) == ("ocdnet train -e {config_path}", "retrain")
    assert (retrain.gpu_count, retrain.checkpoint, retrain.infra_retries) == (4, "best", 3)
    assert retrain.spec["train"]["resume_training_checkpoint_path"] is None
    graph = {"pruned_graph_path": "/data/pruned.pth", "load_pruned_graph": True}
    assert retrain.spec["model"] == export.spec["model"] == graph
    assert (export.spec["export"]["checkpoint"], export.checkpoint) == (FILES["checkpoint"], None)


def test_the_trained_model_teaches_and_the_student_goes_on():
    fields, stages = job("dino", {"model": {"backbone": "fan_large"}}), ("train", "distill", "export")
    student = {"distill": {"spec": {"model": {"backbone": "resnet_50"}}}}
    distill, export = (stage(name, fields, FILES, stages, student).spec for name in stages[1:])
    assert distill["distill"]["teacher"] == {"backbone": "fan_large"}
    assert distill["distill"]["pretrained_teacher_model_path"] == FILES["checkpoint"]
    assert distill["model"] == export["model"] == {"backbone": "resnet_50"}


@pytest.mark.parametrize(("network", "model"), [("classification_pyt", "/data/int8.pth"), ("dino", "/data/model.pth")])
def test_a_quantized_model_goes_only_to_an_action_that_can_load_it(network, model):
    export = stage("export", job(network), FILES | {"quantized": "/data/int8.pth"}).spec["export"]
    assert (export["checkpoint"], export.get("is_quantized", False)) == (model, model == "/data/int8.pth")


def test_the_engine_is_spared_the_keys_that_only_the_training_image_has():
    spec = {"model": {"num_queries": 30, "precise_msda": True}}
    engine = stage("gen_trt_engine", job("deformable_detr", spec), {"onnx_file": "/data/a.onnx"})
    assert engine.spec["model"] == {"num_queries": 30}


def test_a_large_models_weights_are_fetched_with_its_onnx_file():
    engine = stage("gen_trt_engine", job("clip"), {"onnx_file": "s3://b/e/id.onnx"})
    assert [engine.inputs[path] for path in engine.optional_inputs] == ["s3://b/e/id_weights.bin"]


def test_a_metrics_name_may_hold_brackets():
    read_threshold("[bbox] val_mAP@50 > 0.3").check_known(["[bbox] val_mAP@*"])
    with pytest.raises(InvalidInput):
        read_threshold("b val_mAP@50 > 0.3").check_known(["[bbox] val_mAP@*"])
