import pytest

from tao_airflow.engine.diagnosis.stacks import compare, read_processes

AGENT = 'process 7 S - 0 - pt_elastic\n  File "/lib/torch/distributed/launcher/api.py", line 9 in launch_agent\n'
SHELL = "process 5 S - do_wait native bash\n"
BACKWARD = (
    '  File "/lib/torch/autograd/graph.py", line 8 in _engine_run_backward\n  File "train.py", line 40 in <module>\n'
)
LOADING = '  File "data.py", line 12 in load\n  File "train.py", line 38 in <module>\n'
LOGGING = '  File "train.py", line 44 in <module>\n'
LOADER = 'process 30 S 0 0 - python\n  File "/lib/torch/utils/data/_utils/worker.py", line 3 in _worker_loop\n'


def job(*pods):
    """Each pod is a list of its workers' stacks, or of the reason why one has none."""
    workers, found = iter(range(100)), []
    for rank, places in enumerate(pods):
        text = SHELL + AGENT + LOADER
        for place in places:
            why, frames = ("-", place) if "File" in place else (place, "")
            text += f"process 20 S {next(workers)} futex {why} python\n{frames}"
        found += read_processes(text, rank, f"gpu-{rank}")
    return compare(found, [], 0)


@pytest.mark.parametrize(
    ("pods", "odd_rank", "summary"),
    [
        ([[BACKWARD], [LOADING]], 1, "Rank 1 (worker 1) differs from the rest, at data.py:12 in load."),
        (
            [[LOGGING, LOGGING], [LOGGING, BACKWARD]],
            1,
            "Rank 1 (worker 3) differs from the rest, at /lib/torch/autograd",
        ),
        (
            [[LOGGING], ["stopped"]],
            1,
            "Rank 1 (worker 1) differs from the rest, at process 20 (python). It was stopped",
        ),
        ([[LOADING], [BACKWARD], [BACKWARD], [LOGGING], [BACKWARD]], None, "Ranks 0, 3 differ from the rest"),
        ([[LOADING], [LOGGING]], None, "Its processes are in 2 different places, and none stands out."),
        ([[BACKWARD], [BACKWARD]], None, "All its processes are at /lib/torch/autograd/graph.py:8"),
        ([["unhooked"], ["unhooked"]], None, "No stacks could be taken. Its Python did not load the hook"),
        ([["native"]], None, "No stacks could be taken. It is not Python."),
    ],
)
def test_the_rank_that_differs_is_named_only_where_the_stacks_tell(pods, odd_rank, summary):
    stacks = job(*pods)
    assert (stacks.odd_rank, stacks.summary[: len(summary)]) == (odd_rank, summary)


def test_alike_ranks_are_grouped_and_launchers_are_left_out():
    lines = job(*[[BACKWARD]] * 11, [LOADING]).lines()
    titles = [line for line in lines if line.endswith(":")]
    assert titles[:2] == [
        "Rank 11 (worker 11):",
        "Ranks 0, 1, 2, 3, 4, 5, 6, 7, … (workers 0, 1, 2, 3, 4, 5, 6, 7, …):",
    ]
    assert "launch_agent" not in str(lines)
