"""A store that each release wrote: a job that was evicted and retried, and a sweep of one trial."""

import json
import shutil
from pathlib import Path

import pytest

from tao_airflow import TaoClient
from tao_airflow.state.attempt import Attempt
from tao_airflow.store.store import Store

SAMPLES = Path(__file__).parents[2] / "samples"


@pytest.fixture(params=["0.1.0", "0.2.0"])
def store(request, tmp_path, monkeypatch):
    monkeypatch.setenv("TAO_STATE_DIR", str(shutil.copytree(SAMPLES / f"store-{request.param}", tmp_path / "store")))
    return Store(str(tmp_path / "store"))


def test_its_jobs_and_its_sweep_open(store):
    client = TaoClient()
    found = [(job["attempt"], job["reason"], job["warnings"]) for job in client.list(name="detector")]
    assert found == [(2, "Completed", []), (1, "Evicted", [])]
    assert client.logs("detector-9ce0d0") == "started\nstep 1\ndone\n"
    [sweep_id] = store.sweep_ids()
    assert client.sweep_status(sweep_id)["best"]["number"] == 0


def test_an_attempt_that_is_written_again_keeps_every_field(store):
    for path in store.folder.glob("runs/*/run.json"):
        before = json.loads(path.read_text())
        store.update_attempt(path.parent.name, Attempt.mark_results_deleted)
        after = json.loads(path.read_text())
        assert before.pop("job").items() <= after["job"].items()
        assert {name: after[name] for name in before} == before | {"results_deleted": True}


def test_every_stored_field_of_an_attempt_is_read(store):
    """One that is only carried along would pass the test above. `plan_digest` served a step that is gone."""
    for path in store.folder.glob("runs/*/run.json"):
        stored, read = json.loads(path.read_text()), store.attempt(path.parent.name).to_stored()
        assert stored.keys() - read.keys() <= {"plan_digest"}
        assert read["cluster_marks"] == stored["cluster_marks"] != []


def test_a_lease_opens():
    holders = Store(str(SAMPLES / "store-0.2.0")).leases.holders(now=1_800_001_050)
    assert {name: (lease.host, lease.pid) for name, lease in holders.items()} == {"detector-9ce0d0": ("worker", 71)}


@pytest.mark.parametrize(
    ("fields", "retries", "runs_once"),
    [
        ({"command": "dino train", "action": "train"}, 3, False),
        ({"checkpoint": "*.pt"}, 3, False),
        ({}, 0, True),
        ({"priority": 0}, 0, False),
        ({"infra_retries": 0, "queue": {"kueue": "team"}}, 0, False),
    ],
)
def test_a_job_of_0_1_0_keeps_the_retries_that_it_was_submitted_with(fields, retries, runs_once):
    stored = json.loads((SAMPLES / "store-0.1.0/runs/detector-9ce0d0/run.json").read_text())
    del stored["job"]["infra_retries"]
    attempt = Attempt.from_stored(stored | {"job": stored["job"] | fields})
    assert (attempt.job_field("infra_retries"), attempt.runs_once) == (retries, runs_once)
