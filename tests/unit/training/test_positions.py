"""The rule for where a count lies, as curves, retries and MLflow see it."""

import json
import random
from itertools import pairwise

import pytest

from tao_airflow.reporting.mlflow.contents import measurements_of
from tao_airflow.reporting.mlflow.runs import new_metrics
from tao_airflow.training.metrics.curves import curve_of, curves
from tao_airflow.training.metrics.history import MAX_POINTS, carried_over, merge_history, with_output_of_copy
from tao_airflow.training.metrics.own_lines import OutputMetrics, own_point
from tao_airflow.training.metrics.points import FILE_LINES_FROM, hook_lines, output_lines
from tao_airflow.training.metrics.positions import StepClock, furthest, has_made_step

FILE, HOOK, OUTPUT = FILE_LINES_FROM + 1, hook_lines(1).start, output_lines(1).start


def reported(lines, first=OUTPUT, at=1000):
    return [own_point(first + number, line) | {"at": at + number} for number, line in enumerate(lines)]


def merged(history, points, batch=1, changes=()):
    """Through JSON, as the store keeps it."""
    for start in range(0, len(points), batch):
        history = json.loads(json.dumps(merge_history(history, points[start : start + batch], changes)))
    return history


def attempts(*all_lines, first=OUTPUT, batch=1):
    """The last one's history, and whether each got further. A metrics file is sent again by each."""
    history, file, reached, further = [], [], {}, []
    for lines in all_lines:
        resent = [own_point(first + number, line) for number, line in enumerate(file)]
        history = merged(merge_history([], carried_over(history)), resent + reported(lines, first + len(file)), batch)
        file += lines if first == FILE else []
        further.append(reached != (reached := furthest(reached, history)))
    return history, further


def counted(axis, counts, losses=None, **more):
    return [{axis: count, "loss": loss, **more} for count, loss in zip(counts, losses or counts, strict=True)]


def loss_curve(history):
    found = curves(history)
    return [(x, loss) for x, loss in zip(found["x"], found["series"]["loss"], strict=True) if loss is not None]


@pytest.mark.parametrize("with_epoch", [True, False])
@pytest.mark.parametrize(
    ("steps", "expected"),
    [((100, 200, 300), range(100, 1000, 100)), ((0, 1, 2), range(9)), ((1, 2), range(1, 7))],
)
def test_steps_that_start_again_in_each_epoch_go_on(steps, expected, with_epoch):
    lines = [{"step": step} | ({"epoch": epoch} if with_epoch else {}) for epoch in (1, 2, 3) for step in steps]
    history, _ = attempts([line | {"loss": number} for number, line in enumerate(lines)])
    assert loss_curve(history) == list(zip(expected, range(len(lines)), strict=True))
    assert [(each.step, each.value) for each in measurements_of(history, 0)] == loss_curve(history)


def test_one_line_an_epoch_at_the_same_step_goes_on_and_an_evaluation_at_an_epochs_end_stays():
    history, _ = attempts([{"epoch": epoch, "step": 50, "loss": epoch} for epoch in range(3)])
    assert loss_curve(history) == [(50, 0), (100, 1), (150, 2)]
    history, _ = attempts([{"epoch": 0, "step": 50, "loss": 1}, {"epoch": 1, "step": 50, "acc": 1}])
    assert curves(history)["x"] == [50]


def test_fractions_of_an_epoch_are_kept_and_mlflow_gets_thousandths():
    epochs = [number / 50 for number in range(1, 61)]
    history, further = attempts(*(counted("epoch", part) for part in (epochs[:9], epochs[5:8], epochs[5:])))
    assert (curve_of(history, "loss"), further) == (("epoch", [(each, each) for each in epochs]), [True, False, True])
    assert [each.step for each in measurements_of(history, 0)] == list(range(20, 1220, 20))
    assert all(isinstance(count, int) for count in furthest({}, attempts(counted("epoch", [0.5]))[0])["epoch"])


@pytest.mark.parametrize(
    ("epochs", "expected"),
    [
        ([1, 2, 3], [1, 2, 3, 4, 5, 6]),
        ([0, 1, 2], [0, 1, 2, 3, 4, 5]),
        ([0.1, 0.2, 0.3], [0.1, 0.2, 0.3, 0.4, 0.5, 0.6]),
    ],
)
@pytest.mark.parametrize("stages", [({}, {}), ({"stage": 1}, {"stage": 2})])
def test_a_second_stage_follows_the_first(epochs, expected, stages):
    history, _ = attempts([line for stage in stages for line in counted("epoch", epochs, **stage)])
    assert loss_curve(history) == list(zip(expected, epochs * 2, strict=True))


FIRST = counted("epoch", range(1, 6), [9, 8, 7, 6, 5])


