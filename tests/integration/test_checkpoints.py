"""Which checkpoint a pod resumes from and hands on, under dash and under busybox."""

import pytest

from tao_airflow.state.attempt_parts import EarlierAttempts
from tests.support.checkpoint_files import ZIP, dcp, safetensors, trainer, write

RETRY = {"number": 2}


def megatron(number, **more):
    return {f"iter_{number:07}/{name}": ZIP for name in ("common.pt", "__0_0.distcp", ".metadata")} | more


# Each has a pattern, the files in the order in which they were written, and the one to choose.
CASES = {
    "no trainer_state.json": ("checkpoint-*", trainer(1) | trainer(2, without="trainer_state.json"), "checkpoint-1"),
    "cut trainer_state.json": (
        "checkpoint-*",
        trainer(1) | trainer(2) | {"checkpoint-2/trainer_state.json": '{\n  "a": {\n  }'},
        "checkpoint-1",
    ),
    "marked incomplete": (
        "checkpoint-*",
        trainer(1) | trainer(2) | {"checkpoint-2/checkpoint-is-incomplete.txt": "x"},
        "checkpoint-1",
    ),
    "an old one was touched": (
        "checkpoint-*",
        trainer(90) | trainer(100) | {"checkpoint-90/score.txt": "1"},
        "checkpoint-100",
    ),
    "restored in any order": ("checkpoint-*", trainer(1000) | trainer(900) | trainer(50), "checkpoint-1000"),
    "half rotated": ("checkpoint-*", trainer(3) | trainer(1, without="model.safetensors"), "checkpoint-3"),
    "an empty folder": ("checkpoint-*", trainer(1) | {"checkpoint-2/": ""}, "checkpoint-1"),
    "no .metadata": ("step*", dcp("step1") | {"step2/__0_0.distcp": ZIP, "step2/.metadata.tmp": "x"}, "step1"),
    "sharded Lightning": (
        "*.ckpt",
        dcp("step=1.ckpt") | {"step=1.ckpt/meta.pt": ZIP} | dcp("step=2.ckpt"),
        "step=1.ckpt",
    ),
    "a missing shard": (
        "s*",
        {"s1/model-00001-of-00001.safetensors": safetensors(), "s2/model-00001-of-00002.safetensors": safetensors()},
        "s1",
    ),
    "Megatron": ("*", megatron(9) | {"latest_checkpointed_iteration.txt": "9"} | megatron(10), "iter_0000009"),
    "NeMo": ("*.ckpt", {"step=1.ckpt": ZIP, "step=2-unfinished": "", "step=2.ckpt": ZIP}, "step=1.ckpt"),
    "a temporary name": ("ck_*", {"ck_1/a": "x", "ck_2.tmp/a": "x", "ck_3.orbax-checkpoint-tmp-1/a": "x"}, "ck_1"),
    "cut safetensors": (
        "*.safetensors",
        {"1.safetensors": safetensors(), "2.safetensors": safetensors()[:-1]},
        "1.safetensors",
    ),
    "safetensors that begin with PK": ("*.safetensors", {"a.safetensors": safetensors(19_280)}, "a.safetensors"),
    "a score is no count": ("*.ckpt", {"loss=0.9.ckpt": ZIP, "loss=0.2.ckpt": ZIP}, "loss=0.2.ckpt"),
    "epochs go before steps": ("*.pt", {"epoch2_step10.pt": ZIP, "epoch1_step90.pt": ZIP}, "epoch2_step10.pt"),
    "a second stage": ("*.pt", {"warm-9.pt": ZIP, "tune-1.pt": ZIP}, "tune-1.pt"),
    "no counts": ("*.pt", {"last.pt": ZIP, "best.pt": ZIP}, "best.pt"),
    "what lies beside them": (
        "ck/*",
        {"ck/1.pt": ZIP, "ck/train.log": "x", "ck/events.out.tfevents.9": "x"},
        "ck/1.pt",
    ),
    "any depth": (
        "**/*.ckpt",
        {"step=1.ckpt": ZIP, "a/b c/step=2.ckpt": ZIP, ".cache/step=3.ckpt": ZIP},
        "a/b c/step=2.ckpt",
    ),
    "Lightning's versions": (
        "logs/**/*.ckpt",
        {"logs/version_1/step=9.ckpt": ZIP, "logs/version_0/step=3.ckpt": ZIP},
        "logs/version_1/step=9.ckpt",
    ),
    "odd names": ("* (a+b) $x/[0-9].pt", {"é|' (a+b) $x/1.pt": ZIP}, "é|' (a+b) $x/1.pt"),
}


