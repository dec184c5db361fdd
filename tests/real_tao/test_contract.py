"""The stand-in trainer and NVIDIA's TAO, through the same cases: all that the product reads of them must agree."""

import json
import os
import re
import subprocess
import sys

import psutil
import pytest
import yaml

from tao_airflow.training.metrics.tao_lines import by_epoch, point_of
from tao_airflow_sandbox.real_tao import environment
from tests.support import tao_data
from tests.support.waiting import eventually

_STAND_IN = "import sys; from tao_airflow_sandbox.stand_in.command import main; sys.exit(main(sys.argv.pop(1)))"
# TAO also copies lines of its log into status.json, as RUNNING.
_TELLS_PROGRESS = re.compile(r"^Training loop|metrics generated|finished successfully|^Resuming training")


class Trainer:
    def __init__(self, is_real, network, folder):
        self.is_real, self.folder = is_real, folder / ("real" if is_real else "stand-in")
        self.results = self.folder / "results/train"
        spec = tao_data.write(network, self.folder / "data") | {"results_dir": str(self.results.parent)}
        spec_file = self.folder / "spec.yaml"
        spec_file.write_text(yaml.safe_dump(spec))
        self._command = [*([] if is_real else [sys.executable, "-c", _STAND_IN]), network, "train", "-e", spec_file]
        self._process = None

    def start(self, *arguments, stand_in=()):
        with (self.folder / "log").open("ab") as log:
            self._process = subprocess.Popen(
                [*self._command, *arguments, *(() if self.is_real else stand_in)],
                env=environment.variables() if self.is_real else os.environ,
                cwd=self.folder,
                stdout=log,
                stderr=log,
            )
        return self

    def script_after_one_epoch(self):
        def trained():
            assert self._process.poll() is None, (self.folder / "log").read_text()
            return "Train metrics" in str(self.lines())

        eventually(trained, 600, "the first epoch", interval=0.05)
        [child] = psutil.Process(self._process.pid).children()
        assert "--config-name" in child.cmdline()
        return child

    def kill(self):
        if self._process and self._process.poll() is None:
            for process in (*psutil.Process(self._process.pid).children(recursive=True), self._process):
                process.kill()

    def lines(self):
        status = self.results / "status.json"
        lines = [json.loads(line) for line in status.read_text().split("\n")[:-1]] if status.exists() else []
        return [line for line in lines if line["status"] != "RUNNING" or _TELLS_PROGRESS.search(line["message"])]

    def seen(self):
        """Without what depends on the model: the values of the KPIs, and the number of steps in an epoch."""
        code, lines = self._process.wait(600), self.lines()
        points = [point_of(f"{number} {json.dumps(line)}") for number, line in enumerate(lines)]
        [link] = list(self.results.glob("*_latest.pth")) or [None]
        return {
            "exit code": code,
            "last words": re.findall(r"Execution status: (\w+)", (self.folder / "log").read_text(errors="replace"))[-1],
            "lines": [
                (
                    line["status"],
                    line["message"].partition(":")[0],
                    line.get("epoch"),
                    line.get("max_epoch"),
                    kpis(line),
                )
                for line in lines
            ],
            "epochs": {point["epoch"]: sorted(point["kpi"]) for point in by_epoch(points)},
            "checkpoints": sorted(without_step(path.name) for path in self.results.glob("*.pth")),
            "latest": link and without_step(link.readlink().name),
        }


def kpis(line):
    return {name: type(value) for name, value in line.get("kpi", {}).items()}


def without_step(name):
    return re.sub(r"step_0*[1-9]\d*", "step_N", name)


@pytest.fixture
def trainers(real_tao, tmp_path):
    made = []

    def make(network):
        made.extend(Trainer(is_real, network, tmp_path) for is_real in (True, False))
        return made

    yield make
    for trainer in made:
        trainer.kill()


@pytest.mark.extended
def test_success_with_intervals_and_then_a_resume(trainers):
    both = trainers("classification_pyt")
    intervals = ("train.checkpoint_interval=2", "train.validation_interval=2")
    real, stand_in = [trainer.start("train.num_epochs=3", *intervals).seen() for trainer in both]
    assert stand_in == real
    assert (real["exit code"], real["latest"]) == (0, "model_epoch_001.pth")
    assert real["epochs"] == {0: ["train_loss"], 1: ["train_loss", "val_acc_1", "val_loss"], 2: ["train_loss"]}

    real, stand_in = [trainer.start("train.num_epochs=4", *intervals).seen() for trainer in both]
    assert stand_in == real
    assert [line[2] for line in real["lines"] if line[2] is not None] == [0, 1, 2, 2, 3]


@pytest.mark.extended
def test_a_crash_in_the_first_step(trainers):
    def crashed(trainer):
        if trainer.is_real:  # Validation's sanity check passes, and training meets a category that it has no class for.
            data = trainer.folder / "data"
            boxes = json.loads((data / "boxes.json").read_text())
            boxes["annotations"] = [box | {"category_id": 7} for box in boxes["annotations"]]
            (data / "wrong.json").write_text(json.dumps(boxes))
            return trainer.start(f"dataset.train_data_sources.0.json_file={data}/wrong.json").seen()
        return trainer.start("stand_in.fail_at_epoch=0").seen()

    real, stand_in = map(crashed, trainers("dino"))
    assert stand_in == real
    assert (real["exit code"], real["latest"]) == (1, "model_epoch_000_step_00000.pth")


@pytest.mark.extended
def test_sigterm_to_the_trainer(trainers):
    def terminated(trainer):
        trainer.start(
            "train.num_epochs=500", "train.checkpoint_interval=500", stand_in=["stand_in.seconds_per_epoch=1"]
        )
        trainer.script_after_one_epoch().terminate()
        seen = trainer.seen()
        # How far each got is a matter of timing.
        return seen | {
            "lines": seen["lines"][:5],
            "finished": any("finished" in line[1] or line[0] == "FAILURE" for line in seen["lines"]),
            "epochs": seen["epochs"][0],
            "checkpoints": len(seen["checkpoints"]),
            "latest": re.sub(r"\d", "0", seen["latest"]),
        }

    real, stand_in = map(terminated, trainers("dino"))
    assert stand_in == real
    assert (real["exit code"], real["last words"], real["finished"], real["checkpoints"]) == (0, "PASS", False, 2)
