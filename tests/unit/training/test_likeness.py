"""Which training of an earlier attempt a hook takes for the one that begins."""

import importlib
import itertools
import random
import re
import string
import sys
import types
from pathlib import Path

import pytest


class Parameter(list):
    """What the hook reads of PyTorch's."""

    is_meta = False

    def __getitem__(self, _):
        return self

    def detach(self):
        return self

    flatten = tolist = detach


class Model:
    def __init__(self, weight):
        self.parameters = lambda: [Parameter([weight])]


@pytest.fixture
def begin(tmp_path, monkeypatch):
    """Begins the training `key`, and returns the key that it goes on with."""
    monkeypatch.setenv("TAO_RESULTS_ROOT", str(tmp_path))
    monkeypatch.setenv("TAO_JOB_ID", "the-job")
    package = sys.modules["tao_hooks"] = types.ModuleType("tao_hooks")
    package.__path__ = [str(Path(__file__).parents[3] / "templates/pod")]
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    likeness = importlib.import_module("tao_hooks.hook_likeness")

    def begin(key, folder="out", flags="", *, kinds=None, stage=0, weight=0, data=(), pod=None, **settings):
        monkeypatch.setenv("TAO_RUN_POD", pod or key)
        monkeypatch.setattr(sys, "argv", ["train.py", *flags.split()])
        description = likeness.describe(Model(weight), [settings], [tmp_path / folder], data)
        kinds = {"old": "step"} if kinds is None else kinds
        # A key is NAME-ORDER. Where a test gives a name alone, it is the first of that name.
        found = likeness.key_to_go_on_with(ordered(key), stage, description, {ordered(k): v for k, v in kinds.items()})
        return found if "-" in key else found.removesuffix("-0")

    def ordered(key):
        return key if "-" in key else f"{key}-0"

    yield begin
    for name in [name for name in sys.modules if name.startswith("tao_hooks")]:
        del sys.modules[name]


@pytest.mark.parametrize(
    ("before", "now"),
    [
        ("runs/1767212345.123", "runs/1767212399.9876"),
        ("runs/Dec31_23-59-01_the-job-0", "runs/Jan01_00-03-11_the-job-0"),
        ("Thu Dec 31 23:59:01 2026", "Thu Dec 31 23:59:41 2026"),
        ("0b6f1c3e-aaaa-4bbb-8ccc-1234567890ab", "12345678-1234-4123-8123-abcdefabcdef"),
        ("run-3f9a2c1b", "run-20251234"),
        ("wandb/x7kq2m9z", "wandb/aeiboruz"),
        ("tmpab_cd3fg", "tmp0123456_"),
        ("logs/version_9/checkpoints", "logs/version_10/checkpoints"),
        ("run-31877", "run-412"),
    ],
)
def test_a_name_that_was_drawn_anew_is_the_same_training(begin, before, now):
    begin("old", before, f"--output_dir {before.replace(' ', '_')}")
    assert begin("new", now, f"--output_dir {now.replace(' ', '_')}", weight=1) == "old"


@pytest.mark.parametrize("folder", ["/results/the-job/out", "/results/the-job/{id}"])
def test_a_retry_has_the_same_key_though_its_arguments_name_the_results_folder(begin, monkeypatch, folder):
    monkeypatch.setenv("TAO_RUN_TRAINING", "the-job")
    saves, digests = sys.modules["tao_hooks.hook_saves"], set()
    for attempt in ("the-job", "the-job-2", "another-id"):
        monkeypatch.setenv("TAO_JOB_ID", attempt)
        monkeypatch.setattr(sys, "argv", ["train.py", "--output_dir", folder.format(id=attempt)])
        digests.add(saves.digest(saves.arguments()))
    assert len(digests) == 1


@pytest.mark.parametrize("flag", ["--run_name ", "--run-name=", "wandb.run_name="])
def test_a_runs_own_name_may_be_any_and_is_not_stored(begin, tmp_path, flag):
    begin("old", "brave-fox/out", f"{flag}brave-fox --token some-credential")
    assert begin("new", "calm-old-owl/out", f"{flag}calm-old-owl --token some-credential") == "old"
    assert not re.search("brave|credential", (tmp_path / "tao-checkpoints/likenesses").read_text())


@pytest.mark.parametrize(
    "pair",
    [
        *("fold-0 fold-1", "fold10 fold11", "run-1 run-2", "focal hinge", "resnet101 resnet152", "2019 2020"),
        *("seed-1234 seed-4321", "seed_12345 seed_54321", "lr-0.0001 lr-0.0003", "n-100000 n-200000", "a a/b"),
        *("ctx-1024 ctx-2048", "pretrain finetune", "rmsprop adagrad"),
    ],
)
def test_a_name_that_was_chosen_is_another_training(begin, pair):
    before, now = pair.split()
    begin("old", before)
    assert begin("new", now) == "new"


