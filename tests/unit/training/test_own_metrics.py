import json

import pytest

from tao_airflow.engine.finalize import finalize
from tao_airflow.engine.logs.collector import save_progress
from tao_airflow.reporting.status import job_status
from tao_airflow.state.attempt_parts import ArchiveState
from tao_airflow.state.outcome import Outcome
from tao_airflow.state.pod_facts import PodFacts
from tao_airflow.state.reasons import Reason
from tao_airflow.training.metrics.curves import curves
from tao_airflow.training.metrics.history import MAX_POINTS, carried_over, merge_history
from tao_airflow.training.metrics.latest import latest_values
from tao_airflow.training.metrics.own_lines import OutputMetrics
from tao_airflow.training.metrics.tao_lines import points_of
from tests.support.fake.world import simulate, simulated

PATTERNS = {"loss": r"loss=([0-9.eE+-]+)", "step": r"step (\d+)"}


def history_of(*lines):
    return merge_history(None, points_of(None, (f"m{number} {line}" for number, line in enumerate(lines, 1))))


@pytest.mark.parametrize(
    "line",
    [
        '{"step": 3, "loss": 0.5}',
        '\ufeff{"step":3.0,"loss":"0.5"}\r',
        '{"step": "3", "loss": 5e-1, "phase": "train", "best": true, "note": null, "sizes": [1]}',
        '{"step": 3, "kpi": {"loss": 0.5}}',
    ],
)
def test_a_line_reads_alike_however_it_was_written(line):
    assert curves(history_of("", line)) == {"axis": "step", "x": [3], "series": {"loss": [0.5]}}


def test_lines_that_cannot_be_used_give_one_warning_and_cost_no_other_line():
    history = history_of("{'loss': 1}", '{"epoch": 1, "loss": 2}', "[1]", '{"loss": "high"}', "[" * 10**5, '{"torn')
    [warning] = [point["unusable"] for point in history if "unusable" in point]
    assert warning.startswith("Line 1 of TAO_METRICS_FILE is left out")
    assert curves(history) == {"axis": "epoch", "x": [1], "series": {"loss": [2]}}


def test_flat_lines_in_a_status_file_count_too():
    assert latest_values(points_of(None, ['1 {"epoch": 3, "loss": 0.84}']))["kpi"] == {"loss": 0.84}


def test_a_retry_keeps_the_curve_and_its_own_values_stand():
    first = history_of(*(json.dumps({"step": step, "loss": 1}) for step in range(4)))
    second = merge_history(carried_over(first), history_of('{"step": 2, "loss": 2}', '{"accuracy": 0.5}'))
    assert curves(second)["series"] == {"accuracy": [None, None, 0.5, None], "loss": [1, 1, 2, 1]}


def test_a_long_run_is_thinned_evenly_and_keeps_rare_metrics_extremes_and_the_last_value():
    history = []
    for start in range(0, 60_000, 5000):
        lines = [{"step": step, "loss": -1 if step == 1235 else 1} for step in range(start, start + 5000)]
        lines.insert(1, {"step": start, "val": start})
        history = merge_history(
            history, points_of(None, (f"m{2 * start + n} {json.dumps(x)}" for n, x in enumerate(lines)))
        )
    found = curves(history)
    assert len(history) <= MAX_POINTS
    assert [value for value in found["series"]["val"] if value is not None] == list(range(0, 60_000, 5000))
    assert (found["x"][-1], -1 in found["series"]["loss"]) == (59_999, True)
    assert max(after - before for before, after in zip(found["x"], found["x"][1:], strict=False)) < 100


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_output_gives_the_same_points_however_it_is_cut(size):
    text = b"step 1 loss=0.5.\nwarming up, inf\nstep 2\n\xff 10% loss=1e-2\r100% loss=0.25\nstep 3 lr=inf loss=nan\n"
    reader = OutputMetrics(PATTERNS, 0)
    points = [
        one for at in range(0, len(text), size) for one in reader.feed(text[at : at + size], min(at + size, len(text)))
    ]
    assert points == OutputMetrics(PATTERNS, 0).feed(text, len(text))
    assert curves(points) == {"axis": "step", "x": [1, 2], "series": {"loss": [0.5, 0.25]}}
    assert (latest_values(points)["kpi"], latest_values(points)["not_finite"]) == ({}, ["loss"])