@pytest.mark.parametrize("first", [FILE, OUTPUT])
@pytest.mark.parametrize(
    ("retry", "is_new"),
    [
        (counted("epoch", [1, 2, 3], [4, 3, 2]), True),
        (counted("epoch", [1, 2, 3], [40, 30, 20]), True),
        ([{"epoch": 1}, *counted("epoch", [1, 2, 3], [4, 3, 2])], True),
        ([{"epoch": epoch, "reward": 1} for epoch in (1, 2, 3)], True),
        (counted("epoch", [1, 2, 3], [9.2, 7.9, 7.1]), False),
        (counted("epoch", [2, 3], [4, 3]), False),
    ],
)
def test_a_retry_from_the_first_count_is_a_new_stage_only_if_it_measures_something_else(retry, is_new, first):
    history, further = attempts(FIRST, retry, [], first=first)
    assert (further, curves(history)["x"]) == ([True, is_new, False], list(range(1, 9 if is_new else 6)))


def test_another_total_shows_a_new_stage_once():
    first, second = ([{"step": step, "max_step": total} for step in (1, 2, 3)] for total in (3, 8))
    assert attempts(first, second, first + second, second)[1] == [True, True, False, False]


@pytest.mark.parametrize("first", [FILE, OUTPUT])
def test_a_retry_that_goes_over_a_stages_end_again_gets_no_further(first):
    lines = counted("step", [*range(1, 21), *range(1, 5)], range(100, 76, -1))
    history, further = attempts(lines, lines[17:], lines, lines[21:], first=first)
    assert (further, loss_curve(history)) == ([True, False, False, False], list(enumerate(range(100, 76, -1), 1)))


@pytest.mark.parametrize(("changes", "expected"), [([1005], 10), ([1009.5], 10), ([990], 19), ([], 19)])
def test_going_back_after_a_pod_of_an_elastic_job_came_or_went_is_a_repetition(changes, expected):
    points = reported(counted("step", [*range(1, 11), *range(2, 10)]))
    assert curves(merged([], points, changes=changes))["x"][-1] == expected


def test_workers_that_go_back_a_little_by_themselves_repeat():
    assert curves(attempts(counted("step", [*range(1, 11), 8, 9, 10, 11]))[0])["x"] == list(range(1, 12))


@pytest.mark.parametrize("first", [HOOK, OUTPUT])
def test_the_pod_after_a_suspension_repeats(first):
    later = (hook_lines if first == HOOK else output_lines)(2).start
    points = reported(counted("step", range(1, 9)), first) + reported(counted("step", range(2, 10)), later, 2000)
    assert curves(merged([], points))["x"] == list(range(1, 10))


def test_an_evaluation_of_an_earlier_step_begins_no_stage():
    history, _ = attempts([*counted("step", range(1, 11)), {"step": 3, "acc": 1}, *counted("step", [11])])
    assert (curve_of(history, "acc")[1], loss_curve(history)[-1]) == ([(3, 1)], (11, 11))


@pytest.mark.parametrize("batches", [5, 90])
def test_a_validations_own_bar_does_not_move_the_training(batches):
    def trained(first):
        return "".join(f"\r{step}/120 loss={step}" for step in range(first, first + 40))

    validated = "".join(f"\r{batch}/{batches} " for batch in range(batches + 1))
    text = f"{trained(1)}{validated}\nacc=1\n{trained(41)}{validated}\nacc=2\n{trained(81)}\n".encode()
    patterns = {"step": r"(\d+)/\d+ ", "loss": r"loss=(\d+)", "acc": r"acc=(\d+)"}
    history = merged([], [point | {"at": 1} for point in OutputMetrics(patterns, 1).feed(text, len(text))], 7)
    assert loss_curve(history) == [(step, step) for step in range(1, 121)]
    assert (curve_of(history, "acc")[1], furthest({}, history)) == ([(40, 1), (80, 2)], {"step": [120]})


def test_an_epoch_on_a_line_of_its_own_takes_no_step_along():
    text = "".join(f"epoch {epoch}\nstep 1 loss=1\nstep 2 loss=2\n" for epoch in range(3)).encode()
    reader = OutputMetrics({"epoch": r"epoch (\d+)", "step": r"step (\d+)", "loss": r"loss=(\d+)"}, 1)
    assert loss_curve(merged([], reader.feed(text, len(text)))) == list(zip(range(1, 7), [1, 2] * 3, strict=True))


def a_training(dice, first):
    """Its lines, whose loss falls by one with each step."""
    has_stage = first == HOOK or dice.random() < 0.5
    is_by_epoch, start = first != HOOK and dice.random() < 0.5, dice.choice([0, 1])
    lines = []
    for stage in range(dice.randint(1, 3)):
        steps = dice.randint(4, 9)
        for number in range(dice.randint(3, 5) * steps):
            epoch, step = divmod(number, steps)
            counts = {"epoch": epoch + start, "step": 1 + (step if is_by_epoch else number)}
            lines.append(counts | ({"stage": stage} if has_stage else {}) | {"loss": 1000 - len(lines)})
    return lines


