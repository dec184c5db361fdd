import pytest

from tao_airflow.reporting.timeline import timeline
from tao_airflow.state.outcome import Outcome
from tao_airflow.state.pod_facts import PodFacts
from tao_airflow.state.record import Transition, timestamp
from tao_airflow.store.store import Store
from tests.support.stored_jobs import add_job, record_of


def steps(text):
    return [(timestamp(int(at)), state) for state, at in map(str.split, text.split(", "))]


@pytest.mark.parametrize(
    ("noticed", "reason", "shown"),
    [
        ("PENDING 1, COMPLETE 900", "Completed", "PENDING 1, RUNNING 10, COMPLETE 50"),
        ("PENDING 1, UNKNOWN 300, COMPLETE 900", "Completed", "PENDING 1, RUNNING 10, COMPLETE 50"),
        ("PENDING 1, RUNNING 130, UNKNOWN 300, ERROR 900", "Crash", "PENDING 1, RUNNING 10, ERROR 50"),
        ("PENDING 1, RUNNING 11, UNKNOWN 20, ERROR 900", "Crash", "PENDING 1, RUNNING 10, UNKNOWN 20, ERROR 50"),
        ("PENDING 1, PENDING 12, RUNNING 130", None, "PENDING 1, PENDING 10, RUNNING 10"),
        ("PENDING 1, UNKNOWN 60, CANCELED 90", "ClusterGone", "PENDING 1, RUNNING 10, UNKNOWN 60, CANCELED 90"),
    ],
)
def test_a_job_that_ran_from_10_to_50_shows_those_times_whenever_they_were_noticed(tmp_path, noticed, reason, shown):
    record = record_of("job")
    record.transitions = [Transition(at, state, "", "poller") for at, state in steps(noticed)]
    attempt = add_job(Store(str(tmp_path)), "job", "RUNNING", pods={"pod": PodFacts("pod", 0, started_at=10)})
    if reason:
        attempt.outcome, attempt.ended_at = Outcome(record.transitions[-1].state, reason, ""), 50
    assert [(step.ts, step.state) for step in timeline(record, attempt)] == steps(shown)
