import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tao_airflow.engine.diagnosis.failure import after_progress
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.attempt_parts import EarlierAttempts
from tao_airflow.state.outcome import Outcome
from tao_airflow.state.pod_facts import PodFacts
from tao_airflow.state.reasons import Reason
from tao_airflow.state.sites import ClusterRef
from tao_airflow.training.goodput import goodput_seconds, has_progressed
from tests.support.snapshots import tao_job

T = 1000
COMPLETE = Outcome("COMPLETE", Reason.COMPLETED, "")
EVICTED = Outcome("ERROR", Reason.EVICTED, "", err_class="ERR_INFRA")


def pod(placed, started, ended, name="pod", **fields):
    times = {"placed_at": T + placed, "started_at": started and T + started, "ended_at": ended and T + ended}
    return PodFacts(name, 0, **times, **fields)


def attempt(*pods, outcome=None, **fields):
    fixed = {"id": "job", "key": "", "job": {}, "results_dir": "", "namespace": "", "cluster": ClusterRef()}
    ended_at = outcome and max(each.ended_at for each in pods)
    pods = {each.name: each for each in pods}
    return Attempt(**fixed, requested_at=T - 500, pods=pods, outcome=outcome, ended_at=ended_at, **fields)


def history(*pairs, axis="step"):
    return [{"line": line, axis: count, "at": T + at} for line, (at, count) in enumerate(pairs)]


def parts(*arguments, now=0):
    return {part: seconds for part, seconds in goodput_seconds(*arguments, T + now).items() if seconds}


def test_the_first_wait_for_gpus_does_not_count_and_a_retrys_does():
    assert goodput_seconds(attempt(), [], T) == {}
    assert parts(attempt(pod(0, 20, 120), outcome=COMPLETE), []) == {"starting": 120}
    assert parts(attempt(earlier=EarlierAttempts(seconds={"training": 7})), []) == {"training": 7, "waiting": 500}


def test_an_epoch_that_was_cut_short_is_done_twice_and_what_goes_beyond_an_epoch_is_a_hang():
    epochs = history((130, 0), (230, 1), axis="epoch")
    assert parts(attempt(pod(0, 5, 290), outcome=EVICTED), epochs) == {"starting": 30, "training": 200, "repeated": 60}
    assert parts(attempt(pod(0, 5, 930), outcome=EVICTED), epochs)["hanging"] == 600


def test_a_running_job_is_given_the_time_since_its_last_step():
    assert parts(attempt(pod(0, 5, None)), history((20, 1), (30, 2)), now=90) == {"starting": 10, "training": 80}


def test_lines_that_a_retry_only_sends_again_are_no_steps():
    resent = [{"line": -1, "step": 9}, {"line": 1, "step": 9}]
    retry = attempt(pod(0, 5, 60), outcome=COMPLETE, earlier=EarlierAttempts(reached={"step": [9]}))
    found = parts(retry, [*resent, *history((40, 9), (50, 10), (60, 11))])
    assert found == {"starting": 30, "repeated": 10, "training": 20}


def test_a_suspension_is_a_wait_and_a_restart_of_elastic_workers_is_a_start():
    steps = history((10, 1), (20, 2), (130, 2 + 1), (140, 4))
    suspended = attempt(pod(0, 0.1, 20), pod(100, 101, 140, "second"), outcome=COMPLETE)
    assert parts(suspended, steps) == pytest.approx({"training": 40, "waiting": 80, "starting": 20}, abs=0.2)
    grown = attempt(pod(0, 0.1, 140), pod(24, 25, 140, "second"), outcome=COMPLETE)
    assert parts(grown, steps) == pytest.approx({"training": 40, "starting": 100}, abs=0.2)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 130), st.integers(0, 9))), st.sampled_from([COMPLETE, EVICTED]))
def test_the_parts_add_up_to_the_time_that_the_job_took(pairs, outcome):
    found = parts(attempt(pod(0, 5, 40), pod(70, 75, 120, "second"), outcome=outcome), history(*pairs))
    assert sum(found.values()) == pytest.approx(120, abs=0.3)
    assert min(found.values()) > 0


@pytest.mark.parametrize(
    ("points", "saved", "reason", "expected"),
    [
        ([{"epoch": 3, "step": 1}], False, Reason.EVICTED, True),
        ([{"epoch": 2, "step": 50}], True, Reason.EVICTED, False),
        ([], True, Reason.EVICTED, True),
        ([], True, Reason.STALL_TIMEOUT, False),
        ([], False, Reason.EVICTED, False),
    ],
)
def test_progress_is_a_further_step_or_without_steps_a_new_checkpoint(points, saved, reason, expected):
    reached = {"epoch step": [2, 50]} if points else {}
    assert (
        has_progressed(attempt(pod(0, 1, 2, saved=saved), earlier=EarlierAttempts(reached=reached)), reason, points)
        == expected
    )


@pytest.mark.parametrize(
    ("before", "epochs", "checkpoint", "expected"),
    [
        (5, [1, 2, 3], "stage2-epoch3.pt", True),
        (5, [1, 2, 3], "finetuned-3.pt", True),
        (5, [1, 2, 3], "stage1-epoch3.pt", False),
        (5, [2, 3], "stage2-epoch3.pt", False),
        (3, [1, 2, 3], "stage2-epoch3.pt", False),
    ],
)
def test_a_checkpoint_of_a_later_name_tells_a_second_stage_from_a_repetition(before, epochs, checkpoint, expected):
    earlier = EarlierAttempts(reached={"epoch": [5]}, checkpoint="stage1-epoch5.pt")
    carried = [{"line": epoch - 9, "epoch": epoch} for epoch in range(1, before + 1)]
    points = carried + history(*enumerate(epochs), axis="epoch")
    retry = attempt(pod(0, 1, 2, saved=True, checkpoint=checkpoint), earlier=earlier)
    assert has_progressed(retry, Reason("Killed"), points) == expected


@pytest.mark.parametrize(
    ("reason", "checkpoint", "retries", "is_retried"),
    [
        ("Crash", "last.pt", 3, True),
        ("Crash", "", 3, False),
        ("Crash", "last.pt", 0, False),
        ("Traceback", "a", 3, False),
    ],
)
def test_a_native_crash_after_progress_is_retried_from_a_checkpoint(reason, checkpoint, retries, is_retried):
    crash = Outcome("ERROR", Reason(reason), "", err_class="ERR_PROGRAM")
    found = after_progress(tao_job(infra_retries=retries), [pod(0, 1, 2, checkpoint=checkpoint)], crash)
    assert found.retriable == is_retried


@pytest.mark.parametrize(("rank", "rest"), [(0, {"unseen": 400}), (1, {"repeated": 10, "hanging": 390})])
def test_what_a_silent_node_did_is_not_known_but_its_peers_are_seen_to_hang(rank, rest):
    lost = Outcome("ERROR", Reason.NODE_LOST, "", err_class="ERR_INFRA", rank=rank)
    found = parts(attempt(pod(0, 5, 430), outcome=lost), history((20, 1), (30, 2)))
    assert found == {"starting": 10, "training": 20} | rest
