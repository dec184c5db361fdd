"""What the watcher makes of a pod that installs the job's `requirements`."""

import pytest

from tao_airflow.engine.diagnosis.failure import Output, diagnose
from tao_airflow.state.pod_facts import PodFacts
from tests.support.snapshots import tao_job


@pytest.mark.parametrize(
    ("note", "reason", "retriable"),
    [("IndexUnreachable", "ServiceFault", True)]
    + [(note, "BadRequirements", False) for note in ("BadRequirements", "NoPip", "NoPins")],
)
def test_only_an_outage_is_retried_whatever_a_build_printed(note, reason, retriable):
    pod = PodFacts("pod", 0, exit_code=1, lines=1, note=note, detail="What pip said")
    outcome = diagnose(tao_job(), [pod], "", Output({"pod": ["ModuleNotFoundError: No module named 'torch'"]}))
    assert (outcome.reason, outcome.retriable, outcome.message.endswith("What pip said")) == (reason, retriable, True)


def test_an_error_that_pip_got_over_is_not_the_commands():
    lines = ["tao: pip: ERROR: pip's dependency resolver does not take all into account.", "usage: train.py [-h]"]
    outcome = diagnose(tao_job(), [PodFacts("pod", 0, exit_code=2)], "", Output({"pod": lines}))
    assert outcome.message.endswith("Its last line: usage: train.py [-h]")
