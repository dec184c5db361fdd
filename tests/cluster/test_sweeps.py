"""Sweeps from the command line, on the sandbox."""

import json

import pytest

from tao_airflow import TaoClient
from tests.support.promotion import promote
from tests.support.waiting import eventually

pytestmark = pytest.mark.xdist_group("mlflow")
# The first trial sets the bar. The others are worse, and would run for ever.
TRAINER = """
test -s /data/set/images.txt || exit 9
if mkdir /data/first; then loss=1 steps=10; else loss=5 steps=3; fi
for step in $(seq $steps); do echo "{\\"step\\": $step, \\"loss\\": $loss}" >>"$TAO_METRICS_FILE"; done
[ $loss = 1 ] || sleep 900
echo "$RATE" >"$TAO_RESULTS_ROOT/model.pt"
"""


def sweep_file(tao, job, **keys):
    space = {"env_vars": {"RATE": {"low": 0.001, "high": 0.1, "log": True}}}
    (path := tao.folder / "sweep.json").write_text(json.dumps({"job": job, "space": space, "metric": "loss"} | keys))
    return str(path)


def test_a_sweep_stages_once_prunes_from_live_metrics_and_is_tracked(tao, minio, mlflow, monkeypatch):
    minio.put(bucket := minio.bucket(), "set/images.txt", b"images")
    monkeypatch.setenv("AIRFLOW_CONN_DATA", minio.connection(f"http://{tao.space.sandbox.expose(minio.port)}"))
    data = {"inputs": {"/data/set": f"s3://{bucket}/set/"}, "s3_conn_id": "data"}
    job = tao.file(TRAINER, **data, checkpoint="model.pt", tracking={"experiment": "sweeps"})
    result = tao.json("sweep", sweep_file(tao, job, trials=3), "--wait")

    best, *pruned = result["trials"]
    assert [trial["state"] for trial in result["trials"]] == ["COMPLETE", "PRUNED", "PRUNED"]
    assert (result["best"], best["value"]) == (best, 1)
    assert float((tao.space.volume / best["checkpoint"].removeprefix("/data/")).read_text()) == best["params"]["RATE"]
    assert [len(tao.store.attempt(trial["job_id"]).helpers) for trial in result["trials"]] == [1, 0, 0]
    assert f"0 *    {best['job_id']}" in tao.cli("status", result["id"]).stdout
    tao.assert_clean()

    tao.cli("gc")  # On a busy machine MLflow may have taken too long.
    runs = mlflow.runs("sweeps")
    parent = runs.pop(result["id"])
    assert (parent["status"], parent["metrics"], parent["tags"]["tao.best.job_id"]) == (
        "FINISHED",
        {"loss": 1},
        best["job_id"],
    )
    found = {name: (run["status"], run["tags"]["mlflow.parentRunId"]) for name, run in runs.items()}
    expected = {trial["job_id"]: ("KILLED", parent["run_id"]) for trial in pruned}
    assert found == expected | {best["job_id"]: ("FINISHED", parent["run_id"])}

    promote(best["job_id"], "swept", metric="loss", upload=False)
    assert TaoClient().model_version("swept")["overrides"]["env_vars"] == {"RATE": str(best["params"]["RATE"])}


def test_a_sweep_runs_in_the_background_without_mlflow_until_it_is_cancelled(
    tao, background, refusing_endpoint, monkeypatch
):
    monkeypatch.setenv("AIRFLOW_CONN_MLFLOW_DEFAULT", refusing_endpoint)
    job = tao.job("sleep 900", tracking={"experiment": "down"})
    sweep_id = tao.cli("sweep", sweep_file(tao, job, trials=9, parallel=2)).stdout.strip()
    eventually(
        lambda: (
            [pod["status"]["phase"] for pod in tao.space.get("pods", selector="tao-airflow/role=job")]
            == ["Running"] * 2
        ),
        240,
    )
    result = tao.json("cancel", sweep_id)
    assert (result["state"], [trial["state"] for trial in result["trials"]]) == ("CANCELED", ["CANCELED"] * 2)
    assert len(tao.store.untracked_ids()) == 3
    tao.assert_clean()
    eventually(lambda: not list((tao.folder / "config").glob("**/sweep.*")), what="the background process to end")
