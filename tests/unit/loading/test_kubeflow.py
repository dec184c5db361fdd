import copy
import json
from pathlib import Path

import pytest
import yaml
from airflow.sdk import DAG
from click.testing import CliRunner

from tao_airflow import TaoClient, TaoJobOperator
from tao_airflow.cli import main
from tao_airflow.errors import InvalidInput
from tao_airflow.job.documents.nested import walk
from tao_airflow.loading.jobs import load_draft, load_job
from tao_airflow.loading.sweeps import load_sweep_from
from tao_airflow.operators.form import TaoJobForm
from tao_airflow.testing import run_dag
from tests.support.kubeflow import manifest, replica, runtime, train_job, variables

SITE = {"volumes": [{"claim": "results", "mount_path": "/results"}], "results_root": "/results"}
GPUS = {"limits": {"nvidia.com/gpu": 8}}
POD = {
    "volumes": [
        {"name": "data", "persistentVolumeClaim": {"claimName": "coco"}},
        {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "2Gi"}},
        {"name": "conf", "configMap": {"name": "conf", "defaultMode": 0o755}},
    ],
    "nodeSelector": {"pool": "a100"},
    "imagePullSecrets": [{"name": "registry"}],
    "serviceAccountName": "trainer",
    "restartPolicy": "OnFailure",
}
RICH = replica(
    pod=POD,
    args=["--lr=$(LR)", "1e3", "two\nlines "],
    env=[
        *variables(LR="1.10", OUT="$(LR)/out", NAME="{job_id}"),
        {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "token"}}},
    ],
    resources={"requests": {"cpu": 4, "memory": "8Gi"}, "limits": {"memory": "16Gi", "amd.com/gpu": 2, "rdma/ib": 1}},
    volumeMounts=[
        {"name": "data", "mountPath": "/data", "readOnly": True},
        {"name": "shm", "mountPath": "/dev/shm"},
        {"name": "conf", "mountPath": "/conf"},
    ],
    ports=[{"name": "pytorchjob-port", "containerPort": 4000}],
    workingDir="/work",
)
MPIRUN, SSHD = replica(command=["mpirun", "train"]), {"command": ["/usr/sbin/sshd"], "args": ["-De"]}
TORCHRUN = ["torchrun", "train.py"]
JOB_NAME, INDEX = "training.kubeflow.org/job-name", "metadata.labels['training.kubeflow.org/replica-index']"


