import base64
import hashlib
import json
import os
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tao_airflow.errors import InvalidInput
from tao_airflow.job.bundle import bundle_to_fields, is_bundle
from tao_airflow.job.model import parse_draft, parse_job

CONFIG = {
    "network_arch": "dino",
    "action": "train",
    "image": "registry.example/tao:7.1.0-pyt",
    "mode": "config",
    "command": "dino train -e {config_path}",
    "config_format": "yaml",
    "spec": {"train": {"num_epochs": 3}},
    "declared_inputs": [],
    "declared_outputs": [{"spec_key": "results_dir", "type": "folder"}],
    "compute_shape": {"gpus": 2, "nodes": 1},
    "results_root": "s3://bucket/results",
}
ARGS = {**CONFIG, "mode": "args", "command": "show", "args": [], "spec": None, "config_format": None}
TORCHRUN = {"distributed": {"launcher": "torchrun", "processes_per_node": 2}}


def job(base, **changes):
    return parse_job(bundle_to_fields({**base, **changes}, read_file={}.get))


def declared(spec_key, kind, uri, **more):
    return {"spec_key": spec_key, "type": kind, "uri": uri, **more}


def test_a_bundle_is_told_from_a_job_with_a_stray_key():
    assert is_bundle(CONFIG)
    assert not is_bundle({"image": "a", "command": "b", "mode": "fast"})


def test_inputs_are_staged_and_written_into_the_spec():
    staged = job(
        CONFIG,
        declared_inputs=[
            declared("dataset.sources[0].image_dir", "file", "s3://b/images.tar.gz"),
            declared("dataset.sources[0].json_file", "file", "/data/train.json"),
            declared("dataset.sources[1].image_dir", "folder", "s3://b/images.tar.gz"),
            declared("model.backbone", "folder", "hf://org/vit", optional=True),
        ],
    )
    images, backbone = "/inputs/dataset.sources.0.image_dir/images", "/inputs/model.backbone/vit"
    assert staged.inputs == {images: "s3://b/images.tar.gz", backbone: "hf://org/vit/"}
    assert staged.optional_inputs == [backbone]
    assert staged.spec == {
        "train": {"num_epochs": 3},
        "dataset": {"sources": [{"image_dir": images, "json_file": "/data/train.json"}, {"image_dir": images}]},
        "model": {"backbone": backbone},
        "results_dir": "{results_dir}",
    }
    assert CONFIG["spec"] == {"train": {"num_epochs": 3}}


def test_each_output_gets_a_folder_of_its_own_unless_the_spec_places_it():
    outputs = {"export.onnx_file": "file", "export.cache": "folder", "export.log": "file"}
    placed = job(
        CONFIG,
        spec={"export": {"onnx_file": "???", "log": "${results_dir}/logs/a.txt"}},
        declared_outputs=[{"spec_key": key, "type": kind} for key, kind in outputs.items()],
    )
    assert placed.output_folders == ["export.onnx_file", "export.cache", "logs"]
    assert placed.spec["export"] == {
        "onnx_file": "{results_dir}/export.onnx_file/model.onnx",
        "cache": "{results_dir}/export.cache",
        "log": "{results_dir}/logs/a.txt",
    }


def test_the_execution_block_and_the_carried_keys_become_fields():
    helper = b"print(1)\n"
    execution = {
        "environment": {"A": "{job_id}", "TAO_JOB_ID": "{job_id}", "TAO_RESULTS_ROOT": "{results_dir}"},
        "pre_commands": ["before"],
        "post_commands": ["after"],
        "post_scope": "all",
        "supporting_files": [{"source": "a.py", "destination": "b/a.py", "sha256": hashlib.sha256(helper).hexdigest()}],
        "completion": {"child_exit_code_path": "code", "structured_status_path": "s.json", "success_states": ["OK"]},
    }
    bundle = {**CONFIG, "execution": execution, "env_vars": {"B": "2"}, "namespace": "team", "workdir": "/work"}
    full = parse_job(bundle_to_fields(bundle, read_file={"a.py": b"print(1)\r\n"}.get))
    assert (full.env_vars, full.namespace, full.gpu_count) == ({"A": "{job_id}", "B": "2"}, "team", 2)
    assert (full.pre_commands, full.post_commands, full.post_scope) == (["before"], ["after"], "all")
    assert (full.exit_code_file, full.status_file, full.success_states) == ("code", "s.json", ["OK"])
    assert full.supporting_files == {"b/a.py": base64.b64encode(helper).decode()}
    assert full.pod_overlay == {"spec": {"containers": [{"name": "tao", "workingDir": "/work"}]}}
    with pytest.raises(InvalidInput, match=r"a\.py has the SHA-256"):
        bundle_to_fields(bundle, read_file={"a.py": b"changed"}.get)


