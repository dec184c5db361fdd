"""What the watcher makes of a pod's word that it is busy, or that it shows no sign of life."""

import pytest

from tao_airflow.job.model import parse_job
from tao_airflow.pod.setup import life_variables
from tests.support.fake.world import simulate


def ending_of(commands, **fields):
    """`say WORD` is the wrapper's. There is a command for each rank."""
    found = []

    async def scenario(world):
        def command_of(pod):
            rank = int(pod["metadata"].get("annotations", {}).get("batch.kubernetes.io/job-completion-index", 0))
            return commands[rank].replace("say ", f"echo @tao-status:{pod['metadata']['labels']['job-name']}@")

        world.controllers.command_of = command_of
        shape = {"num_nodes": len(commands), "nccl_probe": False, "infra_retries": 0}
        found.append((await world.watch(await world.submit("train", **shape, **fields))).outcome)

    simulate(scenario)
    return found[0]


STILL = "sleep 60; say still 3600; sleep 100"


def test_an_attempt_ends_once_all_its_running_ranks_show_no_sign_of_life():
    outcome = ending_of([STILL, STILL, "exit 0"])
    assert (outcome.reason, outcome.message[:41]) == ("StallTimeout", "The job showed no sign of life for 3600 s")


@pytest.mark.parametrize(
    "other",
    ["sleep 300", "say still 3600; sleep 5; say alive; sleep 300", "say still 3600; sleep 5; echo 1; sleep 300"],
)
def test_one_rank_that_may_be_at_work_keeps_it_running(other):
    assert ending_of([STILL, other]).state == "COMPLETE"


@pytest.mark.parametrize("key", ["stall_timeout", "progress_timeout"])
@pytest.mark.parametrize(("silence", "state"), [(50, "COMPLETE"), (90, "ERROR")])
def test_no_timeout_runs_while_the_pod_is_busy(key, silence, state):
    assert ending_of(["sleep 15; say busy; " * 20 + f"sleep {silence}"], **{key: 60}).state == state


@pytest.mark.parametrize(
    ("fields", "still"),
    [({}, "3600"), ({"stall_timeout": " Never"}, None), ({"progress_timeout": "never", "stall_timeout": 9}, "0")],
)
def test_never_waives_the_rule(fields, still):
    job = parse_job({"image": "trainer:1", "command": "train", "results_root": "s3://b/r", **fields})
    assert life_variables(job).get("TAO_RUN_STILL") == still
