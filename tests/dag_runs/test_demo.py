"""What `make demo`, `make up` and `make down` run, on a sandbox and an Airflow of its own."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support.sandbox import skip_unless_privileged
from tests.support.waiting import eventually

# An idle Airflow costs CPU too, so those beside the shared one take turns.
pytestmark = pytest.mark.xdist_group("own_airflow")


@pytest.fixture
def demo(tmp_path):
    def call(command):
        arguments = [sys.executable, "-m", "tao_airflow_sandbox.demo", "--dir", tmp_path / "demo", command]
        return subprocess.run(arguments, cwd=Path(__file__).parents[2], capture_output=True, text=True)

    skip_unless_privileged()
    yield call
    call("down")


def told(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return dict(re.findall(r"^([A-Z][\w ]+): +(.*)", done.stdout, re.M))


def processes_in(folder):
    return [each for each in psutil.process_iter(["cmdline"]) if str(folder) in " ".join(each.info["cmdline"] or ())]


@pytest.mark.timeout(2400)
def test_the_demo_trains_a_good_model_with_real_tao_and_stops_everything(demo, real_tao, tmp_path):
    done = demo("run")
    facts = told(done)
    accuracy, images = re.match(r"([\d.]+)% on (\d+) held-out", facts["Accuracy"]).groups()
    assert float(accuracy) >= 90
    assert Path(facts["Model"]).is_file()
    splits = [
        {path.name for path in (tmp_path / "demo/volume/digits" / split).glob("*/*.png")}
        for split in ("train", "val", "held_out")
    ]
    assert len(splits[2] - splits[0] - splits[1]) == int(images) > 300
    assert "epoch 1 of 0 to 2" in done.stderr
    assert "model.evaluate: success" in done.stderr
    assert "The GPUs are simulated" in done.stderr
    assert any("Simulated-H100" in path.read_text() for path in tmp_path.glob("demo/store/runs/*/gpus.json"))
    eventually(lambda: not processes_in(tmp_path), what="the demo's processes to end")


@contextmanager
def logged_in(facts):
    user, password = facts["Login"].split(" / ")
    with httpx.Client(base_url=facts["Airflow UI"], timeout=180, trust_env=False) as client:
        token = client.post("/auth/token", json={"username": user, "password": password}).json()["access_token"]
        client.headers["Authorization"] = f"Bearer {token}"
        yield client


@pytest.mark.extended
@pytest.mark.timeout(2400)
def test_up_runs_the_example_sweep_on_loopback_until_down_and_keeps_its_task(demo, tmp_path):
    facts = told(demo("up"))
    assert httpx.URL(facts["Airflow UI"]).host == "127.0.0.1"
    assert processes_in(tmp_path)
    assert "already running" in demo("run").stderr
    with logged_in(facts) as airflow, ThreadPoolExecutor(8) as threads:
        # The Trigger button of a paused DAG also sends its writes at once.
        writes = threads.map(lambda _: airflow.patch("/api/v2/dags/tao_manual", json={"is_paused": False}), range(8))
        assert {answer.status_code for answer in writes} == {200}
        run_id = airflow.post("/api/v2/dags/tao_sweep/dagRuns", json={"logical_date": None}).json()["dag_run_id"]
        run = f"/api/v2/dags/tao_sweep/dagRuns/{run_id}"
        eventually(lambda: airflow.get(run).json()["end_date"], 1200, interval=2)
        assert airflow.get(run).json()["state"] == "success"
        [sweep] = airflow.get("/tao/api/sweeps").json()["sweeps"]
        best = airflow.get(f"{run}/taskInstances/sweep/xcomEntries/job_id").json()["value"]
        assert (sweep["trials"], sweep["best"]["job_id"]) == (6, best)

    assert demo("down").stdout == "Stopped Airflow and the sandbox.\n"
    eventually(lambda: not processes_in(tmp_path), what="the demo's processes to end")
    assert demo("down").stdout == "Nothing was running.\n"
    with logged_in(told(demo("up"))) as airflow:
        assert airflow.get(f"/tao/api/jobs/{best}").json()["task"]["local"]
        assert airflow.get(f"{run}/taskInstances/sweep").json()["state"] == "success"
