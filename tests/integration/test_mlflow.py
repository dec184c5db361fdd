"""Tracking and promotion against a real MLflow server, for jobs that are put in the store by hand."""

import asyncio
import socket
from types import SimpleNamespace

import pytest

from tao_airflow import TaoClient
from tao_airflow.configuration import read_settings
from tao_airflow.context import open_context
from tao_airflow.errors import InvalidInput, Unavailable
from tao_airflow.reporting.mlflow import runs
from tao_airflow.reporting.mlflow.api import address_of
from tao_airflow.state.code import Code
from tao_airflow.state.lease import Host
from tao_airflow.state.outcome import Outcome
from tao_airflow.state.pod_facts import PodFacts
from tao_airflow.store.progress import update_progress
from tao_airflow.store.store import Store
from tests.support.stored_jobs import mark, opened

pytestmark = pytest.mark.xdist_group("mlflow")
COMPLETE = Outcome("COMPLETE", "Completed", "Done.")
ODD = 'it\'s "odd" <b>é</b>'


@pytest.fixture
def store():
    return Store(read_settings().store)


def call(work, *arguments, **options):
    async def run():
        async with open_context(Host.WORKER) as ctx:
            return await work(ctx, *arguments, **options)

    return asyncio.run(run())


def start(store, key, experiment, **fields):
    job = {"image": "trainer:1", "command": "train", "tracking": {"mlflow": "mlflow_default", "experiment": experiment}}
    job |= {"volumes": [{"claim": "data", "mount_path": "/data", "sub_path": "team"}], "infra_retries": 1}
    return opened(store, key, job=job | fields.pop("job", {}), results_dir=f"/data/{key}", **fields).id


def report(store, job_id, steps, **values):
    points = [{"line": step, "own": True, "step": step, "kpi": values} for step in steps]
    update_progress(store, job_id, lambda known: known + points)


def end(store, job_id, outcome=COMPLETE):
    def change(attempt):
        attempt.pods = {"pod": PodFacts("pod", 0, checkpoint="model.pt")}
        attempt.outcome, attempt.ended_at, attempt.finalized = outcome, 1.8e9, True
        attempt.mark_cleaned_up()

    store.update_attempt(job_id, change)
    mark(store, job_id, outcome.state)


def test_attempts_are_one_run_that_has_every_value_once(mlflow, store):
    spec = {"layers": [{"size": size} for size in range(150)], "../odd key?": ODD}
    job = {"spec": spec, "env_vars": {"LR": "0.1"}, "tags": {"team": ODD}}
    first = start(store, "a", ODD, job=job, code=Code("c0de", 1, "abc123"))
    report(store, first, range(1200), **{"loss": 1.0, "[bbox] mAP@50": 0.5})

    async def twice_at_once(ctx):
        return await asyncio.gather(runs.track(ctx, first), runs.track(ctx, first))

    assert len(set(call(twice_at_once))) == 1
    end(store, first, Outcome("ERROR", "Evicted", "Evicted.", err_class="ERR_INFRA", retriable=True))
    call(runs.track, first)
    assert mlflow.runs(ODD)[first]["status"] == "RUNNING"

    second = start(store, "b", ODD, job=job, code=Code("c0de", 1, "abc123"), number=2, first_attempt=first)
    store.update_attempt(first, lambda attempt: attempt.link_retry(second))
    report(store, second, range(1190, 1210), loss=1.0)
    end(store, second)
    (store.folder / "tracking" / f"{first}.json").unlink()  # As if its maker had died before saving its id.
    for _ in range(2):
        call(runs.track, second)

    [(name, run)] = mlflow.runs(ODD).items()
    assert (name, run["status"], store.untracked_ids()) == (first, "FINISHED", [])
    assert set(mlflow.history(run, "loss")) == {(step, 1.0) for step in range(1210)}
    assert [step for step, _ in mlflow.history(run, "loss") if step >= 1200] == list(range(1200, 1210))
    assert run["metrics"]["_bbox_ mAP_50"] == 0.5
    assert run["params"].items() >= {("spec.layers.149.size", "149"), ("env_vars.LR", "0.1"), ("image", "trainer:1")}
    assert ODD in run["params"].values()
    own = {"team": ODD, "tao.code": "c0de", "tao.checkpoint": "pvc://data/team/b/model.pt", "tao.job_id": second}
    assert run["tags"].items() >= (own | {"mlflow.source.git.commit": "abc123"}).items()


def test_an_ended_run_shows_the_last_value_of_a_step_that_was_repeated(mlflow, store):
    report(store, job_id := start(store, "a", "repeated"), range(3), loss=9.0)
    call(runs.track, job_id)
    report(store, job_id, range(3), loss=1.0)
    end(store, job_id)
    for _ in range(2):
        call(runs.track, job_id)
    run = mlflow.runs("repeated")[job_id]
    assert (run["metrics"]["loss"], len(mlflow.history(run, "loss"))) == (1, 4)


@pytest.mark.parametrize("fault", ["refuses", "hangs", "no Connection"])
def test_what_was_missed_while_it_was_down_is_caught_up_by_gc(mlflow, store, monkeypatch, fault):
    job_id, said = start(store, "a", fault), []
    report(store, job_id, range(3), loss=2.0)
    end(store, job_id, Outcome("ERROR", "ExitCode", "It exited 1.", err_class="ERR_PROGRAM"))
    with socket.socket() as silent, monkeypatch.context() as patch:
        silent.bind(("127.0.0.1", 0))
        patch.setenv("AIRFLOW_CONN_MLFLOW_DEFAULT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        if fault == "hangs":
            silent.listen()
            patch.setattr(runs, "_AT_THE_END_SECONDS", 0.2)
        elif fault == "no Connection":
            patch.delenv("AIRFLOW_CONN_MLFLOW_DEFAULT")
        call(runs.track_briefly, job_id, said.append)
        if fault == "refuses":
            assert [(action.action, action.failed) for action in TaoClient().gc()] == [("skip", False)]
            with pytest.raises(Unavailable, match="does not answer"):
                TaoClient().model_version("any")
    assert "MLflow is not up to date" in said[0]

    assert [(action.subject, action.action) for action in TaoClient().gc()] == [(job_id, "track")]
    run = mlflow.runs(fault)[job_id]
    assert (run["status"], len(mlflow.history(run, "loss")), TaoClient().gc()) == ("FAILED", 3, [])


@pytest.mark.parametrize(
    ("fields", "address"),
    [
        ({"host": "https://mlflow.example/base/"}, "https://mlflow.example/base"),
        ({"host": "http://mlflow/base", "port": 5000}, "http://mlflow:5000/base"),
        ({"host": "mlflow", "schema": "https"}, "https://mlflow"),
        ({"host": "[::1]:5000/a", "port": 80, "schema": "b/c"}, "http://[::1]:5000/a/b/c"),
        ({"host": "mlflow", "conn_type": "https", "port": 8443, "schema": "base"}, "https://mlflow:8443/base"),
    ],
)
def test_a_connections_address(fields, address):
    assert address_of(SimpleNamespace(**{"conn_type": "http", "schema": None, "port": None} | fields)) == address


@pytest.mark.parametrize("host", [None, "http://", "ada:hunter2@mlflow", "mlflow:port"])
def test_a_host_that_is_no_address_is_refused(host):
    with pytest.raises(InvalidInput, match="needs MLflow's address as its host"):
        address_of(SimpleNamespace(conn_id="mlflow", conn_type="http", schema=None, port=None, host=host))
