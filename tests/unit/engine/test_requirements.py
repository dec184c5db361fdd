"""What the watcher makes of a pod that installs the job's `requirements`."""

import pytest

from tao_airflow.engine.diagnosis.failure import Output, diagnose
from tao_airflow.state.attempt import PodFacts
from tests.support.fake.world import simulate
from tests.support.snapshots import tao_job

INSTALL = "echo tao: pip: Building wheel for flash-attn; sleep 1000; echo tao: the requirements are in place"


@pytest.mark.parametrize("key", ["stall_timeout", "progress_timeout"])
@pytest.mark.parametrize(("silence", "state"), [(50, "COMPLETE"), (80, "ERROR")])
def test_the_clocks_for_hangs_start_once_they_are_installed(key, silence, state):
    async def scenario(world):
        fields = {key: 60, "requirements": ["flash-attn"], "infra_retries": 0}
        last = await world.watch(await world.submit(f"{INSTALL}; sleep {silence}", **fields))
        [pod] = last.pods.values()
        assert (last.outcome.state, pod.ended_at - pod.started_at > 1045) == (state, True)

    simulate(scenario)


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
