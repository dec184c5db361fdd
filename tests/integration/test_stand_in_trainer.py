"""The stand-in trainer behaves as TAO does wherever the product depends on it."""

import json
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest
import yaml

from tao_airflow.training.metrics.tao_lines import by_epoch, point_of
from tests.support.waiting import eventually


class Trainer:
    def __init__(self, folder):
        self.results = folder / "results"
        self.spec_file = folder / "spec.yaml"

    def start(self, arguments, spec="", network="dino", **environment):
        self.spec_file.write_text(f"results_dir: {self.results}\n{spec}")
        program = f"from tao_airflow_sandbox.stand_in.command import main; raise SystemExit(main({network!r}))"
        action, *overrides = arguments.split()
        inherited = {name: value for name, value in os.environ.items() if name not in {"JOB_ID", "WORLD_SIZE"}}
        return subprocess.Popen(
            [sys.executable, "-c", program, action, "-e", self.spec_file, *overrides],
            stdout=subprocess.PIPE,
            text=True,
            env=inherited | environment,
        )

    def run(self, arguments, spec="", code=0, **options):
        return self.finish(self.start(arguments, spec, **options), code)

    def finish(self, process, code):
        output = process.communicate()[0]
        assert process.returncode == code, output
        assert output.endswith(f"Execution status: {'FAIL' if code else 'PASS'}\n")
        return output

    def status(self, action="train"):
        path = self.results / action / "status.json"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def epochs(self):
        return by_epoch(point_of(f"{number} {json.dumps(line)}") for number, line in enumerate(self.status()))

    def signal(self, process, number):
        eventually(self.epochs, what="the first epoch")
        psutil.Process(process.pid).children()[0].send_signal(number)


@pytest.fixture
def trainer(tmp_path):
    return Trainer(tmp_path)


def test_training_lowers_the_loss_and_reports_in_taos_format(trainer):
    output = trainer.run("train", "train: {num_epochs: 4, optim: {lr: 2e-4}}")
    assert output.startswith("STAND-IN")
    losses = [line["kpi"]["train_loss"] for line in trainer.epochs()]
    assert losses == sorted(set(losses), reverse=True)
    assert [(line["epoch"], line["max_epoch"]) for line in trainer.epochs()] == [(0, 3), (1, 3), (2, 3), (3, 3)]
    first, *_, last = trainer.status()
    assert (first["status"], last["status"], last["message"]) == ("STARTED", "RUNNING", "Train finished successfully.")
    assert re.fullmatch(r"[1-9]\d?/[1-9]\d?/\d{4}", last["date"])
    assert trainer.epochs()[-1]["kpi"]["val_mAP50"] > 0.7
    folder = trainer.results / "train"
    assert (folder / "dino_model_latest.pth").resolve().name == "model_epoch_003_step_01200.pth"
    assert yaml.safe_load((folder / "experiment.yaml").read_text())["train"]["optim"]["lr"] == 0.0002


def test_a_middling_learning_rate_wins(trainer):
    kpis = {}
    for rate in ("2e-6", "2e-4", "2e-2"):
        trainer.run(f"train train.num_epochs=3 train.optim.lr={rate} train.results_dir={trainer.results / rate}")
        kpis[rate] = next(line["kpi"] for line in reversed(trainer.status(rate)) if "epoch" in line)
    assert min(kpis, key=lambda rate: kpis[rate]["val_loss"]) == "2e-4"
    assert max(kpis, key=lambda rate: float(kpis[rate]["val_mAP"])) == "2e-4"


def test_the_chain_from_training_to_an_engine(trainer):
    spec = """
train: {num_epochs: 2}
model: {head: {topk: [1, 3]}}
evaluate: {checkpoint: "${results_dir}/train/classifier_model_latest.pth"}
export: {checkpoint: "${evaluate.checkpoint}", onnx_file: "${results_dir}/${oc.env:MODEL}.onnx"}
gen_trt_engine: {onnx_file: "${export.onnx_file}", trt_engine: "${results_dir}/engine"}
"""
    options = {"network": "classification_pyt", "MODEL": "net"}
    for action in ("train", "evaluate", "export", "gen_trt_engine"):
        trainer.run(action, spec, **options)
    assert (trainer.results / "train/classifier_model_latest.pth").resolve().name == "model_epoch_001.pth"
    scores = trainer.status("evaluate")[-1]["kpi"]
    assert 0.6 < scores["val_acc_1"] < scores["val_acc_3"]
    assert (trainer.results / "net.onnx").read_text() == (trainer.results / "engine").read_text()
    assert [trainer.status(action)[-1]["status"] for action in ("export", "gen_trt_engine")] == ["RUNNING", "SUCCESS"]
    assert "already exists" in trainer.run("export", spec, code=1, **options)


