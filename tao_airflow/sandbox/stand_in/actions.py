"""Train, evaluate, export and gen_trt_engine. Every artefact is JSON under the name that TAO would give it."""

import json
import math
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from . import datasets, learning
from .learning import Sample, Weights
from .spec import Spec
from .status import Status

_RECKLESS_RATE = 0.1


class Terminated(Exception):
    pass


@dataclass(frozen=True)
class Experiment:
    network: str
    spec: Spec
    folder: Path
    status: Status
    is_leader: bool


def train(experiment: Experiment) -> None:
    spec = experiment.spec
    epochs = int(spec.get("train.num_epochs", 10))
    checkpoint_every, validate_every = (_interval(spec, name, epochs) for name in ("checkpoint", "validation"))
    learning_rate, seed = float(spec.get("train.optim.lr", 2e-4)), int(spec.get("train.seed", 1234))
    own, held_out = (datasets.load(experiment.network, spec, split) for split in ("train", "val"))
    samples = own or datasets.synthetic("train")
    validation = (held_out or own) if own else datasets.synthetic("val")
    done, weights = _resume(experiment) or (0, learning.untrained(samples + validation))
    stop: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: stop.append(number))
    for epoch in range(done, epochs):
        started = time.monotonic()
        if epoch == spec.get("stand_in.fail_at_epoch"):
            raise RuntimeError(f"The stand-in fails at epoch {epoch}, as stand_in.fail_at_epoch asks")
        while not stop and time.monotonic() - started < float(spec.get("stand_in.seconds_per_epoch", 0)):
            time.sleep(0.02)
        if stop:
            if epoch:
                _save_checkpoint(experiment, epoch - 1, epoch * len(samples), weights)
            raise Terminated(f"Received SIGTERM after {epoch} of {epochs} epochs")
        weights = learning.train_epoch(weights, samples, learning_rate, seed + epoch)
        experiment.status.kpi["train_loss"] = learning.loss(weights, samples)
        if learning_rate >= _RECKLESS_RATE and learning.loss(weights, samples) > math.log(len(weights)):
            raise FloatingPointError(f"Training diverged at a learning rate of {learning_rate}: guessing does better")
        if (epoch + 1) % validate_every == 0:
            experiment.status.kpi.update(_scores(experiment, weights, validation, "val"))
        if (epoch + 1) % checkpoint_every == 0 or epoch + 1 == epochs:
            _save_checkpoint(experiment, epoch, (epoch + 1) * len(samples), weights)
        _report_epoch(experiment.status, epoch, epochs, len(samples), time.monotonic() - started)


def evaluate(experiment: Experiment) -> None:
    weights = _load(experiment, experiment.spec.require("evaluate.checkpoint"))["weights"]
    samples = datasets.load(experiment.network, experiment.spec, "test") or datasets.synthetic("test")
    if max(label for _, label in samples) >= len(weights):
        raise ValueError("The test data has classes that the checkpoint was not trained on")
    experiment.status.kpi.update(_scores(experiment, weights, samples, "test"))
    experiment.status.write("RUNNING", "Test metrics generated.")
    print(_in_words(experiment.status.kpi))


def export(experiment: Experiment) -> None:
    model = _load(experiment, experiment.spec.require("export.checkpoint"))
    target = Path(experiment.spec.require("export.onnx_file"))
    if target.exists():
        raise AssertionError(f"Default onnx file {target} already exists")
    _save(target, model)
    print(f"ONNX file stored at {target}")


def gen_trt_engine(experiment: Experiment) -> None:
    model = _load(experiment, experiment.spec.require("gen_trt_engine.onnx_file"))
    target = Path(experiment.spec.require("gen_trt_engine.trt_engine"))
    _save(target, model)
    print(f"Engine stored at {target}")


ACTIONS: dict[str, Callable[[Experiment], None]] = {
    action.__name__: action for action in (train, evaluate, export, gen_trt_engine)
}


def _interval(spec: Spec, name: str, epochs: int) -> int:
    interval = int(spec.get(f"train.{name}_interval", 1))
    if interval > epochs:
        raise AssertionError(f"{name.capitalize()} interval {interval} > Number of epochs {epochs}.")
    return interval


def _scores(experiment: Experiment, weights: Weights, samples: list[Sample], split: str) -> dict[str, float | str]:
    scores: dict[str, float | str] = {}
    if experiment.network == "dino":
        scores[f"{split}_mAP"] = str(learning.mean_average_precision(weights, samples, least_confidence=0.3))
        scores[f"{split}_mAP50"] = str(learning.mean_average_precision(weights, samples, least_confidence=0))
    else:
        for top in experiment.spec.get("model.head.topk", [1]):
            scores[f"val_acc_{top}"] = learning.accuracy(weights, samples, top)
    if split == "val":
        scores["val_loss"] = learning.loss(weights, samples)
    return scores


def _report_epoch(status: Status, epoch: int, epochs: int, steps: int, seconds: float) -> None:
    status.write(
        "RUNNING",
        "Training loop in progress",
        epoch=epoch,
        max_epoch=epochs - 1,
        step=(epoch + 1) * steps,
        max_step=epochs * steps,
        time_per_epoch=str(timedelta(seconds=seconds)),
        time_per_step=str(timedelta(seconds=seconds / steps)),
        eta=str(timedelta(seconds=seconds * (epochs - epoch - 1))),
    )
    print(f"Epoch {epoch}: {_in_words(status.kpi)}")


def _in_words(kpi: dict[str, float | str]) -> str:
    return ", ".join(f"{name}={float(value):.4f}" for name, value in kpi.items())


def _resume(experiment: Experiment) -> tuple[int, Weights] | None:
    path = experiment.spec.get("train.resume_training_checkpoint_path")
    if not (path := path or next(experiment.folder.glob("*_latest.pth"), None)):
        return None
    checkpoint = _load(experiment, path)
    print(f"Setting resume checkpoint to {path}; continuing at epoch {checkpoint['epoch'] + 1}")
    return checkpoint["epoch"] + 1, checkpoint["weights"]


def _save_checkpoint(experiment: Experiment, epoch: int, step: int, weights: Weights) -> None:
    if not experiment.is_leader:
        return
    if experiment.network == "dino":
        name, latest = f"model_epoch_{epoch:03d}_step_{step:05d}.pth", "dino_model_latest.pth"
    else:
        name, latest = f"model_epoch_{epoch:03d}.pth", "classifier_model_latest.pth"
    classes = experiment.spec.get("dataset.num_classes")
    _save(experiment.folder / name, {"stand_in": True, "epoch": epoch, "num_classes": classes, "weights": weights})
    link = experiment.folder / f".{latest}.new"
    link.unlink(missing_ok=True)
    link.symlink_to(name)
    link.replace(experiment.folder / latest)


def _save(path: Path, model: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.new")
    draft.write_text(json.dumps(model))
    draft.replace(path)


def _load(experiment: Experiment, path: str | Path) -> dict[str, Any]:
    model = dict(json.loads(Path(path).read_text()))
    trained, wanted = model["num_classes"], experiment.spec.get("dataset.num_classes")
    if trained and wanted and trained != wanted:
        raise RuntimeError(f"Error(s) in loading state_dict: size mismatch, {trained} classes against {wanted}")
    return model
