import hashlib
import io
import json
import os
import subprocess
import tarfile
import zipfile

import pytest

from tao_airflow.engine import launching
from tao_airflow.pod.templates import script
from tao_airflow.state.stored_job import job_of
from tao_airflow_sandbox import binaries, images
from tests.support.bucket import Bucket
from tests.support.hubs import COMMIT, Hubs
from tests.support.tao import HELD
from tests.support.tiers import extended
from tests.support.waiting import eventually

ODD = """it's "a" *.$HOME $(id) é😀 #?%20+.txt"""
COCO = json.dumps({"annotations": [{"category_id": n % 2, "bbox": [n, 50 * (n % 2), 9, 9]} for n in range(20)]})
SHOW = 'show() { (cd "$1" && find . -type f | sort | while read -r f; do echo "$f=$(cat "$f")"; done); }; '


def archive(members, mode="w:gz"):
    """A member that is a tuple is a link: its type and target."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode=mode) as tar:
        for name, content in members.items():
            entry = tarfile.TarInfo(name)
            entry.mode = 0o400
            if isinstance(content, tuple):
                (entry.type, entry.linkname), content = content, b""
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))
    return packed.getvalue()


def zipped(members):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as file:
        for name, content in members.items():
            file.writestr(name, content)
    return packed.getvalue()


def run(tao, command="true", **fields):
    job_id = tao.launch(command, **fields)
    return tao.status(tao.watch(job_id).result().id)


def stage(tao, **fields):
    async def step(ctx, job_id, log):
        await launching.ensure_secret(ctx, job_id)
        return await launching.run_prerequisites(ctx, job_id, log)

    return tao.start(step, tao.open(s3_conn_id="lake", **fields))


def test_a_restricted_pod_gets_its_inputs_and_uploads_its_results_and_no_key_shows(tao, bucket, minio):
    tao.space.sandbox.kubectl("label", "namespace", tao.space.name, "pod-security.kubernetes.io/enforce=restricted")
    pod = {"runAsNonRoot": True, "runAsUser": 1000, "seccompProfile": {"type": "RuntimeDefault"}}
    container = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}, "readOnlyRootFilesystem": True}
    bucket.put(f"set */sub/{ODD}", "in a folder")
    bucket.put("set *2/other", "a sibling")
    inputs = {
        f"/inputs/one/{ODD}": bucket.put(ODD, "a file"),
        "/inputs/folder": f"{bucket.url}/set */",
        "/inputs/images": bucket.put("images.tar.gz", archive({"images/a": b"stem dropped"})),
        "/inputs/labels": bucket.put("labels.tar", archive({"./cat/a": b"class kept"}, "w")),
        "/inputs/packed.tgz": bucket.put("packed.tgz", "as it is"),
    }
    command = (
        f'{SHOW}show /inputs; echo "$AWS_SECRET_ACCESS_KEY"; cd {{results_dir}}; mkdir -p inputs a/inputs .tao; '
        "touch inputs/x a/inputs/x a/x.tmp .tao/x inputs.txt 'line\nbreak'; cp /inputs/one/* a/; "
        f"ln -s /inputs linked; ln -s nowhere dangling; {HELD}"
    )
    overlay = {"spec": {"securityContext": pod, "containers": [{"name": "tao", "securityContext": container}]}}
    fields = {"inputs": inputs, "upload_excludes": ["inputs/", "*.tmp", "*.log"], "pod_overlay": overlay}
    watcher = tao.watch(job_id := tao.submit(command, memory="1Gi", **fields, **bucket.results))
    watcher.wait_for("started")
    seen = tao.space.kubectl("get", "jobs,pods,configmaps,events", "-o", "json")
    (running,) = tao.pods(job_id)
    tao.release()

    assert watcher.result().outcome.state == "COMPLETE"
    assert tao.store.record(job_id).storage_tier == "C"
    pod = running["metadata"]["name"]
    owner, log, report = (f"tao-logs/{job_id}/{name}" for name in (".owner-0", f"{pod}.log", f"{pod}.report"))
    links = f"tao-checkpoints/{job_id}/links-0"
    assert bucket.names(f"results/{job_id}/") == [f"a/{ODD}", "inputs.txt", "line\nbreak", links, owner, log, report]
    assert bucket.get(f"results/{job_id}/{log}").decode().splitlines() == [
        f"./folder/sub/{ODD}=in a folder",
        "./images/a=stem dropped",
        "./labels/cat/a=class kept",
        f"./one/{ODD}=a file",
        "./packed.tgz=as it is",
        *("***", "started", "released"),
    ]
    (fetch,) = running["spec"]["initContainers"]
    assert {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"} in fetch["env"]
    assert fetch["resources"]["limits"] == {"memory": "1Gi"}
    seen += watcher.log + "".join(path.read_text() for path in tao.store.folder.rglob("*") if path.is_file())
    assert minio.secret_key not in seen
    assert minio.access_key not in seen
    tao.assert_clean()


@pytest.mark.parametrize("place", ["volume", extended("bucket")])
def test_a_pod_that_was_deleted_before_its_report_was_read_hands_on_its_checkpoint(tao, bucket, place):
    fields = bucket.results | {"volumes": []} if place == "bucket" else {}
    job_id = tao.submit("echo 7 >{results_dir}/last.state", checkpoint="*.state", **fields)
    eventually(lambda: tao.space.get("job", job_id)["status"].get("completionTime"), 240)
    tao.space.kubectl("delete", "pods", "--all")

    status = tao.status(job_id)
    assert (status["state"], status["checkpoint"]) == ("COMPLETE", f"{status['results_dir']}/last.state")
    tao.assert_clean()


def test_an_evicted_job_resumes_from_the_uploaded_checkpoint(tao, bucket):
    # Only the first attempt is slow. Checkpoints are rare, so the one to resume from is that saved on SIGTERM.
    command = "[ -e {results_dir}/train/dino_model_latest.pth ] && pace=0 || pace=3; "
    command += "dino train -e {config_path} stand_in.seconds_per_epoch=$pace"
    spec = {"train": {"num_epochs": 25, "checkpoint_interval": 25}}
    watcher = tao.watch(first := tao.launch(command, image=images.TRAINER, spec=spec, volumes=[], **bucket.results))
    watcher.wait_for("Epoch 0")
    tao.evict(tao.pods(first)[0])
    status = tao.status(watcher.result().id)

    assert (status["state"], status["attempt"]) == ("COMPLETE", 2)
    assert tao.status(first, "--exact")["reason"] == "Evicted"
    assert "Setting resume checkpoint to /tao/work/results/train/dino_model_latest.pth" in tao.logs(first)
    assert "Epoch 0:" not in tao.logs(first)
    assert status["checkpoint"] == f"{bucket.url}/results/{first}/train/dino_model_latest.pth"
    assert json.loads(bucket.get(status["checkpoint"]))["epoch"] == 24
    assert sum(name.endswith(".log") for name in bucket.names(f"results/{first}/tao-logs/")) == 2

    sibling = bucket.put(f"results/{first}2/model.pth", "not ours")
    assert tao.json("delete-results", first, "--yes")["results_dir"] == status["results_dir"]
    assert [f"{bucket.url}/{key}" for key in bucket.names()] == [sibling]
    tao.assert_clean()


@pytest.mark.extended
def test_uploads_go_on_during_a_job_and_after_its_failure_and_never_spoil_a_good_file(tao, bucket):
    whole = zipped({"data.pkl": os.urandom(4000)})
    for name in ("open.pth", "cut.pth", "peers.txt"):
        bucket.put(f"run/{name}", whole)
    command = (
        "cd {results_dir}; head -c 2000 cut.pth >part; cp cut.pth new.pth; mv part cut.pth; "
        f"exec 5>open.pth 6>events; echo half >&5; echo so-far >&6; {HELD}; echo all >&5; echo last >end; exit 3"
    )
    watcher = tao.watch(job_id := tao.launch(command, results_dir=f"{bucket.url}/run", s3_conn_id="lake"))
    watcher.wait_for("started")
    bucket.put("run/peers.txt", "from another rank")
    eventually(lambda: bucket.names(f"run/tao-logs/{job_id}/{job_id}"), 90, "the first upload")

    assert [bucket.get(f"run/{name}.pth") for name in ("new", "open", "cut")] == [whole] * 3
    assert bucket.get("run/events") == b"so-far\n"
    tao.release()
    assert watcher.result().outcome.exit_code == 3
    assert [bucket.get(f"run/{name}") for name in ("open.pth", "cut.pth", "end", "peers.txt")] == [
        b"half\nall\n",
        whole,
        b"last\n",
        b"from another rank",
    ]
    assert "cut.pth may be half-written" in watcher.log


def test_uploads_work_with_the_shell_and_tools_of_a_full_distribution(minio, tmp_path):
    """The sandbox's images have busybox, and TAO's has dash and GNU's tools, as this host does."""
    bucket, results = Bucket(minio), tmp_path / "results"
    (tmp_path / "config").mkdir()
    for name in ("upload.sh", "upload-peers.sh", "upload-links.sh", "owner.sh", "checkpoints.sh", "rclone.sh"):
        (tmp_path / "config" / name).write_text(script(name).replace("/tao/", f"{tmp_path}/"))
    env = {
        "PATH": f"{binaries.prefix('rclone')}/bin:/usr/bin:/bin",
        "TAO_RESULTS_ROOT": str(results),
        "TAO_RUN_UPLOAD_TO": f"{bucket.url}/run",
        "AWS_ENDPOINT_URL": minio.endpoint,
        "AWS_ACCESS_KEY_ID": minio.access_key,
        "AWS_SECRET_ACCESS_KEY": minio.secret_key,
        "RCLONE_VERSION": "1.60",
    }

    def upload(*arguments):
        return subprocess.run(["/bin/sh", tmp_path / "config/upload.sh", *arguments], env=env).returncode

    assert upload("remember") == 0
    (results / ODD).write_text("odd")
    (results / "whole.pth").write_bytes(zipped({"a": "b"}))
    (results / "net_latest.pth").symlink_to("whole.pth")
    (results / "killed.safetensors").write_text("half")
    os.utime(results / "killed.safetensors", (2**31 - 1, 2**31 - 1))
    with (results / "open.pth").open("wb", buffering=0) as growing:
        growing.write(zipped({"a": "b"}))
        assert upload("finish", "0", "137") == 0
    assert bucket.names("run/") == [ODD, "net_latest.pth", "whole.pth"]

    (tmp_path / "mkdir").symlink_to("/bin/mkdir")
    env["PATH"] = str(tmp_path)
    assert upload("remember") == 1
    assert (tmp_path / "work/upload/why").read_text() == "the image has no find\n"


