from pathlib import Path

import pytest
from airflow.sdk import DAG, task

from tao_airflow import TaoPipelineTaskGroup
from tao_airflow.errors import InvalidInput, Refused
from tao_airflow.loading.jobs import load_job
from tao_airflow.loading.pipelines import Pipeline
from tao_airflow.training.pipeline.order import USUAL_STAGES as STAGES
from tao_airflow.training.pipeline.tao_jobs import product
from tao_airflow.training.pipeline.threshold import read_threshold
from tao_airflow.training.tao.spec.prepare import prepare_spec

IMAGE = "nvcr.io/nvidia/tao/tao-toolkit:7.1.0-pyt"
FILES = {"checkpoint": "/data/r/t/train/dino_model_latest.pth", "onnx_file": "/data/r/e/export/e.onnx"}
VALIDATION = {"image_dir": "/inputs/val", "json_file": "/inputs/val.json"}
JOB = {
    "image": IMAGE,
    "command": "dino train -e {config_path}",
    "spec": {
        "results_dir": "???",
        "encryption_key": "${oc.env:KEY}",
        "model": {"backbone": "fan_small", "pretrained_backbone_path": "/inputs/fan.pth"},
        "dataset": {
            "num_classes": 91,
            "train_data_sources": [{"image_dir": "/inputs/train/images", "json_file": "/inputs/train/boxes.json"}],
            "val_data_sources": [VALIDATION],
        },
        "evaluate": {"num_gpus": 8, "checkpoint": "???"},
        "export": {"gpu_id": 3, "checkpoint": "???", "onnx_file": "???", "results_dir": "/data/shared"},
    },
    "gpu_count": 8,
    "num_nodes": 4,
    "nccl_probe": True,
    "secrets": {"KEY": "variable:key"},
    "volumes": [{"claim": "coco", "mount_path": "/data"}],
    "results_root": "/data/r",
}


def stage(name, files=FILES, stage_overrides=None, network=None, **overrides):
    training = load_job(JOB, base=Path(), overrides=overrides)
    return Pipeline(STAGES, stage_overrides, None, network, Path(), None).job_of(name, training, files, "dino-train-1")


def spec_in_pod(job):
    return prepare_spec(job, {"config_path": "/spec.yaml", "job_id": "id", "results_dir": "/out"})


def group(**arguments):
    with DAG("pipeline"):
        return TaoPipelineTaskGroup("model", **{"job": JOB} | arguments)


@pytest.mark.parametrize("name", STAGES[1:])
def test_a_later_stage_keeps_the_model_and_takes_one_gpu(name):
    job = stage(name)
    assert (job.command, job.action) == (f"dino {name} -e {{config_path}}", name)
    assert (job.gpu_count, job.num_nodes, job.needs_nccl_probe, job.parent_job) == (1, 1, False, "dino-train-1")
    assert (job.secrets, job.volumes[0].claim) == (JOB["secrets"], "coco")
    spec = spec_in_pod(job)
    assert (spec["model"], spec["encryption_key"]) == (JOB["spec"]["model"], "${oc.env:KEY}")
    assert (spec["dataset"]["num_classes"], spec[name]["results_dir"]) == (91, f"/out/{name}")


def test_each_stage_reads_what_the_one_before_made():
    evaluate, export, engine = (spec_in_pod(stage(name))[name] for name in STAGES[1:])
    assert evaluate["checkpoint"] == export["checkpoint"] == FILES["checkpoint"]
    assert (evaluate["num_gpus"], export["gpu_id"]) == (1, 0)
    assert {"onnx_file": export["onnx_file"]} == product("export", "id", "/out")
    assert engine["onnx_file"] == FILES["onnx_file"]
    assert {"engine": engine["trt_engine"]} == product("gen_trt_engine", "id", "/out")


def test_no_two_exports_write_the_same_file_even_in_one_folder():
    assert product("export", "first", "/out") != product("export", "second", "/out")
    job = stage("export", results_dir="/data/fixed")
    assert (job.results_dir, job.results_root) == (None, "/data/fixed")


def test_only_the_engine_is_built_in_the_deploy_image():
    assert [stage(name).image for name in STAGES[1:]] == [IMAGE, IMAGE, IMAGE.replace("-pyt", "-deploy")]
    assert stage("gen_trt_engine", image="mirror:5000/tao-pyt/t:6.0.0-pyt").image.endswith("tao-pyt/t:6.0.0-deploy")


