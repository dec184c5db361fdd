from tao_airflow.engine.planning import Plan
from tao_airflow.state.attempt import Attempt, Phase
from tao_airflow.state.attempt_parts import ArchiveState
from tao_airflow.state.outcome import Outcome, canceled
from tao_airflow.state.reasons import Reason
from tao_airflow.state.sites import ClusterRef
from tests.support.snapshots import tao_job

DONE, CANCELED = Outcome("COMPLETE", Reason.COMPLETED, "Done."), canceled(Reason.CANCELED, "By the test.")


def new_attempt():
    return Plan(tao_job(), ClusterRef(), "tao").first_attempt("key")


def test_each_transition_leads_to_its_phase_and_none_leads_back():
    steps = [
        (Attempt.adopt_job, "uid"),
        (Attempt.mark_submitted, 1.0),
        (Attempt.end, DONE),
        (Attempt.finalize, DONE, ArchiveState({}, False), 2.0),
        (Attempt.mark_cleaned_up,),
    ]
    attempt = new_attempt()
    for phase in Phase:
        for transition, *arguments in reversed(steps[: phase + 1]):
            transition(attempt, *arguments)
            assert attempt.phase == phase


def test_a_stop_keeps_an_earlier_outcome_and_rules_out_a_retry():
    attempt = new_attempt()
    attempt.end(DONE)
    attempt.stop(CANCELED)
    attempt.link_retry("next")
    assert (attempt.phase, attempt.outcome, attempt.retried_by) == (Phase.ENDING, DONE, None)
