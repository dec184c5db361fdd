"""What a TAO job hands on, and when it is complete, with the stand-in. `tests/real_tao` has the same with TAO."""

import json
from pathlib import Path

import pytest

from tao_airflow.training.metrics.curves import curves
from tao_airflow_sandbox import images
from tests.support.tiers import extended
from tests.support.waiting import eventually

TRAIN = "classification_pyt train -e {config_path}"
# Lets the first attempt train until the test stops it, and later ones finish at once.
SLOW_ONCE = "pace=0; [ -e /data/began ] || pace=1; touch /data/began; " + TRAIN + " stand_in.seconds_per_epoch=$pace"
SIGNAL = """
{command} & launcher=$!
until grep -qs 'Train metrics' "$TAO_RESULTS_ROOT/train/status.json"; do sleep 0.1; done
kill -TERM $(cat /proc/$launcher/task/$launcher/children); wait
"""


def train(tao, epochs, command=TRAIN, train=None, **fields):
    return tao.run(command, image=images.TRAINER, spec={"train": {"num_epochs": epochs, **(train or {})}}, **fields)


def on_volume(tao, path):
    return tao.space.volume / Path(path).relative_to("/data")


def epoch_in(tao, checkpoint):
    return json.loads(on_volume(tao, checkpoint).read_text())["epoch"]


def trained_epochs(tao, status):
    lines = on_volume(tao, status["results_dir"] + "/train/status.json").read_text().splitlines()
    return [line["epoch"] for line in map(json.loads, lines) if "epoch" in line]


def test_the_metrics_are_the_checkpoints(tao):
    status = train(tao, 3, train={"checkpoint_interval": 2}, results_dir='/data/a "b" [c]')
    losses = curves(tao.store.progress(status["id"]))["series"]["train_loss"]
    assert (status["checkpoint_epoch"], epoch_in(tao, status["checkpoint"]), len(losses)) == (1, 1, 3)
    assert status["metrics"]["train_loss"] == losses[1] != losses[2]
    assert "trained up to epoch 2" in status["message"]


@pytest.mark.extended
def test_the_best_epoch_is_handed_on(tao):
    status = train(tao, 8, train={"optim": {"lr": 5e-3}}, checkpoint="best")
    accuracies = curves(tao.store.progress(status["id"]))["series"]["val_acc_1"]
    assert status["metrics"]["val_acc_1"] == max(accuracies) > accuracies[-1]
    assert accuracies[epoch_in(tao, status["checkpoint"])] == max(accuracies)


@pytest.mark.extended
def test_a_pattern_names_the_checkpoint_of_any_program(tao):
    command = 'cd {results_dir}; mkdir out; echo 1 | tee out/z.ckpt "out/a b.ckpt"; touch -t 202001010000 out/z.ckpt'
    status = tao.run(command, checkpoint="out/*.ckpt")
    assert status["checkpoint"] == f"{status['results_dir']}/out/a b.ckpt"


def test_an_earlier_jobs_finished_training_is_not_passed_off_as_new(tao):
    place = {"results_dir": "/data/nightly", "train": {"checkpoint_interval": 2}, "post_commands": ["echo published"]}
    first, unasked = (train(tao, epochs, **place) for epochs in (3, 4))
    assert (unasked["reason"], unasked["checkpoint"], unasked["metrics"]) == ("EarlierCheckpoint", None, {})
    again, longer = (train(tao, epochs, resume=True, **place) for epochs in (3, 4))
    assert [each["state"] for each in (first, again, longer)] == ["COMPLETE", "ERROR", "COMPLETE"]
    assert (again["reason"], again["attempt"], longer["checkpoint_epoch"]) == ("AlreadyTrained", 1, 3)
    assert ["published" in tao.logs(each["id"]) for each in (first, again, longer)] == [True, False, True]
    assert longer["resumed_from"] == first["id"]


@pytest.mark.extended
def test_a_crash_before_the_first_step_leaves_nothing_to_resume_from(tao):
    crashed, mended = (
        train(tao, 1, f"dino train -e {{config_path}} {argument}", results_dir="/data/run")
        for argument in ("stand_in.fail_at_epoch=0", "")
    )
    assert (crashed["state"], mended["state"]) == ("ERROR", "COMPLETE")
    assert "resume" not in tao.logs(mended["id"])


@pytest.mark.extended
def test_an_interrupted_training_fails_and_runs_no_post_commands(tao):
    command = SIGNAL.replace("{command}", TRAIN + " stand_in.seconds_per_epoch=0.2")
    status = train(tao, 5000, command, post_commands=["echo published"], infra_retries=0)
    assert (status["state"], status["reason"], status["err_class"]) == ("ERROR", "Interrupted", "ERR_INFRA")
    assert tao.logs(status["id"]).count("Execution status: PASS") == 1
    assert "published" not in tao.logs(status["id"])


@pytest.mark.parametrize("as_argument", [False, extended(True)])
def test_a_retry_goes_on_from_its_own_checkpoint_and_not_from_the_one_that_is_named(tao, as_argument):
    named = train(tao, 1)["checkpoint"]
    key = "resume_training_checkpoint_path"
    command, section = (f"{SLOW_ONCE} train.{key}={named}", {}) if as_argument else (SLOW_ONCE, {key: named})
    first = tao.submit(command, image=images.TRAINER, spec={"train": {"num_epochs": 60, **section}})
    watcher = tao.watch(first)
    watcher.wait_for("Progress: epoch 2")
    tao.evict(tao.pods(first)[0])

    status = tao.status(watcher.result().id)
    assert (status["state"], status["attempt"]) == ("COMPLETE", 2)
    assert trained_epochs(tao, status) == curves(tao.store.progress(status["id"]))["x"] == list(range(1, 60))
    # The trainer heard the stop before its launcher, and so had its last words.
    assert "Received SIGTERM" in tao.logs(first, "--exact")


@pytest.mark.extended
def test_a_retry_with_nothing_left_to_train_has_the_metrics_that_nobody_saw(tao):
    command = TRAIN + "; [ -e /data/trained ] || { touch /data/trained; sleep 600; }"
    first = tao.submit(command, image=images.TRAINER, spec={"train": {"num_epochs": 2}})
    eventually((tao.space.volume / "trained").exists, 90, "the training to end")
    tao.evict(tao.pods(first)[0])
    eventually(lambda: not tao.pods(first), 90, "the pod to be gone")

    status = tao.status(tao.watch(first).result().id)
    assert (status["state"], status["attempt"], status["checkpoint_epoch"]) == ("COMPLETE", 2, 1)
    assert status["metrics"].keys() == {"train_loss", "val_loss", "val_acc_1"}