def test_sigterm_saves_a_checkpoint_from_which_training_resumes(trainer):
    spec = "train: {num_epochs: 40, checkpoint_interval: 40}"
    process = trainer.start("train stand_in.seconds_per_epoch=1", spec)
    trainer.signal(process, signal.SIGTERM)
    trainer.finish(process, code=0)
    assert "continuing at epoch" in trainer.run("train", spec)
    assert [line["epoch"] for line in trainer.status() if "epoch" in line] == list(range(40))


def test_an_interrupt_exits_zero_after_a_failure_line(trainer):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # an ignored SIGINT would be inherited
    process = trainer.start("train stand_in.seconds_per_epoch=1 train.num_epochs=100")
    signal.signal(signal.SIGINT, before)
    trainer.signal(process, signal.SIGINT)
    trainer.finish(process, code=0)
    assert trainer.status()[-1]["status"] == "FAILURE"


@pytest.mark.parametrize(("swallowed", "code"), [("false", 1), ("true", 0)])
def test_a_failure_on_request(trainer, swallowed, code):
    trainer.run("train", f"stand_in: {{fail_at_epoch: 2, exit_zero_on_failure: {swallowed}}}", code=code)
    assert [line["epoch"] for line in trainer.epochs()] == [0, 1]
    assert trainer.status()[-1]["status"] == "FAILURE"


@pytest.mark.parametrize(
    ("spec", "complaint"),
    [
        ("dataset: {train_data_sources: [{image_dir: '???'}]}", "value: dataset.train_data_sources[0].image_dir"),
        ("dataset: {train_data_sources: [{image_dir: /no/images, json_file: x}]}", "FileNotFoundError"),
        ("train: {num_epochs: '${epochs}'}", "Interpolation key 'epochs' not found"),
        ("train: {num_epochs: 2, checkpoint_interval: 3}", "Checkpoint interval 3 > Number of epochs 2"),
    ],
)
def test_a_bad_spec_fails(trainer, spec, complaint):
    assert complaint in trainer.run("train", spec, code=1)


def test_it_learns_from_the_data_set_and_ignores_what_it_does_not_need(trainer, tmp_path):
    boxes = [{"category_id": 1 + n % 2, "bbox": [n, n, 400 * (n % 2), 400 - 400 * (n % 2)]} for n in range(20)]
    (tmp_path / "coco.json").write_text(json.dumps({"annotations": boxes}))
    spec = f"""
dataset: {{num_classes: 3, train_data_sources: [{{image_dir: {tmp_path}, json_file: {tmp_path}/coco.json}}]}}
export: {{checkpoint: "???"}}
"""
    assert "must exceed the category id 2" in trainer.run("train dataset.num_classes=2", spec, code=1)
    assert "train: 20 samples" in trainer.run("train", spec)
    assert trainer.epochs()[-1]["kpi"]["val_mAP"] == 1.0


def test_other_ranks_rewrite_their_spec_and_write_no_results(trainer):
    topology = {"WORLD_SIZE": "2", "NODE_RANK": "1", "NUM_GPU_PER_NODE": "4"}
    master = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    trainer.run("train", "train: {num_epochs: 1, num_nodes: 1, num_gpus: 1}", **topology, **master)
    assert yaml.safe_load(trainer.spec_file.read_text())["train"] == {"num_epochs": 1, "num_nodes": 2, "num_gpus": 4}
    assert list((trainer.results / "train").iterdir()) == []
    assert "continuing on this node alone" in trainer.run("train train.num_epochs=1", **topology)
