"""A team takes its guarantee back from an unmodified Lightning script, on the real scheduler."""

import getpass

import pytest

from tests.support import trainers
from tests.support.tao import HELD
from tests.support.waiting import eventually
from tests.trainers.test_hooks import WATCHED, finished

pytestmark = pytest.mark.usefixtures("real_tao")


@pytest.mark.extended
def test_a_borrower_loses_no_step_and_one_that_cannot_resume_is_left_alone(tao, background, tmp_path):
    (file := tmp_path / "teams.yaml").write_text("teams: {vision: {guaranteed_gpus: 8}, speech: {}}")
    tao.configure(teams=file, probe_paths=False)
    steps, slowly = tao.space.volume / "steps", WATCHED | {"STEP_SECONDS": 0.2, "STEPS": 100_000}
    borrower = tao.submit("python with_lightning.py", team="speech", gpu_count=8, **trainers.job(**slowly))
    plain = tao.submit(HELD, team="speech", gpu_count=8)
    eventually(lambda: trainers.steps_in(steps), 400, "a step")

    served = finished(tao, tao.watch(tao.submit("true", team="vision", gpu_count=8)))
    assert (served["owner"], served["team"]) == (getpass.getuser(), "vision")
    eventually(lambda: tao.store.attempt(borrower).retried_by, what="a retry")
    stopped, before = tao.status(borrower, "--exact"), len(trainers.steps_in(steps))
    assert (stopped["reason"], stopped["saved_on_stop"]) == ("Preempted", True)
    eventually(lambda: len(trainers.steps_in(steps)) > before + 2, 400, "further steps")
    made = trainers.steps_in(steps)
    assert made == list(range(1, len(made) + 1))
    assert (tao.store.latest_attempt(borrower).earlier.retries_used, tao.status(plain)["attempt"]) == (0, 1)
    for job_id in (borrower, plain):
        tao.cli("cancel", job_id)