def test_a_job_whose_upload_failed_is_not_complete(tao, bucket):
    # A short [tao] outage_timeout would also shorten every call to the API server.
    impatient = {"spec": {"containers": [{"name": "tao", "env": [{"name": "TAO_RUN_UPLOAD_PATIENCE", "value": "1"}]}]}}
    fields = {"pod_overlay": impatient, "infra_retries": 0, **bucket.results}
    job_id = tao.launch(f"{HELD}; touch {{results_dir}}/model", **fields)
    watcher = tao.watch(job_id)
    watcher.wait_for("started")
    bucket.remove()
    tao.release()
    outcome = watcher.result().outcome

    assert (outcome.state, outcome.reason, outcome.err_class) == ("ERROR", "UploadFailed", "ERR_INFRA")
    assert "NoSuchBucket" in outcome.message


def test_every_missing_input_and_an_unwritable_prefix_are_named_before_gpus_are_taken(tao, bucket):
    bucket.put("folder/a", "a")
    inputs = {
        "/inputs/a": f"{bucket.url}/gone.json",
        "/data/b": f"{bucket.url}/gone/",
        "/inputs/c": f"{bucket.url}/folder",
        "/inputs/d": f"{bucket.url}/spare",
        "/inputs/e": f"{bucket.url}/folder/a",
    }
    status = run(tao, inputs=inputs, optional_inputs=["/inputs/d"], results_root="s3://no-such", s3_conn_id="lake")

    assert (status["state"], status["reason"], status["gpu_hours"]) == ("ERROR", "MissingInput", 0)
    assert status["message"].startswith(
        f"{bucket.url}/gone.json does not exist. {bucket.url}/gone/ does not exist. "
        f"{bucket.url}/folder is a folder, so its address must end in a slash. "
        f"s3://no-such/{status['id']} cannot be written: "
    )
    assert "optional_inputs" in status["suggestion"]
    assert tao.space.get("job", status["id"]) is None
    assert "nvidia.com/gpu" not in tao.space.kubectl("get", "jobs", "-o", "jsonpath={..resources}")
    tao.assert_clean()


