"""What the wrapper relays beside the job's output, under dash and under busybox."""

import json

import pytest

from tao_airflow.state.attempt_parts import EarlierAttempts
from tao_airflow.training.checkpoints.saves import point_of_saves, saves_in
from tao_airflow.training.metrics.latest import latest_values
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


def test_a_file_that_is_written_anew_is_read_anew(pod):
    write = "echo '{{\"val_acc\": {}}}' >$TAO_METRICS_FILE".format
    pod.start(f"{write(0.51)}; {HOLD}; {write(0.93)}")
    eventually(lambda: pod.points, what="the first value")
    assert (release(pod), [point["kpi"]["val_acc"] for point in pod.points]) == (0, [0.51, 0.93])


def test_the_last_value_of_each_name_is_sent_however_many_there_are(pod):
    lines = [{"epoch": epoch, f"ap_{name}": epoch} for epoch in range(12) for name in range(150)]
    lines.append({f"wide_{name}": 11 for name in range(9000)})
    (pod.root / "data/lines").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    assert pod.run("cat /data/lines >>$TAO_METRICS_FILE") == 0
    assert list(latest_values(pod.points)["kpi"].values()) == [11] * 9150


def test_a_credential_that_is_a_word_or_a_number_changes_no_name_and_no_figure(pod):
    credentials = {"USER_NAME": "train", "PORT": "5432", "KEY": "a-train-key"}
    line = {"step": 5432, "note": 'as "train": 15432', "train_loss": 0.25432, "port": 5432, "a-train-key": 1}
    command = f"echo '{{\"port\": 1}}\n{json.dumps(line)}' >>$TAO_METRICS_FILE"
    assert pod.run(command, credentials=credentials) == 0
    assert b'{"step": 5432, "note": "as \\"***\\": 1***", "train_loss": 0.25432, "port": "***",' in pod.output
    assert latest_values(pod.points)["kpi"] == {"train_loss": 0.25432, "***": 1}


def test_checkpoints_are_listed_and_those_after_a_divergence_are_not_resumed(pod):
    assert pod.run("cd /data/results; echo a >1.pt; echo b >2.pt", checkpoint="*.pt") == 0
    late, early = saves_in([point_of_saves(pod.relayed[0][2:].decode(), 1)])
    assert (late.path, early.path, late.at) == ("2.pt", "1.pt", int((pod.results / "2.pt").stat().st_mtime))

    resumes = {"resumes": "earlier", "earlier": EarlierAttempts(diverged_checkpoints=[f"{late.stamp}|2.pt"])}
    assert pod.run("echo from $TAO_RESUME_FROM", checkpoint="*.pt", attempt=resumes) == 0
    assert ("from /data/results/1.pt" in pod.lines, (pod.results / "2.pt").exists()) == (True, False)