def apart(selector):
    rule = {"labelSelector": selector, "topologyKey": "kubernetes.io/hostname"}
    return {"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [rule]}}}


def pytorch(worker=None, **spec):
    return manifest("PyTorchJob", {"Worker": worker or replica(2, command=TORCHRUN)}, **spec)


def mpi(launcher=MPIRUN, worker=None, **spec):
    return manifest("MPIJob", {"Launcher": launcher, "Worker": worker or replica(2, resources=GPUS, **SSHD)}, **spec)


def together(*items):
    return {"apiVersion": "v1", "kind": "List", "items": list(items)}


PATCH = {"name": "node", "template": {"spec": {"template": {"spec": {"nodeSelector": {"pool": "a100"}}}}}}
CASES = {
    "master and workers": (
        manifest("PyTorchJob", {"master": RICH, "Worker": RICH | {"replicas": 3}}),
        {"num_nodes": 4, "gpu_count": 2, "gpu_resource": "amd.com/gpu", "master_port": 4000, "shm_size": "2Gi"},
    ),
    "elastic": (
        pytorch(elasticPolicy={"minReplicas": 1, "maxReplicas": 5, "maxRestarts": 0, "nProcPerNode": 2}),
        {"min_nodes": 1, "num_nodes": 5, "env_vars": {"PET_NPROC_PER_NODE": "2", "PET_MAX_RESTARTS": "0"}},
    ),
    "policy": (
        pytorch(runPolicy={"backoffLimit": 0, "activeDeadlineSeconds": 60, "schedulingPolicy": {"queue": "ml"}}),
        {"infra_retries": 0, "run_timeout": 60, "queue": {"volcano": "ml"}, "gpu_count": 0},
    ),
    "as stored, under Kueue": (
        pytorch(runPolicy={"suspend": True})
        | {"metadata": {"generateName": "a-", "uid": "1", "labels": {"kueue.x-k8s.io/queue-name": "ml", "app": "b"}}}
        | {"status": {"conditions": []}, "priority": 5},
        {"name": "a", "queue": {"kueue": "ml"}, "tags": {"app": "b"}, "priority": 5},
    ),
    "mpi": (
        mpi(replica(command=["mpirun", "train"], env=variables(A="1", CUDA_VISIBLE_DEVICES="")), slotsPerWorker=4),
        {
            "launcher": "mpi",
            "num_nodes": 2,
            "gpu_count": 8,
            "command": ["mpirun", "train"],
            "env_vars": {"A": "1", "TAO_MPI_SLOTS": "4", "K_MPI_JOB_ROLE": "launcher"},
        },
    ),
    "a launcher that works": (mpi(worker=replica(2, **SSHD), runLauncherAsWorker=True), {"num_nodes": 3}),
    "tensorflow": (
        manifest("TFJob", {"Chief": replica(), "Worker": replica(2), "PS": replica(0)}),
        {"launcher": "tensorflow", "num_nodes": 3, "master_port": 2222, "env_vars": {"TAO_TF_FIRST_TASK": "chief"}},
    ),
    "jax": (manifest("JAXJob", {"Worker": replica(2)}), {"launcher": "jax", "num_nodes": 2, "master_port": 6666}),
    "torch runtime": (
        together(
            runtime(node={"image": "runtime:1", "command": TORCHRUN, "env": variables(A="1", B="1")}),
            train_job(
                numNodes=2,
                args=["--fast"],
                env=variables(B="2"),
                resourcesPerNode={"limits": {"cpu": "2500m"}},
                spec={"runtimePatches": [{"trainingRuntimeSpec": {"template": {"spec": {"replicatedJobs": [PATCH]}}}}]},
            ),
        ),
        {
            "image": "runtime:1",
            "command": [*TORCHRUN, "--fast"],
            "node_selector": {"pool": "a100"},
            "env_vars": {"A": "1", "B": "2", "PET_NPROC_PER_NODE": "3"},
        },
    ),
    "mpi runtime": (
        together(
            train_job(numNodes=2, image="own:1", command=["mpirun", "train"], resourcesPerNode=GPUS),
            runtime(policy={"mpi": {"runLauncherAsNode": True}}, node=SSHD, launcher={"image": "runtime:1"}),
        ),
        {"launcher": "mpi", "image": "own:1", "num_nodes": 2, "gpu_count": 8, "env_vars": None},
    ),
    "no runtime": (train_job("jax-distributed", image="own:1", command=["train"]), {"launcher": "jax"}),
}


@pytest.fixture(autouse=True)
def _site(monkeypatch, tmp_path):
    monkeypatch.setenv("AIRFLOW__TAO__JOB_DEFAULTS", json.dumps(SITE))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "no-cluster"))


def load(source, **options):
    return load_job(source, base=Path(), **{"defaults": SITE} | options)


@pytest.mark.parametrize(("given", "expected"), CASES.values(), ids=CASES)
def test_a_manifest_is_a_job_and_so_is_what_convert_prints(tmp_path, given, expected):
    job = load(given).to_dict()
    assert {key: job.get(key) for key in expected} == expected

    (tmp_path / "manifest.yaml").write_text(yaml.safe_dump_all(given.get("items", [given])))
    printed = CliRunner().invoke(main, ["convert", str(tmp_path / "manifest.yaml")], catch_exceptions=False)
    (tmp_path / "job.yaml").write_text(printed.stdout)
    assert load(tmp_path / "manifest.yaml").to_dict() == load(tmp_path / "job.yaml").to_dict() == job