@pytest.mark.parametrize(
    ("training", "export"),
    [
        ("dino train -e {config_path} model.backbone=train", "dino export -e {config_path} model.backbone=train"),
        ("cd /train && dino \\\n train -e {config_path}\n", "cd /train && dino \\\n export -e {config_path}\n"),
        (
            ["/bin/dino", "train", "-e", "{config_path}", "model_name='b c'"],
            ["/bin/dino", "export", "-e", "{config_path}", "model_name='b c'"],
        ),
        (
            "python -m a.dino.entrypoint.dino train -e {config_path}",
            "python -m a.dino.entrypoint.dino export -e {config_path}",
        ),
    ],
)
def test_only_the_action_of_the_command_changes(training, export):
    assert stage("export", command=training).command == export


def test_what_follows_training_is_not_repeated():
    hooks = {"pre_commands": ["pip install x"], "post_commands": ["notify"]}
    assert [stage(name, **hooks).pre_commands for name in STAGES[1:]] == [["pip install x"], ["pip install x"], []]
    assert stage("export", **hooks).post_commands == []


@pytest.mark.parametrize("unset", [None, {"image_dir": "", "json_file": ""}])
def test_without_test_data_the_model_is_evaluated_on_the_validation_data(unset):
    assert stage("evaluate", spec={"dataset": {"test_data_sources": unset}}).spec["dataset"]["test_data_sources"] == (
        VALIDATION
    )


def test_test_data_is_used_where_the_spec_has_it():
    own = {"image_dir": "/data/test", "json_file": "/data/test.json"}
    assert stage("evaluate", spec={"dataset": {"test_data_sources": own}}).spec["dataset"]["test_data_sources"] == own


def test_a_stage_fetches_its_model_and_not_the_data_of_other_stages():
    inputs = {
        "/inputs/train": "s3://b/train/",
        "/inputs/val": "s3://b/val/",
        "/inputs/fan.pth": "s3://b/fan.pth",
        "/inputs/unnamed": "s3://b/unnamed/",
    }
    files = {"checkpoint": "s3://b/r/t/train/last.pth", "onnx_file": "s3://b/r/e/export/e.onnx"}
    on_s3 = {"inputs": inputs, "optional_inputs": ["/inputs/train"], "results_root": "s3://b/r"}
    evaluate, export = (stage(name, files, **on_s3) for name in ("evaluate", "export"))
    checkpoint = export.spec["export"]["checkpoint"]
    assert export.inputs[checkpoint] == files["checkpoint"]
    assert export.inputs.keys() == {"/inputs/fan.pth", "/inputs/unnamed", checkpoint}
    assert evaluate.inputs.keys() == {*export.inputs, "/inputs/val"}

    calibration = {"spec_values": {"gen_trt_engine.tensorrt.calibration.cal_image_dir": ["/inputs/train/images"]}}
    engine = stage("gen_trt_engine", files, {"gen_trt_engine": calibration}, **on_s3)
    assert "/inputs/train" in engine.inputs
    assert engine.inputs[engine.spec["gen_trt_engine"]["onnx_file"]] == files["onnx_file"]


def test_another_network_is_a_row():
    row = {"export": {"export.model": "{checkpoint}", "export.output": "{onnx_file}", "export.opset": 17}}
    job = stage("export", network=row, command="mine train -e {config_path}", spec={"export": None})
    assert job.command == "mine export -e {config_path}"
    assert spec_in_pod(job)["export"] == {
        "results_dir": "/out/export",
        "model": FILES["checkpoint"],
        "output": "/out/export/id.onnx",
        "opset": 17,
    }


def test_training_that_left_no_checkpoint_says_how_to_name_one():
    with pytest.raises(Refused, match=r"no checkpoint.*network=\{'checkpoint'"):
        stage("export", {"checkpoint": None})


