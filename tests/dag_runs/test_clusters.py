"""A job with several clusters, in a DAG."""

import json

import pytest

from tests.support.airflow_api import add_connection
from tests.support.bucket import Bucket

pytestmark = pytest.mark.timeout(1800)


@pytest.mark.extended
def test_both_forms_pass_over_a_cluster_that_is_down(dag_cases, space, minio, refusing_endpoint):
    airflow, kubeconfig = dag_cases.airflow, space.sandbox.kubeconfig.read_text()
    down = kubeconfig.replace(space.sandbox.server, refusing_endpoint)
    add_connection(airflow, "down", "kubernetes", {"kube_config": down})
    add_connection(airflow, "up", "kubernetes", {"kube_config": kubeconfig, "namespace": space.name})
    lake = json.loads(minio.connection(f"http://{space.sandbox.expose(minio.port)}"))
    add_connection(airflow, "lake", "aws", lake["extra"], login=lake["login"], password=lake["password"])
    job = {"clusters": ["down", "up"], "volumes": [], **Bucket(minio).results}
    for case in [dag_cases.start(form, "true", **job) for form in ("operator_deferred", "group_deferred")]:
        assert case.wait() == "success"
        status = case.xcom(case.watcher, "status")
        assert (status["cluster"], list(status["passed_over"])) == ("up", ["down"])
