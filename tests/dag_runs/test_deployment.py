"""Airflow as docker-compose.yaml sets it up: Celery on Redis, PostgreSQL, and the store on MinIO."""

import base64
import json
import uuid
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.support.services import Deployment

# Puts a folder where a kubelet puts a pod's credentials, for one process and its children.
AS_IN_A_POD = """
at=/var/run/secrets/kubernetes.io/serviceaccount
mount -t tmpfs tmpfs /var/run/ && mkdir -p $at && cp "$0"/* $at && exec "$@"
"""


pytestmark = [pytest.mark.extended, pytest.mark.xdist_group("own_airflow"), pytest.mark.timeout(1500)]


@pytest.fixture(scope="module")
def namespace(sandbox):
    name = f"deployed-{uuid.uuid4().hex[:8]}"
    yield name
    sandbox.kubectl("delete", "namespace", name, "--wait=false", "--ignore-not-found")


@pytest.fixture(scope="module")
def airflow(sandbox, minio, namespace, tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("deployment"), sandbox, minio, namespace) as deployment:
        deployment.up()
        deployment.wait_until(lambda: deployment.client.dag("tao_train"), "the DAG to be parsed")
        deployment.client.unpause("tao_train")
        yield deployment


def test_training_on_workers_that_share_no_disk(airflow, minio, namespace):
    job_id = train(airflow, minio, namespace)
    # The triggerer archived this log, and a third component reads it.
    archived = airflow.run("scheduler", ["tao-airflow", "logs", job_id]).stdout
    assert "Epoch 5:" in archived
    assert not list(airflow.folder.glob(f"*/**/{job_id}.json"))


@pytest.mark.parametrize("service", ["api-server", "scheduler", "dag-processor", "triggerer", "worker"])
def test_the_health_check_passes(airflow, service):
    airflow.wait_until(lambda: airflow.is_healthy(service), f"the health check of {service}")


def test_a_store_on_a_local_disk_is_refused(airflow, sandbox, namespace):
    def jobs():
        return set(sandbox.kubectl("get", "jobs", "--namespace", namespace, "-o", "name").split())

    before = jobs()
    with airflow.changed("worker", AIRFLOW__TAO__STORE=str(airflow.folder / "worker/store")):
        run = airflow.run_dag("tao_train", "failed")
    assert run.task_states()["train.preflight"] == "failed"
    assert "is on a local disk, which the workers of CeleryExecutor" in airflow.task_logs("worker", run)
    assert jobs() <= before


@pytest.fixture
def no_connection(airflow):
    airflow.client.call("DELETE", "/connections/kubernetes_default")
    yield
    airflow.initialize()


@pytest.mark.usefixtures("no_connection")
def test_training_with_in_cluster_credentials(airflow, sandbox, minio, namespace, tmp_path):
    account = tmp_path / "account"
    account.mkdir()
    cluster = json.loads(sandbox.kubectl("config", "view", "--flatten", "-o", "json"))["clusters"][0]["cluster"]
    (account / "ca.crt").write_bytes(base64.b64decode(cluster["certificate-authority-data"]))
    (account / "token").write_text(sandbox.kubectl("create", "token", "tao-airflow", "--namespace", namespace).strip())
    server = urlsplit(sandbox.server)
    with airflow.changed(
        "worker",
        "triggerer",
        through=["unshare", "--mount", "--propagation=private", "sh", "-c", AS_IN_A_POD, account],
        KUBERNETES_SERVICE_HOST=server.hostname,
        KUBERNETES_SERVICE_PORT=str(server.port),
    ):
        train(airflow, minio, namespace)


def train(airflow, minio, namespace):
    run = airflow.run_dag("tao_train", "success")
    job_id, checkpoint = run.xcom("train.status"), run.xcom("train.status", "checkpoint")
    record = json.load(minio.client.get_object(Bucket=airflow.bucket, Key=f"store/jobs/{job_id}.json")["Body"])
    assert (record["terminal_state"], record["backend_ref"]) == ("COMPLETE", f"{namespace}/{job_id}")
    assert json.loads((airflow.volume / Path(checkpoint).relative_to("/data")).read_text())["epoch"] == 5
    assert "Epoch 5:" in airflow.task_logs("triggerer", run)
    return job_id
