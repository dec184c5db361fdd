import asyncio
import json

import pytest
import yaml

from tao_airflow.engine.planning import plan_job
from tao_airflow.engine.submission import too_old_for
from tao_airflow.errors import Refused
from tao_airflow.job.model import TaoJob, parse_job
from tao_airflow.scheduling.capacity.verdicts import wait_for_room
from tao_airflow_sandbox import images
from tests.support.tao import HELD, least_privileged_kubeconfig
from tests.support.waiting import eventually

TAO_7 = "nvcr.io/nvidia/tao/tao-toolkit:7.1.0-pyt"


def findings(tao, *arguments, code=0):
    checks = tao.json("preflight", *arguments, code=code)["checks"]
    return {
        status: [check for check in checks if check["status"] == status]
        for status in ("passed", "warning", "failed", "unchecked")
    }


def names(checks):
    return sorted(check["name"] for check in checks)


@pytest.fixture
def tao(tao):
    """With a janitor that has just run."""
    tao.cli("gc")
    return tao


@pytest.fixture
def node_label(sandbox):
    """Changes a label of gpu-2 for one test."""
    before = json.loads(sandbox.kubectl("get", "node", "gpu-2", "-o", "json"))["metadata"]["labels"]
    yield lambda changes: sandbox.kubectl("patch", "node", "gpu-2", "-p", json.dumps({"metadata": {"labels": changes}}))
    sandbox.kubectl("patch", "node", "gpu-2", "-p", json.dumps({"metadata": {"labels": before}}))


def test_a_good_site_passes_and_what_cannot_be_checked_is_not_called_passed(tao):
    tao.space.kubectl("create", "secret", "generic", "ngc")
    found = findings(tao, tao.file(image=TAO_7, image_pull_secret="ngc"))
    assert found["failed"] == found["warning"] == []
    assert names(found["unchecked"]) == ["Container Toolkit", "paths"]
    assert {"cluster", "namespace", "permissions", "claim", "pull secret", "store"} <= set(names(found["passed"]))
    assert findings(tao)["failed"] == []


def test_all_faults_come_in_one_report_each_with_a_remedy_and_nothing_is_made(tao):
    tao.configure(runtime_class="absent")
    volumes = [{"claim": "absent", "mount_path": "/data"}]
    job = tao.file(
        volumes=volumes, image_pull_secret="absent", service_account="absent", secrets={"A": "variable:absent"}
    )
    failed = findings(tao, job, code=1)["failed"]

    assert names(failed) == ["claim", "pull secret", "runtime class", "secrets", "service account"]
    assert all(check["remedy"] or "AIRFLOW_VAR_ABSENT" in check["message"] for check in failed)
    assert tao.cli("submit", job, code=1).stderr.count("absent") >= 5
    assert tao.space.get("jobs") == tao.json("list") == []


def test_a_missing_namespace_and_missing_permissions_are_named(tao, monkeypatch):
    [failed] = findings(tao, tao.file(namespace="default"), code=1)["failed"]
    assert "create jobs" in failed["message"]
    assert "tao-airflow rbac" in failed["remedy"]
    monkeypatch.setenv("KUBECONFIG", str(tao.space.sandbox.kubeconfig))
    assert "namespace" in names(findings(tao, tao.file(namespace="absent"), code=1)["failed"])


def test_the_cluster_is_reached_by_connection_or_by_context(tao, monkeypatch):
    config = yaml.safe_load(tao.kubeconfig.read_text())
    good = config["current-context"]
    config["clusters"].append({"name": "dead", "cluster": {"server": "https://127.0.0.1:1"}})
    config["contexts"].append({"name": "dead", "context": config["contexts"][0]["context"] | {"cluster": "dead"}})
    tao.kubeconfig.write_text(json.dumps(config | {"current-context": "dead"}))
    tao.configure(outage_timeout=1)
    assert "127.0.0.1:1 cannot be reached" in findings(tao, code=1)["failed"][0]["message"]

    tao.configure(outage_timeout=60)
    with monkeypatch.context() as with_context:
        with_context.setenv("TAO_K8S_CONTEXT", good)
        assert findings(tao)["failed"] == []

    monkeypatch.setenv("KUBECONFIG", "/no/such/kubeconfig")
    assert "/no/such/kubeconfig" in findings(tao, code=1)["failed"][0]["message"]
    tao.configure(namespace="not-this-one")
    extra = {"kube_config": json.dumps(config), "namespace": tao.space.name}
    monkeypatch.setenv("AIRFLOW_CONN_GPUS", json.dumps({"conn_type": "kubernetes", "extra": extra}))
    job_id = tao.cli("submit", tao.file(), "--kubernetes-conn-id", "gpus").stdout.strip()
    assert tao.status(job_id, "--wait")["backend_ref"] == f"{tao.space.name}/{job_id}"
    assert "AIRFLOW_CONN_OTHER" in tao.cli("preflight", "--kubernetes-conn-id", "other", code=2).stderr


