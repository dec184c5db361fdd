"""What `make demo`, `make up` and `make down` run, on a sandbox and an Airflow of its own."""

import re
import subprocess
import sys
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
    eventually(lambda: not processes_in(tmp_path), what="the demo's processes to end")


@pytest.mark.extended
def test_up_leaves_the_ui_on_loopback_until_down(demo, tmp_path):
    facts = told(demo("up"))
    user, password = facts["Login"].split(" / ")
    assert httpx.URL(facts["Airflow UI"]).host == "127.0.0.1"
    login = {"username": user, "password": password}
    assert httpx.post(f"{facts['Airflow UI']}/auth/token", json=login, timeout=180, trust_env=False).is_success
    assert processes_in(tmp_path)
    assert "already running" in demo("run").stderr

    assert demo("down").stdout == "Stopped Airflow and the sandbox.\n"
    eventually(lambda: not processes_in(tmp_path), what="the demo's processes to end")
    assert demo("down").stdout == "Nothing was running.\n"
