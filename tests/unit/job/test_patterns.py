"""Users' patterns. Each slow one here would take Python's own engine longer than any test may run."""

import re

import pytest

from tao_airflow.engine.diagnosis.log_rules import load_rules
from tao_airflow.job.patterns import BoundedPattern
from tao_airflow.training.metrics.history import warnings_in
from tao_airflow.training.metrics.own_lines import OutputMetrics

WORDS = "Downloading pretrained weights from the model hub, " * 3


@pytest.mark.parametrize(
    ("pattern", "text"),
    [
        (r"(?<!val_)loss=([\d.]+)", "val_loss=1 loss=2"),
        (r"(?P<n>\d+)/(?P=n)\Z", "3/4 5/5"),
        (r"(?x) \w+ : \s (\d{,2})  # note", "précision:\xa0123"),
        (r"(?i)LOSS{e}=(\d)", "loss=1 loss{e}=2"),
        (r"\{'loss': ([^,}]+)}", "{'loss': 0.5}"),
        (r"x{s<}(\d++)", "x{s<}12"),
    ],
)
def test_a_pattern_finds_what_python_finds(pattern, text):
    assert BoundedPattern(pattern).search(text).span(1) == re.search(pattern, text).span(1)


@pytest.mark.parametrize("start", [r"(?:\w+ ?)+:", r"(?:\w|\w\w| )+:", r".*.*.*.*:", r"(?:\w{,9} ?)+:"])
def test_a_slow_pattern_still_reads_every_line(start):
    text = f"{WORDS * 300}: loss=\n{WORDS}█é train: loss=0.5\n{WORDS}█é train: loss=nan\n".encode()
    points = OutputMetrics({"loss": start + r" loss=([\d.]+)"}, 0).feed(text, len(text))
    assert [(point["kpi"], point.get("not_finite")) for point in points] == [({"loss": 0.5}, None), ({}, ["loss"])]


def test_one_that_has_no_linear_form_passes_over_its_slow_lines_and_says_so_once():
    metrics = OutputMetrics({"loss": r"(?:\w|\w\w| )+(?<!val): loss=([\d.]+)", "step": r"step (\d+)"}, 0)
    text = f"step 3 {'word ' * 99}val: loss=7\ntrain: loss=0.5\n".encode()
    points = metrics.feed(text, len(text)) + metrics.feed(text, 2 * len(text))
    assert [(point["step"], point["kpi"]) for point in points[:2]] == [(3, {}), (3, {"loss": 0.5})]
    assert sum("warning" in point for point in points) == 1
    assert warnings_in(points)[0].startswith("log_metrics.loss: The pattern")


def test_a_sites_rule_is_bounded_too(tmp_path):
    file = tmp_path / "rules.yaml"
    file.write_text(r"rules: [{reason: Licence, summary: a, remedy: b, fatal: '(\w|\w\w| )+: no licen[cs]e'}]")
    rule = load_rules(str(file))[0]
    assert [rule.matches("fatal", f"{WORDS}{end}: no licence") for end in ("-", "\udce9 x")] == [False, True]