def test_an_old_driver_is_an_error_for_tao_7_and_otherwise_a_warning(tao, node_label, monkeypatch):
    node_label({"nvidia.com/cuda.driver-version.full": "550.54.15", "nvidia.com/cuda.driver-version.major": "550"})
    [failed] = findings(tao, tao.file(image=TAO_7), code=1)["failed"]
    assert "gpu-2" in failed["message"]
    assert len(findings(tao, tao.file())["warning"]) == 1
    assert findings(tao, tao.file(image=TAO_7, node_selector={"kubernetes.io/hostname": "gpu-1"}))["failed"] == []
    monkeypatch.setenv("TAO_K8S_SKIP_NODE_RUNTIME_CHECK", "1")
    assert "GPU host runtime" in names(findings(tao, tao.file(image=TAO_7))["unchecked"])


def test_paths_are_proven_from_inside_a_pod_as_the_jobs_user(tao):
    (tao.space.volume / "locked").mkdir(mode=0o700)
    (tao.space.volume / "train.json").write_text("{}")
    sources = [{"image_dir": "/data/locked", "json_file": "/data/train.json"}]
    spec = {"dataset": {"train_data_sources": sources, "val_data_sources": [{"json_file": "/data/no such.json"}]}}
    job = {"command": "dino train -e {config_path}", "image": images.TRAINER, "gpu_count": 8}
    as_user = {"spec": {"securityContext": {"runAsUser": 1234}}}
    failed = findings(tao, tao.file(**job, spec=spec, results_root="/data/locked/out", pod_overlay=as_user), code=1)[
        "failed"
    ]

    assert [check["message"] for check in failed] == [
        "/data/locked/out cannot be written by user 1234.",
        "/data/locked cannot be read by user 1234.",
        "/data/no such.json does not exist.",
    ]
    assert "paths" in names(findings(tao, tao.file(**job, spec={"dataset": {"train_data_sources": sources}}))["passed"])
    assert sorted(path.name for path in tao.space.volume.iterdir()) == ["locked", "train.json"]
    assert tao.store.active_ids() == list((tao.store.folder / "runs").iterdir()) == []
    tao.assert_clean()


@pytest.mark.extended
def test_a_probe_that_cannot_start_is_unchecked_and_removed(tao):
    assert "paths" in names(findings(tao, tao.file(image="sandbox.local/absent:1"))["unchecked"])
    assert tao.space.get("jobs") == tao.space.get("pods") == []


def test_never_is_refused_with_what_each_node_lacks_and_opens_no_record(tao):
    answer = tao.json("capacity", tao.file(gpu_count=12), code=1)
    assert answer["verdict"] == "never"
    assert "gpu-1" in " ".join(answer["details"])
    with pytest.raises(Refused, match="can never start"):
        tao.open(gpu_count=12)
    assert tao.json("list") == []


@pytest.mark.extended
def test_later_waits_without_a_pod_until_gpus_are_freed(tao):
    for _ in range(2):
        tao.wait_for_pods(tao.submit(HELD, gpu_count=5), "Running")
    assert [tao.json("capacity", tao.file(gpu_count=count))["verdict"] for count in (3, 4)] == ["now", "later"]
    assert "QueueTimeout" in tao.cli("submit", tao.file(gpu_count=4, queue_timeout=2), "--wait", code=1).stderr

    async def wait(ctx, log):
        planned = await plan_job(ctx, parse_job(tao.job(gpu_count=4)), "kubernetes_default")
        return await wait_for_room(ctx, planned.cluster, planned.demand(ctx.settings), log)

    waiting = tao.start(wait)
    waiting.wait_for("Capacity: later: Waiting for")
    assert len(tao.space.get("pods", selector="tao-airflow/role=job")) == 2
    tao.release()
    assert waiting.result().verdict == "now"


