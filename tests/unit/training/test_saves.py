from itertools import product
from math import nan

import pytest

from tao_airflow.engine.diverging import diverged, spoiled_checkpoints
from tao_airflow.errors import Refused
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.pod_facts import PodFacts
from tao_airflow.state.sites import ClusterRef
from tao_airflow.training.checkpoints.saves import Save, last_before, point_of_saves, saves_in
from tao_airflow.training.checkpoints.scores import metrics_of
from tao_airflow.training.metrics.divergence import divergence_in
from tao_airflow.training.metrics.own_lines import own_point
from tao_airflow.training.metrics.points import FILE_LINES_FROM, hook_lines

SCORES = [0.5, 0.9, 0.7, 0.6]


def history_of(rows, saves, seconds=100, first=FILE_LINES_FROM):
    points = [own_point(first + n, row) | {"at": 1000 + n * seconds} for n, row in enumerate(rows, 1)]
    return [*points, {"line": hook_lines(1)[-1], "saves": saves}]


@pytest.mark.parametrize(
    ("save", "seconds", "score"),
    [
        (Save("best.pt", 1230), 100, 0.9),
        (Save("best.pt", 1199), 100, 0.9),
        (Save("best.pt", 1000), 0, 0.9),
        (Save("best.pt"), 100, 0.9),
        (Save("best.pt", 1430), 100, 0.9),
        (Save("model.pt", 1230), 100, 0.9),
        (Save("epoch-3.pt", 1000), 0, None),
        (Save("step-20.pt", 1000), 0, 0.9),
        (Save("model.pt", 1010), 100, None),
        (Save("model.pt", 1430), 100, 0.6),
        (Save("last.pt", 1000), 0, 0.6),
        (Save("epoch-3.pt", 1401), 100, 0.6),
        (Save("resnet2.pt", 1430), 100, 0.6),
        (Save("last.pt", 1370), 100, 0.6),
        (Save("model.pt", 1370), 100, None),
    ],
)
def test_a_checkpoint_has_the_metrics_of_its_own_time(save, seconds, score):
    rows = [{"epoch": n, "step": 10 * n, "val_acc": value} for n, value in enumerate(SCORES, 1)]
    metrics = metrics_of(save.path, history_of(rows, [save], seconds))
    assert ({"val_acc": 0.6} if metrics is None else metrics).get("val_acc") == score


def scripted(name, when, delay, names_from, reports_from, seconds, keeps):
    """What a script leaves, with the score that truly belongs to its furthest checkpoint."""
    scores = [0.3, 0.5, 0.9, 0.7, 0.8, 0.6, 0.65]
    saved = {"each": range(7), "every third": [2, 5], "records": [0, 1, 2], "best at the end": [2]}[when]
    ends = {n: 1000 + seconds * (7 if when == "best at the end" else n + 1) for n in saved}
    delay = max(delay, 0) if when == "best at the end" else delay
    files = {name.format(n + names_from): at + delay * seconds for n, at in ends.items()}
    saves = [Save(*each) for each in reversed(files.items())][:keeps]
    rows = [{"epoch": n, "val_acc": value} for n, value in enumerate(scores, reports_from)]
    metrics = metrics_of(saves[0].path, history_of(rows, saves, seconds))
    return scores[-1] if metrics is None else metrics.get("val_acc"), scores[saved[-1]]


WAYS = [
    *product(["epoch-{}.pt"], ["each", "every third", "records", "best at the end"]),
    *product(["best.pt", "best-epoch{}.pt"], ["records", "best at the end"]),
    *product(["model.pt"], ["each", "records"]),
]


@pytest.mark.parametrize(("name", "when"), WAYS)
def test_however_a_script_counts_and_orders_its_saves_no_other_checkpoints_score_is_given(name, when):
    # These are written so shortly before the end of a quick run that they pass for its last.
    paces = [10, 100] if when == "every third" or name == "model.pt" else [0, 1, 5, 100]
    for way in product([-0.4, -0.1, 0, 0.1, 0.4], [0, 1], [0, 1], paces, [1, 9]):
        found, true = scripted(name, when, *way)
        assert found in (true, None), way


