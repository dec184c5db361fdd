"""The wrapper in a folder that an earlier job has had, and the list by which `cache` knows whole results."""

import os

import pytest

from tao_airflow.state.attempt_parts import EarlierAttempts
from tests.support.tiers import extended

pytestmark = pytest.mark.parametrize("pod", ["busybox", extended("dash")], indirect=True)
FIXED = {"results_dir": "/data/results"}
SAVE = "cd $TAO_RESULTS_ROOT; echo ran; echo {0} >step-{0}.state"
SECOND = {"id": "second-123abc", "first_attempt": "second-123abc"}


def test_a_job_starts_among_an_earlier_ones_checkpoints_only_to_get_further(pod):
    job = FIXED | {"checkpoint": "*.state"}
    assert pod.run(SAVE.format(1), **job) == 0
    for attempt in ({}, {"number": 2, "earlier": EarlierAttempts(have_never_run=True)}):
        assert pod.run(SAVE.format(1) + "0", **job, attempt=SECOND | attempt) == 1
        assert (pod.report["note"], pod.report.get("checkpoint")) == ("EarlierCheckpoint", None)
        assert pod.lines == ["tao: step-1.state was in /data/results before this job"]
    assert pod.run("true", **job, resume=True) == 1
    assert (pod.report["note"], pod.report.get("checkpoint")) == ("AlreadyTrained", None)
    assert pod.run(SAVE.format(2), **job, resume=True, attempt={"id": "third-123abc"}) == 0
    assert "tao: TAO_RESUME_FROM is /data/results/step-1.state" in pod.lines
    assert (pod.report["checkpoint"], (pod.results / "step-1.state").read_text()) == ("step-2.state", "1\n")


def test_a_job_is_not_refused_its_own_checkpoints(pod):
    job = FIXED | {"checkpoint": "*.state", "name": "nightly"}
    pod.run(SAVE.format(1) + "; exit 1", **job)
    for attempt in ({}, {"id": "retry-123abc", "number": 2}):  # After a suspension, and in a retry.
        assert (pod.run("true", **job, attempt=attempt), pod.report["checkpoint"]) == (0, "step-1.state")


def test_a_program_that_looks_for_its_checkpoint_itself_does_not_meet_it_but_a_reader_does(pod):
    assert (pod.run("cd $TAO_RESULTS_ROOT; echo 1 >model.pt", **FIXED), pod.report["saved_any"]) == (0, "1")
    assert pod.run("true", **FIXED, attempt=SECOND | {"repeats_a_trainer": True}) == 1
    assert pod.run("cd $TAO_RESULTS_ROOT; cat model.pt >scores.txt", **FIXED, attempt=SECOND) == 0
    assert "saved_any" not in pod.report
    chooses = "mkdir -p /tao/work/hook; echo model.pt >/tao/work/hook/model"  # As a hook does.
    assert (pod.run(chooses, **FIXED, name="new"), pod.report["note"]) == (1, "AlreadyTrained")
    assert pod.run(f"echo 22 >$TAO_RESULTS_ROOT/model.pt; {chooses}", **FIXED, name="other") == 0


def test_results_are_whole_while_each_file_is_as_it_was_left(pod):
    def answer():
        assert pod.run_script("contents.sh", "check", "/data/results", pod.attempt.id) == 0
        return " ".join(pod.lines).removeprefix("tao: ")

    links = "ln -s /data/base base; ln -s nowhere broken"
    assert pod.run(f"cd $TAO_RESULTS_ROOT; mkdir out; echo 1 | tee ../base >'out/a b.pt'; {links}", cache=True) == 0
    (pod.results / "later.txt").touch()
    assert answer() == "Whole"
    (pod.root / "data/base").rename(pod.root / "data/moved")
    assert answer() == "Lost: base is gone or was changed"
    (pod.root / "data/moved").rename(pod.root / "data/base")
    os.utime(pod.results / "out/a b.pt", (2e9, 2e9))
    assert answer() == "Lost: out/a b.pt is gone or was changed"
    pod.results.rename(pod.results.with_name("elsewhere"))
    assert answer() == "Lost: the folder, or the list of its files, is gone"
