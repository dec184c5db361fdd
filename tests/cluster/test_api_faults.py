import asyncio
import json
import sys
import tracemalloc
from collections import Counter

import pytest

from tao_airflow.engine import launching
from tao_airflow.engine.watching import watch_attempt
from tao_airflow.kube.client import ApiError
from tao_airflow.state.sites import ClusterRef
from tests.support.fault_proxy import Fault
from tests.support.scenarios import run_to_end
from tests.support.tao import HELD
from tests.support.tiers import extended
from tests.support.waiting import eventually

COUNTED = "echo ran >>/data/runs; echo output"
QUOTA_RACE = 'Operation cannot be fulfilled on resourcequotas "q": the object has been modified'


def runs(tao):
    return (tao.space.volume / "runs").read_text().count("ran")


def test_passing_faults_on_every_call_give_exactly_one_job(tao, proxy, monkeypatch):
    monkeypatch.setenv("MY_KEY", "some-credential")
    tao.configure(outage_timeout=120)
    seen = Counter()

    def decide(request):
        call = (request.method, request.path, "dryRun" in request.query, "watch" in request.query)
        seen[call] += 1
        writes = [Fault(409, QUOTA_RACE), Fault(lose_reply=True)] if request.method != "GET" else []
        return dict(enumerate([Fault(429), Fault(503), *writes], 1)).get(seen[call])

    job_id = tao.open(COUNTED, secrets={"HF_TOKEN": "env:MY_KEY"})
    proxy.decide = decide
    tao.start(launching.launch, job_id).result()
    assert tao.watch(job_id).result().outcome.state == "COMPLETE"

    assert {method for method, *_ in seen} == {"GET", "POST", "PATCH", "DELETE"}
    assert (runs(tao), len(tao.space.get("jobs")), tao.logs(job_id)) == (1, 1, "output\n")
    tao.assert_clean()


def test_a_refusal_is_not_repeated(tao, proxy):
    proxy.decide = lambda request: request.method == "POST" and request.path.endswith("/jobs") and Fault(422, "no")
    assert "422" in tao.cli("submit", tao.file(), code=1).stderr
    # The probe, its form for a cluster that keeps it off GPU nodes, and the job.
    assert sum(method == "POST" and "/jobs" in path for method, path in proxy.requests) == 3


@pytest.mark.extended
def test_a_process_that_dies_at_any_write_leaves_what_the_next_can_finish(tao, proxy, monkeypatch):
    monkeypatch.setenv("MY_KEY", "some-credential")
    job_id = tao.open(COUNTED, secrets={"HF_TOKEN": "env:MY_KEY"})
    fatal = set()

    def decide(request):
        call = (request.method, request.path_qs)
        if request.method != "GET" and call not in fatal:
            fatal.add(call)
            process.kill()
            return Fault(lose_reply=True)
        return None

    async def everything(ctx, log):
        await launching.launch(ctx, job_id, log)
        return await run_to_end(ctx, job_id, log)

    proxy.decide = lambda request: eventually(lambda: process, interval=0.01) and decide(request)
    deaths = -1
    while not tao.store.attempt(job_id).cleanup.is_done and deaths < 30:
        process, deaths = None, deaths + 1
        process = tao.start(everything)
        eventually(lambda process=process: not process.is_alive(), 90, interval=0.05)

    assert deaths >= 5
    assert (tao.status(job_id)["state"], runs(tao), tao.logs(job_id)) == ("COMPLETE", 1, "output\n")
    tao.assert_clean()


@pytest.mark.extended
def test_hung_calls_time_out_and_watching_and_cancelling_recover(tao, proxy):
    tao.configure(outage_timeout=15)
    job_id, hung = tao.submit(HELD), set()

    def hang_once(request):
        call = (request.method, request.path.rpartition("/")[2], "watch" in request.query)
        if call not in hung and call[:2] in (("GET", "pods"), ("GET", "log"), ("DELETE", job_id)):
            return hung.add(call) or Fault(hang=True)
        return None

    proxy.decide = hang_once
    tao.watch(job_id).wait_for("started")
    assert tao.json("cancel", job_id)["state"] == "CANCELED"
    assert len(hung) == 4


def test_a_job_that_ends_while_the_watches_are_expired_gets_its_verdict(tao, proxy):
    watcher = tao.watch(job_id := tao.submit(HELD))
    watcher.wait_for("started")
    proxy.decide = lambda request: Fault(expire=True) if "watch" in request.query else None
    proxy.drop_connections()
    tao.release()
    assert watcher.result().outcome.state == "COMPLETE"
    assert tao.logs(job_id) == "started\nreleased\n"


def test_a_restart_of_the_api_server_is_ridden_out(tao):
    watcher = tao.watch(job_id := tao.submit(HELD))
    watcher.wait_for("started")
    tao.space.sandbox.stop_apiserver()
    try:
        tao.release()
    finally:
        tao.space.sandbox.start_apiserver()
    assert watcher.result(240).outcome.state == "COMPLETE"
    assert tao.logs(job_id) == "started\nreleased\n"


