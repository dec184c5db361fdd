"""Two pods of one job on one volume, as when the first is on a node that Kubernetes has lost."""

import pytest

from tao_airflow.state.attempt_parts import EarlierAttempts
from tests.support.pod_shell import PodShell
from tests.support.waiting import eventually

JOB = {"first_attempt": "job-123abc", "first_requested_at": 1000.0}
UNENDED = EarlierAttempts(has_unended_pods=True)
WRITES = "trap 'echo saved >>/data/results/state' TERM; while sleep 0.05; do echo old >>/data/results/state; done"
CHECKS = "echo new >>/data/results/state"


@pytest.fixture
def other(pod, tmp_path):
    second = PodShell(tmp_path / "other", "busybox", name="other", volume=pod.root / "data")
    yield second
    second.close()


@pytest.mark.parametrize("attempt", [{"number": 2, "earlier": UNENDED}, {}], ids=["a retry", "the same attempt"])
def test_the_older_pod_stops_without_saving_before_the_new_one_begins(pod, other, attempt):
    pod.start(WRITES, attempt=JOB)
    eventually((pod.results / "state").exists)
    assert other.run(CHECKS, attempt=JOB | attempt) == 0
    assert (pod.wait(), pod.report["note"]) == (137, "Replaced")
    lines = (pod.results / "state").read_text().split()
    assert (set(lines[:-1]), lines[-1]) == ({"old"}, "new")


def test_an_older_pod_that_starts_late_does_not_run(pod, other):
    assert other.run(CHECKS, attempt=JOB | {"number": 2}) == 0
    assert (pod.run("echo old >>/data/results/state", attempt=JOB), pod.report["note"]) == (1, "Replaced")
    assert (pod.results / "state").read_text() == "new\n"


def test_another_job_in_the_same_folder_is_left_alone(pod, other):
    pod.start("touch /data/results/began; until [ -e /data/results/state ]; do sleep 0.05; done")
    eventually((pod.results / "began").exists)
    assert (other.run(CHECKS, attempt={"id": "other-123abc", "requested_at": 2e9}), pod.wait()) == (0, 0)