@simulated
async def test_a_run_that_ends_on_nan_reports_no_metrics(world):
    patterns = PATTERNS | {"accuracy": r"accuracy=(\S+)"}
    for key, last, metrics in (("a", "0.25", {"loss": 0.25, "accuracy": 0.9}), ("b", "nan", {})):
        command = f"echo step 1 loss=nan accuracy=0.9; sleep 5; echo step 2 loss={last}"
        await world.watch(job_id := await world.submit(command, key=key, log_metrics=patterns))
        status = job_status(world.admin.store.blocking, job_id, world.now())
        assert (status["metrics"], status["progress"], status["warnings"]) == (metrics, {"step": 2}, [])
    assert "Progress: step 2, accuracy 0.9, loss 0.25" in world.lines


def test_hundreds_of_names_all_keep_their_last_values_in_a_history_of_bounded_size():
    lines = [{f"ap_{name}": epoch for name in range(1000)} | {"epoch": epoch} for epoch in range(400)]
    history = history_of('{"epoch": 0, "size": 7}', *map(json.dumps, lines))
    assert latest_values(history)["kpi"] == {f"ap_{name}": 399 for name in range(1000)} | {"size": 7}
    assert len(history) < 260


def test_thinning_keeps_the_last_value_of_more_kinds_than_it_has_room_for():
    history = history_of(*(json.dumps({f"m{name}": turn}) for turn in (1, 2) for name in range(MAX_POINTS + 50)))
    assert latest_values(history)["kpi"] == {f"m{name}": 2 for name in range(MAX_POINTS + 50)}


@pytest.mark.parametrize("masked", ["0.2***", "***.5", "0.***1"])
def test_a_figure_that_was_masked_in_the_output_is_absent(masked):
    text = f"step 1 loss=0.9\nstep 2 loss={masked}\n".encode()
    assert latest_values(OutputMetrics(PATTERNS, 0).feed(text, len(text)))["kpi"] == {}


@pytest.mark.parametrize("is_in_log", [True, False])
def test_a_last_line_that_the_termination_message_cuts_never_leaves_an_older_value(is_in_log):
    wide = "m2 " + json.dumps({"val_mAP": 0.2} | {f"ap_{name}": 0.5 for name in range(300)})

    async def scenario(world):
        job_id, ctx = await world.submit("exit 0"), world.admin
        await save_progress(ctx, job_id, points_of(None, ['m1 {"val_mAP": 0.1}', *[wide] * is_in_log]))
        attempt = await ctx.store.attempt(job_id)
        attempt.pods = {"pod": PodFacts("pod", 0, last_status=wide[:2500])}
        attempt.end(Outcome("COMPLETE", Reason.COMPLETED, ""))
        await finalize(ctx, attempt, ArchiveState())
        status = job_status(ctx.store.blocking, job_id, world.now())
        assert (status["metrics"].get("val_mAP"), len(status["warnings"])) == ((0.2, 0) if is_in_log else (None, 1))
        await world.watch(job_id)

    simulate(scenario)


def test_nan_in_taos_own_form_hides_the_earlier_value():
    points = points_of(None, ['1 {"kpi": {"loss": 1, "mAP": 0.5}}', '2 {"step": 400, "kpi": {"loss": NaN}}'])
    assert latest_values(points)["kpi"] == {"mAP": 0.5}


@pytest.mark.parametrize("value", ["null", '""', '"n/a"', '"tensor(nan)"', "[null]", "1" + "0" * 400])
@pytest.mark.parametrize("line", ['{"step": 2, "acc": %s}', '{"step": 2, "kpi": {"acc": %s}}'])
def test_a_last_value_that_is_no_number_hides_the_earlier_one(line, value):
    lines = ['{"step": 1, "acc": 0.5, "loss": 1, "phase": "train"}', line % value]
    latest = latest_values(history_of(*lines))
    assert (latest["kpi"], latest["unknown"]) == ({"loss": 1}, ["acc"])
    assert latest_values(history_of(*lines, '{"acc": 0.6}'))["kpi"] == {"loss": 1, "acc": 0.6}


@pytest.mark.parametrize(("mark", "line"), [("m", '{"acc": %s}'), ("", '{"acc": %s}'), ("", '{"kpi": {"acc": %s}}')])
def test_null_alone_in_a_line_counts_in_every_file(mark, line):
    assert latest_values(points_of(None, [f"{mark}1 {line % 0.5}", f"{mark}2 {line % 'null'}"]))["kpi"] == {}
