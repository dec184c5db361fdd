"""Curves, and the checkpoint with its metrics, from status lines in the order in which TAO writes them."""

import json

import pytest

from tao_airflow.training.metrics.curves import curves
from tao_airflow.training.metrics.history import MAX_POINTS, carried_over, merge_history
from tao_airflow.training.metrics.latest import latest_values
from tao_airflow.training.metrics.tao_lines import by_epoch, points_of
from tao_airflow.training.tao.checkpoints import SavedFiles, choose
from tao_airflow.training.tao.networks.catalog import find_network

LINK = "train/classifier_model_latest.pth"


def history(accuracies, first=0, line=1, metric="val_acc_1"):
    """None stands for an epoch without validation. An epoch has ten steps, and its loss is 100 less its number."""
    lines, kpi = [{"status": "STARTED", "message": "Starting Training Loop."}], {}
    for epoch, accuracy in enumerate(accuracies, first):
        if accuracy is not None:
            lines.append({"message": "Eval metrics generated.", "kpi": (kpi := {metric: accuracy})})
        lines.append({"epoch": epoch, "step": 10 * epoch + 10, "message": "Training loop in progress", "kpi": kpi})
        lines.append({"message": "Train metrics generated.", "kpi": (kpi := {"train_loss": 100 - epoch})})
    lines.append({"message": "Train finished successfully.", "kpi": kpi})
    return points_of(None, [f"{number} {json.dumps(each)}" for number, each in enumerate(lines, line)])


def chosen(points, names, target="", network="classification_pyt", action="train", **job):
    files = SavedFiles({f"train/{name}": 5 for name in names}, target)
    return choose({"command": f"{network} {action} -e {{config_path}}", **job}, LINK, files, by_epoch(points))


def saved(*epochs):
    return ["classifier_model_latest.pth", *(f"model_epoch_{epoch:03d}.pth" for epoch in epochs)]


def test_each_value_is_plotted_at_the_epoch_that_it_was_measured_of():
    assert curves(history([None, 0.5, None, 0.5])) == {
        "axis": "epoch",
        "x": [0, 1, 2, 3],
        "series": {"train_loss": [100, 99, 98, 97], "val_acc_1": [None, 0.5, None, 0.5]},
    }


def test_a_sanity_check_before_training_is_no_epochs_score():
    sanity = {"line": 0, "message": "Eval metrics generated.", "kpi": {"val_acc_1": 0.1}}
    assert by_epoch([sanity, *history([None])])[0]["kpi"] == {"train_loss": 100}


def test_values_of_steps_stay_with_their_steps():
    points = [{"line": 1, "step": 5, "kpi": {"loss": 2.0}}, {"line": 2, "step": 6, "kpi": {"loss": 1.0}}]
    assert curves([*points, {"line": 3, "epoch": 0}]) == {"axis": "step", "x": [5, 6], "series": {"loss": [2.0, 1.0]}}
    assert curves(carried_over(points))["x"] == [5, 6]


def test_curves_run_through_all_attempts():
    second = merge_history(carried_over(history([0.1, 0.2, 0.3])), history([0.35, 0.4], first=2, line=6))
    assert curves(second)["series"]["val_acc_1"] == [0.1, 0.2, 0.35, 0.4]
    with_nothing_left = merge_history(carried_over(second), history([], line=20))
    assert curves(with_nothing_left) == curves(second)
    assert (latest_values(with_nothing_left)["epoch"], latest_values(with_nothing_left)["kpi"]["val_acc_1"]) == (3, 0.4)


def test_a_long_history_keeps_its_values_at_their_epochs_and_its_best():
    accuracies = [0.9 if epoch == 1234 else (epoch % 97) / 200 for epoch in range(9000)]
    points, kept = history(accuracies), []
    for start in range(0, len(points), 1000):
        kept = merge_history(kept, points[start : start + 1000])
        assert len(kept) <= MAX_POINTS
    epochs = {point["epoch"]: point["kpi"] for point in by_epoch(kept)}
    assert {1234, 8999} <= epochs.keys()
    assert all(kpi == {"val_acc_1": accuracies[epoch], "train_loss": 100 - epoch} for epoch, kpi in epochs.items())


def test_a_long_history_without_epochs_keeps_its_best_its_start_and_its_files():
    steps = [{"line": at, "step": at, "kpi": {"loss": -1 if at == 1235 else 1}} for at in range(1, 6000)]
    start, files = {"line": 0, "status": "STARTED"}, {"line": 6000, "saved_files": {"a.pth": 1}}
    kept = merge_history(None, [start, *steps, files])
    assert len(kept) <= MAX_POINTS
    assert (kept[0], kept[-2:], steps[1234] in kept) == (start, [steps[-1], files], True)


