"""Sweep files, and the values that come of them."""

import re
from pathlib import Path

import pytest
import yaml

from tao_airflow import TaoPromoteOperator
from tao_airflow.errors import InvalidInput
from tao_airflow.loading.sweeps import load_sweep_from, overrides_of
from tao_airflow.state.sweep import Dimension, Search, Trial
from tao_airflow.sweeps.search import should_prune, suggest
from tao_airflow.training.metric_names import main_metric
from tao_airflow.training.metrics.curves import curve_of

DAGS = Path(__file__).parents[3] / "dags"
OWN = {"image": "trainer:1", "command": "train {config_path}", "results_root": "s3://bucket/results"}
OWN |= {"spec": {"lr": 0.1, "depth": 3}}
TAO = yaml.safe_load((DAGS / "jobs/digits.yaml").read_text()) | {"spec_file": str(DAGS / "specs/digits.yaml")}
RANGE = {"low": 0.1, "high": 0.5}


def load(**keys):
    usual = {"job": OWN, "space": {"spec": {"lr": RANGE}}, "metric": "loss", "trials": 4}
    return load_sweep_from(usual | keys, {})


def test_a_file_is_read_with_its_job_beside_it_and_variables_as_typed(tmp_path):
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(OWN))
    (tmp_path / "sweep.yaml").write_text(
        "job: job.yaml\nmetric: 1.10\ndirection: Maximize\ntrials: 3\nearly_stop: off\nseed: 0\nspace:\n"
        "  spec: {lr: {low: 1e-5, high: 1, log: true}, depth: {low: 2, high: 8, step: 2}}\n"
        "  env_vars: {A: {choices: [4, 1.10, 007, on, 0.5, 4]}, B: {low: 0.0, high: 1}, C: {low: 1, high: 3}}\n"
    )
    space = [
        Dimension("spec", "lr", low=1e-5, high=1.0, log=True),
        Dimension("spec", "depth", low=2, high=8, step=2),
        Dimension("env_vars", "A", [4, "1.10", "007", "on", 0.5]),
        Dimension("env_vars", "B", low=0.0, high=1.0),
        Dimension("env_vars", "C", low=1, high=3),
    ]
    found = load_sweep_from(tmp_path / "sweep.yaml", {}).search
    assert repr(found) == repr(Search(space, "1.10", "maximize", 3, 1, None, False, 0))


def test_choices_that_jinja_made_text_take_the_specs_type():
    assert load(space={"spec": {"depth": {"choices": ["4", "8", 4]}}}).search.space[0].choices == [4, 8]


def test_promoting_by_a_metric_of_unknown_direction_is_refused_when_the_dag_is_parsed():
    with pytest.raises(InvalidInput, match="whether to maximize or minimize score"):
        TaoPromoteOperator(task_id="promote", job_id="a", name="model", metric="score")


def test_a_networks_metric_direction_and_types_are_known():
    search = load(job=TAO, metric=None, space={"spec": {"train.optim.weight_decay": {"low": 0, "high": 1}}}).search
    assert (search.metric, search.direction, repr(search.space[0].high)) == ("val_acc_1", "maximize", "1.0")


def test_a_jobs_one_results_folder_holds_a_folder_for_each_trial():
    job = load(job=OWN | {"results_root": None, "results_dir": "s3://bucket/mine"}).job
    assert (job.results_dir, job.results_root) == (None, "s3://bucket/mine")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            {"space": {"spec": {"lrr": RANGE}}},
            "space.spec has lrr, which is no key of the job's spec. Did you mean lr?",
        ),
        ({"space": {"spec": {"lr": [1, 2]}}}, "space.spec.lr must be a range such as"),
        ({"space": {"spec": {"lr": {"low": 1}}}}, "space.spec.lr needs low and high, or choices"),
        ({"space": {"spec": {"lr": {"low": 2, "high": 1}}}}, "space.spec.lr has a low above its high"),
        ({"space": {"spec": {"lr": {"low": 0, "high": 1, "log": True}}}}, "space.spec.lr has log: true"),
        ({"space": {"spec": {"lr": {"low": "small", "high": 1}}}}, "space.spec.lr.low must be a number"),
        ({"space": {"spec": {"lr": {"choices": []}}}}, "space.spec.lr must have from 1 to 256 choices"),
        ({"space": {"spec": {"lr": {"choices": [float("nan")]}}}}, "space.spec.lr has NaN"),
        ({"space": {"spec": {"lr": RANGE | {"choices": [1]}}}}, "space.spec.lr has both"),
        ({"space": {"spec": {"lr": RANGE | {"stepp": 1}}}}, "Did you mean step?"),
        ({"space": {"spec": {"lr": RANGE | {"step": 0}}}}, "space.spec.lr needs a step above 0"),
        ({"space": {"env": {"A": RANGE}}}, "space.env is not a known key. Did you mean env_vars?"),
        ({"space": {"env_vars": {"A-B": RANGE}}}, "is no name for a variable"),
        ({"space": {}}, "space must have from 1 to 64 keys"),
        ({"job": OWN | {"spec": None, "command": "train"}}, "space.spec has lr, but the job has no spec"),
        ({"job": TAO, "space": {"spec": {"train.optim.lrr": RANGE}}}, "Did you mean train.optim.lr?"),
        ({"job": TAO, "space": {"spec": {"dataset.batch_size": {"choices": [4, "eight"]}}}}, "dataset.batch_size"),
        ({"job": TAO, "space": {"spec": {"dataset.batch_size": {"low": 4.0, "high": 8.0}}}}, "dataset.batch_size"),
        ({"job": TAO, "space": {"env_vars": {"A": RANGE}}, "metric": "val_mAP"}, "but the job reports train_loss"),
        ({"metric": "score"}, "direction is missing"),
        ({"metric": None}, "metric is missing"),
        ({"trials": 0}, "trials must be a whole number from 1 to 5000"),
        ({"max_gpu_hours": -1}, "max_gpu_hours must be a number above 0"),
        ({"paralel": 2}, "Did you mean parallel?"),
        ({"job": None}, "job is missing"),
    ],
)
def test_a_fault_is_named(keys, message):
    with pytest.raises(InvalidInput, match=re.escape(message)):
        load(**keys)


