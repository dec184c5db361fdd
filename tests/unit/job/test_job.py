import base64
import json
import re
import subprocess
import sys
from datetime import timedelta
from pathlib import PurePosixPath

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tao_airflow.errors import InvalidInput
from tao_airflow.job.checkpoint_patterns import as_regex, is_pattern
from tao_airflow.job.clouds import S3
from tao_airflow.job.model import TaoJob, parse_draft, parse_job
from tao_airflow.job.parts import SecretRef, Volume, parse_secret_ref

CANARY = "canary-7f3a9c"
BASE = {
    "image": "registry.example/tao/toolkit:7.1.0-pyt",
    "command": "dino train -e {config_path}",
    "volumes": [{"claim": "coco", "mount_path": "/data"}],
    "results_root": "/data/results",
}


class Later:
    def resolve(self, context):
        return context


def job(**fields):
    return parse_job({**BASE, **fields})


def refusal(**fields):
    with pytest.raises(InvalidInput) as caught:
        job(**fields)
    assert caught.value.__context__ is None
    return str(caught.value)


def overlay_mounting(source, **mount):
    container = {"name": "tao", "volumeMounts": [{"name": "out", "mountPath": "/out", **mount}]}
    return {"spec": {"containers": [container], "volumes": [{"name": "out", **source}]}}


def test_defaults():
    plain = job()
    assert (plain.gpu_count, plain.num_nodes, plain.shm_size, plain.master_port) == (1, 1, "16Gi", 29500)
    assert (plain.ttl_seconds_after_finished, plain.start_timeout, plain.grace_period) == (3600, 600, 120)
    assert (plain.queue_timeout, plain.run_timeout, plain.stall_timeout, plain.namespace) == (None,) * 4
    assert (plain.storage_tier, plain.needs_nccl_probe, plain.infra_retries) == ("A", False, 3)
    assert plain.to_dict() == BASE


def test_derived_defaults_follow_the_job_unless_stated():
    assert job(num_nodes=2).needs_nccl_probe
    assert not job(num_nodes=2, gpu_count=0).needs_nccl_probe
    assert not job(num_nodes=2, nccl_probe="false").needs_nccl_probe


@pytest.mark.parametrize("fields", [{"action": "evaluate"}, {"command": "python run.py"}, {"checkpoint": "latest"}])
def test_every_job_has_the_same_retries_by_default(fields):
    assert job(**fields).infra_retries == 3


@pytest.mark.parametrize(
    ("command", "names"),
    [
        ("classification_pyt gen_trt_engine -e {config_path}", ("classification_pyt", "gen_trt_engine")),
        ("cd /x && FOO=1 /usr/bin/dino evaluate \\\n -e '{config_path}'", ("dino", "evaluate")),
        (["bash", "-c", "pip install -e . && dino export -e /specs/a.yaml"], ("dino", "export")),
        ("annotations convert -e {config_path}", ("annotations", "convert")),
        ("yolo train data=coco.yaml", ("yolo", "train")),
        ("torchrun --nnodes 2 main.py", ("torchrun", "train")),
        (["python", "-m", "torch.distributed.run", "main.py"], ("torchrun", "train")),
        ("set -e\n# first\necho hello", ("echo", "run")),
        ("./fit.sh", ("fit", "run")),
        ("$PROGRAM", ("job", "run")),
    ],
)
def test_network_and_action_come_from_the_command(command, names):
    parsed = job(command=command)
    assert (parsed.network_arch, parsed.action, parsed.command) == (*names, command)


