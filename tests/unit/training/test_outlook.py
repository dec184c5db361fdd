import pytest

from tao_airflow.training.outlook import likely_end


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
