import pytest

from tao_airflow.engine.planning import Plan
from tao_airflow.reporting.status import checkpoint_of
from tao_airflow.state.outcome import Outcome
from tao_airflow.state.pod_facts import PodFacts
from tao_airflow.state.reasons import Reason
from tao_airflow.state.sites import ClusterRef
from tests.support.snapshots import tao_job


@pytest.mark.parametrize(("lines", "why"), [(3, "nothing whole in the results"), (None, "before its report was read")])
def test_a_pod_that_went_unseen_is_not_said_to_have_left_no_checkpoint(lines, why):
    attempt = Plan(tao_job(checkpoint="*.pt"), ClusterRef(), "tao").first_attempt("key")
    attempt.pods = {"pod": PodFacts("pod", 0, lines=lines)}
    attempt.end(Outcome("COMPLETE", Reason.COMPLETED, "The command exited 0."))
    checkpoint = checkpoint_of(attempt, [])
    assert checkpoint.path is None
    assert why in checkpoint.note