@pytest.mark.extended
def test_waiting_gates_share_their_requests_and_each_passes_when_its_own_job_fits(tao, proxy):
    holders = [tao.submit(HELD, gpu_count=count) for count in (8, 5, 3)]
    for holder in holders:
        tao.wait_for_pods(holder, "Running")
    del proxy.requests[:]

    async def wait(ctx, log):
        async def one(gpus):
            planned = await plan_job(ctx, parse_job(tao.job(gpu_count=gpus)), "kubernetes_default")
            capacity = await wait_for_room(ctx, planned.cluster, planned.demand(ctx.settings), log)
            log(f"{gpus} GPUs: {capacity.verdict}")

        await asyncio.gather(*map(one, [3, 8] * 10))

    waiting = tao.start(wait)
    eventually(lambda: waiting.log.count("Capacity: later") == 20)
    # A list of each of four kinds, the claim and its volume.
    assert len([path for _, path in proxy.requests if "watch=" not in path and "kueue" not in path]) == 6
    tao.space.kubectl("delete", "job", holders[2])
    eventually(lambda: waiting.log.count("3 GPUs: now") == 10)
    assert "8 GPUs" not in waiting.log
    tao.release()
    waiting.result()
    assert waiting.log.count("8 GPUs: now") == 10


def test_without_cluster_wide_rights_capacity_is_unknown_and_the_job_goes_on(tao, tmp_path, monkeypatch):
    tao.space.sandbox.kubectl("delete", "clusterrolebinding", f"tao-airflow-capacity-{tao.space.name}")
    narrow = least_privileged_kubeconfig(tao.space.sandbox, tao.space.name, tmp_path / "narrow", namespace_only=True)
    monkeypatch.setenv("KUBECONFIG", str(narrow))
    answer = tao.json("capacity", tao.file())
    assert (answer["verdict"], "list nodes" in answer["reason"]) == ("unknown", True)
    assert tao.run()["state"] == "COMPLETE"

    role, account = f"nodes-{tao.space.name}", f"--serviceaccount={tao.space.name}:tao-airflow"
    tao.space.sandbox.kubectl("create", "clusterrole", role, "--verb=list,watch", "--resource=nodes")
    tao.space.sandbox.kubectl("create", "clusterrolebinding", role, f"--clusterrole={role}", account)
    answer = tao.json("capacity", tao.file())
    assert (answer["verdict"], "list pods in all namespaces" in answer["reason"]) == ("unknown", True)


def test_with_no_gpu_node_the_gate_names_the_override_which_lets_the_job_wait_for_one(tao):
    resource = f"nvidia.com/mig-{tao.space.name}"
    assert names(findings(tao, tao.file(gpu_resource=resource))["warning"]) == ["GPU nodes"]
    assert "autoscaled" in tao.cli("submit", tao.file(gpu_resource=resource), code=1).stderr

    tao.configure(autoscaled=True)
    watcher = tao.watch(tao.submit(gpu_resource=resource))
    watcher.wait_for("PENDING WaitingForResources")

    def offer(amount):
        status = {"status": {"capacity": {resource: amount}, "allocatable": {resource: amount}}}
        tao.space.sandbox.kubectl(
            "patch", "node", "gpu-1", "--subresource=status", "--type=merge", "-p", json.dumps(status)
        )

    offer("1")
    try:
        assert watcher.result().outcome.state == "COMPLETE"
    finally:
        offer(None)


def test_several_nodes_are_refused_below_kubernetes_1_28():
    job = TaoJob(num_nodes=2)
    assert "1.28" in too_old_for(job, {"major": "1", "minor": "27+", "gitVersion": "v1.27.9-gke.100"})
    assert "1.31" in too_old_for(
        TaoJob(num_nodes=2, min_nodes=1), {"major": "1", "minor": "30", "gitVersion": "v1.30.1"}
    )
    assert not too_old_for(job, {"major": "1", "minor": "28+", "gitVersion": "v1.28.4-eks-a737599"})


@pytest.mark.parametrize("autoscaled", [False, True])
def test_all_pods_are_listed_only_where_they_can_hold_a_job_back(tao, proxy, autoscaled):
    tao.configure(autoscaled=autoscaled, probe_paths=False)
    tao.cli("submit", tao.file(gpu_count=1))
    assert any(path.startswith("/api/v1/pods") for _, path in proxy.requests) != autoscaled