@pytest.mark.parametrize(
    ("key", "typed", "expected"),
    [
        ("gpu_count", " 8 ", 8),
        ("gpu_count", 8.0, 8),
        ("nccl_probe", "True", True),
        ("cpu", 16, "16"),
        ("cpu", "0.5", "0.5"),
        ("cpu", "500m", "500m"),
        ("memory", "16 Gi", "16Gi"),
        ("memory", 2**34, "17179869184"),
        ("memory", "None", None),
        ("namespace", "", None),
        ("run_timeout", timedelta(days=3), 259200),
        ("stall_timeout", "1.5", 1.5),
        ("min_cuda_version", 13.0, "13.0"),
        ("min_driver_version", 580, "580"),
        ("results_root", PurePosixPath("/data/a/../b/"), "/data/b"),
        ("results_root", "s3://bucket/runs/", "s3://bucket/runs"),
        ("env_vars", {"A": 1, "B": 0.5, "C": " x "}, {"A": "1", "B": "0.5", "C": " x "}),
        ("env_vars", "{'A': 'b'}", {"A": "b"}),
        ("env_vars", None, {}),
        ("command", ("sleep", 5), ["sleep", "5"]),
        ("command", "[ -d /data ] && echo {{ x }}\n", "[ -d /data ] && echo {{ x }}\n"),
        ("tolerations", [{"key": "a", "tolerationSeconds": "5"}], [{"key": "a", "tolerationSeconds": 5}]),
    ],
)
def test_values_are_read_as_people_write_them(key, typed, expected):
    value = getattr(job(**{key: typed}), key)
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"image": None}, "image is missing"),
        ({"image": "https://registry.example/a"}, "image must be an image reference"),
        ({"command": []}, "command must be"),
        ({"command": ["run", True]}, "item [1] that is a boolean"),
        ({"gpu_count": True}, "gpu_count must be a whole number"),
        ({"gpu_count": "{{ params.gpus }}"}, "gpu_count must be a whole number"),
        ({"gpu_count": Later()}, "gpu_count must be a whole number"),
        ({"infra_retries": 11}, "from 0 to 10"),
        ({"run_timeout": 0}, "above 0"),
        ({"memory": 16}, "memory is ambiguous"),
        ({"shm_size": "16m"}, "Write 16Mi"),
        ({"memory": "16GB"}, "Did you mean 16Gi?"),
        ({"max_memory": "8Gi"}, "max_memory needs memory"),
        ({"memory": "8Gi", "max_memory": "8G"}, "is below memory"),
        ({"min_container_toolkit_version": 1.10}, "Quote it"),
        ({"gpu_cuont": 2}, "Did you mean gpu_count?"),
        ({"queue": {"kueu": "a"}}, "queue.kueu is not a known key. Did you mean kueue?"),
        ({"queue": {"kueue": "a", "volcano": "b"}}, "exactly one"),
        ({"volumes": [{"nfs": {"sever": "a", "path": "/"}, "mount_path": "/data"}]}, "Did you mean server?"),
        ({"volumes": [{"claim": "a", "mount_path": "/tao/x"}]}, "overlaps /tao"),
        ({"volumes": [{"claim": "a", "mount_path": "/dev"}]}, "overlaps /dev/shm"),
        ({"volumes": [{"claim": name, "mount_path": "/data"} for name in "ab"]}, "mounts /data twice"),
        ({"volumes": [{"claim": "a", "mount_path": "/data", "read_only": "yes"}]}, "read-only"),
        ({"tolerations": [{"key": "a", "toleration_seconds": 1}]}, "Did you mean tolerationSeconds?"),
        ({"results_root": None}, "results_root is missing"),
        ({"results_dir": "/data/run"}, "both set"),
        ({"results_root": "/data/../results"}, "/results is on no mounted volume"),
        ({"results_root": "/database"}, "on no mounted volume"),
        ({"results_root": "/data/{job_id}"}, "takes no placeholder"),
        ({"results_root": None, "results_dir": "s3://bucket"}, "whole bucket"),
        ({"results_root": "/out", "pod_overlay": overlay_mounting({"emptyDir": {}})}, "lost with the pod"),
        ({"results_root": "/out", "pod_overlay": overlay_mounting({"nfs": {}}, readOnly=True)}, "read-only"),
        ({"inputs": {"/in": "ftp://bucket/a"}}, "ftp:// is not supported"),
        ({"inputs": {"/in": "s3://b/a/", "/in-2": "s3://b/c", "/in/x": "s3://b/x"}}, "/in and /in/x overlap"),
        ({"inputs": {"/in/a": "s3://b/a", "/in//a": "s3://b/c"}}, "names /in/a twice"),
        ({"inputs": {"/in/": "s3://b/a.json"}}, "one file to the folder"),
        ({"inputs": {"/data/results/a": "s3://b/a"}}, "overlaps the results"),
        ({"inputs": {"/in/../etc/passwd": "s3://b/a"}}, "needs for itself"),
        ({"inputs": {"/tao/a": "s3://b/a"}}, "needs for itself"),
        ({"optional_inputs": ["/in"]}, "no key of inputs"),
        ({"output_folders": ["../up"]}, "relative path"),
        ({"supporting_files": {"a.py": "not base64!"}}, "base64"),
        ({"supporting_files": {"a": base64.b64encode(bytes(600_000)).decode()}}, "more than 512 KiB"),
        ({"env_vars": {"A": True}}, "env_vars.A is a boolean"),
        ({"env_vars": {"JOB_ID": "1"}}, "Read TAO_JOB_ID instead"),
        ({"secrets": {"TAO_RUN_X": "env:X"}}, "is set for every job"),
        ({"env_vars": {"MASTER_PORT": 1}, "num_nodes": 2}, "set for each rank"),
        ({"env_vars": {"A": "1"}, "secrets": {"A": "env:A"}}, "both env_vars and secrets"),
        ({"spec": {"a": ["x\0"]}}, "spec.a[0] holds a NUL byte"),
        ({"env_vars": {"A": "\ud800"}}, "env_vars.A holds a NUL byte or half a surrogate pair"),
        ({"spec": {"a": {1, 2}}}, "spec.a is a set"),
        ({"pod_overlay": {"runtimeClassName": "nvidia"}}, "Pod fields go under spec"),
        ({"pod_overlay": {"spec": {"runtime_class_name": "a"}}}, "Did you mean runtimeClassName?"),
        ({"pod_overlay": {"spec": {"restartPolicy": "OnFailure"}}}, "restartPolicy cannot be changed"),
        ({"pod_overlay": {"spec": {"containers": [{"name": "tao", "args": []}]}}}, "args of container tao"),
        ({"pod_overlay": {"spec": {"containers": [{"image": "x"}]}}}, "each entry has a name"),
    ],
)
def test_a_fault_is_named_with_its_fix(fields, said):
    assert said in refusal(**fields)


