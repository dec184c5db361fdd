import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tao_airflow.errors import InvalidInput
from tao_airflow.job.model import parse_job
from tao_airflow.training.tao.spec.check import check_spec
from tao_airflow.training.tao.spec.prepare import input_paths, prepare_spec, status_path, substitute

RESULTS = "/data/results/job-1"
VALUES = {"config_path": "/tao/spec.yaml", "job_id": "job-1", "results_dir": RESULTS}
DEPLOY = "registry.example/tao:7.1.0-deploy"


def job(spec, action="train", **fields):
    base = {
        "image": "registry.example/tao:custom",
        "command": f"dino {action} -e {{config_path}}",
        "volumes": [{"claim": "coco", "mount_path": "/data"}],
        "results_root": "/data/results",
    }
    return parse_job({**base, "spec": spec, **fields})


def test_only_the_three_placeholders_are_substituted_once():
    values = {**VALUES, "job_id": "{results_dir}", "other": "x"}
    text = "{config_path} ${results_dir} {job_id} {other} {{results_dir}} { job_id }"
    assert (
        substitute(text, values)
        == f"/tao/spec.yaml ${{results_dir}} {{results_dir}} {{other}} {{{RESULTS}}} {{ job_id }}"
    )


@settings(derandomize=True, deadline=None, database=None)
@given(st.text("{}$\\%()ab_ \n"), st.text("{}$\\1ab"))
def test_all_other_text_stays_as_it_is(text, value):
    assert substitute(f"{text} {{job_id}}{text}", {"job_id": value}) == f"{text} {value}{text}"


def test_a_training_spec_agrees_with_the_job_and_is_otherwise_untouched():
    spec = {
        "results_dir": "???",
        "train": {"num_gpus": 8, "lr": 2e-4, "tag": "2e-4", "out": ["${results_dir}/train", "{job_id}"]},
        "evaluate": {"num_gpus": 8},
    }
    training = job(spec, gpu_count=2, num_nodes=3)
    assert prepare_spec(training, VALUES) == {
        "results_dir": RESULTS,
        "train": {**spec["train"], "out": ["${results_dir}/train", "job-1"]}
        | {"num_gpus": 2, "gpu_ids": [0, 1], "num_nodes": 3},
        "evaluate": {"num_gpus": 8},
    }
    assert training.spec == spec


@pytest.mark.parametrize(
    ("action", "spec", "fields", "expected"),
    [
        ("export", {"export": {"gpu_id": 0}}, {"gpu_count": 2}, {"export": {"gpu_id": 0}}),
        ("evaluate", {"evaluate": {"num_gpus": 4}}, {}, {"evaluate": {"num_gpus": 1}}),
        ("evaluate", {}, {"gpu_count": 2}, {"evaluate": {"num_gpus": 2, "gpu_ids": [0, 1]}}),
        ("export", {"export": {"results_dir": "???"}}, {}, {"export": {"results_dir": f"{RESULTS}/export"}}),
    ],
)
def test_other_actions_get_no_key_that_they_lack(action, spec, fields, expected):
    assert prepare_spec(job(spec, action, **fields), VALUES) == {"results_dir": RESULTS, **expected}


def test_another_program_gets_only_keys_that_its_spec_has():
    other = {"command": "torchrun main.py {config_path}", "gpu_count": 4, "num_nodes": 2}
    assert prepare_spec(job({"train": {"lr": 1}}, **other), VALUES) == {"train": {"lr": 1}}
    assert prepare_spec(job({"results_dir": "x"}, **other), VALUES) == {"results_dir": RESULTS}
    assert prepare_spec(job({"n": 1}, gpu_spec_key="n", **other), VALUES) == {"n": 4}
    assert prepare_spec(job({"n": 8}, gpu_spec_key="n", **other), VALUES) == {"n": 8}


SHARED = {
    "results_dir": "???",
    "model": {"pretrained_backbone_path": "???"},
    "dataset": {"train_data_sources": [{"image_dir": "???"}], "test_data_sources": {"json_file": "???"}},
    "train": {"num_gpus": "???"},
    "evaluate": {"checkpoint": "/data/a.pth", "trt_engine": "???"},
    "export": {"onnx_file": "???"},
    "gen_trt_engine": {"onnx_file": "${export.onnx_file}", "tensorrt": {"calibration": {"cal_cache_file": "???"}}},
}


@pytest.mark.parametrize(
    ("action", "needed"),
    [
        ("train", ["model.pretrained_backbone_path", "dataset.train_data_sources[0].image_dir"]),
        ("evaluate", ["dataset.test_data_sources.json_file"]),
        ("export", ["export.onnx_file"]),
        ("gen_trt_engine", ["export.onnx_file"]),
    ],
)
def test_only_the_missing_values_that_the_action_needs_are_refused(action, needed):
    with pytest.raises(InvalidInput) as caught:
        check_spec(job(SHARED, action))
    assert str(caught.value).count("???") == len(needed)
    assert all(f"spec.{path} is still ???" in str(caught.value) for path in needed)
    arguments = " ".join(f"{path.replace('[0]', '.0')}=/data/x" for path in needed)
    check_spec(job(SHARED, command=f"dino {action} -e {{config_path}} {arguments}"))


