"""The shell that runs in pods, under dash and under busybox."""

import base64
import json
import os
import zipfile

import pytest

from tao_airflow.state.attempt_parts import EarlierAttempts
from tests.support.checkpoint_files import ZIP, write

STATUS = "{results_dir}/status.json"


@pytest.mark.parametrize("code", [0, 3, 255])
def test_the_exit_code_the_output_and_its_copy_come_through(pod, code):
    assert pod.run(f"echo out; echo err >&2; printf unfinished; exit {code}", exit_code_file="code") == code
    assert pod.lines == pod.copy.splitlines() == ["out", "err", "unfinished"]
    assert (pod.report["lines"], pod.report["stopped"], pod.report["note"]) == ("3", "", "")
    assert (pod.results / "code").read_text() == f"{code}\n"


def test_arguments_stay_text(pod):
    words = ["two words", "$HOME", "*", "it's", "", "`id`"]
    assert pod.run(["printf", "<%s>\\n", *words]) == 0
    assert pod.lines == [f"<{word}>" for word in words]


def test_a_stop_reaches_the_program_behind_a_shell_and_is_no_success(pod):
    trainer = "trap 'echo saved; exit 0' TERM; echo started; while :; do sleep 0.05; done"
    pod.start(f'sh -c "{trainer}"; echo next')
    assert pod.stop_after("started") == 143
    assert [line for line in pod.lines if line != "Terminated"] == ["started", "saved"]
    assert pod.report["stopped"] == "1"


def test_what_the_command_left_running_is_ended(pod):
    assert pod.run("{ touch /tmp/up; sleep 600; } & until [ -e /tmp/up ]; do :; done; echo done") == 0
    assert pod.lines == ["done"]


def test_post_commands_follow_only_a_success(pod):
    assert pod.run("echo $NAME; exit 4", pre_commands=["export NAME=set"], post_commands=["echo post"]) == 4
    assert pod.lines == ["set"]


def test_a_copy_that_the_job_deleted_is_put_back(pod):
    assert pod.run("echo one; rm -r {results_dir}; echo two") == 0
    assert pod.copy == "one\ntwo\n"


def test_files_and_folders_are_there_before_the_command(pod):
    files = {"a b/run.sh": base64.b64encode(b"#!/bin/sh\necho ran").decode()}
    assert (
        pod.run("cd {results_dir} && ./a\\ b/run.sh && ls -d out", supporting_files=files, output_folders=["out"]) == 0
    )
    assert pod.lines == ["ran", "out"]


def test_a_results_folder_that_cannot_be_made_is_named(pod):
    pod.results.touch()
    assert pod.run("echo ran") == 1
    assert (pod.report["note"], "ran" in pod.lines) == ("ResultsNotWritable", False)


def test_credentials_are_masked_the_longest_first(pod):
    credentials = {"SHORT": "s3cr*t", "LONG": "s3cr*t-and-[more]"}
    assert pod.run('echo "a $LONG b $SHORT c s3crXt"', credentials=credentials) == 0
    assert pod.lines == pod.copy.splitlines() == ["a *** b *** c s3crXt"]


@pytest.mark.parametrize(("states", "note"), [("FAILURE SUCCESS", ""), ("SUCCESS FAILURE", "StatusFailure")])
def test_the_last_status_decides_and_is_relayed_outside_the_copy(pod, states, note):
    command = f'for state in {states}; do echo "{{\\"status\\": \\"$state\\"}}" >>{STATUS}; done'
    assert pod.run(command, status_file="status.json") == bool(note)
    assert (pod.report["note"], pod.output.count(b"@tao-status:")) == (note, 2)
    assert "@tao-status" not in pod.copy


def test_the_path_probe_names_what_is_unusable_and_makes_nothing(pod):
    (pod.root / "data/a folder").mkdir()
    inputs = ["any:/data/a folder", "file:/data/a folder", "any:/data/absent", "creatable:/data/new"]
    assert pod.run_script("path_probe.sh", "/data/results/job", *inputs) == 0
    assert pod.lines == ["UNUSABLE 2 is a folder, and must be a file", "UNUSABLE 3 does not exist"]
    assert [path.name for path in (pod.root / "data").iterdir()] == ["a folder"]


def test_results_are_removed_but_never_through_a_link_or_with_another_jobs(pod):
    for folder in ("a/tao-logs/first", "a/tao-logs/second", "a/inner/tao-logs/other"):
        (pod.results / folder).mkdir(parents=True)
    (pod.root / "data/link").symlink_to("results")
    for path, why in [("/data/link", "is a link"), ("/data/link/a", "is a link"), ("/data/results/a", "of job other")]:
        assert (pod.run_script("remove.sh", path, "first", "second"), why in pod.lines[0]) == (1, True)
    assert pod.run_script("remove.sh", "/data/results/a/inner", "other") == 0
    assert pod.run_script("remove.sh", "/data/results/a", "first", "second") == 0
    assert list(pod.results.iterdir()) == []


@pytest.mark.parametrize("code", [0, 3])
@pytest.mark.parametrize("fields", [{}, {"pre_commands": ["true"]}], ids=["alone", "with pre_commands"])
@pytest.mark.parametrize("action", ["kill 0", "echo >/dev/null; kill -TERM 0", "trap - TERM; kill -- -$$ 2>/dev/null"])
def test_a_job_that_signals_its_group_on_the_way_out_keeps_its_exit_code_and_its_log(pod, action, fields, code):
    assert pod.run(f"trap '{action}' EXIT; seq 2000; exit {code}", **fields) == code
    assert (pod.report["stopped"], pod.report["lines"], pod.lines[-1]) == ("", "2000", "2000")


