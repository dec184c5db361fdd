"""What needs no cluster. The commands of the pod run in this machine's shell."""

import asyncio
import json
import socket
import subprocess
import sys

import pytest
from click.testing import CliRunner

from tao_airflow.cli import main
from tao_airflow.configuration import read_settings
from tao_airflow.engine.inspection.event_files import copy_what_is_new
from tao_airflow.store.store import Store
from tests.support.stored_jobs import add_job

JOB = "train-000001"


class LocalPod:
    def __init__(self):
        self.outputs = []

    async def check(self, script, *arguments, stdout):
        self.outputs.append(await asyncio.to_thread(subprocess.check_output, ["sh", "-c", script, "sh", *arguments]))
        stdout(self.outputs[-1])


def copy(tmp_path):
    """The number of event files, and what was read of them."""
    count = asyncio.run(copy_what_is_new(pod := LocalPod(), str(tmp_path / "results"), tmp_path / "copy"))
    return count, pod.outputs[1:]


def test_only_what_is_new_in_event_files_is_copied(tmp_path):
    name = "it's $(a) b;c/events.out.tfevents.1"
    assert copy(tmp_path) == (0, [])
    (events := tmp_path / "results" / name).parent.mkdir(parents=True)
    (tmp_path / "results/model.pt").write_text("weights")
    for content, read in ((b"one", [b"one"]), (b"one", []), (b"one two", [b" two"]), (b"anew", [b"anew"])):
        events.write_bytes(content)
        assert (copy(tmp_path), (tmp_path / "copy" / name).read_bytes()) == ((1, read), content)


def test_a_name_cannot_lead_out_of_the_copy(tmp_path):
    for folder in ("a\n3;..", "b\n3;"):
        (tmp_path / "results" / folder).mkdir(parents=True)
        (tmp_path / "results" / folder / "tfevents").write_text("one")
    assert copy(tmp_path) == (0, [])


def refusal(*arguments):
    add_job(Store(read_settings().store), JOB, results_deleted=True)
    command = [sys.executable, "-m", "tao_airflow.cli", "tensorboard", *arguments, "--json"]
    done = subprocess.run(command, capture_output=True, timeout=120)
    return done.returncode, json.loads(done.stdout)["error"]


def test_a_port_that_is_taken_is_bad_input():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code, error = refusal(JOB, "--port", str(taken.getsockname()[1]))
    assert (code, "another --port" in error) == (2, True)


def test_results_that_were_deleted_are_named():
    code, error = refusal(JOB, "--port", "0")
    assert (code, "were deleted" in error) == (1, True)


@pytest.mark.parametrize(("job_id", "code", "message"), [(JOB, 1, "tao-airflow[tensorboard]"), ("absent", 2, "no job")])
def test_a_missing_extra_or_job_is_named(monkeypatch, job_id, code, message):
    add_job(Store(read_settings().store), JOB)
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    result = CliRunner().invoke(main, ["tensorboard", job_id], catch_exceptions=False)
    assert (result.exit_code, message in result.stderr) == (code, True)
