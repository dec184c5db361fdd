"""What `make demo`, `make up` and `make down` run, on a sandbox and an Airflow of its own."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pytest

from tao_airflow_sandbox.airflow_client import AirflowClient
from tests.support.airflow_api import Run, query
from tests.support.sandbox import skip_unless_privileged
from tests.support.waiting import eventually

# An idle Airflow costs CPU too, so those beside the shared one take turns.
pytestmark = pytest.mark.xdist_group("own_airflow")


@pytest.fixture
def demo(tmp_path):
    def call(*command):
        arguments = [sys.executable, "-m", "tao_airflow_sandbox.demo", "--dir", tmp_path / "demo", *command]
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

    assert demo("down").stdout == "Stopped all that `make up` started.\n"
    eventually(lambda: not processes_in(tmp_path), what="the demo's processes to end")
    assert demo("down").stdout == "Nothing was running.\n"
    with logged_in(told(demo("up"))) as airflow:
        assert airflow.get(f"/tao/api/jobs/{best}").json()["task"]["local"]
        assert airflow.get(f"{run}/taskInstances/sweep").json()["state"] == "success"


STAGES = ("model.train", "model.evaluate", "model.export")
SERVE = """
import json, pathlib, sys, mlflow, numpy, PIL.Image
model = mlflow.pyfunc.load_model("models:/nightly-digits@champion")
paths, right = sorted(pathlib.Path(sys.argv[1]).glob("*/*.png")), 0
for path in paths:
    image = PIL.Image.open(path).convert("RGB").resize((32, 32), PIL.Image.Resampling.BILINEAR)
    pixels = (numpy.asarray(image) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    [scores] = model.predict(numpy.float32([pixels.transpose(2, 0, 1)])).values()
    right += int(scores.argmax()) == int(path.parent.name)
print(right / len(paths))
"""


class Nights:
    """The DAG tao_nightly after `up`, and what its user sees."""

    def __init__(self, facts, folder):
        self.facts, self.folder = facts, folder
        client = AirflowClient(facts["Airflow UI"], *facts["Login"].split(" / "))
        self.airflow = SimpleNamespace(client=client, home=folder / "airflow")

    def first(self):
        eventually(lambda: self.airflow.client.dag("tao_nightly"), 600, interval=2)
        self.airflow.client.unpause("tao_nightly")
        runs = "select run_id from dag_run where dag_id = 'tao_nightly'"
        return self._ended(eventually(lambda: query(self.airflow, runs), 600, interval=1)[0][0])

    def next(self):
        return self._ended(self.airflow.client.trigger("tao_nightly").run_id)

    def _ended(self, run_id):
        run = Run(self.airflow, "tao_nightly", run_id)
        assert run.wait(1500) == "success", run.log()[-5000:]
        return run

    def in_shell(self, program, *arguments):
        command = ["sh", "-c", '. "$0" && exec "$@"', self.folder / "servers/exports.sh"]
        command += [Path(sys.executable).with_name(program), *arguments]
        own = {"MLFLOW_DISABLE_TELEMETRY": "true", "TMPDIR": str(self.folder.parent)}
        done = subprocess.run(command, env=os.environ | own, cwd=self.folder.parent, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def served_accuracy(self):
        return float(self.in_shell("python", "-c", SERVE, self.folder / "volume/nightly-digits/held_out").split()[-1])

    def registry(self):
        """The newest version, and the champion."""
        url = f"{self.facts['MLflow']}/api/2.0/mlflow/registered-models/get?name=nightly-digits"
        model = httpx.get(url, timeout=180, trust_env=False).json()["registered_model"]
        return model["latest_versions"][0]["version"], model["aliases"][0]["version"]

    def gpu_jobs(self):
        """The classifier's that reached the cluster, by the API server's own log. Helpers have no record."""
        events = map(json.loads, (self.folder / "log/audit").read_text().split("\n")[:-1])
        created = [each["objectRef"] for each in events if each["verb"] == "create" and "objectRef" in each]
        names = {each.get("name") for each in created if each["resource"] == "jobs"}
        return {path.stem for path in self.folder.glob("store/jobs/classification-*.json")} & names


@pytest.mark.extended
@pytest.mark.timeout(4800)
def test_three_nights_make_a_champion_leave_it_alone_and_replace_it(demo, real_tao, tmp_path):
    nights = Nights(told(demo("up")), tmp_path / "demo")
    programs = {each for parent in processes_in(tmp_path) for each in (parent, *parent.children())}
    here = Path("/proc/self/ns/net").readlink()
    on_host = [each for each in programs if Path(f"/proc/{each.pid}/ns/net").readlink() == here]
    listening = {each.laddr for one in on_host for each in one.net_connections() if each.status == "LISTEN"}
    assert {each.ip for each in listening} <= {"127.0.0.1", "::1"}
    assert {httpx.URL(nights.facts[name]).port for name in ("MLflow", "MinIO")} <= {each.port for each in listening}
    assert httpx.get(f"{nights.facts['MinIO']}/datasets", trust_env=False).status_code == 403

    first = nights.first()
    verdict = first.xcom("promote")
    assert (verdict["promoted"], verdict["holder_value"], nights.registry()) == (True, None, ("1", "1"))
    assert nights.served_accuracy() == pytest.approx(verdict["value"], abs=0.02)
    worked = [first.xcom(stage, "job_id") for stage in STAGES]
    assert nights.gpu_jobs() == set(worked)

    second = nights.next()
    assert [second.xcom(stage, "status")["cached_from"] for stage in STAGES] == worked, second.log()[-5000:]
    assert (nights.gpu_jobs(), nights.registry()) == (set(worked), ("1", "1"))

    told(demo("digits", "--inverted"))
    third = nights.next()
    drifted = third.xcom("promote")
    assert "the data s3://datasets/digits/" in third.log("model.train")
    assert (drifted["promoted"], nights.registry()) == (True, ("2", "2"))
    assert drifted["holder_value"] < 0.6 < 0.8 < drifted["value"]
    assert nights.served_accuracy() == pytest.approx(drifted["value"], abs=0.02)
    [rematch] = nights.gpu_jobs() - {*worked, *(third.xcom(stage, "job_id") for stage in STAGES)}
    status = json.loads(nights.in_shell("tao-airflow", "status", rematch, "--json"))
    assert (status["tags"]["model_version"], status["metrics"]["val_acc_1"]) == ("1", drifted["holder_value"])
    assert "Pausing task as DEFERRED" in third.log("promote")

    told(demo("down"))
    eventually(lambda: not any(map(psutil.Process.is_running, programs)), what="the demo's processes to end")