@pytest.mark.parametrize(
    ("spec", "fields", "said"),
    [
        ({"a": [{"optim.lr": 1}]}, {}, "spec.a[0] has the dotted key optim.lr"),
        (None, {}, "command uses {config_path}, but the job has no spec"),
        (None, {"command": "run", "gpu_spec_key": "n"}, "gpu_spec_key points into a spec"),
        ({"n": 1}, {"gpu_spec_key": "n.gpus"}, "n.gpus cannot be set"),
        ({"encryption_key": "${oc.env:KEY}"}, {}, "spec.encryption_key reads the variable KEY"),
        ({"train": {"results_dir": "/results/train"}}, {}, "/results/train, which is on no writable volume"),
        ({}, {"command": "dino train -e {config_path} results_dir=/tmp/a"}, "/tmp/a/train, which is on no"),
        ({"a": None}, {"config_format": "toml"}, "spec.a is null"),
        ({"a": "x" * 300_000}, {}, "the limit is 256 KiB"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_spec_that_would_fail_in_the_pod_is_refused(spec, fields, said):
    with pytest.raises(InvalidInput) as caught:
        check_spec(job(spec, **fields))
    assert said in str(caught.value)


def test_a_spec_value_can_come_from_secrets_without_being_written_down():
    spec = {"encryption_key": "${oc.env:KEY}", "a": "${oc.env:OTHER,x}", "b": "${oc.env:TAO_JOB_ID}"}
    keyed = job(spec, secrets={"KEY": "variable:key"})
    check_spec(keyed)
    assert prepare_spec(keyed, VALUES)["encryption_key"] == "${oc.env:KEY}"


@pytest.mark.parametrize(
    ("one", "expected"),
    [
        (job({"train": {"results_dir": ""}}), f"{RESULTS}/train/status.json"),
        (job({"export": {"results_dir": "${results_dir}/onnx"}}, "export"), f"{RESULTS}/onnx/status.json"),
        (job({"train": {"results_dir": "${train.results_dir}"}}), f"{RESULTS}/train/status.json"),
        (job({}, "evaluate", image=DEPLOY), f"{RESULTS}/trt_evaluate/status.json"),
        (job(None, command="dino train -e /data/a.yaml results_dir=/data/b"), "/data/b/train/status.json"),
        (job(None, command="torchrun main.py"), None),
        (job(None, command="run", status_file="{job_id}.json"), f"{RESULTS}/job-1.json"),
    ],
)
def test_status_path(one, expected):
    assert status_path(one, VALUES) == expected


def test_input_paths_are_what_this_action_reads_from_volumes():
    spec = {
        "model": {"pretrained_backbone_path": "/opt/in-the-image.pth"},
        "dataset": {
            "root_dir": "/data/coco",
            "train_data_sources": [{"image_dir": "${dataset.root_dir}/train/", "json_file": "/data/fetched/a.json"}],
            "val_data_sources": [{"image_dir": "/data/val-*", "json_file": "${oc.env:WHERE,/data/a}"}],
            "test_data_sources": {"image_dir": ["/data/test"]},
        },
        "evaluate": {"checkpoint": "${results_dir}/train/latest.pth"},
        "export": {"checkpoint": "/data/results/earlier/latest.pth", "onnx_file": "/data/model.onnx"},
        "gen_trt_engine": {"onnx_file": "${export.onnx_file}", "trt_engine": "/data/model.engine"},
    }
    found = {
        action: [each.path for each in input_paths(job(spec, action, inputs={"/data/fetched": "s3://b/a/"}))]
        for action in ("train", "evaluate", "export", "gen_trt_engine")
    }
    assert found == {
        "train": ["/data/coco/train"],
        "evaluate": ["/data/test"],
        "export": ["/data/results/earlier/latest.pth"],
        "gen_trt_engine": ["/data/model.onnx"],
    }
    assert input_paths(job(spec, command="unzip a.zip && dino train -e {config_path}")) == []


def test_other_networks_inputs_are_known_too():
    spec = {"dataset": {"train_dataset_dir": ["/data/lmdb"], "character_list_file": "/data/chars"}}
    spec["train"] = {"resume_training_checkpoint_path": "/data/a.pth"}
    assert input_paths(job(spec, command="ocrnet train -e {config_path}")) == [
        ("/data/a.pth", "file", True),
        ("/data/lmdb", "any", False),
        ("/data/chars", "any", False),
    ]
    classifier = job({"dataset": {"root_dir": "/data/set"}}, command="classification_pyt train -e {config_path}")
    assert input_paths(classifier) == [("/data/set/classes.txt", "creatable", True)]


def test_pointpillars_gets_no_key_that_it_lacks_and_reports_in_its_results_folder():
    lidar = job({}, command="pointpillars train -e {config_path}", gpu_count=2)
    assert prepare_spec(lidar, VALUES) == {"results_dir": RESULTS, "train": {"num_gpus": 2, "gpu_ids": [0, 1]}}
    assert status_path(lidar, VALUES) == f"{RESULTS}/status.json"


@pytest.mark.parametrize(
    ("program", "network"),
    [
        ("python -m nvidia_tao_pytorch.cv.nvpanoptix3d.entrypoint.nvpanoptix3d", "nvpanoptix3d"),
        ("python /tao/cv/classification_pyt/entrypoint/classification.py", "classification_pyt"),
    ],
)
def test_a_network_that_is_run_as_a_module_is_recognised(program, network):
    module = job({}, command=f"{program} train -e {{config_path}}")
    assert (module.network_arch, module.action) == (network, "train")
    assert status_path(module, VALUES) == f"{RESULTS}/train/status.json"
