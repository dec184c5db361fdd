import json

import pytest
from click.testing import CliRunner

from tao_airflow import TaoClient
from tao_airflow.cli import main
from tao_airflow.configuration import read_settings
from tao_airflow.store.progress import update_progress
from tao_airflow.store.store import Store
from tests.support.stored_jobs import add_job

JOB = "train-000001"


@pytest.fixture
def store():
    add_job(store := Store(read_settings().store), JOB)
    return store


def report(store, values):
    points = [{"line": line, "own": True, "step": step, "kpi": kpi} for line, (step, kpi) in enumerate(values.items())]
    update_progress(store, JOB, lambda _: points)


def metrics(*arguments, charset="utf-8"):
    return CliRunner(charset).invoke(main, ["metrics", *arguments], catch_exceptions=False)


def rows(*arguments, **options):
    return [line.split() for line in metrics(JOB, *arguments, **options).stdout.splitlines()]


def test_each_curve_has_a_line_and_the_json_is_the_clients(store):
    report(store, {step * 100: {"loss": 8.0 - step} | ({"acc": 0.25} if step == 3 else {}) for step in range(8)})
    assert rows() == [
        ["METRIC", "LAST", "MIN", "MAX", "STEPS", "CURVE"],
        ["acc", "0.25", "0.25", "0.25", "300", "▁"],
        ["loss", "1", "1", "8", "0", "to", "700", "█▇▆▅▄▃▂▁"],
    ]
    assert rows(charset="latin-1")[2][-1] == "#*+=~-._"
    assert json.loads(metrics(JOB, "--json").stdout) == TaoClient().curves(JOB)


def test_named_metrics_show_all_their_values_also_at_fractions(store, monkeypatch):
    found = {"axis": "epoch", "x": [0.25, 0.5, 1.0], "series": {"a": [1e-7, None, 2.5], "b": [None, 1.0, None]}}
    monkeypatch.setattr("tao_airflow.cli.metrics.curves", lambda _: found)
    assert rows("a") == [["EPOCH", "a"], ["0.25", "1e-07"], ["1", "2.5"]]
    assert rows()[1][4:] == ["0.25", "to", "1", "▁█"]
    assert json.loads(metrics(JOB, "b", "--json").stdout) == {"axis": "epoch", "x": [0.5], "series": {"b": [1.0]}}


def test_long_curves_extreme_values_and_odd_names_fit_a_line(store):
    report(store, {step**2: {"\x1b[2J": (-1) ** (step > 2000) * 1.7e308} for step in range(4000)})
    name, *_, curve = rows()[1]
    assert (name, len(curve), curve[0], curve[-1]) == ("\\x1b[2J", 24, "█", "▁")


def test_a_job_without_metrics_is_told_where_they_come_from(store):
    result = metrics(JOB)
    assert (result.exit_code, result.stdout, "TAO_METRICS_FILE" in result.stderr) == (0, "", True)
    assert json.loads(metrics(JOB, "--json").stdout)["series"] == {}


@pytest.mark.parametrize(("arguments", "message"), [(["absent"], "no job"), ([JOB, "los"], "Use one of: loss")])
def test_a_mistake_exits_2(store, arguments, message):
    report(store, {1: {"loss": 1.0}})
    result = metrics(*arguments, "--json")
    assert (result.exit_code, message in json.loads(result.stdout)["error"]) == (2, True)
