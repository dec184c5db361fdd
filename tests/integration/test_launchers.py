"""What `launcher` and a manifest's command come to in the pod's shell."""

import json
from pathlib import Path
from unittest.mock import Mock

import pytest

from tao_airflow.loading.jobs import load_job
from tao_airflow.pod.templates import script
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


# As the libraries do in C++, `catch` sets a handler of which Python knows nothing.
CATCH = """
import ctypes
def catch(*_):
    libc = ctypes.CDLL(None)
    libc.signal(15, libc.getpid)
"""
LIBRARIES = {
    "jax/_src/distributed.py": "import types; global_state = types.SimpleNamespace(preemption_sync_manager=None)",
    "jax/distributed.py": CATCH
    + """
import types
from jax._src.distributed import global_state
def initialize(num_processes=None, process_id=None):
    catch()
    global_state.preemption_sync_manager = types.SimpleNamespace(reached_sync_point=bool)
""",
    "tensorflow/python/distribute/collective_all_reduce_strategy.py": CATCH
    + "class CollectiveAllReduceExtended: __init__ = catch",
    "tensorflow/python/distribute/failure_handling/failure_handling.py": "class PreemptionCheckpointHandler: pass",
}
MEET_AND_LISTEN = {
    "jax": (
        "from jax import distributed; distributed.initialize()",
        "distributed.global_state.preemption_sync_manager.reached_sync_point(1)",
    ),
    "tensorflow": (
        "from tensorflow.python.distribute import collective_all_reduce_strategy as s; s.CollectiveAllReduceExtended()",
        "from tensorflow.python.distribute.failure_handling import failure_handling as f; "
        "f.PreemptionCheckpointHandler()",
    ),
}


@pytest.mark.parametrize("library", MEET_AND_LISTEN)
@pytest.mark.parametrize(
    ("steps", "hooks", "said"),
    [
        ("{meet}", True, ["exit 143"]),
        ("{meet}", False, ["exit 0"]),
        ("{meet}; {listen}", True, ["exit 0"]),
        ("{own}; {meet}", True, ["own", "exit 0"]),
        ("{meet}; {own}; {listen}", True, ["own", "exit 0"]),
    ],
)
@pytest.mark.parametrize("pod", ["dash"], indirect=True)
def test_a_library_gets_sigterm_only_in_a_program_that_listens_to_it(pod, library, steps, hooks, said):
    for name, text in LIBRARIES.items():
        (path := pod.root / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    (meet, listen), own = MEET_AND_LISTEN[library], "signal.signal(15, lambda *_: print('own'))"
    program = f"import signal; {steps.format(meet=meet, listen=listen, own=own)}; signal.raise_signal(15)"
    (pod.root / "data/train.py").write_text(program)
    run_as_rank(pod, 0, "python3 /data/train.py; echo exit $?", launcher=library, framework_hooks=hooks)
    assert [line for line in pod.lines if "Terminated" not in line] == said


@pytest.mark.parametrize("options", ["", "-x", "-p 2222 -o ConnectionAttempts=10 -x", "-p2222 -i /key"])
def test_mpiruns_remote_shell_passes_over_the_options_for_ssh(tmp_path, monkeypatch, options):
    for name in ("peers", "token", "port"):
        (tmp_path / name).write_text("1")
    names = {"__name__": "mpi"}
    exec(script("mpi.py").replace("/tao/work/mpi", str(tmp_path)), names)
    names |= {"call": lambda *asked: asked, "signal": Mock()}
    monkeypatch.setenv("TAO_JOB_ID", "job")
    assert names["shell"]([*options.split(), "job-1", "prted", "-p", "1"]) == ("job-1.job", {"run": "prted -p 1"})
