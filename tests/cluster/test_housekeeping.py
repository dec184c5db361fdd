"""Old jobs and their results, on a volume and in a bucket."""

import json
import os
import subprocess
import sys

import pytest

WRITE = "head -c 300000 /dev/zero >{results_dir}/model"


def test_jobs_are_cancelled_by_tag_and_deleted_with_their_results(tao):
    old = tao.json("submit", tao.file(WRITE), "--set", "tags.project=demo", "--set", "gpu_count=0", "--wait")
    assert (old["tags"], old["gpu_count"]) == ({"project": "demo"}, 0)
    user = tao.launch(f"sleep 600; cat {old['results_dir']}/model", tags={"project": "demo"}, grace_period=0)
    [kept] = [each for each in tao.json("gc", "--older-than", "0s", "--results")["chores"] if each["subject"] != user]
    assert (kept["subject"], kept["action"]) == (old["id"], "keep")
    assert [(each["id"], each["state"]) for each in tao.json("cancel", "--tag", "project")] == [(user, "CANCELED")]

    planned = tao.json("gc", "--older-than", "0s", "--results", "--dry-run")
    sizes = {each["subject"]: each["bytes"] for each in planned["chores"]}
    assert 300_000 <= sizes[old["results_dir"]] < planned["bytes"] < 600_000
    tao.cli("gc", "--older-than", "0s", "--results")
    assert (tao.json("list"), list((tao.space.volume / "results").iterdir())) == ([], [])
    assert "may have been deleted" in tao.cli("status", old["id"], code=2).stderr
    tao.assert_clean()


@pytest.mark.extended
def test_results_in_a_bucket_are_measured_and_those_of_a_deleted_job_stay(tao, bucket):
    inner = tao.run(WRITE, **bucket.results)
    planned = tao.json("gc", "--older-than", "0s", "--results", "--dry-run")["chores"]
    assert 300_000 <= next(each["bytes"] for each in planned if each["subject"] == inner["results_dir"]) < 400_000
    tao.cli("gc", "--older-than", "0s")

    outer = tao.run("true", results_dir=bucket.results["results_root"], s3_conn_id="lake")["id"]
    apart = tao.run(WRITE, **bucket.results | {"results_root": f"{bucket.url}/apart"})["id"]
    done = json.loads(tao.cli("delete-results", outer, apart, "--yes", "--json", code=1).stdout)
    assert ["error" in each for each in done] == [True, False]
    assert f"also holds the results of job {inner['id']}" in done[0]["error"]
    assert (len(bucket.get(f"{inner['results_dir']}/model")), bucket.names("apart")) == (300_000, [])


@pytest.mark.extended
def test_the_janitor_keeps_a_job_until_its_dag_run_has_ended(tao, tmp_path):
    (dags := tmp_path / "dags").mkdir()
    (dags / "nightly.py").write_text(
        "from airflow.sdk import DAG\nfrom tao_airflow import TaoJanitorOperator, TaoJobOperator\n"
        "with DAG('nightly'):\n"
        f"    TaoJobOperator(task_id='train', job={tao.job()!r}, deferrable=False)"
        " >> TaoJanitorOperator(task_id='gc')\n"
    )
    settings = {"AIRFLOW__CORE__DAGS_FOLDER": str(dags), "AIRFLOW__TAO__KEEP_FOR": "0s"}
    environment = os.environ | settings | {"AIRFLOW_HOME": str(tmp_path / "airflow")}

    def airflow(*arguments):
        subprocess.run([sys.executable, "-m", "airflow", *arguments], env=environment, check=True)
        return tao.store.ids()

    airflow("db", "migrate")
    [first], [second] = (airflow("dags", "test", "nightly") for _ in range(2))
    assert first != second
