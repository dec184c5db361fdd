"""What `launcher` and a manifest's command come to in the pod's shell."""

import json
from pathlib import Path

import pytest

from tao_airflow.loading.jobs import load_job
from tests.support.kubeflow import manifest, replica, variables


def run_as_rank(pod, rank, command, **fields):
    """One of three pods, which waits for no peer."""
    own = {"NODE_RANK": str(rank), "NNODES": "3", "MASTER_ADDR": "first", "TAO_JOB_ID": "job"}
    assert pod.run(command, variables=own, **fields) == 0, pod.lines
    return pod.lines[0]


@pytest.mark.parametrize(
    ("first", "rank", "task"),
    [(None, 2, ("worker", 2)), ("chief", 0, ("chief", 0)), ("chief", 2, ("worker", 1))],
)
def test_tensorflow_is_told_every_pod_and_its_own_task(pod, first, rank, task):
    env = {"TAO_TF_FIRST_TASK": first} if first else {}
    config = json.loads(run_as_rank(pod, rank, 'echo "$TF_CONFIG"', launcher="tensorflow", env_vars=env))
    hosts = [f"job-{number}.job:29500" for number in range(3)]
    assert config["cluster"] == ({"chief": ["first:29500"], "worker": hosts[1:]} if first else {"worker": hosts})
    assert (config["task"]["type"], config["task"]["index"]) == task


def test_jax_is_told_its_coordinator_and_the_jobs_own_variable_prevails(pod):
    names = (
        "$JAX_COORDINATOR_ADDRESS $JAX_NUM_PROCESSES $JAX_PROCESS_ID $COORDINATOR_ADDRESS $PROCESS_ID $NUM_PROCESSES"
    )
    said = run_as_rank(pod, 1, f"echo {names}", launcher="jax", env_vars={"NUM_PROCESSES": "own"})
    assert said == "first:29500 3 1 first 1 own"


@pytest.mark.parametrize("more", [{}, {"envFrom": [{"configMapRef": {"name": "site"}}]}])
def test_a_command_gets_the_words_that_the_kubelet_would_have_made(pod, more):
    words = {
        "--lr=$(LR)x": "--lr=a 'b' $c *x",
        "$$(LR)": "$(LR)",
        "$$$(EMPTY)": "$",
        "$(EMPTY)": "",
        "$(hostname) $(echo a) $LR `id`": "$(hostname) $(echo a) $LR `id`",
        "f'{job_id}' {results_dir}": "f'{job_id}' {results_dir}",
        "$(SITE)": "from a map" if more else "$(SITE)",
        "$(": "$(",
    }
    env = variables(LR="a 'b' $c *", EMPTY="")
    given = manifest("JAXJob", {"Worker": replica(command=["printf", "<%s>\\n"], args=list(words), env=env, **more)})
    job = load_job(given, base=Path(), defaults={"results_root": "s3://bucket/results"})
    assert pod.run(job.command, env_vars=job.env_vars, variables={"SITE": "from a map"}) == 0
    assert pod.lines == [f"<{word}>" for word in words.values()]