@pytest.mark.parametrize("case", CASES)
def test_the_furthest_whole_checkpoint_is_resumed_from_and_handed_on(pod, case):
    pattern, files, expected = CASES[case]
    write(pod.results, files)
    assert pod.run('echo "got $TAO_RESUME_FROM"', checkpoint=pattern, attempt=RETRY) == 0
    assert (pod.lines[-1], pod.report["checkpoint"]) == (f"got /data/results/{expected}", expected)


def test_a_torn_one_is_set_aside_in_a_retry_and_left_alone_by_another_job(pod):
    write(pod.results, trainer(1) | trainer(2, without="trainer_state.json"))
    pod.run("true", checkpoint="checkpoint-*")
    assert pod.lines[0] == "tao: warning: The checkpoint checkpoint-2 is passed over, as it lacks trainer_state.json."
    pod.run("true", checkpoint="checkpoint-*", attempt=RETRY)
    assert [path.parent.parent.name for path in pod.results.rglob("checkpoint-2")] == ["set-aside"]


def test_an_earlier_jobs_higher_count_does_not_hide_this_jobs_checkpoint(pod):
    write(pod.results, {"step-900.pt": ZIP})
    pod.run("cd $TAO_RESULTS_ROOT; cp step-900.pt step-10.pt", checkpoint="*.pt")
    assert (pod.report["checkpoint"], pod.report["saved"]) == ("step-10.pt", "1")


def test_a_refused_checkpoint_is_passed_over_until_it_is_written_anew(pod):
    write(pod.results, {"1.state": "good", "2.state": "bad"})
    pod.run("exit 1", checkpoint="*.state", attempt=RETRY)
    assert (pod.report["resumed"].partition("|")[2], pod.report["spare"]) == ("2.state", "1")
    third = {"number": 3, "earlier": EarlierAttempts(refused_checkpoints=[pod.report["resumed"]])}
    pod.run("echo better >$TAO_RESULTS_ROOT/2.state", checkpoint="*.state", attempt=third)
    assert "2.state is passed over, as an attempt that resumed from it failed" in pod.lines[0]
    assert (pod.lines[1], pod.report["checkpoint"]) == ("tao: TAO_RESUME_FROM is /data/results/1.state", "2.state")


def test_starting_over_is_told_and_keeps_the_only_checkpoint(pod):
    write(pod.results, {"last.state": "unknown"})
    pod.run("exit 1", checkpoint="*.state", attempt=RETRY)
    third = {"number": 3, "earlier": EarlierAttempts(refused_checkpoints=[pod.report["resumed"]])}
    pod.run("ls $TAO_RESULTS_ROOT/last.state || exit 7", checkpoint="*.state", attempt=third)
    assert "tao: warning: Attempt 3 starts over from nothing, as it has no whole checkpoint." in pod.lines
    assert (pod.wait(), (pod.results / "last.state").read_text()) == (7, "unknown")


def test_the_only_checkpoint_is_not_given_up_if_it_is_known_to_be_whole(pod):
    write(pod.results, {"last.pt": ZIP})
    pod.run("exit 1", checkpoint="*.pt", attempt=RETRY)
    assert pod.report["spare"] == ""


SAVES = """
trap 'echo saving; sleep 0.3; echo still; echo 1 >$TAO_RESULTS_ROOT/stop.state; exit' TERM
echo ready; sleep 99 & wait
"""


@pytest.mark.parametrize(
    "command",
    [
        "{} 2>&1 | tee -a /data/log",
        "{} | tee | tee /data/log | cat",
        "{} | while read -r line; do echo $line; done",
        "sleep 99 | {}",
    ],
)
def test_a_program_saves_on_a_stop_wherever_it_stands_in_a_pipeline(pod, command):
    (pod.root / "data/train").write_text(f"#!/bin/sh\n{SAVES}\n")
    (pod.root / "data/train").chmod(0o755)
    pod.start(command.format("/data/train"), checkpoint="*.state")
    assert pod.stop_after("ready") == 143
    assert (pod.lines[-1], pod.report["saved_on_stop"]) == ("still", "1")


@pytest.mark.parametrize(("fields", "told"), [({"checkpoint": "*.state"}, "0"), ({}, None)])
def test_a_stop_without_a_save_is_told_where_checkpoints_are_known(pod, fields, told):
    pod.start("echo 1 >$TAO_RESULTS_ROOT/a.state; echo ready; sleep 99", **fields)
    pod.stop_after("ready")
    assert pod.report.get("saved_on_stop") == told
