"""From a pod's lines to the findings."""

import msgspec
import pytest

from tao_airflow.reporting.mlflow.contents import system_metrics
from tao_airflow.store.gpus import add_samples, gpu_history
from tao_airflow.store.store import Store
from tao_airflow.training.gpus.findings import find
from tao_airflow.training.gpus.history import GpuHistory
from tao_airflow.training.gpus.samples import read_sample
from tao_airflow.training.gpus.views import charts, charts_along, rows, summary
from tao_airflow.training.metrics.curves import Drawn, on_one_axis
from tao_airflow.training.metrics.points import FILE_LINES_FROM, hook_lines
from tests.support.gpu_traces import BEGAN, FAULTS, Trace, line, row

IDLE = line([row(0, use=0)])


def samples(lines, rank=0, every=10):
    return [read_sample(text.encode(), rank, "gpu-1", BEGAN + every * at) for at, text in enumerate(lines) if text]


def history_of(lines, **options):
    history = GpuHistory()
    for sample in samples(lines, **options):
        history.add(sample)
    return history


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_has_its_finding_and_no_other(fault):
    trace = Trace(0, fault)
    [finding] = trace.run()[1]
    assert finding.kind == FAULTS[fault]
    if finding.kind in ("Straggler", "Throttled"):
        assert (finding.rank, finding.gpu) == trace.odd
    if finding.kind in ("Starved", "SlowSaves"):
        assert "train.py:7 in main" in finding.message
        assert ("CPU limit" in finding.message) == ("CPU limit" in fault)


@pytest.mark.parametrize("seed", range(8))
def test_compiling_validating_and_saving_are_no_finding(seed):
    assert Trace(seed).run()[2] == set()


@pytest.mark.parametrize(
    "between",
    [[line([row(0, use=1)])], [line([row(0, use=None)])], [line([])], [line([row(0, 0, memory=0.5)])], [""] * 20],
    ids=["work", "unknown use", "no GPU", "other memory", "no samples"],
)
def test_only_known_and_unbroken_idleness_counts(between):
    assert history_of([IDLE] * 100 + [IDLE] * len(between) + [IDLE] * 100).idle_for([0]) >= 2000
    assert history_of([IDLE] * 100 + between + [IDLE] * 100).idle_for([0]) < 1000


def test_a_rank_that_says_nothing_is_not_idle():
    assert find(history_of([IDLE] * 200), [0, 1], 0) == []


def test_low_power_is_no_hang_while_there_is_progress():
    history = history_of([line([row(0, power=0.2)])] * 100)
    assert [[each.kind for each in find(history, [0], seconds)] for seconds in (30, 900)] == [[], ["Stuck"]]


def test_under_mig_only_the_cards_own_figures_are_known():
    history = history_of([line([row(0, use=None) + ",mig"])] * 400)
    assert summary(history, find(history, [0], 4000)) is None
    assert set(charts(history)["series"]) == {"temperature", "clock"}


@pytest.mark.parametrize("text", ["gpus ", "gpus 1|2|3|4|5", "gpus ,,,|0,1|||", "gpus ,,,|,,,,,,,,,,|||"])
def test_a_garbled_line_is_no_sample(text):
    assert read_sample(text.encode(), 0, None, BEGAN) is None


def test_the_figures_are_the_mean_the_peak_and_the_idle_time():
    history = history_of([line([row(0, 80, memory=0.5), row(1, 0, memory=0.1)])] * 361)
    use = summary(history, [])
    assert (use.utilization, use.memory, use.idle_gpu_hours, use.working) == (0.4, 0.5, 1.0, 1)
    assert system_metrics(history, BEGAN - 60)[0][:3] == ("system/gpu_utilization_percentage", 60, 40)


def test_a_second_watcher_adds_nothing_and_a_damaged_file_is_begun_anew(tmp_path):
    store, some = Store(str(tmp_path)), samples([IDLE] * 50)
    add_samples(store, "job", some[:30])
    assert add_samples(store, "job", some) == history_of([IDLE] * 50) == gpu_history(store, "job")
    (tmp_path / "runs/job/gpus.json").write_text("{")
    assert gpu_history(store, "job") == GpuHistory()
    assert add_samples(store, "job", some) == gpu_history(store, "job") != GpuHistory()


def test_a_history_does_not_grow_with_time():
    day, week = (msgspec.json.encode(history_of([line([row(0)])] * 720 * days, every=120)) for days in (1, 8))
    assert len(week) < 1.5 * len(day) < 5e6 / 64


def test_a_figure_that_cannot_be_true_is_not_known():
    [wrong] = samples(["gpus ,,,|0,4000,101,99999,81559,9000,700,65535,65535,1980,|||"])[0].gpus
    assert wrong[1:] == (None,) * 6 + ("",)
    [peak] = samples([line([row(0, power=1.1, clock=1.02)])])[0].gpus
    assert (peak.power, peak.clock) == (1, 1)


@pytest.mark.parametrize(("left", "uses"), [([row(0)], [1, None]), ([], [None, None])])
def test_a_gpu_that_is_gone_neither_works_nor_keeps_its_figures(left, uses):
    history = history_of([line([row(0), row(1)])] * 5 + [line(left)])
    assert [each["utilization"] for each in rows(history)] == uses
    assert summary(history, []).working == len(left)


BUSY = line([row(0)])


def along(lines, times, axis="step"):
    drawn = Drawn(axis, {}, {place: BEGAN + seconds for place, seconds in times.items()})
    found = charts_along(history_of(lines), drawn)
    return found and dict(zip(found["x"], found["series"]["utilization"], strict=True))


def test_a_dip_lies_at_the_step_that_took_long():
    times = {100: 0, 200: 20, 201: 60, 301: 80}
    assert along([BUSY] * 3 + [IDLE] * 3 + [BUSY] * 3, times) == {100: 1, 150: 1, 200: 0.333, 201: 0.5, 251: 1, 301: 1}


def test_the_start_and_a_hang_count_for_the_first_and_the_last_place():
    found = along([IDLE] * 3 + [BUSY] * 3 + [IDLE] * 9, {0: 20, 1: 60}, "epoch")
    assert found == {0: 0, 0.25: 1, 0.5: 1, 0.75: 1, 1: 0}


def test_steps_that_are_done_again_keep_the_axis_in_order():
    assert list(along([BUSY] * 7, {0: 0, 10: 10, 20: 60, 30: 30, 40: 40})) == [0, 10, 12, 14, 16, 18, 20]


@pytest.mark.parametrize("times", [{}, {5: 10}, {5: 10, 6: 10}])
def test_curves_without_two_times_give_no_axis(times):
    assert along([BUSY] * 5, times) is None


def test_the_axis_has_times_where_a_hook_and_the_program_both_report():
    own = [{"line": FILE_LINES_FROM, "own": True, "kpi": {"score": 1}, "at": BEGAN + 5}]
    own += [
        {"line": number, "own": True, "step": step, "kpi": {"loss": 1}, "at": BEGAN + 10 * step}
        for step, number in enumerate(hook_lines(0)[:3])
    ]
    assert charts_along(history_of([BUSY] * 3), on_one_axis(own))["x"] == [0, 1, 2]