def test_all_faults_come_in_one_message_that_repeats_no_value():
    message = refusal(
        secrets={"A": CANARY},
        inputs={"/in": f"s3://key:{CANARY}@bucket/a"},
        gpu_count=CANARY,
        image=f"user:{CANARY}@registry.example/a",
        extra=CANARY,
        results_root="/elsewhere",
    )
    assert "has 6 faults" in message
    assert CANARY not in message


def test_a_structure_that_holds_itself_is_refused():
    spec = {}
    spec["again"] = spec
    assert "nested more than 50 levels" in refusal(spec=spec)


def test_storage_tier_and_volume_follow_the_paths():
    assert job(inputs={"/data/coco": "s3://b/coco/"}).storage_tier == "B"
    assert job(inputs={"/data/coco": "s3://b/coco/", "/in/a": "s3://b/a"}).storage_tier == "C"
    assert (job(results_root="s3://b").storage_tier, job(results_root="s3://b").clouds) == ("C", {S3})
    assert not job(inputs={"/in/model": "hf://org/model/"}).clouds
    assert job(results_root="/out", pod_overlay=overlay_mounting({"hostPath": {"path": "/mnt"}})).storage_tier == "A"
    nested = job(volumes=[*BASE["volumes"], Volume(claim="inner", mount_path="/data/in")])
    assert [nested.volume_of(path).claim for path in ("/data/in/x", "/data/in/../x")] == ["inner", "coco"]
    assert nested.volume_of("/datasets") is None


@pytest.mark.parametrize(
    ("text", "reference"),
    [
        ("variable:hf.token", SecretRef("variable", "hf.token")),
        ("env:WANDB_API_KEY", SecretRef("env", "WANDB_API_KEY")),
        ("connection:ngc.prod.password", SecretRef("connection", "ngc.prod", "password")),
        ("connection:my.host.extra.api.host", SecretRef("connection", "my.host", "extra.api.host")),
    ],
)
def test_secret_references(text, reference):
    assert parse_secret_ref(text) == reference


