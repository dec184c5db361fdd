"""When a failed attempt's checkpoint is given up, and how often a hook saves."""

import re
import runpy
from pathlib import Path

import pytest
from msgspec.structs import replace

from tao_airflow.engine.planning import Plan
from tao_airflow.job.checkpoint_patterns import as_regex
from tao_airflow.job.model import parse_job
from tao_airflow.pod.launchers import torchrun_variables
from tao_airflow.state.attempt_parts import EarlierAttempts
from tao_airflow.state.outcome import Outcome
from tao_airflow.state.pod_facts import PodFacts
from tao_airflow.state.retry import plan_retry
from tao_airflow.state.sites import ClusterRef
from tao_airflow.training.checkpoints.resuming import with_fallback

FAILURE = Outcome("ERROR", "MissingFile", "A file is missing.", err_class="ERR_PROGRAM")
POD = PodFacts("pod", 0, started_at=1000, ended_at=1030, resumed="1-2|ck/300", has_spare=True)


def job(command="python train.py", **fields):
    return parse_job({"image": "trainer:1", "command": command, "results_root": "s3://b/r", **fields})


def ended(pod=POD, outcome=FAILURE, *, has_stepped=False, retries=3, **earlier):
    attempt = Plan(job(infra_retries=retries), ClusterRef(), "tao").first_attempt("key")
    attempt = replace(attempt, pods={"pod": pod}, earlier=EarlierAttempts(**earlier))
    return replace(attempt, outcome=with_fallback(attempt, outcome, has_stepped=has_stepped))


@pytest.mark.parametrize("attempt", [ended(), ended(replace(POD, ended_at=9000), reached={"step": [300]})])
def test_a_failure_before_the_first_step_is_tried_again_without_that_checkpoint(attempt):
    assert (plan_retry(attempt).retries_used, attempt.outcome.refused_checkpoint) == (1, "1-2|ck/300")
    assert "It had resumed from ck/300 and made no step" in attempt.outcome.message


@pytest.mark.parametrize(
    "attempt",
    [
        ended(has_stepped=True),
        ended(replace(POD, saved=True)),
        ended(replace(POD, resumed="")),
        ended(replace(POD, has_spare=False)),
        ended(replace(POD, ended_at=9000)),
        ended(outcome=replace(FAILURE, reason="MissingLibrary")),
        ended(retries=0),
        ended(retries_used=3),
    ],
)
def test_any_other_failure_of_the_program_stays_final(attempt):
    assert (plan_retry(attempt), attempt.outcome.err_class) == (None, "ERR_PROGRAM")


@pytest.mark.parametrize(
    ("pattern", "matched", "others"),
    [
        ("**/*.ckpt", ["a.ckpt", "a/b/c.ckpt"], ["a.ckpt2", "aXckpt", ".cache/a.ckpt"]),
        ("out/**/step-[0-9]", ["out/step-1", "out/a/b/step-2"], ["step-1", "out/step-a", "outer/step-1"]),
        ("a+(b)/[!x]?", ["a+(b)/yz"], ["aab/yz", "a+(b)/xz", "a+(b)/y/"]),
    ],
)
def test_a_pattern_matches_as_in_a_shell_with_two_stars_for_any_depth(pattern, matched, others):
    assert [path for path in matched + others if re.match(as_regex(pattern), path)] == matched


def test_saves_are_closer_for_more_nodes_more_faults_and_cheaper_saves():
    rule = runpy.run_path(Path(__file__).parents[3] / "templates/pod/hook_interval.py")

    def minutes(save_seconds, nodes, faults):
        return round(rule["best_interval"](save_seconds, rule["fault_seconds"](nodes, faults, 86400)) / 60)

    assert [minutes(30, 4, 0), minutes(30, 64, 0), minutes(30, 4, 4), minutes(1, 4, 0)] == [104, 26, 19, 19]


@pytest.mark.parametrize(
    ("command", "nodes", "expected"),
    [
        (
            "torchrun train.py",
            3,
            {"NNODES": "3", "NPROC_PER_NODE": "8", "MASTER_ADDR": "id-0.id", "MASTER_PORT": "29500"},
        ),
        ("bash run.sh", 1, {"NPROC_PER_NODE": "8"}),
        ("torchrun --standalone each_alone.py", 3, {"NPROC_PER_NODE": "8"}),
        ("dino train -e {config_path}", 3, {}),
    ],
)
def test_torchrun_is_told_the_jobs_shape(command, nodes, expected):
    found = torchrun_variables(
        job(command, num_nodes=nodes, gpu_count=8, **({"spec": {}} if "dino" in command else {})), "id"
    )
    assert {name[4:]: value for name, value in found.items() if name.startswith("PET_")} == expected