UNFILLED = {"spec": {"dataset": {"test_data_sources": {"image_dir": "???"}}}}
FAULTS = [
    ({"overrides": UNFILLED}, r"Stage evaluate: .*dataset.test_data_sources.image_dir is still \?\?\?"),
    ({"overrides": {"spec": {"export": {"input_width": "???"}}}}, r"Stage export: .*export.input_width is still"),
    ({"overrides": {"image": "mine:1"}}, "-deploy image, whose name cannot be told from mine:1"),
    ({"overrides": {"command": "dino evaluate -e {config_path} evaluate.checkpoint=/a"}}, "starts from a TAO training"),
    ({"overrides": {"command": "dino train -e {config_path} && rm -r /data/x"}}, "Move what follows it"),
    ({"overrides": {"command": "dinoo train -e {config_path}"}}, r"Did you mean dino\? Pass network=\{\}"),
    ({"network": {"exprot": {}}}, "Did you mean export"),
    ({"network": "dino"}, "network must be a dict"),
    ({"network": {"evaluate": {"evaluate.checkpoint": "{engine}"}}}, "uses {engine}, but that stage has only"),
    ({"threshold": "test_map >= 0.4"}, "report train_loss, val_loss, val_mAP, val_mAP50, test_mAP"),
    ({"threshold": "test_mAP >= 0.4", "stages": ["train", "export"]}, "val_mAP50. Use one of these"),
    ({"threshold": "test_mAP >= 0,4"}, "not a comma"),
    ({"threshold": 0.4}, "Write it like 'test_mAP >= 0.4'"),
    ({"stage_overrides": {"exports": {}}}, "Did you mean export"),
    ({"stage_overrides": {"train": {}}}, "Use overrides"),
    ({"stage_overrides": {"export": {"memory": 16}}}, "Stage export: .*memory"),
    ({"stage_overrides": {"export": {"env_vars": {"HF_TOKEN": "abcdef"}}}}, "Stage export: .*HF_TOKEN"),
]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *FAULTS,
        ({"stages": ["evaluate", "export"]}, "must include train"),
        ({"stages": ["train", "gen_trt_engine"]}, "Add export to stages"),
        ({"stages": ["train", "eval"]}, "Did you mean evaluate"),
        ({"stages": "train"}, "must be a list"),
        ({"stages": ["train"], "threshold": "test_mAP > 0.1"}, "val_mAP50. Use one of these"),
    ],
)
def test_what_would_fail_a_later_stage_is_refused_when_the_dag_is_parsed(arguments, message):
    with pytest.raises(InvalidInput, match=f"(?s)Pipeline model: .*{message}"):
        group(**arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *FAULTS,
        ({"overrides": {"command": "dino train -e {config_path} export.onnx_file=/a"}}, "sets export.onnx_file itself"),
        ({"stage_overrides": {"export": {"spec": {"export": {"onnx_file": "/a"}}}}}, "sets export.onnx_file itself"),
    ],
)
def test_what_was_unknown_at_parsing_is_refused_before_training(arguments, message):
    training = load_job(JOB, base=Path(), overrides=arguments.get("overrides"))
    settings = (arguments.get(name) for name in ("stage_overrides", "threshold", "network"))
    with pytest.raises(InvalidInput, match=f"(?s){message}"):
        Pipeline(tuple(arguments.get("stages", STAGES)), *settings, Path(), None).check(training)


def test_a_stage_that_is_left_out_needs_nothing():
    pipeline = group(overrides=UNFILLED | {"image": "mine:1"}, stages=["export", "train"])
    assert [stage.task_id for stage in pipeline.topological_sort()] == ["model.train", "model.export"]
    assert pipeline.engine is None


def test_values_that_airflow_has_yet_to_resolve_are_not_judged():
    with DAG("pipeline"):
        value = task(lambda: 1, task_id="value")()
        unfilled = JOB | {"spec": JOB["spec"] | {"export": {"input_width": "???"}}}
        variants = [
            {"job": value, "threshold": value},
            {"job": unfilled, "overrides": value},
            {"job": unfilled, "overrides": {"spec_values": value}},
            {"job": unfilled, "stage_overrides": value},
            {"job": unfilled, "stage_overrides": {"export": value}},
            {"job": unfilled, "stage_overrides": {"export": {"spec_values": {"export.input_width": value}}}},
            {"job": JOB | {"image": value, "gpu_count": "{{ params.n }}"}, "threshold": "test_mAP > {{ params.m }}"},
            {"job": JOB | {"spec": JOB["spec"] | {"dataset": {"val_data_sources": value}, "model": value}}},
            {"job": JOB | {"command": ["dino", value, "-e", "{config_path}"]}},
        ]
        for number, arguments in enumerate(variants):
            pipeline = TaoPipelineTaskGroup(f"model{number}", **arguments)
            assert "value" in pipeline.get_child_by_label("train").upstream_task_ids


def test_default_args_reach_every_stage():
    pipeline = group(default_args={"deferrable": False, "kubernetes_conn_id": "gpus"})
    assert [(stage.deferrable, stage.kubernetes_conn_id) for stage in pipeline] == [(False, "gpus")] * 4


@pytest.mark.parametrize(
    ("text", "is_met"),
    [("m >= 0.4", True), ("m>0.4", False), (" m <= 4e-1 ", True), ("m < .4", False), ("m > -1", True)],
)
def test_a_threshold_compares_as_written(text, is_met):
    assert read_threshold(text).is_met({"m": 0.4}) is is_met


def test_a_missing_metric_is_neither_a_pass_nor_a_miss():
    with pytest.raises(Refused, match="no finite test_mAP, only val_loss"):
        read_threshold("test_mAP >= 0.4").is_met({"val_loss": 1.0})