@pytest.fixture(scope="module")
def arguments_of(tmp_path_factory):
    """Runs a command in bash, where `show` and `torchrun` print their arguments."""
    folder = tmp_path_factory.mktemp("bin")
    for name in ("show", "torchrun"):
        (folder / name).write_text(f"#!{sys.executable} -S\nimport json, sys\nprint(json.dumps(sys.argv[1:]))\n")
        (folder / name).chmod(0o755)
    ranks = {"NNODES": "3", "NPROC_PER_NODE": "4", "NODE_RANK": "1", "MASTER_ADDR": "first", "MASTER_PORT": "29500"}
    environment = {**ranks, "PATH": f"{folder}:{os.environ['PATH']}"}
    return lambda command: json.loads(subprocess.check_output(["bash", "-c", command], env=environment))


@settings(derandomize=True, max_examples=20, deadline=None, database=None)
@given(st.lists(st.text("a $`'\"\\;*\n(){}"), max_size=4))
def test_args_reach_the_program_unchanged(arguments_of, args):
    assert arguments_of(job(ARGS, args=args).command) == args


def test_an_argument_that_is_an_inputs_address_becomes_its_path(arguments_of):
    staged = job(ARGS, args=["--in=s3://b/set", "s3://b/x"], declared_inputs=[declared("in", "folder", "s3://b/set")])
    assert arguments_of(staged.command) == ["--in=/inputs/in/set", "s3://b/x"]


@pytest.mark.parametrize(
    ("command", "target"),
    [
        ("evaluate --fast", ["--no-python", "evaluate", "--fast", "a b"]),
        ("main.py", ["main.py", "a b"]),
        ("cd /w && run $RANK", ["--no-python", "bash", "-c", "cd /w && run $RANK 'a b'"]),
    ],
)
def test_torchrun_takes_its_topology_from_the_pod(arguments_of, command, target):
    launched = job(ARGS, command=command, args=["a b"], execution=TORCHRUN)
    topology = ["--nnodes", "3", "--nproc-per-node", "4", "--node-rank", "1"]
    assert arguments_of(launched.command) == [*topology, "--master-addr", "first", "--master-port", "29500", *target]


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"declared_inputs": [declared("a", "file", "lustre:///a")]}, "lustre:// is not supported"),
        ({"declared_inputs": [declared("a", "folder", "/data/a.tgz")]}, "not unpacked"),
        ({"declared_inputs": [declared("train[0]", "file", "/a")]}, "spec.train is a mapping"),
        ({"declared_inputs": [declared("a[2]", "file", "/a")]}, "spec.a is a list of 0"),
        ({"declared_inputs": [declared("results_dir", "folder", "/a")]}, "results_dir is declared twice"),
        ({"declared_outputs": []}, "declared_outputs is empty"),
        ({"compute_shap": {}}, "Did you mean compute_shape?"),
        ({"execution": {"pre_command": []}}, "execution.pre_command is not a known key. Did you mean pre_commands?"),
        ({"execution": {"environment": {"TAO_JOB_ID": "mine"}}}, "TAO_JOB_ID is set for every job"),
        ({"execution": {"distributed": {"launcher": "direct", "processes_per_node": 5}}}, "cannot be honoured"),
        ({"execution": TORCHRUN, "command": "torchrun a.py {config_path}"}, "starts torchrun, and so does"),
        ({"execution": {"supporting_files": [{"source": "../a", "destination": "a"}]}}, "source must be a relative"),
        ({"command": "dino train"}, "Add {config_path}"),
        ({"args": ["a"]}, "args has no use in mode config"),
        ({"mode": "args"}, "args is missing"),
        ({"gpu_count": 4}, "gpu_count repeats"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(changes, said):
    with pytest.raises(InvalidInput) as caught:
        parse_draft(bundle_to_fields({**CONFIG, **changes}, read_file={}.get, draft=True))
    assert said in str(caught.value)


def test_a_templated_bundle_is_checked_as_far_as_it_is_known():
    templated = {**CONFIG, "compute_shape": {"gpus": "{{ params.gpus }}", "nodes": 1}}
    parse_draft(bundle_to_fields(templated, read_file={}.get, draft=True))
    with pytest.raises(InvalidInput, match="memory is ambiguous"):
        parse_draft(bundle_to_fields({**templated, "memory": 16}, read_file={}.get, draft=True))