@pytest.mark.parametrize("other", [{"flags": "--seed 54321"}, {"rate": 0.2}, {"loss": "focal"}, {"stage": 1}])
def test_other_settings_are_another_training(begin, other):
    usual = {"flags": "--seed 12345", "rate": 0.1, "loss": "hinge"}
    begin("old", "3f9a2c1b", **usual)
    assert begin("new", "77c0d1ea", **usual | other) == "new"


@pytest.mark.parametrize(("weight", "rows", "key"), [(0, [1, 2], "old"), (1, [1, 2], "new"), (0, [1, 3], "new")])
@pytest.mark.parametrize("kinds", [{"old": "final"}, {"old": "step", "other": "final"}])
def test_among_several_it_must_start_from_the_same_weights_and_data(begin, kinds, weight, rows, key):
    begin("old", "3f9a2c1b", data=types.SimpleNamespace(indices=[1, 2]))
    assert begin("new", "77c0d1ea", kinds=kinds, weight=weight, data=types.SimpleNamespace(indices=rows)) == key


FOLDERS = {
    "the time": lambda fold, attempt: f"run-20261231-23{attempt}{fold}00",
    "the data's date": lambda fold, attempt: f"window-2024010{fold + 1}",
    "one for all": lambda fold, attempt: "out",
}


def run_folds(begin, folder, attempt, folds, kinds, *, seeded=True):
    """The keys of a script's trainings, which have one name."""
    return [
        begin(
            f"net-{order}",
            FOLDERS[folder](fold, attempt),
            kinds=kinds,
            stage=order,
            weight=fold if seeded else attempt,
            data=[fold],
            pod=f"pod-{attempt}",
        )
        for order, fold in enumerate(folds)
    ]


@pytest.mark.parametrize("folder", FOLDERS)
@pytest.mark.parametrize("skipped", [0, 1, 2])
def test_a_script_that_passes_over_finished_trainings_resumes_each_from_its_own(begin, folder, skipped):
    kinds = dict(zip(run_folds(begin, folder, 1, range(3), {}), ["final", "final", "step"], strict=True))
    second = run_folds(begin, folder, 2, range(skipped, 5), kinds)

    assert second[:-2] == list(kinds)[skipped:]
    assert len({*kinds, *second}) == 5
    kinds = dict.fromkeys([*kinds, *second], "final") | {second[-1]: "step"}
    assert run_folds(begin, folder, 3, [4], kinds) == second[-1:]


@pytest.mark.parametrize(("folder", "seeded"), list(itertools.product(["the time", "the data's date"], [True, False])))
def test_a_training_that_had_not_begun_does_not_get_a_finished_ones_model(begin, folder, seeded):
    (first,) = run_folds(begin, folder, 1, [0], {}, seeded=seeded)
    assert run_folds(begin, folder, 2, [1], {first: "final"}, seeded=seeded) != [first]


@pytest.mark.parametrize("folder", ["the data's date", "one for all"])
@pytest.mark.parametrize("skipped", [0, 1])
def test_an_unseeded_script_resumes_where_its_names_are_the_same(begin, folder, skipped):
    kinds = dict(zip(run_folds(begin, folder, 1, range(2), {}, seeded=False), ["final", "step"], strict=True))
    assert run_folds(begin, folder, 2, range(skipped, 2), kinds, seeded=False) == list(kinds)[skipped:]


def test_trainings_that_look_the_same_go_by_their_order(begin):
    assert run_folds(begin, "one for all", 1, [0, 0], {"net-0": "final"}) == ["net-0", "net-1"]
    assert run_folds(begin, "one for all", 2, [0, 0, 0], {"net-0": "final", "net-1": "step"}) == [
        f"net-{order}" for order in range(3)
    ]


def test_a_third_attempt_goes_on_with_the_first_key_after_a_torn_line(begin, tmp_path):
    begin("old", "3f9a2c1b")
    with (tmp_path / "tao-checkpoints/likenesses").open("a") as file:
        file.write('{"stage": 0, "ke')
    assert (begin("second", "77c0d1ea"), begin("third", "0a1b2c3d")) == ("old", "old")


@pytest.mark.parametrize("letters", ["0123456789abcdef", string.ascii_lowercase + string.digits])
def test_random_ids_of_eight_characters_are_recognised(begin, tmp_path, letters):
    dice, keys = random.Random(1), []
    for _ in range(200):
        (tmp_path / "tao-checkpoints/likenesses").unlink(missing_ok=True)
        keys += [begin(key, "".join(dice.choices(letters, k=8))) for key in ("old", "new")]
    assert keys.count("new") <= 2