def test_a_credential_among_the_choices_is_refused_and_not_repeated():
    token = "hf_" + "aB3" * 12
    with pytest.raises(InvalidInput) as refusal:
        load(space={"env_vars": {"HF_TOKEN": {"choices": ["", token]}}})
    assert token not in str(refusal.value)


def test_suggestions_keep_to_the_space_repeat_by_seed_and_cover_a_small_one():
    space = [Dimension("spec", "sizes", [[1, 2], {"a": 1}]), Dimension("env_vars", "P", low=0.1, high=0.35, step=0.1)]
    search, trials = Search(space, "loss", "minimize", 6, 1, None, True, 5), []
    for number in range(6):
        params = suggest(search, trials)
        assert params == suggest(search, trials)
        trials.append(Trial(number, params, 0, state="COMPLETE", value=params["P"]))
    found = {repr(overrides_of(space, trial.params)) for trial in trials}
    points = [(sizes, text) for sizes in space[0].choices for text in ("0.1", "0.2", "0.3")]
    assert found == {repr({"spec_values": {"sizes": sizes}, "env_vars": {"P": text}}) for sizes, text in points}


@pytest.mark.parametrize("direction", ["minimize", "maximize"])
@pytest.mark.parametrize(
    ("curve", "is_pruned"),
    [
        ([(300, 0.9)], True),
        ([(300, 0.6)], False),
        ([(250, 0.74)], False),
        ([(250, 0.76)], True),
        ([(50, 9.0)], False),
        ([(950, 9.0)], False),
    ],
)
def test_a_trial_is_compared_at_its_own_step_and_neither_too_early_nor_too_late(direction, curve, is_pruned):
    sign = 1 if direction == "minimize" else -1
    falling = [(step, sign * (1 - step / 1000)) for step in range(0, 1001, 100)]
    complete = Trial(0, {}, 0, state="COMPLETE", value=0, curve=falling)
    search, curve = Search([], "m", direction, 9, 1, None, True, 1), [(x, sign * y) for x, y in curve]
    assert should_prune(search, [complete], curve) == is_pruned
    assert not should_prune(search, [], curve)


def test_a_metric_goes_by_epoch_if_it_is_measured_once_in_each():
    history = [
        {"line": step, "own": True, "step": step, "epoch": step // 2, "kpi": {"loss": step} | {"acc": step}}
        if step % 2
        else {"line": step, "own": True, "step": step, "epoch": step // 2, "kpi": {"loss": step}}
        for step in range(4)
    ]
    assert curve_of(history, "acc") == ("epoch", [(0, 1), (1, 3)])
    assert curve_of(history, "loss") == ("step", [(0, 0), (1, 1), (2, 2), (3, 3)])
    assert curve_of(history, "other")[1] == []


@pytest.mark.parametrize(
    ("names", "main"), [("lr loss val_loss val_acc", "val_acc"), ("lr loss val_loss", "val_loss"), ("lr loss", "loss")]
)
def test_the_main_metric(names, main):
    assert main_metric((), names.split()) == main


@pytest.mark.parametrize(("low", "high"), [(0.999, 0.9995), (-1000.01, -1000.0), (0.0, 0.5)])
def test_a_narrow_range_has_as_many_values_as_a_wide_one(low, high):
    search = Search([Dimension("env_vars", "X", low=low, high=high)], "loss", "minimize", 12, 1, None, False, 0)
    trials = []
    for number in range(12):
        trials.append(Trial(number, suggest(search, trials), 0))
    assert len({trial.params["X"] for trial in trials}) == 12
    assert all(low <= trial.params["X"] <= high and len(repr(trial.params["X"])) < 13 for trial in trials)