@pytest.mark.extended
def test_a_failed_fetch_shows_its_container_its_exit_code_and_its_log(tao, bucket):
    address = bucket.put("set.tar", archive({"fine": b"", "../escaped": b""}, "w"))
    watcher = tao.watch(tao.launch(inputs={"/inputs/set": address}, s3_conn_id="lake"))
    outcome = watcher.result().outcome

    assert (outcome.reason, outcome.err_class, outcome.exit_code) == ("BadInput", "ERR_PROGRAM", 65)
    assert outcome.message.startswith("Init container fetch exited 65.")
    assert f"BadArchive: {address}" in outcome.log_lines[-1]
    assert f"[fetch] tao: fetching {address}" in watcher.log


def test_an_archive_cannot_write_outside_its_folder(tao, bucket):
    (tao.space.volume / "victim").write_text("safe")
    archives = {
        "absolute": {"/data/victim": b"x"},
        "symlink": {"up": (tarfile.SYMTYPE, "../../../.."), "up/victim": b"x"},
        "rooted": {"up": (tarfile.SYMTYPE, "/data"), "up/victim": b"x"},
        "hardlink": {"same": (tarfile.LNKTYPE, "/data/victim")},
    }
    stagings = [
        stage(tao, inputs={f"/data/{name}": bucket.put(f"{name}.tgz", archive(members))})
        for name, members in archives.items()
    ]
    assert [staging.result().outcome.reason for staging in stagings] == ["BadArchive"] * len(archives)
    assert {path.name: path.read_text() for path in tao.space.volume.iterdir()} == {"victim": "safe"}


