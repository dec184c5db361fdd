"""The commands of the skill for NVIDIA's agents, taken from its page and run in a shell."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tao_airflow_sandbox import images
from tests.support.tao import HELD
from tests.support.waiting import eventually

PAGE = (Path(__file__).parents[2] / "skills/tao-run-on-airflow/SKILL.md").read_text()
SECTIONS = dict(re.findall(r"^##+ ([^\n]*)\n(.*?)(?=^##|\Z)", PAGE, re.M | re.S))


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S)


@pytest.mark.extended
def test_an_agent_takes_a_bundle_through_the_four_verbs(tao, tmp_path, background):
    tao.configure(probe_paths=False)
    bundle = yaml.safe_load(blocks(PAGE, "yaml")[0])
    bundle |= {"image": images.BUSYBOX, "command": f"cat {{config_path}}; {HELD}"}
    (tmp_path / "bundle.yaml").write_text(yaml.safe_dump(bundle))
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    variables = os.environ | {"PATH": path, "BUNDLE": str(tmp_path / "bundle.yaml"), "HF_TOKEN": "hf_of_the_test"}
    unrun = set(blocks(PAGE, "bash"))

    def run(section, number=0, *, job_id="", then=""):
        unrun.discard(commands := blocks(SECTIONS[section], "bash")[number])
        shell = ["bash", "-euc", commands + then]
        done = subprocess.run(shell, env=variables | {"JOB_ID": job_id}, capture_output=True, text=True, timeout=180)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    assert re.search(r'"verdict": "(now|later)"', run("Preflight"))
    kept, unwanted = (run("submit", then='echo "$JOB_ID"').strip() for _ in range(2))
    assert {job["id"] for job in json.loads(run("submit", 1))} == {unwanted, kept}
    assert json.loads(run("cancel", job_id=unwanted))["state"] == "CANCELED"

    tao.wait_for_pods(kept, "Running")
    eventually(lambda: json.loads(run("status", job_id=kept))["state"] == "RUNNING", 90)
    tao.release()
    ended = json.loads(run("status", 1, job_id=kept))
    assert (ended["state"], ended["results_dir"]) == ("COMPLETE", f"/data/results/{kept}")
    logs = run("logs", job_id=kept)
    assert "num_epochs: 12" in logs
    assert "released" in logs

    record = json.loads((Path(os.environ["TAO_STATE_DIR"]) / f"jobs/{kept}.json").read_text())
    assert (record["platform"], record["backend_ref"]) == ("kubernetes", f"{tao.space.name}/{kept}")
    assert not unrun
    tao.assert_clean()