@pytest.mark.parametrize("text", [CANARY, f"connection:{CANARY}", f"vault:{CANARY}", "variable:"])
def test_a_bad_secret_reference_is_not_repeated(text):
    with pytest.raises(InvalidInput, match="must be a reference") as caught:
        parse_secret_ref(text)
    assert CANARY not in str(caught.value)


@pytest.mark.parametrize("spec", [{"lr": 2e-4}, {"classes": {0: "car"}, "clip": float("inf")}])
def test_a_job_survives_json(spec):
    original = job(spec=spec, queue={"kueue": "a"}, run_timeout=timedelta(hours=1), tolerations=[{"key": "a"}])
    assert parse_job(json.loads(json.dumps(original.to_dict(), allow_nan=False))) == original


def test_a_draft_keeps_unresolved_values_at_any_depth():
    later = Later()
    fields = {
        "image": later,
        "command": ["train", "{{ ds }}", later],
        "gpu_count": "{{ params.gpus }}",
        "env_vars": "{{ params.env }}",
        "volumes": [{"claim": "{{ params.claim }}", "mount_path": later}],
        "results_root": "/data/results",
        "spec": {"train": {"checkpoint": later}},
        "pod_overlay": {"spec": {"containers": later}},
    }
    assert TaoJob(**fields).to_dict() == fields


def test_a_draft_leaves_room_for_site_defaults():
    fields = {"command": "true", "results_root": "/data/results", "max_memory": "8Gi"}
    assert TaoJob(**fields).to_dict() == fields


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"gpu_count": "{{ n }}", "memory": 16}, "memory is ambiguous"),
        ({"gpu_cuont": "{{ n }}"}, "Did you mean gpu_count?"),
        ({"volumes": [{"claim": "{{ c }}"}]}, r"volumes\[0\].mount_path is missing"),
        ({"env_vars": {"JOB_ID": Later()}}, "env_vars.JOB_ID"),
        ({**BASE, "gpu_count": Later(), "results_root": "/results"}, "on no mounted volume"),
        ({"pod_overlay": {"spec": {"subdomain": "{{ s }}"}}}, "subdomain cannot be changed"),
    ],
)
def test_a_draft_is_refused_for_what_is_already_known(fields, said):
    with pytest.raises(InvalidInput, match=said):
        TaoJob(**fields)
    with pytest.raises(InvalidInput, match=said):
        parse_draft(fields)


KEYS = st.sampled_from(["spec", "containers", "volumes", "name", "tao", "claim", "mount_path", "/in", "A", "kueue", 1])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | KEYS
ANYTHING = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3))


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(st.sampled_from(list(TaoJob.model_fields)), ANYTHING)
def test_any_value_gives_a_message_or_a_job_that_survives_json(key, value):
    try:
        parsed = job(**{key: value})
    except InvalidInput:
        return
    assert repr(parse_job(json.loads(json.dumps(parsed.to_dict())))) == repr(parsed)


def test_importing_the_job_loads_neither_airflow_nor_a_client():
    code = "import sys, tao_airflow.job.model; print(sorted({'airflow', 'kubernetes', 'aiohttp'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"


def test_an_unresolved_value_does_not_excuse_a_missing_key_beside_it():
    with pytest.raises(InvalidInput, match=r"volumes\[0\]\.mount_path is missing"):
        TaoJob(volumes=[{"claim": "{{ params.claim }}"}])


@pytest.mark.parametrize("folder", ["model/", "./model", "best/", "latest/", "1000/"])
def test_a_folder_as_the_checkpoint_stays_that_folder_when_the_job_is_read_again(folder):
    fields = {"image": "a:1", "command": "train", "results_root": "s3://bucket/r"}
    pattern = parse_job(fields | {"checkpoint": folder}).checkpoint
    assert parse_job(fields | {"checkpoint": pattern}).checkpoint == pattern
    assert is_pattern(pattern)
    assert re.fullmatch(as_regex(pattern), folder.strip("./"))