def test_a_claim_is_filled_once_and_never_mixed(tao, bucket):
    bucket.put("coco/a", "1")
    whole = bucket.put("whole.tgz", archive({"b": b"2", "alias": (tarfile.SYMTYPE, "b")}))
    volumes = [*tao.job()["volumes"], {"claim": tao.space.claim, "mount_path": "/whole", "sub_path": "whole"}]
    fields = {"inputs": {"/data/sets/coco": f"{bucket.url}/coco/", "/whole": whole}, "volumes": volumes}
    # What a staging pod leaves when its node dies, still fresh.
    draft = tao.space.volume / "sets/.tao-coco.lock/dead-pod"
    (draft / "data").mkdir(parents=True)
    (draft / "data/partial").touch()
    (draft / "alive").touch()
    os.utime(draft / "alive", (2**31 - 1, 2**31 - 1))
    stagings = [stage(tao, **fields) for _ in range(2)]
    for staging in stagings:
        staging.wait_for("waiting for another job to fill /data/sets/coco")
    os.utime(draft / "alive", (1, 1))

    assert [staging.result().preparation.inputs_ready for staging in stagings] == [True, True]
    own = [f".tao-coco.{name}" for name in ("files", "fingerprint", "listing", "readers", "source", "stamps")]
    assert sorted(path.name for path in (tao.space.volume / "sets").iterdir()) == [*own, "coco"]
    other = stage(tao, inputs={"/data/sets/coco": bucket.put("other", "3")}).result().outcome
    assert other.reason == "InputConflict"
    assert f"holds {bucket.url}/coco/" in other.message

    status = run(tao, "cat /data/sets/coco/* /whole/alias", s3_conn_id="lake", **fields)
    assert (status["storage_tier"], tao.logs(status["id"])) == ("B", "12\n")
    assert "initContainers" not in tao.space.get("job", status["id"])["spec"]["template"]["spec"]
    bucket.remove()
    gone = stage(tao, **fields).result().outcome
    assert (gone.reason, "list it under `data`" in gone.suggestion) == ("MissingInput", True)


@pytest.fixture
def hub(sandbox):
    hubs = Hubs()
    hubs.push("org/net", {"a b.bin": "weights"}, "v1")
    hubs.push("datasets/org/set", {"README.md": "read", f"train/{ODD}": "sample"})
    versions = {"v1": {"dino.pth": "backbone"}, "v2": {"labels.txt": "labels"}}
    hubs.versions = {f"org/nvidia/team/tao/models/dino/versions/{name}": files for name, files in versions.items()}
    address, _, port = sandbox.expose(hubs.port).partition(":")
    hubs.cdn = f"http://cdn.test:{port}"
    yield f"http://hub.test:{port}", {"ip": address, "hostnames": ["hub.test", "cdn.test"]}, hubs.requests
    hubs.close()