def test_networks_that_count_otherwise():
    line = '1 {"epoch": 3, "max_epoch": 4, "eta": "0:00:26.591300"}'
    assert points_of(find_network("pointpillars"), [line]) == [
        {"line": 1, "epoch": 3, "max_epoch": 3, "eta": "0:00:26"}
    ]
    assert points_of(find_network("bevfusion"), [line]) == [{"line": 1, "step": 3, "eta": "0:00:26"}]


@pytest.mark.parametrize("target", ["model_epoch_001.pth", ""], ids=["a link", "a copy from a bucket"])
def test_the_metrics_are_those_of_the_last_epoch_that_was_saved(target):
    found = chosen(history([0.1, 0.2, 0.3]), saved(1), target)
    assert found[:3] == (LINK, 1, {"val_acc_1": 0.2, "train_loss": 99})
    assert "trained up to epoch 2" in found.note


def test_a_checkpoint_that_was_not_validated_has_no_other_epochs_score():
    assert chosen(history([None, 0.5, None]), saved(0, 1, 2), "model_epoch_002.pth")[1:] == (2, {"train_loss": 98}, "")


def test_a_checkpoint_from_within_an_epoch_has_no_metrics():
    name = "model_epoch_001_step_00015.pth"
    assert chosen(history([0.1, 0.2]), [name, "dino_model_latest.pth"], name, "dino").metrics == {}


@pytest.mark.parametrize(
    ("choice", "names", "path", "accuracy"),
    [
        ("best", saved(0, 1, 2, 3), "model_epoch_002.pth", 0.9),
        ("best", saved(1, 3), "model_epoch_001.pth", 0.7),
        ("best", [*saved(1, 3), "model_best_002.pth"], "model_best_002.pth", 0.9),
        ("best", ["model_epoch_002-EMA.pth", *saved(2, 3)], "model_epoch_002-EMA.pth", 0.9),
        ("best", saved(1, 99), "model_epoch_001.pth", 0.7),
        (0, saved(0, 1, 2, 3), "model_epoch_000.pth", 0.1),
        ("train/model_best_*.pth", [*saved(3), "model_best_001.pth", "model_best_002.pth"], "model_best_002.pth", 0.9),
    ],
)
def test_the_choice_of_checkpoint(choice, names, path, accuracy):
    found = chosen(history([0.1, 0.7, 0.9, 0.4]), names, checkpoint=choice)
    assert (found.path, found.metrics["val_acc_1"]) == (f"train/{path}", accuracy)


@pytest.mark.parametrize(
    ("metric", "spec", "epoch"),
    [
        ("val_acc_5", {}, 1),
        ("val_loss", {}, 0),
        ("val_mae", {"train": {"checkpointer": {"monitor": "val_mae"}}}, 0),
        ("val_acc_1", {"train": {"checkpointer": {"monitor": "train_loss"}}}, 2),
        ("val_acc_1", {"train": {"checkpointer": {"monitor": "val_acc_1", "mode": "min"}}}, 0),
    ],
)
def test_best_goes_by_the_metric_that_the_run_reports_and_its_direction(metric, spec, epoch):
    assert chosen(history([0.1, 0.9, 0.5], metric=metric), saved(0, 1, 2), checkpoint="best", spec=spec).epoch == epoch


@pytest.mark.parametrize(
    ("choice", "said"),
    [("best", "no saved epoch has a finite val_acc_1"), (0, "epoch 0 was not"), ("*.pt", "nothing whole in")],
)
def test_no_other_checkpoint_takes_the_place_of_one_that_is_missing(choice, said):
    found = chosen(history([0.5, float("nan")]), saved(1), checkpoint=choice)
    assert found.path is None
    assert said in found.note
    assert choose({"command": "dino train -e x", "checkpoint": choice}, LINK, None, []).path is None


@pytest.mark.parametrize(
    ("network", "action", "names", "path", "epoch"),
    [
        ("nvdinov2", "train", ["student_epoch_001_step_00020.pth", "nvdinov2_model_latest.pth"], 0, 1),
        ("pointpillars", "train", ["checkpoint_epoch_10.pth", "checkpoint_epoch_9.pth"], 0, 9),
        ("ocdnet", "prune", ["model_epoch_001.pth", "pruned_0.1.pth"], 1, None),
        ("dino", "quantize", ["quantized_model_torchao.pth"], 0, None),
    ],
)
def test_each_network_hands_on_the_file_that_its_later_actions_load(network, action, names, path, epoch):
    assert chosen(history([0.5] * 10), names, "", network, action)[:2] == (f"train/{names[path]}", epoch)


def test_a_pattern_finds_the_newest_file_of_any_program():
    files = SavedFiles({"out/b.ckpt": 1, "out/a.ckpt": 2, "out/deep/c.ckpt": 3}, "")
    assert choose({"command": "python a.py", "checkpoint": "out/*.ckpt"}, None, files, [])[:3] == (
        "out/a.ckpt",
        None,
        None,
    )
