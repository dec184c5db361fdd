"""Connections change, and their backends go down, while a triggerer lives on."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest
from kubernetes.config import kube_config

from tao_airflow.errors import Unavailable
from tao_airflow.kube import client
from tao_airflow.kube.credentials import Credentials
from tao_airflow.state.sites import ClusterRef
from tao_airflow.triggers.runner import shared_context, wait_deferred
from tao_airflow.triggers.wait_for import WaitFor
from tests.support.fault_proxy import Fault
from tests.support.tao import HELD

DEFAULT = "AIRFLOW_CONN_KUBERNETES_DEFAULT"


def connection(kubeconfig):
    return json.dumps({"conn_type": "kubernetes", "extra": {"kube_config_path": str(kubeconfig)}})


def as_an_empty_cluster(request):
    if "limit" in request.query:
        return Fault(200, body={"metadata": {"resourceVersion": "1"}, "items": []})
    return Fault(hang=True) if "watch" in request.query else Fault(404)


def defer(tao, job_id):
    return tao.start(lambda ctx, log: wait_deferred(WaitFor("end", job_id), log))


def test_a_trigger_waits_for_a_connection_whose_backend_is_down(tao, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_GPUS", connection(tao.kubeconfig))
    job_id = tao.cli("submit", tao.file(HELD), "--kubernetes-conn-id", "gpus").stdout.strip()
    with monkeypatch.context() as outage:
        outage.delenv("AIRFLOW_CONN_GPUS")
        with monkeypatch.context() as lasting:
            lasting.setenv("AIRFLOW__TAO__OUTAGE_TIMEOUT", "1")
            assert defer(tao, job_id).result()["may_pass"] is True
        trigger = defer(tao, job_id)
        trigger.wait_for("Connection 'gpus' is not defined here")
    trigger.wait_for("started")
    tao.release()
    assert (trigger.result(), tao.store.record(job_id).state) == ({}, "COMPLETE")


def test_a_new_job_is_watched_with_an_edited_connection_while_older_triggers_live(tao, proxy, monkeypatch):
    monkeypatch.setenv(DEFAULT, connection(tao.kubeconfig))
    job_id = tao.launch("echo done")
    proxy.decide = as_an_empty_cluster

    async def beside_an_older_trigger(ctx, log):
        monkeypatch.setenv(DEFAULT, connection(proxy.kubeconfig))
        async with shared_context() as older:
            await older.clusters[ClusterRef()].client.credentials()
            monkeypatch.setenv(DEFAULT, connection(tao.kubeconfig))
            return await wait_deferred(WaitFor("end", job_id), log)

    trigger = tao.start(beside_an_older_trigger)
    assert (trigger.result(), tao.store.record(job_id).state) == ({}, "COMPLETE")
    assert "but the credentials here lead to" in trigger.log


def test_a_dead_address_is_looked_up_again_and_no_other_credentials_stand_in(tao, tmp_path, monkeypatch):
    monkeypatch.setattr(client, "_ADDRESS_TTL_SECONDS", 0)
    dead = tmp_path / "dead"
    dead.write_text(tao.kubeconfig.read_text().replace(tao.space.sandbox.server, "https://127.0.0.1:1"))
    monkeypatch.setenv(DEFAULT, connection(dead))

    async def ask(ctx, log):
        api = ctx.clusters[ClusterRef()]
        await api.client.credentials()
        monkeypatch.delenv(DEFAULT)  # KUBECONFIG would work.
        with pytest.raises(Unavailable):
            await api.version(3)
        monkeypatch.setenv(DEFAULT, connection(tao.kubeconfig))
        return await asyncio.wait_for(api.version(), 60)

    assert tao.start(ask).result()["major"] == "1"


def test_the_store_on_s3_outlives_an_outage_that_takes_its_connection_along(tao, minio, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_RECORDS", minio.connection())
    tao.configure(store=f"s3://records@{minio.bucket()}/tao")
    store = tao.store
    store.replace_json("some", 1)
    monkeypatch.delenv("AIRFLOW_CONN_RECORDS")
    minio.stop()
    try:
        with pytest.raises(Unavailable):
            store.read_json("some")
    finally:
        minio.start()
    assert store.read_json("some") == 1


def test_credentials_that_load_at_once_do_not_meet_a_half_written_certificate(tao, monkeypatch):
    writing = threading.Event()

    def slow_open(path, mode="r", **options):
        if mode == "wb" and not writing.is_set():
            writing.set()
            wait([second], timeout=1)  # The chance to overtake.
        return Path(path).open(mode, **options)

    monkeypatch.setattr(kube_config, "_temp_files", {})
    monkeypatch.setattr(kube_config, "open", slow_open, raising=False)
    with ThreadPoolExecutor(1) as thread:
        second = thread.submit(lambda: writing.wait(60) and Credentials(ClusterRef(), "triggerer"))
        first = Credentials(ClusterRef(), "triggerer")
    assert first.tls.get_ca_certs() == second.result().tls.get_ca_certs() != []
