import json
import subprocess
from contextlib import nullcontext

import pytest

from tao_airflow.engine.helper_jobs.jobs import for_transfers, nccl_probe
from tao_airflow.engine.planning import Plan
from tao_airflow.engine.secret_values import access_key_digest, secret_values, values_for_reading
from tao_airflow.errors import InvalidInput, Refused
from tao_airflow.job.model import parse_job
from tao_airflow.settings import Settings
from tao_airflow.state.attempt_parts import Cleanup, SecretFacts
from tao_airflow.state.outcome import Outcome
from tao_airflow.state.record import Record
from tao_airflow.state.retry import needs_no_more_care
from tao_airflow.state.sites import ClusterRef
from tao_airflow.state.stored_job import read_stored_job, resolved_fields
from tao_airflow.store.store import Store
from tao_airflow.transfers.instructions import exclusions, source_of, staged_fields
from tao_airflow.transfers.ownership import Footprint, deletion_conflict, is_root

DATA = {"claim": "data", "mount_path": "/data"}
S3 = {"results_root": "s3://bucket/results"}


def job(**fields):
    place = {} if "results_dir" in fields else {"results_root": "/data/results"}
    return parse_job({"image": "example/trainer:1", "command": "true", "volumes": [DATA], **place, **fields})


def plan(namespace="tao", **fields):
    return Plan(job(**fields), ClusterRef(), namespace)


def pod(**fields):
    return plan(**fields).preview(Settings()).job["spec"]["template"]["spec"]


def main(**settings):
    return {"spec": {"containers": [{"name": "tao", **settings}]}}


@pytest.mark.parametrize(
    ("path", "address", "shape", "base", "name"),
    [
        ("/in/a", "s3://b/a.tar.gz", "archive", "s3:b/a.tar.gz", ""),
        ("/in/a.tgz", "s3://b/a.tar.gz", "file", "s3:b/a.tar.gz", ""),
        ("/in/a", "s3://b", "folder", "s3:b", ""),
        ("/in/a", "hf://org/net", "folder", "org/net/resolve/main", ""),
        ("/in/a", "hf://org/net@refs/pr/3/a/b.bin", "file", "org/net/resolve/refs%2Fpr%2F3", "a/b.bin"),
        ("/in/a", "hf://datasets/org/set@v1/a.tar", "archive", "datasets/org/set/resolve/v1", "a.tar"),
        ("/in/a", "ngc://nvidia/tao/dino:v1.0", "version", "v2/models/nvidia/tao/dino/versions/v1.0", ""),
        ("/in/a", "ngc://nvidia/dino:v1#a/b.pth", "file", "v2/models/nvidia/dino/versions/v1", "a/b.pth"),
    ],
)
def test_an_address_says_what_is_fetched_and_from_where(path, address, shape, base, name):
    source = source_of(path, address)
    assert (source.shape, source.base, source.name) == (shape, base, name)


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"inputs": {"/data/a": "ngc://nvidia/tao/dino"}}, "model:version"),
        ({"inputs": {"/in/a": "ngc://nvidia/dino:v1#../a"}}, "leads out"),
        ({"inputs": {"/data": "s3://b/file"}, **S3}, "place of the mount"),
        ({"pod_overlay": {"spec": {"initContainers": [{"name": "fetch", "image": "x"}]}}, **S3}, "another name"),
    ],
)
def test_what_cannot_be_fetched_is_refused_before_there_is_a_record(fields, said):
    with pytest.raises(InvalidInput, match=said):
        pod(**fields)


