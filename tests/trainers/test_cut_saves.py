"""The real libraries are frozen at random points of a save. What is on disk then is what a kill would leave."""

import json
import random
import select
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from tests.support import trainers
from tests.support.pod_shell import SHELLS, PodShell
from tests.support.sandbox import skip_unless_privileged
from tests.support.tiers import extended

WRITERS = ("Trainer", "Accelerate", "Lightning", "Torch", "Dcp", "Safetensors", "Keras", "Hdf5", "Orbax", "DeepSpeed")
CUTS = 8
pytestmark = pytest.mark.xdist_group("writers")


@pytest.fixture(scope="module")
def writers(real_tao, tmp_path_factory):
    skip_unless_privileged()
    path = ":".join(map(str, [*trainers.folders(5), trainers.installed("writers")]))
    variables = real_tao | {"PYTHONPATH": path, "KERAS_BACKEND": "jax", "DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}
    variables["HOME"] = str(folder := tmp_path_factory.mktemp("writers"))
    command = ["python", Path(__file__).with_name("writers.py")]
    with subprocess.Popen(command, env=variables, cwd=folder, stdin=-1, stdout=-1, text=True, bufsize=1) as process:
        yield process
        process.kill()


def ask(process, *request):
    print(json.dumps(request, default=str), file=process.stdin)
    return lambda: json.loads(process.stdout.readline())


@pytest.mark.parametrize("name", [name if name in ("Trainer", "Dcp") else extended(name) for name in WRITERS])
def test_the_checkpoint_that_is_chosen_loads_and_is_the_last_that_was_finished(writers, tmp_path, name):
    rng, folder, cuts = random.Random(name), tmp_path / "saves", 0
    folder.mkdir()
    for step in (7, 8):
        began = time.monotonic()
        assert ask(writers, name, folder, step)() is None
        seconds = time.monotonic() - began
    while cuts < CUTS:
        step += 1
        assert step < 90, "No save was caught half-way."
        pod, answer = PodShell(tmp_path / str(step), SHELLS[step % 2]), ask(writers, name, folder, step)
        select.select([writers.stdout], [], [], rng.uniform(0, seconds))
        writers.send_signal(signal.SIGSTOP)
        trainers.wait_until_frozen(writers.pid)
        is_finished = bool(select.select([writers.stdout], [], [], 0)[0])
        shutil.copytree(folder, pod.results / "saves")
        writers.send_signal(signal.SIGCONT)
        assert answer() is None
        cuts, seconds = cuts + (not is_finished), seconds * (0.8 if is_finished else 1)

        assert pod.run("true", checkpoint="saves/*") == 0
        loaded = ask(writers, name, pod.results / pod.report["checkpoint"], None)()
        assert loaded in ([step] if is_finished else [step - 1, step]), (pod.lines, sorted(pod.results.rglob("*")))
        shutil.rmtree(pod.root)
