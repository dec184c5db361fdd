"""What a Connection to MLflow carries, and which ones cannot promote."""

import asyncio
import json
import ssl
import subprocess

import pytest
from aiohttp import web
from airflow.sdk import DAG

from tao_airflow import TaoJobOperator, TaoPipelineTaskGroup, TaoPromoteOperator
from tao_airflow.errors import InvalidInput, Refused, Unavailable
from tao_airflow.reporting.mlflow.api import connect
from tao_airflow.testing import run_dag


def define(monkeypatch, host, **fields):
    monkeypatch.setenv("AIRFLOW_CONN_REGISTRY", json.dumps({"conn_type": "http", "host": host} | fields))


def test_headers_and_certificates_reach_the_server_and_no_other(monkeypatch, tmp_path):
    pem, key = str(tmp_path / "tls.crt"), str(tmp_path / "tls.key")
    made = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-out", pem, "-keyout", key]
    named = ["-subj", "/CN=mlflow", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(["openssl", "req", "-x509", *made, *named], check=True, capture_output=True)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=pem)
    tls.load_cert_chain(pem, key)
    tls.verify_mode = ssl.CERT_REQUIRED

    async def answer(request):
        if request.path.endswith("moved"):
            return web.Response(status=302, headers={"Location": "/elsewhere"})
        return web.json_response({name.lower(): value for name, value in request.headers.items()})

    async def ask(path="headers", **extra):
        await (runner := web.ServerRunner(web.Server(answer))).setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
            define(monkeypatch, f"https://127.0.0.1:{runner.addresses[0][1]}", password="token", extra=extra)
            async with connect("registry") as mlflow:
                return await mlflow.find(path), mlflow.registry
        finally:
            await runner.cleanup()

    extra = {"verify": pem, "cert": [pem, key], "X-MLFLOW-WORKSPACE": "vision", "headers": {"X-Team": 7}}
    headers, registry = asyncio.run(ask(**extra))
    assert headers.items() >= {"x-mlflow-workspace": "vision", "x-team": "7", "authorization": "Bearer token"}.items()
    assert ({"verify", "cert"} & headers.keys(), registry.endswith("(workspace vision)")) == (set(), True)
    for given, error, message in (
        (extra | {"path": "moved"}, Refused, "answered 302"),
        ({"cert": [pem, key]}, Unavailable, "cannot be reached over TLS"),
        ({"verify": pem}, Unavailable, "MLflow at"),
        ({"verify": f"{pem}.missing"}, InvalidInput, "certificates of Connection 'registry' cannot be read"),
        ({"X-Key": "a\nb"}, InvalidInput, "each on one line"),
    ):
        with pytest.raises(error, match=message):
            asyncio.run(ask(**given))


@pytest.mark.parametrize(
    ("host", "state"),
    [
        ("https://dbc-1.cloud.databricks.com", "failed"),
        ("adb-1.2.azuredatabricks.net/", "failed"),
        ("databricks-uc", "failed"),
        ("https://databricks.company.example", "success"),
    ],
)
def test_unity_catalog_is_refused_before_the_training(monkeypatch, host, state):
    define(monkeypatch, host)
    with DAG("nightly", params={"registry": "registry"}) as dag:
        train = TaoJobOperator(task_id="train", job={"image": "a:1", "command": "a", "results_root": "s3://bucket/r"})
        named = {"name": "main.vision.digits", "metric": "acc", "mlflow_conn_id": "{{ params.registry }}"}
        TaoPromoteOperator(task_id="promote", job_id=train.output, **named)
    run = run_dag(dag)
    assert (run.states["train"], bool(run.jobs)) == (state, state == "success")
    assert ("Unity Catalog" in str(run.errors.get("train"))) == (state == "failed")


def test_the_job_whose_metrics_are_given_is_the_evaluation():
    with DAG("nightly"):
        job = {"image": "a:1", "command": "a", "results_root": "s3://bucket/r"}
        metrics = TaoJobOperator(task_id="evaluate", job=job).output["metrics"]
        task = TaoPromoteOperator(task_id="promote", job_id="a", name="a", metric="acc", metrics=metrics)
        with pytest.raises(InvalidInput, match="minimum is 'high', and must be a number"):
            TaoPromoteOperator(task_id="other", job_id="a", name="a", metric="acc", minimum="high")
    assert (task.evaluation.operator.task_id, task.evaluation.key) == ("evaluate", "job_id")


def test_metrics_that_have_passed_a_threshold_lead_to_the_evaluation_too():
    stages = {"train": {"command": "a"}, "evaluate": {"command": "b {checkpoint}", "threshold": "acc > 0.5"}}
    with DAG("nightly"):
        model = TaoPipelineTaskGroup("model", job={"image": "a:1", "results_root": "s3://bucket/r"}, stages=stages)
        task = TaoPromoteOperator(task_id="promote", job_id=model.job_id, name="a", metric="acc", metrics=model.metrics)
    assert task.evaluation == model.evaluation


@pytest.mark.parametrize(
    "named", [{"name": "team/a"}, {"name": "a:1"}, {"alias": "Latest"}, {"alias": "v12"}, {"alias": "in use"}]
)
def test_a_name_that_mlflow_would_refuse_is_refused_when_the_dag_is_parsed(named):
    usual = {"task_id": "promote", "job_id": "a", "metric": "acc"}
    with pytest.raises(InvalidInput, match="MLflow allows"):
        TaoPromoteOperator(**usual, **{"name": "a"} | named)
    assert TaoPromoteOperator(**usual, name="{{ params.name[:3] }}", alias="v1-live").alias == "v1-live"