@pytest.mark.parametrize(
    ("pattern", "skipped"),
    [
        ("inputs/", {"inputs/a", "x/inputs/a"}),
        ("inputs", {"inputs/a", "x/inputs/a", "y/inputs"}),
        ("/inputs/", {"inputs/a"}),
        ("inputs/*", {"inputs/a"}),
        ("./inputs/**", {"inputs/a"}),
        ("**/inputs/a", {"inputs/a", "x/inputs/a"}),
        ("x/**/*.tmp", {"x/b c.tmp"}),
        ("*.tmp", {"x/b c.tmp"}),
    ],
)
def test_excludes_read_as_in_gitignore(tmp_path, pattern, skipped):
    files = {"inputs/a", "x/inputs/a", "y/inputs", "inputs.txt", "x/b c.tmp"}
    for name in (*files, ".tao/state"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    command = ["find", ".", "(", "-false", *exclusions([pattern]), ")", "-prune", "-o", "-type", "f", "-print"]
    found = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout.splitlines()
    assert {name.removeprefix("./") for name in found} == files - skipped


def test_data_on_a_volume_needs_no_transfer_container():
    assert "initContainers" not in pod()
    assert "initContainers" not in pod(inputs={"/data/coco": "s3://b/coco/"})


def test_the_fetch_container_has_the_jobs_user_and_storage_settings_but_no_gpu():
    key = {"name": "AWS_ACCESS_KEY_ID", "valueFrom": {"secretKeyRef": {"name": "mine", "key": "id"}}}
    overlay = main(securityContext={"runAsNonRoot": True}, env=[key, {"name": "LD_PRELOAD", "value": "/lib/x.so"}])
    overlay["spec"]["initContainers"] = [{"name": "fetch", "resources": {"limits": {"cpu": "2"}}}]
    variables = {"https_proxy": "http://proxy", "NVIDIA_VISIBLE_DEVICES": "all"}
    (fetch,) = pod(**S3, pod_overlay=overlay, env_vars=variables, memory="128Mi")["initContainers"]

    env = {entry["name"]: entry.get("value") for entry in fetch["env"]}
    assert (env["https_proxy"], env["NVIDIA_VISIBLE_DEVICES"]) == ("http://proxy", "void")
    assert key in fetch["env"]
    assert "LD_PRELOAD" not in env
    assert fetch["securityContext"] == {"runAsNonRoot": True, "runAsUser": 65534}
    assert fetch["resources"] == {"requests": {"memory": "512Mi"}, "limits": {"memory": "512Mi", "cpu": "2"}}


def test_the_nccl_probe_leaves_out_changes_to_the_fetch_container():
    overlay = {"spec": {"initContainers": [{"name": "fetch", "workingDir": "/"}, {"name": "own", "image": "x"}]}}
    probe = nccl_probe(job(**S3, num_nodes=2, pod_overlay=overlay), 60, "probe")
    assert probe.pod_overlay["spec"]["initContainers"] == [{"name": "own", "image": "x"}]


def test_ranks_that_share_no_folder_stay_until_the_others_have_found_them():
    assert {"name": "TAO_RUN_LINGER", "value": "35"} in pod(**S3, num_nodes=2)["containers"][0]["env"]


def test_an_absent_optional_input_leaves_the_job_and_its_spec():
    inputs = {"/in/a": "s3://b/a", "/in/b": "s3://b/b"}
    whole = job(inputs=inputs, optional_inputs=list(inputs), spec={"x": ["/in/a", "/in/b"], "y": {1: "/in/a"}})
    rest = read_stored_job(resolved_fields(whole) | staged_fields(whole, {"s3://b/a"}, {}))
    assert (rest.inputs, rest.spec) == ({"/in/b": "s3://b/b"}, {"x": [None, "/in/b"], "y": {1: None}})


def test_what_each_pod_fetches_is_pinned_to_a_commit_and_what_a_volume_keeps_is_not():
    inputs = {"/in/a": "hf://org/net", "/in/b": "hf://datasets/org/set@refs/pr/3/a@b/", "/data/c": "hf://org/net"}
    changes = staged_fields(job(inputs=inputs), set(), dict.fromkeys(inputs.values(), "abc"))
    assert list(changes["inputs"].values()) == ["hf://org/net@abc", "hf://datasets/org/set@abc/a@b/", "hf://org/net"]


AWS = {"AWS_ACCESS_KEY_ID": "aws", "AWS_SECRET_ACCESS_KEY": "aws-secret", "AWS_SESSION_TOKEN": "aws-token"}
LEGACY = {"ACCESS_KEY": "old", "SECRET_KEY": "old-secret"}
AS_LEGACY = {"AWS_ACCESS_KEY_ID": "old", "AWS_SECRET_ACCESS_KEY": "old-secret"}
LAKE = {"AIRFLOW_CONN_LAKE": json.dumps({"conn_type": "aws", "login": "old", "password": "old-secret"})}
KEYLESS = {"AIRFLOW_CONN_KEYLESS": json.dumps({"conn_type": "aws"})}


@pytest.fixture
def values(monkeypatch):
    def look_up(environment, store, job):
        for name in ("S3_ACCESS_KEY", "S3_REGION", "HF_TOKEN", "HF_ENDPOINT"):
            monkeypatch.delenv(name, raising=False)
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        return secret_values(job, Store(store), lend_keys=True)

    return look_up


@pytest.mark.parametrize(
    ("environment", "store", "fields", "expected"),
    [
        (AWS | LEGACY | {"HF_TOKEN": "hf"}, "/store", S3, AWS),
        (AWS | {"HF_TOKEN": "hf\r"}, "/store", {"inputs": {"/in/a": "hf://org/net"}}, {"HF_TOKEN": "hf"}),
        (AWS, "/store", {}, {}),
        ({"SECRET_KEY": "a web server's"}, "/store", S3, {}),
        (LEGACY | {"AWS_SESSION_TOKEN": "stale"}, "/store", S3, AS_LEGACY),
        (
            {
                "S3_ACCESS_KEY": "old",
                "S3_SECRET_KEY": "old-secret",
                "S3_ENDPOINT_URL": "http://s3",
                "CLOUD_REGION": "r",
            },
            "/store",
            S3,
            AS_LEGACY | {"AWS_ENDPOINT_URL": "http://s3", "AWS_DEFAULT_REGION": "r"},
        ),
        (AWS | LAKE, "/store", S3 | {"s3_conn_id": "lake"}, AS_LEGACY),
        (AWS | LEGACY, "s3://store/tao", S3, AS_LEGACY),
        (AWS | LAKE, "s3://lake@store/tao", S3, AWS),
        (
            AWS | LEGACY,
            "/store",
            S3 | {"secrets": {"AWS_ACCESS_KEY_ID": "env:ACCESS_KEY", "AWS_SECRET_ACCESS_KEY": "env:SECRET_KEY"}},
            AS_LEGACY,
        ),
    ],
)
def test_a_job_gets_one_set_of_the_credentials_that_it_needs(values, environment, store, fields, expected):
    assert values(environment, store, job(**fields)) == expected


@pytest.mark.parametrize(
    ("environment", "store"),
    [(AWS, "s3://store/tao"), (AWS | KEYLESS, "s3://keyless@store/tao"), (LEGACY | LAKE, "s3://lake@store/tao")],
)
def test_pods_never_get_the_stores_key_unasked(values, environment, store):
    with pytest.raises(InvalidInput, match="store's own key"):
        values(environment, store, job(**S3))


def test_a_transfer_helper_gets_none_of_the_jobs_other_credentials(values):
    owner = job(**S3, s3_conn_id="lake", secrets={"WANDB_API_KEY": "env:ACCESS_KEY"})
    assert values(LAKE | LEGACY, "/store", for_transfers(owner, "example/rclone:1", ["true"])) == AS_LEGACY


def attempt(*, finished=True, **fields):
    run = plan(**fields).first_attempt(json.dumps(fields))
    run.outcome, run.cleanup = Outcome("COMPLETE", "Complete", "") if finished else None, Cleanup(is_done=finished)
    return run


def record_of(results_dir, state="COMPLETE"):
    texts = dict.fromkeys(("platform", "image", "network_arch", "action", "storage_tier", "submitted_at"), "")
    fields = {"backend_ref": None, "transitions": [], "terminal_state": state, "redacted": True}
    return Record(schema_version=1, id="other", results_dir=results_dir, **texts, **fields)


ELSEWHERE = [{"claim": "data", "mount_path": "/mnt", "sub_path": "runs"}]


@pytest.mark.parametrize(
    ("ours", "other", "objects"),
    [
        ("/data/runs/a", {"results_dir": "/data/runs/a"}, True),
        ("/data/runs/a", {"results_root": "/data/runs/a"}, True),
        ("/data/runs/a", {"results_dir": "/mnt/a/b", "volumes": ELSEWHERE}, True),
        ("/data/runs/a", {"results_dir": "/data/runs/a2", "finished": False}, False),
        ("/data/runs/a", {"results_dir": "/data/runs/a", "namespace": "other"}, False),
        ("/data/runs/a", {"results_dir": "/data/runs"}, False),
        ("/data/runs/a", {"results_dir": "/data/runs", "finished": False}, True),
        ("/data/runs/a", {"spec": {"checkpoint": "/data/runs/a/model.pth"}}, False),
        ("/data/runs/a", {"spec": {"checkpoint": "/data/runs/a/model.pth"}, "finished": False}, True),
        ("/data/runs/a", {"command": "cat /mnt/a/x", "volumes": ELSEWHERE, "finished": False, **S3}, True),
        ("/data/runs/a", {"command": "cat /data/runs/a2/x", "finished": False}, False),
        ("s3://b/a", {"results_dir": "s3://b/a/b"}, True),
        ("s3://b/a", {"inputs": {"/in/m": "s3://b/a/model.pth"}, "finished": False}, True),
        ("s3://b/a", {"inputs": {"/in/m": "s3://b/a2/"}, "finished": False}, False),
    ],
)
def test_results_that_another_job_shares_or_uses_are_not_deleted(ours, other, objects):
    own, theirs = Footprint(attempt(results_dir=ours)), Footprint(attempt(**other))
    assert bool(deletion_conflict(own, theirs) or (not theirs.attempt.outcome and theirs.uses(own))) == objects


def test_another_tools_results_count_and_deleted_ones_do_not():
    outer, inner = attempt(results_dir="/data/a"), attempt(results_root="/data/a")
    assert deletion_conflict(Footprint(outer), record_of("/data/a/theirs/"))
    inner.results_deleted = True
    assert not deletion_conflict(Footprint(outer), Footprint(inner))


def test_a_volumes_root_and_a_folder_with_a_mount_are_nobodys_own():
    nested = [DATA, {"claim": "other", "mount_path": "/data/a/b"}]
    assert is_root(attempt(results_dir="/data"))
    assert is_root(attempt(results_dir="/data/a", volumes=nested))
    assert not is_root(attempt(results_root="/data"))


def test_a_job_that_is_due_for_another_attempt_has_not_finished():
    run = attempt(infra_retries=1)
    run.outcome = Outcome("ERROR", "Evicted", "", err_class="ERR_INFRA", retriable=True)
    assert not needs_no_more_care(run)
    run.retries_blocked = True
    assert needs_no_more_care(run)


@pytest.mark.parametrize(("given", "lent"), [(None, False), ("the-workers", False), ("a-laptops", True)])
def test_a_log_reader_gets_the_readers_keys_only_if_they_are_the_jobs(tmp_path, monkeypatch, given, lent):
    keys = {"AWS_ACCESS_KEY_ID": "a-laptops", "AWS_SECRET_ACCESS_KEY": "secret"}
    for name, value in (keys | {"AWS_REGION": "eu"}).items():
        monkeypatch.setenv(name, value)
    job = parse_job({"image": "a", "command": "train", "results_root": "s3://bucket/runs"})
    owner, values = Plan(job, ClusterRef(), "tao").first_attempt("key"), {}
    owner.set_secret(
        SecretFacts(
            "secret", list(keys) if given else [], 1, True, access_key_digest({"AWS_ACCESS_KEY_ID": given or ""})
        )
    )
    with pytest.raises(Refused) if given and not lent else nullcontext():
        values = values_for_reading(job, owner, Store(str(tmp_path)))
    assert (keys.items() <= values.items(), "AWS_SECRET_ACCESS_KEY" in values) == (lent, lent)
