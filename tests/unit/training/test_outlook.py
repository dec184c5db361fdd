from types import SimpleNamespace

import pytest

from tao_airflow.pod.templates import script
from tao_airflow.training.metrics.own_lines import point_of_report
from tao_airflow.training.outlook import likely_end, seconds_lost_by_stop


def own(step, at, **more):
    return {"line": 10**12 + at, "own": True, "step": step, "at": at, **more}


@pytest.mark.parametrize(
    ("history", "end"),
    [
        ([own(0, 100, max_step=100), own(10, 200)], 1100),
        ([own(0, 10, max_step=100), own(50, 100), own(60, 200)], 600),  # The first is an earlier attempt's.
        ([own(0, 100), own(10, 200)], None),
        ([own(0, 100, max_step=100), own(10, 101)], None),
        ([own(90, 100, max_step=100), own(5, 200)], None),
        ([own(0, 100, max_step=100, stage=0), own(50, 200, stage=1)], None),
        ([{"line": n, "epoch": n, "max_epoch": 9, "step": 5, "max_step": 5, "at": 100 + 60 * n} for n in (0, 1)], 640),
    ],
)
def test_an_end_is_foreseen_only_from_a_measured_pace_and_a_stated_length(history, end):
    assert likely_end(history, since=100) == end


def test_a_hook_that_stepped_aside_is_not_counted_on_to_save(tmp_path):
    hook = {}
    exec(script("hook_reports.py").replace("/tao/work", str(tmp_path)), hook)
    hook["step_aside"]("Lightning", "an unknown strategy")
    step, warning = (point_of_report(line, 0) for line in ('h1 {"step": 3}', (tmp_path / "reports").read_text()))
    attempt = SimpleNamespace(pods={}, runs_once=False, job={"command": "python train.py"})
    assert seconds_lost_by_stop(attempt, [step], now=0) == 120
    assert seconds_lost_by_stop(attempt, [step, warning], now=0) is None
