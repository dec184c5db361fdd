"""What the wrapper relays beside the job's output, under dash and under busybox."""

import json

import pytest

from tests.support.waiting import eventually

REPORTS = "/tao/work/reports"
HOLD = "until [ -e /data/release ]; do sleep 0.05; done"


def release(pod):
    (pod.root / "data/release").touch()
    return pod.wait()


def test_reports_are_relayed_masked_while_the_job_runs_and_at_its_end(pod):
    (pod.root / "tao/work/reports").write_text("!Early, with hunter2.\n!Early, with hunter2.\n")
    step = json.dumps({"step": 1, "hunter2": 2})
    command = f"echo '{step}' >>{REPORTS}; echo '{{\"step\": 7}}' >>$TAO_METRICS_FILE; printf '!La' >>{REPORTS}; {HOLD}"
    pod.start(f"{command}; printf 'te.' >>{REPORTS}", credentials={"KEY": "hunter2"})
    expected = {b"!Early, with ***.", b'h3 {"step": 1, "***": 2}', b'm1 {"step": 7}'}
    eventually(lambda: set(pod.relayed) == expected, what="the reports so far")
    assert release(pod) == 0
    assert (pod.relayed[3:], pod.report["metrics"], pod.lines) == ([b"!Late.", b"end"], "1", [])


def test_other_ranks_send_only_warnings(pod):
    command = f"printf '{{\"step\": 1}}\\n!Slow.\\n' >>{REPORTS}; echo '{{\"step\": 1}}' >>$TAO_METRICS_FILE; {HOLD}"
    pod.start(command, env_vars={"NODE_RANK": "1"})
    eventually(lambda: pod.relayed, what="the warning")
    assert (release(pod), pod.relayed) == (0, [b"!Slow.", b"end"])


def test_a_warning_is_sent_also_if_the_command_never_begins(pod):
    (pod.root / "tao/work/reports").write_text("!No room.\n")
    (pod.root / "data/results").touch()
    assert (pod.run("echo ran"), pod.relayed) == (1, [b"!No room.", b"end"])


@pytest.mark.parametrize("first", ["true", "rm -r /data/results/tao-logs"])
def test_the_last_state_of_an_unfinished_bar_is_sent_with_the_outputs_length(pod, first):
    start = f"echo start 1; until grep -qr start /data/results; do sleep 0.05; done; {first}"
    pod.start(f"{start}; printf '\\r1/9\\r2/9\\r   \\r'; {HOLD}", log_metrics={"step": r"(\d+)/9"})
    eventually(lambda: b"@b21 2/9\n" in pod.output, what="the bar")
    assert release(pod) == 0
