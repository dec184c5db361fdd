"""Output as TAO's launcher leaves it: each line with brackets follows a carriage return, and has no newline."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tao_airflow.engine.diagnosis.failure import Output, diagnose
from tao_airflow.engine.logs.display import Display, readable_lines
from tao_airflow.job.model import parse_job
from tao_airflow.state.pod_facts import PodFacts

BARS = [f"Epoch 0:  {n}0%|##   | {n}/10 [00:0{n}<00:01,  6.13it/s, v_num=1]" for n in range(1, 4)]
SCORES = [f"Average Precision  (AP) @[ IoU=0.{iou} | area=   all | maxDets=100 ] = 0.{iou}0" for iou in (50, 75)]
OOM = "[rank0]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
FRAMES = ["[rank0]: Traceback (most recent call last):", '[rank0]:   File "/app/train.py", line 9, in main']
FOOTER = [
    "Command completed with return code 1",
    "Telemetry module not available, skipping telemetry data.",
    "Telemetry data couldn't be sent, but the command ran successfully.",
    "[Error]: nvidia_tao_core.telemetry is not available",
    "Execution status: FAIL",
]
HYDRA_FOOTER = ["", "Set the environment variable HYDRA_FULL_ERROR=1 for a complete stack trace."]


def launched(lines, footer=()):
    relayed = "".join(f"\r{line.strip()}" if re.search(r"\[.*\]", line) else f"{line}\n" for line in lines)
    logged = "\x1b[33;20m2026-01-02 03:04:05,678 - [TAO Toolkit] - WARNING - {} (entrypoint.py:515)\x1b[0m\n"
    return (relayed + "".join(map(logged.format, footer))).encode()


def outcome_of(lines, note=""):
    job = parse_job({"image": "a", "command": "dino train -e /a", "results_root": "s3://b/r"})
    tail = readable_lines(launched(lines, FOOTER))
    return diagnose(job, [PodFacts("pod", 0, exit_code=1, ended_at=1.0, note=note)], "", Output({"pod": tail}))


def test_only_progress_bars_are_dropped():
    nested = ["Validation: |    | 0/? [00:00<?, ?it/s]\x1b[A", "", "   \x1b[A"]
    assert readable_lines(launched([*BARS, *SCORES, "", *nested, *FRAMES, *BARS, "done"])) == [
        *SCORES,
        *FRAMES,
        "done",
    ]


def test_a_counter_that_is_redrawn_shows_its_last_state():
    assert readable_lines(b"\rstep 9 loss 0.5\rstep 10 loss 0.25\rsaved\n") == ["step 10 loss 0.25", "saved"]


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(1, 300))
def test_the_live_log_has_every_line_however_the_output_arrives(size):
    output, display = launched([*BARS, *SCORES, *BARS, *FRAMES, OOM]), Display("job", 0.0)
    shown = [line for at in range(0, len(output), size) for line in display.show(output[at : at + size], 0.0)]
    assert [line for line in shown + display.finish() if not line.startswith("Epoch")] == [*SCORES, *FRAMES, OOM]


def test_an_error_is_found_before_a_later_warning():
    warning = "[rank0]:[W102 03:04:05.678 ProcessGroupNCCL.cpp:1479] Warning: destroy_process_group() was not called"
    assert outcome_of([*BARS, *FRAMES, OOM, warning]).reason == "CudaOutOfMemory"


def test_an_error_keeps_the_lines_that_go_on_with_it():
    mismatch = "\tsize mismatch for model.head.bias: copying a param with shape torch.Size([3]) from checkpoint."
    outcome = outcome_of(["RuntimeError: Error(s) in loading state_dict for Classifier:", mismatch, "", *HYDRA_FOOTER])
    assert outcome.message.endswith(f"for Classifier: {mismatch.strip()}")


@pytest.mark.parametrize(
    ("first", "why", "key"),
    [
        ("Error merging 'spec.yaml' with schema", "Key 'lrr' not in 'OptimConfig'", "train.optim.lrr"),
        ("Error merging 'spec.yaml' with schema", "Value 'a' of type 'str' could not be converted to Integer", "seed"),
        ("Could not override 'train.lr'.\nTo append to your config use +train.lr=1", "Key 'lr' not in 'Train'", "lr"),
    ],
)
def test_a_spec_mistake_is_explained_with_its_key(first, why, key):
    outcome = outcome_of([*first.split("\n"), why, f"    full_key: {key}", "    object_type=Config", *HYDRA_FOOTER])
    assert (outcome.reason, outcome.retriable) == ("SpecError", False)
    assert outcome.message.endswith(f"{why} full_key: {key}")


def test_the_launchers_footer_is_not_the_evidence():
    assert outcome_of(["the last words [of TAO]"]).log_lines == ("the last words [of TAO]",)


def test_an_interruption_is_retried_unless_the_output_shows_a_crash():
    interrupted, crashed = (outcome_of(lines, "Interrupted") for lines in (BARS, [*FRAMES, OOM]))
    assert (interrupted.reason, interrupted.retriable) == ("Interrupted", True)
    assert (crashed.reason, crashed.retriable) == ("CudaOutOfMemory", False)
