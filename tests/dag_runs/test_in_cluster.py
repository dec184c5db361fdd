"""Airflow inside the cluster: the KubernetesExecutor, no Connection and no kubeconfig."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tao_airflow.store.store import Store
from tao_airflow_sandbox import images
from tests.support.airflow_api import trigger
from tests.support.airflow_in_pods import TRIGGERER, WORKER, AirflowInPods
from tests.support.dag_cases import TRAINER
from tests.support.sandbox import Space
from tests.support.tao import evict, leftovers
from tests.support.waiting import eventually

pytestmark = [pytest.mark.extended, pytest.mark.timeout(1800)]
DAG = """
from airflow.sdk import DAG
from tao_airflow import TaoJobOperator

with DAG("in_cluster", render_template_as_native_obj=True):
    TaoJobOperator(task_id="train", job="{{ dag_run.conf.job }}", deferrable=True)
"""


@pytest.fixture
def in_pods(sandbox, space, tmp_path):
    """Airflow has a namespace of its own, and its jobs run in `space`."""
    own = Space(sandbox)
    command = [
        Path(sys.executable).with_name("tao-airflow"),
        "rbac",
        "--namespace",
        space.name,
        "--no-service-accounts",
    ]
    command += ["--service-account-namespace", own.name, "--service-account", WORKER, "--service-account", TRIGGERER]
    rights = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    sandbox.kubectl("apply", "--validate=false", "-f", "-", input=rights)
    (tmp_path / "dags").mkdir()
    (tmp_path / "dags" / "in_cluster.py").write_text(DAG)
    settings = {"STORE": str(tmp_path / "store"), "NAMESPACE": space.name, "TRANSFER_IMAGE": images.RCLONE}
    settings["STORE_IS_SHARED"] = "True"  # Every pod mounts it.
    environment = {f"AIRFLOW__TAO__{name}": value for name, value in settings.items()}
    try:
        with AirflowInPods(tmp_path, tmp_path / "dags", own, environment) as running:
            running.wait_for_dag("in_cluster", "in_cluster.py")
            running.kill("dag-processor")  # It would only use the CPU.
            yield running
    finally:
        own.release()


def requests_of(airflow):
    """From the API server's audit log, each with the name of its service account."""
    prefix = f"system:serviceaccount:{airflow.space.name}:"
    lines = (airflow.space.sandbox.dir / "log" / "audit").read_text().split("\n")[:-1]
    events = [json.loads(line) for line in lines if prefix in line]
    return [(event["user"]["username"].removeprefix(prefix), event) for event in events]


def test_a_deferred_job_outlives_its_workers_pod_and_is_retried_from_the_triggerers(in_pods, space):
    job = {"image": images.BUSYBOX, "command": TRAINER, "gpu_count": 1, "infra_retries": 1}
    job |= {"volumes": [{"claim": space.claim, "mount_path": "/data"}], "results_root": "/data/results"}
    run = trigger(in_pods, "in_cluster", {"job": job | {"env_vars": {"CASE": "/data"}}})
    run.wait_for_log("training began")
    eventually(lambda: not in_pods.space.get("pods", selector="task_id=train"), 600, "the worker's pod to be deleted")
    assert run.task("train")["state"] == "deferred"

    [pod] = [pod for pod in space.get("pods") if pod["status"]["phase"] == "Running"]
    evict(space.sandbox, pod)
    run.wait_for_log("training began", count=2)
    (space.volume / "release").touch()
    assert run.wait() == "success", run.log()[-3000:]

    store, last = Store(in_pods.environment["AIRFLOW__TAO__STORE"]), run.xcom("train")
    first = store.record(last).retry_of
    assert (space.volume / "events").read_text().splitlines() == [f"start {first}", f"stop {first}", f"start {last}"]
    assert run.tries("train") == 1
    assert not leftovers(space)
    requests = requests_of(in_pods)
    creators = {
        event["objectRef"].get("name"): account
        for account, event in requests
        if event["verb"] == "create" and event["requestURI"].partition("?")[0].endswith("/jobs")
        if "dryRun" not in event["requestURI"]
    }
    assert (creators[first], creators[last]) == (WORKER, TRIGGERER)
    assert not [event["requestURI"] for _, event in requests if event["responseStatus"]["code"] in (401, 403)]