@pytest.mark.parametrize(("name", "when"), WAYS)
def test_where_the_evidence_decides_the_score_is_given(name, when):
    is_open = name == "model.pt" or when == "every third"
    for way in product([0, 0.1] if is_open else [-0.1, 0, 0.1], [0, 1], [0, 1], [100], [9]):
        found, true = scripted(name, when, *way)
        assert found == true, way


@pytest.mark.parametrize(("step", "metrics"), [(20, {"eval_loss": 0.9, "loss": 2}), (15, {"loss": 3})])
def test_a_hooks_step_is_exact_and_what_was_not_measured_there_is_absent(step, metrics):
    rows = [{"step": 10, "eval_loss": 1}, {"step": 15, "loss": 3}, {"step": 20, "loss": 2}]
    rows += [{"step": 20, "eval_loss": 0.9}, {"step": 30, "eval_loss": 2, "loss": 1}, {"step": 30, "train_runtime": 9}]
    history = history_of(rows, [Save("final", 9999, step)], 0, hook_lines(1)[0])
    assert metrics_of("final", history) == metrics | {"train_runtime": 9}


@pytest.mark.parametrize(
    ("saves", "found"),
    [
        ([Save("checkpoint-30"), Save("checkpoint-25"), Save("checkpoint-20")], "checkpoint-20"),
        ([Save("a", 1, 40), Save("b", 1, 10)], "b"),
        ([Save("3.pt"), Save("40.pt")], "3.pt"),
        ([Save("last.pt", 1299), Save("best.pt", 1220)], "best.pt"),
        ([Save("last.pt", 1500), Save("unknown.pt")], None),
    ],
)
def test_only_a_checkpoint_that_is_known_to_be_from_before_is_named(saves, found):
    values = [(2, 1), (1, 1), (0.4, nan), (0, nan)]
    rows = [{"step": 10 * n, "loss": loss, "grad_norm": norm} for n, (loss, norm) in enumerate(values, 1)]
    history = history_of(rows, saves)
    assert last_before(history, divergence_in(history)) == found


def test_a_test_that_follows_the_last_save_changes_nothing():
    rows = [*({"epoch": n, "val_acc": value} for n, value in enumerate(SCORES)), {"test_acc": 0.4}]
    assert metrics_of("model.pt", history_of(rows, [Save("model.pt", 1410)])) is None


@pytest.mark.parametrize(("command", "is_listed"), [("train", True), ("train", False), ("dino train -e x", True)])
def test_a_diverged_job_is_resumed_only_where_its_later_checkpoints_can_be_passed_over(command, is_listed):
    saves = [Save(f"step-{step}", 1, None, "stamp") for step in (3, 2, 1)] * is_listed
    history = history_of([{"step": 1, "loss": 1}, {"step": 2, "loss": nan}], saves)
    old = Attempt(
        id="a", key="a", job={"command": command}, results_dir="/r", namespace="n", cluster=ClusterRef(), requested_at=0
    )
    old.pods, old.outcome = {"pod": PodFacts("pod", 0, checkpoint="step-3")}, diverged(divergence_in(history))
    if command == "train" and is_listed:
        assert spoiled_checkpoints(old, history) == ["stamp|step-3", "stamp|step-2"]
    else:
        with pytest.raises(Refused, match="without --resume" + ", and have it load /r/step-1" * is_listed):
            spoiled_checkpoints(old, history)


def test_times_are_by_the_nodes_clock():
    point = point_of_saves("60\t19700101001000-5||a|b.pt\t|7|out\tgarbage", 1)
    assert saves_in([point]) == [Save("a|b.pt", 540, None, "19700101001000-5"), Save("out", None, 7)]