@pytest.mark.parametrize("source", ["exec plugin", extended("token file")])
def test_tokens_that_expire_every_few_seconds_keep_working(tao, proxy, tmp_path, source):
    token_file, refused = tmp_path / "token", []
    token_file.write_text("token-0")
    reply = {"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": {"token": "TOKEN"}}
    program = f"print({json.dumps(reply)!r}.replace('TOKEN', open({str(token_file)!r}).read()))"
    plugin = {"apiVersion": reply["apiVersion"], "command": sys.executable, "args": ["-IS", "-c", program]}
    proxy.config["users"][0]["user"] = {"exec": plugin} if source == "exec plugin" else {"tokenFile": str(token_file)}
    proxy.kubeconfig.write_text(json.dumps(proxy.config))

    def decide(request):
        stale = request.headers.get("Authorization") != f"Bearer {token_file.read_text()}"
        return stale and (refused.append(request.path) or Fault(401, "Unauthorized"))

    proxy.decide = decide
    job_id = tao.submit(f"{HELD}; sleep 600")
    watcher = tao.watch(job_id)
    watcher.wait_for("started")
    token_file.write_text("token-1")
    proxy.drop_connections()
    tao.release()
    watcher.wait_for("released")
    token_file.write_text("token-2")
    assert tao.json("cancel", job_id)["state"] == watcher.result().outcome.state == "CANCELED"
    assert len(refused) >= 2


@pytest.mark.extended
def test_a_lasting_fault_is_said_and_waited_out_and_the_record_stays_true(tao, proxy):
    job_id = tao.submit(HELD)
    tao.configure(outage_timeout=6)
    watcher = tao.watch(job_id)
    watcher.wait_for("started")
    proxy.decide = lambda request: Fault(401, "Unauthorized")
    proxy.drop_connections()
    watcher.wait_for("Still waiting")
    assert "does not accept the credentials" in watcher.log
    assert (tao.store.record(job_id).state, tao.store.record(job_id).terminal_state) == ("UNKNOWN", None)

    proxy.decide = lambda request: None
    assert tao.status(job_id)["state"] == "RUNNING"
    tao.release()
    assert watcher.result().outcome.state == "COMPLETE"


@pytest.mark.extended
def test_the_store_on_s3_rides_out_a_restart(tao, minio, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_RECORDS", minio.connection())
    tao.configure(store=f"s3://records@{minio.bucket()}/tao")
    watcher = tao.watch(job_id := tao.submit(HELD))
    watcher.wait_for("started")
    minio.stop()
    try:
        tao.release()
        tao.wait_for_pods(job_id, "Succeeded")
        assert watcher.is_alive()
    finally:
        minio.start()
    assert watcher.result().outcome.state == "COMPLETE"
    assert (tao.json("list")[0]["state"], tao.logs(job_id)) == ("COMPLETE", "started\nreleased\n")
    assert json.dumps(tao.pods(job_id)).count(minio.secret_key) == 0


def test_many_waiting_jobs_share_their_watches(tao, proxy):
    job_ids = [tao.launch(service_account="absent") for _ in range(6)]
    proxy.requests.clear()
    watchers = tao.start(
        lambda ctx, log: asyncio.gather(
            *(watch_attempt(ctx, ctx.store.blocking.attempt(each), log) for each in job_ids)
        ),
        long_lived=True,
    )
    eventually(lambda: watchers.log.count("PENDING MissingServiceAccount") == len(job_ids))
    assert len(proxy.requests) <= 6  # A list and a watch each for Jobs, pods and events.


def test_more_hung_requests_than_may_start_at_once_do_not_hold_up_the_next(tao, proxy):
    proxy.decide = lambda request: Fault(hang=True) if "/pods/" in request.path else None

    async def ask(ctx, log):
        api = ctx.clusters[ClusterRef()]
        hung = [asyncio.create_task(api.get("Pod", tao.space.name, "some")) for _ in range(20)]
        await asyncio.sleep(0)
        await api.version()
        return [each.cancel() for each in hung]

    assert tao.start(ask).result() == [True] * 20
    assert sum("/pods/" in path for _, path in proxy.requests) <= 20  # None of them had timed out yet.


def test_a_followed_log_holds_little_memory(tao):
    [pod] = tao.wait_for_pods(tao.submit(HELD), "Running")

    async def follow(ctx, log):
        api = ctx.clusters[ClusterRef()]
        await api.version()
        streams = [api.log(tao.space.name, pod["metadata"]["name"], "tao", follow=True) for _ in range(20)]
        tracemalloc.start()
        try:
            for stream in streams:
                assert await anext(stream) == b""
            return tracemalloc.get_traced_memory()[0] / len(streams)
        finally:
            tracemalloc.stop()

    assert tao.start(follow).result() < 100_000


@pytest.mark.parametrize("readyz", [None, Fault(403)], ids=["ready", "readiness-hidden"])
def test_a_403_stands_only_if_a_started_api_server_repeats_it(tao, proxy, readyz):
    faults = {"/readyz": readyz, f"/apis/batch/v1/namespaces/{tao.space.name}/jobs": Fault(403)}
    proxy.decide = lambda request: faults.pop(request.path, None)
    assert tao.start(lambda ctx, _: ctx.clusters[ClusterRef()].items("Job", tao.space.name)).result() == []
    faults["/readyz"] = readyz
    with pytest.raises(ApiError, match="cannot list"):
        tao.start(lambda ctx, _: ctx.clusters[ClusterRef()].items("Job", "kube-system")).result()