def test_a_job_that_aborts_by_signalling_its_group_is_no_success(pod):
    assert (pod.run("false || kill 0; echo next"), pod.report["stopped"], pod.lines) == (143, "", [])


def test_a_user_id_without_a_name_gets_one_and_a_home(pod):
    assert pod.run('touch "$HOME/cache"; echo $USER $LOGNAME $HOME') == 0
    assert pod.lines == ["tao tao /tao/work/home"]


FAILURE, SUCCESS = {"epoch": 1, "status": "FAILURE"}, {"epoch": 1, "status": "SUCCESS"}
WAYS_TO_WRITE = {
    "no last newline": lambda entry: ['{"status": "RUNNING"}\n' + json.dumps(entry)],
    "no newlines": lambda entry: ['{"status": "RUNNING"}' + json.dumps(entry)],
    "rewritten": lambda entry: ['{"epoch": 0, "status": "RUNNING"}\n', json.dumps(entry) + "\n"],
    "pretty": lambda entry: [json.dumps(entry | {"kpi": {"loss": 1}}, indent="\t", separators=(",", " : "))],
    "from Windows": lambda entry: ["\ufeff" + json.dumps(entry, indent=2).replace("\n", "\r\n")],
    "nested": lambda entry: [json.dumps(entry | {"steps": [FAILURE, SUCCESS, {"status": ""}]})],
    "long": lambda entry: [json.dumps(entry | {"message": "é" * 20000}, ensure_ascii=False) + "\n"],
    "odd": lambda entry: [json.dumps(entry | {"message": "\udce9 \\c %s"})[:-1] + ', "raw": "\udce9\0"}\n'],
}


@pytest.mark.parametrize("entry", [FAILURE, SUCCESS], ids=lambda entry: entry["status"])
@pytest.mark.parametrize("way", WAYS_TO_WRITE)
def test_a_status_file_is_read_however_it_is_written(pod, way, entry):
    for number, text in enumerate(WAYS_TO_WRITE[way](entry)):
        (pod.root / f"data/{number}").write_text(text, errors="surrogateescape")
    relayed = "until [ -s /tao/work/last-status ]; do sleep 0.1; done"
    command = f"cat /data/0 >{STATUS}; if [ -e /data/1 ]; then {relayed}; cat /data/1 >{STATUS}; fi; echo done"
    assert pod.run(command, status_file="status.json") == (entry is FAILURE)
    assert entry.items() <= pod.points[-1].items()
    assert pod.points[-1]["line"] == len(pod.points) == int(pod.report["relayed"])
    assert max(map(len, pod.output.splitlines())) < 4096


@pytest.mark.parametrize(("command", "code"), [("true", 0), (f"cp /data/old {STATUS}", 1)])
def test_an_earlier_failure_counts_only_if_it_is_written_again(pod, command, code):
    pod.results.mkdir()
    for path in (pod.root / "data/old", pod.results / "status.json"):
        path.write_text(json.dumps(FAILURE))
        os.utime(path, (0, 0))
    assert pod.run(command, status_file="status.json") == code


@pytest.mark.parametrize("is_link", [True, False])
@pytest.mark.parametrize("epochs", [1, 3])
def test_a_later_attempt_does_not_resume_from_a_torn_checkpoint(pod, epochs, is_link):
    image, command = "nvcr.io/nvidia/tao/tao-toolkit:7.1.0-pyt", "dino train -e {config_path}"
    pod.run(command, image=image, spec={})
    folder = pod.results / "train"
    for epoch in range(epochs):
        with zipfile.ZipFile(path := folder / f"model_epoch_{epoch:03}_step_00010.pth", "w") as checkpoint:
            checkpoint.writestr("data.pkl", "weights" * (100 + epoch))
    path.write_bytes(path.read_bytes()[:-30])
    latest = folder / "dino_model_latest.pth"
    latest.symlink_to(path.name) if is_link else latest.write_bytes(path.read_bytes())

    pod.run(command, image=image, spec={})
    assert "was cut short" in pod.lines[0]
    assert len(list(folder.glob("*.torn"))) == 1
    assert latest.resolve().name == "model_epoch_001_step_00010.pth" if epochs > 1 else not latest.exists()


@pytest.mark.parametrize("epochs", [1, 3])
def test_a_checkpoint_that_tao_fails_to_resume_from_gives_way_to_the_one_before(pod, epochs):
    job = {"image": "nvcr.io/nvidia/tao/tao-toolkit:7.1.0-pyt", "spec": {}}
    command, folder, same = "dino train -e {config_path}", pod.results / "train", {"first_attempt": "job-123abc"}
    pod.run(command, **job, attempt=same)
    write(folder, {f"model_epoch_{epoch:03}_step_00010.pth": ZIP for epoch in range(epochs)})
    (latest := folder / "dino_model_latest.pth").symlink_to(last := f"model_epoch_{epochs - 1:03}_step_00010.pth")
    pod.run(command, **job, attempt=same | {"number": 2})
    assert (pod.report["resumed"], bool(pod.report["spare"])) == (f"-|train/{last}", True)

    earlier = EarlierAttempts(refused_checkpoints=[pod.report["resumed"]])
    pod.run(command, **job, attempt=same | {"number": 3, "earlier": earlier})
    assert f"{last} is set aside as *.refused" in pod.lines[0]
    assert latest.resolve().name == "model_epoch_001_step_00010.pth" if epochs > 1 else not latest.exists()
