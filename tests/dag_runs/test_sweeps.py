"""TaoSweepOperator under real Airflow."""

import pytest

from tests.support.dag_cases import SECRETS
from tests.support.tiers import extended
from tests.support.waiting import eventually

pytestmark = [pytest.mark.together, pytest.mark.timeout(1800)]
SCORES = 'echo "{\\"score\\": $WIDTH}" >>"$TAO_METRICS_FILE"; echo 1 >"$TAO_RESULTS_ROOT/model.pt"'


@pytest.mark.parametrize(
    "secrets",
    [extended(SECRETS), {"KEY": "env:PATH"}],
    ids=["Connection", "worker's variable"],
)
def test_the_best_trial_reaches_the_next_task(dag_cases, secrets):
    case = dag_cases.start("sweep", SCORES, checkpoint="model.pt", secrets=secrets)
    assert case.wait() == "success", case.log()[-3000:]
    result = case.xcom("train")
    assert [trial["job_id"] for trial in result["trials"]] == case.job_ids()
    assert sorted(trial["value"] for trial in result["trials"]) == [1, 2, 3]
    assert case.xcom("receive") == f"/data/results/{result['best']['job_id']}/model.pt"
    assert case.xcom("train", "overrides")["env_vars"] == {"WIDTH": "3"}


def test_a_clear_starts_another_sweep_and_a_stop_ends_every_trial(dag_cases):
    def two_trials_after(starts):
        eventually(lambda: sum("start" in event for event in case.events()) == starts + 2, 720, interval=1)
        case.wait_for_task("train", "deferred")
        return case.xcom("train", "id"), case.job_ids()[starts:]

    case = dag_cases.start("sweep")
    old, old_trials = two_trials_after(0)
    case.clear("train")
    new, new_trials = two_trials_after(2)
    case.mark_task("train", "failed")
    for sweep_id, trials, reason in ((old, old_trials, "TaskCleared"), (new, new_trials, "TaskStopped")):
        for job_id in trials:
            case.assert_stopped(job_id, reason)
        assert eventually(lambda each=sweep_id: dag_cases.store.sweep(each).outcome, 120).reason == reason
    assert len(case.job_ids()) == 4