def test_the_pod_has_what_the_template_and_the_site_ask_for(monkeypatch):
    overlay = {"spec": {"containers": [{"name": "tao", "securityContext": {"runAsUser": 7}}]}}
    monkeypatch.setenv("AIRFLOW__TAO__JOB_DEFAULTS", json.dumps(SITE | {"pod_overlay": overlay}))
    pod = TaoClient().render(CASES["master and workers"][0])[-1]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert container["resources"] == {
        "requests": {"amd.com/gpu": 2, "cpu": "4", "memory": "8Gi"},
        "limits": {"amd.com/gpu": 2, "memory": "16Gi", "rdma/ib": "1"},
    }
    assert {each["mountPath"] for each in container["volumeMounts"]} >= {"/results", "/data", "/conf"}
    assert (container["workingDir"], container["securityContext"]) == ("/work", {"runAsUser": 7})
    assert (pod["serviceAccountName"], pod["nodeSelector"]) == ("trainer", {"pool": "a100"})
    env = [(each["name"], each.get("value")) for each in container["env"]]
    assert env.index(("LR", "1.10")) < env.index(("OUT", "$(LR)/out"))
    assert {("RANK", "$(NODE_RANK)"), ("NAME", "{job_id}"), ("HF_TOKEN", None)} <= set(env)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (manifest("TFJob", {"PS": replica(), "Worker": replica()}), "PS asks for parameter servers.*MultiWorker"),
        (manifest("TFJob", {"Evaluator": replica(), "Worker": replica()}), "Evaluator runs beside"),
        (manifest("TFJob", {"Worker": replica()}, enableDynamicWorker=True), "enableDynamicWorker"),
        (manifest("PyTorchJob", {"Master": replica(2)}), "more than one Master"),
        (manifest("PyTorchJob", {"Master": replica(), "Worker": replica(resources=GPUS)}), r"differ in .*\.resources"),
        (pytorch(replica(command=[], args=["--fast"])), "Worker has no command.*Add `command`"),
        (pytorch(replica(0)), "has no replicas"),
        (pytorch(replica(args=["--host=bert-worker-0:1"])), "names the host bert-worker-0.*MASTER_ADDR"),
        (pytorch(replica(2, env=variables(NODE_RANK="0"))), "sets NODE_RANK"),
        (pytorch(replica(env=variables(A="1") + variables(A="2"))), "variable A twice"),
        (pytorch(replica(env=variables(HF_TOKEN="s3cr3t-Value9"))), "literal credential is in env_vars.HF_TOKEN"),
        (pytorch(replica(resources={"limits": {"nvidia.com/gpu": 0.5}})), "one whole number"),
        (pytorch(elasticPolicy={"rdzvBackend": "etcd"}), "rdzvBackend cannot be chosen"),
        (pytorch(runPolicy={"suspend": True}), "suspend holds the job back"),
        (pytorch(runPolicy={"managedBy": "kueue.x-k8s.io/multikueue"}), "another controller"),
        (pytorch(nprocsPerNode=2), "spec.nprocsPerNode is not a known key. Did you mean nprocPerNode"),
        (pytorch() | {"apiVersion": "kubeflow.org/v9"}, "apiVersion must be kubeflow.org/v1"),
        (pytorch() | {"kind": "XGBoostJob"}, "XGBoostJob cannot be run as a job.*PyTorchJob"),
        (pytorch() | {"kind": "PytorchJob"}, "Did you mean PyTorchJob"),
        (mpi(worker=replica(image="other:1", **SSHD)), r"differ in spec.containers\[0\].image"),
        (mpi(worker=replica(command=["sh", "-c", "pip install x && sshd"])), "pre_commands"),
        (mpi(replica(command=["sh", "-c", "mpirun a; deepspeed --hostfile /etc/mpi/hostfile"])), "uses /etc/mpi/host"),
        (pytorch(replica(env=[{"name": "N", "valueFrom": {"fieldRef": {"fieldPath": INDEX}}}])), "replica-index.*RANK"),
        (pytorch(replica(pod=apart({"matchLabels": {JOB_NAME: "bert"}}))), f"refers to {JOB_NAME}"),
        (pytorch(replica(pod=apart({"matchExpressions": [{"key": JOB_NAME, "operator": "Exists"}]}))), JOB_NAME),
        (mpi(replica(command=["horovodrun", "train"])), "uses horovodrun"),
        (mpi(mpiImplementation="Intel"), "Intel is not supported"),
        (train_job(command=TORCHRUN), "names no image.*site-torch is not in the file.*job_defaults"),
        (train_job(command=TORCHRUN, spec={"initializer": {"model": {}}}), "initializer.*`inputs`"),
        (together(train_job(command=TORCHRUN), runtime("other")), "the file holds another"),
        (together(train_job(command=TORCHRUN), runtime(policy={"xgboost": {}})), "mlPolicy.xgboost"),
        (together(pytorch(), pytorch()), "holds 2 manifests"),
        (together(pytorch(), {"kind": "ConfigMap"}), "ConfigMap cannot be run.*kubectl"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_refused_by_name(given, message):
    with pytest.raises(InvalidInput, match=message):
        load(given)


def test_what_works_differently_is_said(caplog):
    worker = replica(2, command=TORCHRUN, env=variables(PET_NNODES="9")) | {"restartPolicy": "OnFailure"}
    given = pytorch(worker, runPolicy={"cleanPodPolicy": "None", "backoffLimit": 50}, elasticPolicy={"metrics": [{}]})
    given["metadata"]["annotations"] = {"owner": "ada"}
    assert "PET_NNODES" not in load(given).env_vars
    for word in ("OnFailure", "cleanPodPolicy", "infra_retries: 10", "metrics", "annotation owner", "PET_NNODES"):
        assert word in caplog.text


@pytest.mark.parametrize("case", ["tensorflow", "mpi", "torch runtime"])
def test_a_value_of_any_wrong_type_gets_an_error_and_no_crash(case):
    given, refused = json.loads(json.dumps(CASES[case][0])), 0
    for at, _ in list(walk(given))[1:]:
        for wrong in (None, "x", [[1]], {"name": {}}):
            parent = changed = copy.deepcopy(given)
            for step in at[:-1]:
                parent = parent[step]
            parent[at[-1]] = wrong
            try:
                load(changed)
            except InvalidInput:
                refused += 1
    assert refused > 50


def test_a_runtime_comes_from_the_cluster_or_else_its_image_from_the_defaults():
    given, defaults = train_job(command=TORCHRUN), SITE | {"image": "site:1"}
    found = {("ClusterTrainingRuntime", None, "site-torch"): runtime()}
    assert load(given, defaults=defaults, find_runtime=lambda *asked: found[asked[:3]]).image == "runtime:1"
    assert load(given, defaults=defaults).image == "site:1"
    assert load_draft(train_job(), base=Path())["name"] == "bert"


@pytest.mark.parametrize("source", ["manifest", "defaults", "overrides", "changes"])
def test_a_runtime_is_looked_for_where_the_job_will_run(source):
    asked, place = [], {"namespace": "nlp", "clusters": "on_prem, burst"}
    options = {} if source == "manifest" else {source: place}
    given = train_job(command=TORCHRUN) | SITE | (place if source == "manifest" else {})
    load(given, find_runtime=lambda *each: asked.append(each) or runtime(), **options)
    assert asked == [("ClusterTrainingRuntime", "nlp", "site-torch", ["on_prem", "burst"])]


def test_an_operators_label_may_be_used_where_the_template_sets_it():
    worker = replica(pod=apart({"matchLabels": {JOB_NAME: "bert"}}))
    worker["template"]["metadata"] = {"labels": {JOB_NAME: "bert"}}
    assert load(pytorch(worker)).pod_overlay["metadata"] == {"labels": {JOB_NAME: "bert"}}


def test_resources_that_mean_the_same_are_no_difference():
    one = {"limits": {"nvidia.com/gpu": 8, "cpu": 1, "memory": "1Gi"}}
    other = {"limits": {"nvidia.com/gpu": "8", "cpu": "1000m", "memory": "1024Mi"}, "requests": {"nvidia.com/gpu": 8}}
    pair = manifest("PyTorchJob", {"Master": replica(resources=one), "Worker": replica(resources=other)})
    working = mpi(
        replica(command=["mpirun"], resources=one), replica(resources=other, **SSHD), runLauncherAsWorker=True
    )
    assert [load(each).gpu_count for each in (pair, working)] == [8, 8]


@pytest.mark.parametrize(
    ("command", "args", "left"),
    [
        (["mpirun", "--hostfile", "/etc/mpi/hostfile"], ["train", ""], ["mpirun", "train", ""]),
        (["mpirun"], ["-np", "2", "-machinefile", "/etc/mpi/hostfile", "train"], ["mpirun", "-np", "2", "train"]),
        (["sh", "-c"], ["mpiexec \\\n --hostfile=/etc/mpi/hostfile train"], ["sh", "-c", "mpiexec \\\n train"]),
    ],
)
def test_mpirun_does_without_the_operators_host_file(command, args, left):
    assert load(mpi(replica(command=command, args=args))).command == left


@pytest.mark.parametrize(
    ("of_runtime", "trainer", "slots"),
    [
        (1, {}, 8),
        (2, {}, 2),
        (2, {"numProcPerNode": 1}, 1),
        (1, {"resourcesPerNode": {"limits": {"nvidia.com/gpu": 4}}}, 4),
        (1, {"resourcesPerNode": {"limits": {"cpu": 4}}}, 1),
    ],
)
def test_a_train_jobs_slots_are_those_that_kubeflow_gives(of_runtime, trainer, slots):
    policy = {"mpi": {"numProcPerNode": of_runtime, "runLauncherAsNode": True}}
    stored = runtime(policy=policy, node=SSHD | {"resources": GPUS}, launcher={})
    job = load(together(train_job(numNodes=2, image="own:1", command=["mpirun", "train"], **trainer), stored))
    assert int(job.env_vars.get("TAO_MPI_SLOTS", job.gpu_count)) == slots


def test_an_override_supplies_a_command_and_a_default_does_not():
    given = pytorch(replica(command=[]))
    assert load(given, overrides={"command": "train"}).command == "train"
    with pytest.raises(InvalidInput, match="has no command"):
        load(given, defaults=SITE | {"command": "train"})


def test_a_files_words_stay_as_typed_also_within_a_sweep(tmp_path):
    given = pytorch(replica(args=["WORDS"], env=variables(MODE="WORDS")))
    sweep = {"job": given, "space": {"env_vars": {"LR": {"choices": [1]}}}, "metric": "loss", "trials": 1}
    for name, document in (("job", given), ("sweep", sweep)):
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(document).replace("WORDS", "0.10"))
    for job in (load(tmp_path / "job.yaml"), load_sweep_from(tmp_path / "sweep.yaml", SITE).job):
        assert (job.command[-1], job.env_vars["MODE"]) == ("0.10", "0.10")


def test_operators_and_the_form_take_a_manifest():
    form = TaoJobForm(jobs={"BERT": CASES["master and workers"][0]}, max_nodes=8)
    templated = train_job(image="own:1", command=["train", "{{ run_id }}"], numNodes="{{ 1 + 2 }}")
    with DAG("manifests", params=form.params) as dag:
        job, overrides = form.choose()
        TaoJobOperator(task_id="chosen", job=job, overrides=overrides)
        TaoJobOperator(task_id="templated", job=templated)
    run = run_dag(dag, conf={"num_nodes": 6})
    assert run.errors == {}
    assert [run.jobs[task][0].num_nodes for task in ("chosen", "templated")] == [6, 3]
