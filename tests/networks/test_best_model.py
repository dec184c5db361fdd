"""The example from new data to a promoted model, with real TAO, Airflow and MLflow. CI does not run it."""

import shutil
from pathlib import Path

import pytest

from tao_airflow_sandbox.airflow_local import LocalAirflow
from tests.support.airflow_api import Run, query, trigger
from tests.support.preload import preload
from tests.support.waiting import eventually

PATIENCE = 1500


@pytest.mark.timeout(2 * PATIENCE)
def test_new_data_ends_in_a_champion_which_only_a_better_model_replaces(real_tao, sandbox, mlflow, tmp_path):
    dags = Path(shutil.copytree(Path(__file__).parents[2] / "dags", tmp_path / "dags"))
    for path in dags.glob("*.py"):
        text = path.read_text().replace("Param(12,", "Param(2,")
        path.unlink()
        if path.stem == "tao_best_model":
            path.write_text(text)
        elif path.stem == "tao_digits":  # Only the task that brings the data.
            path.write_text(text.partition("    model = ")[0])
    preload(tmp_path / "airflow")
    own = {"AIRFLOW__TAO__STORE": str(tmp_path / "store"), "AIRFLOW_CONN_MLFLOW_DEFAULT": mlflow.connection}
    with LocalAirflow(tmp_path / "airflow", dags, sandbox.environment() | own) as airflow:
        airflow.wait_for_dag("tao_best_model", "tao_best_model.py")
        airflow.client.call("PATCH", "/dags/tao_best_model", {"is_paused": False})
        trigger(airflow, "tao_digits")
        runs = "select run_id from dag_run where dag_id = 'tao_best_model'"
        first = Run(airflow, "tao_best_model", eventually(lambda: query(airflow, runs), PATIENCE, interval=1)[0][0])
        assert first.wait(PATIENCE) == "success", first.log()[-5000:]
        second = trigger(airflow, "tao_best_model", {"trials": 1})
        assert second.wait(PATIENCE) == "success", second.log()[-5000:]

        champion, winner = (second.xcom("promote")[each] for each in ("holder_value", "value"))
        assert (first.xcom("promote")["promoted"], first.xcom("promote")["value"]) == (True, champion)
        holder = mlflow.call("registered-models/alias", name="digits", alias="champion")["model_version"]
        assert holder["version"] == ("2" if winner > champion else "1")
        [scores] = mlflow.load("models:/digits@champion", [[[[0.0] * 32] * 32] * 3])["outputs"].values()
        assert len(scores[0]) == 10
        assert sum("mlflow.parentRunId" in run["tags"] for run in mlflow.runs("digits").values()) == 3