def test_hub_inputs_are_fetched_and_their_tokens_stay_with_their_hub(tao, hub, monkeypatch):
    endpoint, hosts, requests = hub
    for name, value in {"HF_TOKEN": "for-hf", "NGC_KEY": "for-ngc", "HF_ENDPOINT": endpoint}.items():
        monkeypatch.setenv(name, value)
    inputs = {
        "/inputs/a": "hf://org/net@v1/a b.bin",
        "/inputs/b": "hf://datasets/org/set/train/",
        "/inputs/c": "ngc://nvidia/tao/dino:v2/labels.txt",
        "/inputs/d": "ngc://nvidia/tao/dino:v1",
        "/inputs/e": "ngc://nvidia/tao/dino:v1/",
        "/inputs/f": "hf://org/net@v1/none.bin",
    }
    fields = {"env_vars": {"NGC_ENDPOINT": endpoint}, "pod_overlay": {"spec": {"hostAliases": [hosts]}}}
    fields["secrets"] = {name: f"env:{name}" for name in ("HF_TOKEN", "NGC_KEY")}
    status = run(tao, f"{SHOW}show /inputs", inputs=inputs, optional_inputs=["/inputs/f"], **fields)

    assert status["state"] == "COMPLETE", status
    assert [line for line in tao.logs(status["id"]).splitlines() if line.startswith("./")] == [
        "./a=weights",
        f"./b/{ODD}=sample",
        "./c=labels",
        "./d=backbone",
        "./e/dino.pth=backbone",
    ]
    assert job_of(tao.store.attempt(status["id"])).inputs["/inputs/a"] == f"hf://org/net@{COMMIT}/a b.bin"
    assert {(host, "/v2/" in path, token) for host, path, token in requests} == {
        ("hub.test", False, "Bearer for-hf"),
        ("hub.test", True, "Bearer for-ngc"),
        ("cdn.test", False, None),
        ("cdn.test", True, None),
    }


def submit_bundle(tao, bucket, **bundle):
    common = {"network_arch": "dino", "image": images.TRAINER, "upload_excludes": ["inputs/"], **bucket.results}
    (tao.folder / "bundle.json").write_text(json.dumps(common | bundle))
    return tao.json("submit", str(tao.folder / "bundle.json"), "--wait")


def test_a_bundle_in_config_mode_runs_as_it_is(tao, bucket):
    check = b'#!/bin/sh\ngrep pretrained_model_path "$1" >"$TAO_RESULTS_ROOT/checked-$STAGE"\n'
    (tao.folder / "check.sh").write_bytes(check)
    source = "dataset.train_data_sources[0]"
    status = submit_bundle(
        tao,
        bucket,
        action="train",
        mode="config",
        command="dino train -e {config_path}",
        config_format="yaml",
        spec={
            "dataset": {"train_data_sources": [{"image_dir": "???", "json_file": "???"}]},
            "train": {"num_epochs": 2},
        },
        declared_inputs=[
            {"spec_key": f"{source}.image_dir", "type": "folder", "uri": bucket.put("i.tgz", archive({"i/a": b""}))},
            {"spec_key": f"{source}.json_file", "type": "file", "uri": bucket.put("train.json", COCO)},
            {"spec_key": "train.pretrained_model_path", "type": "file", "uri": f"{bucket.url}/no", "optional": True},
        ],
        declared_outputs=[{"spec_key": "results_dir", "type": "folder"}],
        compute_shape={"gpus": 2, "nodes": 1},
        gpu_spec_key="train.num_gpus",
        execution={
            "environment": {"STAGE": "after", "TAO_JOB_ID": "{job_id}"},
            "pre_commands": ["STAGE=before {results_dir}/bin/check.sh {config_path}"],
            "post_commands": ["{results_dir}/bin/check.sh {config_path}"],
            "post_scope": "leader",
            "distributed": {"launcher": "direct", "processes_per_node": 2, "tasks_per_node": 1},
            "supporting_files": [
                {"source": "check.sh", "destination": "bin/check.sh", "sha256": hashlib.sha256(check).hexdigest()}
            ],
            "completion": {
                "child_exit_code_path": "{results_dir}/child_exit_code",
                "structured_status_path": "{results_dir}/train/status.json",
                "success_states": ["RUNNING", "SUCCESS"],
            },
        },
    )
    results = status["results_dir"]
    assert "train: 20 samples from the data set" in tao.logs(status["id"])
    assert json.loads(bucket.get(status["checkpoint"]))["epoch"] == 1
    assert bucket.get(f"{results}/checked-before").strip() == b"pretrained_model_path: null"
    assert bucket.get(f"{results}/checked-after") == bucket.get(f"{results}/checked-before")
    assert (bucket.get(f"{results}/child_exit_code"), bucket.get(f"{results}/bin/check.sh")) == (b"0\n", check)
    assert tao.store.record(status["id"]).upload_excludes == ["inputs/"]


