"""Airflow is upgraded from the last release while its tasks are deferred."""

import os

import pytest

from tao_airflow_sandbox.airflow_local import LocalAirflow
from tests.support.airflow_api import trigger
from tests.support.releases import LAST_RELEASE, unpack_release
from tests.support.tao import HELD
from tests.support.waiting import eventually

DAG = """
from airflow.sdk import DAG
from tao_airflow import TaoJobOperator, TaoJobTaskGroup, TaoSweepOperator

JOB = {job!r}
with DAG("upgraded"):
    TaoJobOperator(task_id="job", job=JOB)
    space = {{"env_vars": {{"RATE": {{"choices": [2, 1]}}}}}}
    TaoSweepOperator(task_id="sweep", job=JOB, space=space, metric="loss", trials=2)
with DAG("gated"):
    TaoJobTaskGroup("group", job=JOB | {{"num_nodes": 2, "gpu_count": 8, "nccl_probe": False}})
"""
COMPONENTS = ("triggerer", "scheduler", "dag-processor")


@pytest.mark.xdist_group("own_airflow")
@pytest.mark.timeout(1200)
def test_a_job_a_sweep_and_a_gate_that_the_last_release_deferred_are_finished(tao, tmp_path):
    command = f'{HELD}; echo "{{\\"loss\\": $RATE}}" >>"$TAO_METRICS_FILE"'
    job = tao.job(command, env_vars={"RATE": "9"}, secrets={"KEY": "env:PATH"}, infra_retries=1)
    (tmp_path / "dags").mkdir()
    (tmp_path / "dags/upgraded.py").write_text(DAG.format(job=job))
    ours = {
        name: value for name, value in os.environ.items() if name.startswith(("AIRFLOW__TAO", "KUBEC", "TAO_STATE"))
    }
    environment = ours | {"PYTHONPATH": str(unpack_release(LAST_RELEASE, tmp_path / "release"))}
    with LocalAirflow(tmp_path / "airflow", tmp_path / "dags", environment) as airflow:
        run = trigger(airflow, "upgraded")
        run.wait_for_log("started", "job")
        run.wait_for_task("sweep", "deferred")
        gated = trigger(airflow, "gated")
        gated.wait_for_task("group.capacity", "deferred")
        first = run.xcom("job", "job_id")
        assert "runs_once" not in (tao.store.folder / "runs" / first / "run.json").read_text()  # The release wrote it.

        for name in COMPONENTS:
            airflow.stop(name)
        del airflow.environment["PYTHONPATH"]
        for name in COMPONENTS:
            airflow.start(name)
        eventually(lambda: (tao.status(first)["watched_by"] or "").startswith("triggerer"), 120, interval=1)
        tao.evict(*tao.pods(first))
        eventually(lambda: tao.store.attempt(first).retried_by, 120)
        tao.release()

        assert (run.wait(), gated.wait()) == ("success", "success"), run.log()[-3000:] + gated.log()[-3000:]
        assert run.xcom("job", "status")["attempt"] == 2
        assert [trial["state"] for trial in run.xcom("sweep", "trials")] == ["COMPLETE"] * 2
        assert gated.xcom("group.status", "status")["state"] == "COMPLETE"
    assert tao.store.active_ids() == tao.store.active_sweep_ids() == []
    tao.assert_clean()