@pytest.mark.parametrize("first", [FILE, HOOK, OUTPUT])
def test_faults_at_any_step_leave_the_curve_of_an_undisturbed_run(first):
    for seed in range(150, 330):
        dice = random.Random(seed)
        lines, runs, expected, done = a_training(dice, first), [], [], 0
        while done < len(lines):
            start = max(done - dice.randint(0, 2), 0)
            runs.append(lines[start : (end := min(start + dice.randint(1, 30), len(lines)))])
            expected.append(end > done)
            done = max(done, end)
        history, further = attempts(*runs, first=first, batch=dice.choice([3, 1000]))
        assert loss_curve(history) == [(number, line["loss"]) for number, line in enumerate(lines, 1)], seed
        assert further == expected, seed


def test_thinning_moves_no_point():
    lines = [{"step": number % 7 + 1, "loss": number + 1} for number in range(4 * MAX_POINTS)]
    history = merged([], reported(lines), 3000)
    curve = loss_curve(history)
    assert len(history) <= MAX_POINTS
    assert all(x == loss for x, loss in curve)
    assert max(later[0] - earlier[0] for earlier, later in pairwise(curve)) < 30


def test_a_pods_copy_takes_the_place_of_a_log_with_a_gap():
    lines = counted("step", [1, 2, 3] * 3, range(1, 10))
    recovered = merge_history([], [own_point(OUTPUT + number, line) for number, line in enumerate(lines)])
    history = with_output_of_copy(merged([], reported(lines[5:])), recovered, output_lines(1))
    assert loss_curve(history) == [(number, number) for number in range(1, 10)]
    assert [point.get("at") for point in history] == [None] * 5 + [1000, 1001, 1002, 1003]


def test_the_programs_curves_keep_their_axis_beside_a_hooks():
    hook = reported([{"step": step, "epoch": step // 3, "loss": step} for step in range(6)], HOOK)
    by_epoch = merge_history([], hook + reported([{"epoch": 0, "acc": 1}, {"epoch": 1, "acc": 2}], FILE))
    assert curves(by_epoch) == {"axis": "epoch", "x": [0, 1], "series": {"acc": [1, 2], "loss": [2, 5]}}
    assert [each.step for each in measurements_of(by_epoch, 0) if each.name == "loss"] == list(range(6))
    uncounted = curves(merge_history([], hook + reported([{"acc": 1}], FILE, at=1004)))
    assert uncounted["series"] == {"acc": [None, None, None, None, 1, None], "loss": list(range(6))}


@pytest.mark.parametrize(
    ("points", "expected"),
    [
        (reported([{"step": 4}], HOOK), True),
        (reported([{"epoch": 0}], FILE), True),
        (reported([{"step": 0}]), False),
        (reported([{"loss": 1}]), False),
        ([own_point(FILE, {"step": 4})], False),
        (carried_over(reported([{"step": 4}], HOOK)), False),
    ],
)
def test_only_a_step_of_this_attempt_is_one_that_it_has_made(points, expected):
    assert has_made_step(merge_history([], points)) == expected


@pytest.mark.parametrize(
    ("first", "second", "has_moved"),
    [
        ({"epoch": 0.02}, {"epoch": 0.04}, True),
        ({"epoch": 0.02, "loss": 2}, {"epoch": 0.02, "loss": 1}, True),
        ({"step": 9}, {"step": 1}, True),
        ({"step": 1, "stage": 0}, {"step": 1, "stage": 1}, True),
        ({"epoch": 0.02, "loss": 2, "rate": 1}, {"epoch": 0.02, "loss": 2, "rate": 2}, False),
        ({"step": 9, "loss": 2}, {"step": 9, "loss": 1}, False),
    ],
)
def test_what_the_step_clock_takes_for_a_step(first, second, has_moved):
    clock = StepClock()
    assert (clock.has_moved(reported([first])), clock.has_moved(reported([second]))) == (True, has_moved)


def test_mlflow_ends_on_the_last_value_also_if_it_has_passed_that_step():
    measurements = measurements_of(attempts(counted("step", [1, 2], [5, 4]))[0], 0)
    shown = [{"key": "loss", "step": 7, "value": 9.0, "timestamp": 5_000_000}]
    assert new_metrics(measurements, shown, is_over=False) == []
    [last] = new_metrics(measurements, shown, is_over=True)
    assert last == {"key": "loss", "step": 7, "value": 4, "timestamp": 5_000_001}
    assert new_metrics(measurements, [last], is_over=True) == []