@pytest.mark.extended
def test_a_bundle_in_args_mode_runs_as_it_is(tao, bucket):
    table = bucket.put("exp/results 1.csv", "a,b\n")
    status = submit_bundle(
        tao,
        bucket,
        action="gap_analysis",
        mode="args",
        command="cp",
        args=[table, "{results_dir}/report/table.csv"],
        declared_inputs=[{"spec_key": "table", "type": "file", "uri": table}],
        declared_outputs=[{"spec_key": "report", "type": "folder"}],
        compute_shape={"gpus": 0, "nodes": 1},
        execution={
            "post_commands": ["""echo '{"status": "SUCCESS"}' >{results_dir}/status.json"""],
            "completion": {
                "child_exit_code_path": "code",
                "structured_status_path": "status.json",
                "success_states": ["SUCCESS"],
            },
        },
    )
    assert [bucket.get(f"{status['results_dir']}/{name}") for name in ("report/table.csv", "code")] == [
        b"a,b\n",
        b"0\n",
    ]


def test_results_on_a_volume_are_deleted_only_when_finished_and_confirmed(tao):
    watcher = tao.watch(job_id := tao.launch(f"touch {{results_dir}}/model; {HELD}"))
    watcher.wait_for("started")
    assert "has not finished" in tao.cli("delete-results", job_id, "--yes", code=1).stderr
    tao.release()
    watcher.result()
    root = tao.space.volume / "results"
    (root / f"{job_id}2").mkdir()
    assert tao.status(job_id)["storage_tier"] == "A"

    assert tao.cli("delete-results", job_id, "--dry-run").stdout == f"Would delete /data/results/{job_id}\n"
    assert "--yes" in tao.cli("delete-results", job_id, code=2).stderr
    assert (root / job_id / "model").exists()
    tao.cli("delete-results", job_id, "--yes")
    assert list(root.iterdir()) == [root / f"{job_id}2"]
    assert tao.logs(job_id) == "started\nreleased\n"
    tao.assert_clean()


@pytest.mark.extended
def test_own_code_resumes_from_a_bucket_and_its_results_can_be_fetched(tao, bucket, tmp_path):
    (code := tmp_path / "code").mkdir()
    (code / "large").write_bytes(os.urandom(13 << 20))
    (code / "train.sh").write_text(
        'step=$(($(cat "${TAO_RESUME_FROM:-/dev/null}") + 1)); echo "step $step: size=$(wc -c <large)"\n'
        'cd "$TAO_RESULTS_ROOT"; echo $step >$step.pt\n'
        f"[ $step != 1 ] || {{ touch -t 202001010000 1.pt; {HELD}; }}"  # A file as new as the kill may be half-written.
    )
    fields = {"code": "code", "checkpoint": "*.pt", "log_metrics": {"step": r"step (\d+)", "size": r"size=(\d+)"}}
    job_id = tao.cli("submit", tao.file("sh train.sh", **fields, **bucket.results)).stdout.strip()
    watcher = tao.watch(job_id)
    watcher.wait_for("started")
    tao.space.kubectl("delete", "pod", tao.pods(job_id)[0]["metadata"]["name"], "--wait=false")
    status = tao.status(watcher.result().id)
    assert (status["attempt"], status["checkpoint"]) == (2, f"{bucket.url}/results/{job_id}/2.pt")
    assert (status["progress"], status["metrics"]) == ({"step": 2}, {"size": 13 << 20})
    tao.cli("cp", f"{job_id}:checkpoint", str(tmp_path / "model.pt"))
    assert (tmp_path / "model.pt").read_text() == "2\n"
    tao.assert_clean()
