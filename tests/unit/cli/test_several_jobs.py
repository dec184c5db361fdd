"""`gc`, `cancel`, `delete-results` and `submit --set`, as far as they go without a cluster."""

import json

import pytest
from click.testing import CliRunner

from tao_airflow import TaoClient
from tao_airflow.cli import main
from tao_airflow.cli.job_files import _load
from tao_airflow.configuration import read_settings
from tao_airflow.errors import InvalidInput
from tao_airflow.store.store import Store
from tests.support.stored_jobs import add_job, record_of


@pytest.fixture(autouse=True)
def store():
    store = Store(read_settings().store)
    for job_id, ago in (("old", 72), ("new", 1)):
        add_job(store, job_id, dag_id=None, ago=ago, logs=[[b"x" * 2_000_000]])
    store.update_attempt("old", lambda attempt: attempt.job.update(tags={"project": "demo"}))
    return store


def cli(*arguments, code=0):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def document(*arguments, code=0):
    return json.loads(cli(*arguments, "--json", code=code).stdout)


def test_a_dry_run_shows_sizes_and_another_tools_record_stays(store):
    store.repair_record(record_of("theirs"))
    planned = cli("gc", "--older-than", "2d", "--dry-run")
    assert (planned.stdout.split()[:5], planned.stderr) == (
        ["would", "delete", "old", "2.0", "MB"],
        "That would free 2.0 MB.\n",
    )
    assert 2_000_000 < document("gc", "--older-than", "2d")["bytes"] < 2_010_000
    assert [each["id"] for each in document("list")] == ["new", "theirs"]


def test_one_id_gives_an_object_and_several_a_list():
    one = {"id": "old", "results_dir": "s3://bucket/runs/old", "dry_run": True}
    assert document("delete-results", "old", "--dry-run") == one
    assert document("delete-results", "--tag", "project=demo", "--dry-run") == [one]
    assert len(TaoClient().delete_results(["old", "new"], dry_run=True)) == 2
    assert document("cancel", "old")["state"] == "COMPLETE"
    gone, old = document("cancel", "gone", "old", code=2)
    assert (list(gone), old["state"]) == (["id", "error"], "COMPLETE")
    assert document("cancel", "--tag", "project") == TaoClient().cancel_many(tags={"project": None}) == []


@pytest.mark.parametrize(
    "arguments",
    [
        "gc --results",
        "gc --older-than 1",
        "cancel",
        "delete-results --yes",
        "delete-results old --tag project --yes",
        "delete-results old gone --yes",
        "delete-results old new",
    ],
)
def test_bad_input_deletes_nothing(store, arguments):
    assert document(*arguments.split(), code=2)["error"]
    assert [store.attempt(each).results_deleted for each in store.ids()] == [False, False]


def test_set_changes_a_job_file_before_it_is_checked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "spec.yaml").write_text("train: {lr: 0.1, gpus: [0, 1]}")
    (tmp_path / "job.yaml").write_text("command: train\nspec_file: spec.yaml\nresults_root: s3://b/runs")
    typed = "image=a:1.10 priority=5 env_vars.A=b=1.10 spec.train.gpus[1]=3 results_dir=s3://b/here code=spec.yaml"
    job = _load("job.yaml", None, tuple(typed.split()))
    assert (job.image, job.priority, job.env_vars, job.results_root) == ("a:1.10", 5, {"A": "b=1.10"}, None)
    assert (job.spec, job.code) == ({"train": {"lr": 0.1, "gpus": [0, 3]}}, [str(tmp_path / "spec.yaml")])
    for bad, why in (("priority", "KEY=VALUE"), ("priorty=1", "priority"), ("spec_file=x", "cannot be set")):
        with pytest.raises(InvalidInput, match=why):
            _load("job.yaml", None, ("image=a", bad))
