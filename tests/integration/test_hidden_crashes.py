"""A script that exits 0 although a program in it has crashed, under real bash."""

import pytest

from tests.support.pod_shell import PodShell
from tests.support.sandbox import skip_unless_privileged

# Stands where Python would, which the root folder may lack. The sandbox's tests use Python itself.
PYTHON = """#!/bin/sh
trace() { printf 'Traceback (most recent call last):\\n  File "a.py", line 1, in <module>\\n%s\\n' "$1" >&2; }
case $1 in
crash) trace 'RuntimeError: boom' && exit 1 ;;
survive) trace 'KeyError: 7' && echo trained ;;
closed) trace 'BrokenPipeError: [Errno 32] Broken pipe' && exit 1 ;;
segfault) kill -SEGV $$ ;;
refuse) exit 2 ;;
esac
"""


@pytest.fixture
def pod(tmp_path):
    skip_unless_privileged()
    shell = PodShell(tmp_path, "dash")
    for name in ("python", "torchrun", "yolo"):
        (tmp_path / "data" / name).write_text(PYTHON)
        (tmp_path / "data" / name).chmod(0o755)
    yield shell
    shell.close()


def run(pod, script, form="command"):
    (pod.root / "data/train.sh").write_text(script)
    command = {"file": "bash /data/train.sh", "list": ["bash", "-c", script]}.get(form, script)
    steps = {"pre_commands": ["true"], "post_commands": ["touch /data/published"]} if form == "steps" else {}
    return pod.run(command, env_vars={"PATH": "/data:/usr/bin"}, **steps)


@pytest.mark.parametrize("form", ["command", "file", "list", "steps"])
@pytest.mark.parametrize("script", ["python crash 2>&1 | tee /tmp/log", "python crash\necho done"])
def test_a_hidden_crash_fails_the_job_in_every_form_of_script(pod, script, form):
    assert (run(pod, script, form), pod.report["note"]) == (1, "HiddenCrash")
    assert pod.report["detail"].endswith("exited 1, and the script went on, after RuntimeError: boom")
    assert not (pod.root / "data/published").exists()


@pytest.mark.parametrize(
    ("script", "code"),
    [
        ("python crash; seq 5000", 1),
        ("python crash; exit 0", 1),
        ("set -eux; A=1 timeout 60 yolo crash | cat | tee /tmp/log; echo done", 1),
        ("trap 'echo bye' EXIT; python crash | tee /tmp/log", 1),
        ("grep x /dev/null | wc -l\npython crash | tee /tmp/log", 1),
        ("grep x /dev/null | wc -l; python crash | tee /tmp/log; echo done", 1),
        ("for seed in 1 2; do python crash; done; echo done", 1),
        ("set -o pipefail; python crash | tee /tmp/log; echo done", 1),
        ("python crash & wait $!; echo done", 1),
        ("python crash & wait", 1),
        ("python segfault >/dev/null 2>&1; echo done", 139),
        ("torchrun refuse | tee /tmp/log", 2),
    ],
)
def test_other_ways_to_hide_a_crash(pod, script, code):
    assert (run(pod, script), pod.report["note"]) == (code, "HiddenCrash")


@pytest.mark.parametrize(
    "script",
    [
        "yes | head -1",
        "grep x /dev/null; rm /absent; [ -e /absent ]; false; echo done",
        "python survive | tee /tmp/log; grep x /dev/null; seq 30",
        "python crash || true; seq 30",
        "if python crash; then exit 5; fi; seq 30",
        "python crash; if [ $? != 0 ]; then python fine; fi; seq 30",
        "python crash | cat; echo ${PIPESTATUS[0]}; seq 30",
        "set -o pipefail; python crash | cat || true; seq 30",
        "until python crash || [ -e /tmp/again ]; do touch /tmp/again; done; seq 30",
        "grep x /dev/null | wc -l; python fine | cat | cat",
        "sleep 60 & kill -9 $!; wait; echo done",
    ],
)
def test_a_job_that_is_fine_stays_fine(pod, script):
    assert (run(pod, script), pod.report.get("detail"), "tao:" in pod.copy) == (0, None, False)


@pytest.mark.parametrize(
    ("script", "doubt"),
    [
        ("python refuse; echo done", "`python refuse` exited 2, and the script went on"),
        ("python closed | head -1", "`python closed` exited 1, and the script went on"),
        ("python survive; [ $? = 0 ]", "its output ends with a traceback: KeyError: 7"),
    ],
)
def test_where_the_evidence_does_not_decide_the_report_says_so(pod, script, doubt):
    assert (run(pod, script), pod.report["detail"]) == (0, doubt)


@pytest.mark.parametrize("script", ["python crash", "set -e; python crash; echo next", "python crash; exit $?"])
def test_a_crash_that_is_not_hidden_gets_no_warning(pod, script):
    assert (run(pod, f"true; {script}"), pod.report["note"], "tao:" in pod.copy) == (1, "", False)


def test_the_watching_changes_nothing_that_a_script_can_see(pod):
    script = 'set -u; : last; echo $_; false | true; echo "$? ${PIPESTATUS[*]}"; false; echo $?; set -x; true'
    assert (run(pod, script), pod.lines) == (0, ["last", "0 1 0", "1", "+ true"])


def test_the_images_own_bash_env_is_still_read(pod):
    (pod.root / "data/env.sh").write_text("NAME=set")
    assert (pod.run("true; echo $NAME", env_vars={"BASH_ENV": "/data/env.sh"}), pod.lines) == (0, ["set"])


@pytest.mark.parametrize("code", [0, 3])
@pytest.mark.parametrize("form", ["file", "list"])
def test_a_called_script_that_signals_its_group_on_the_way_out_keeps_its_exit_code(pod, form, code):
    assert run(pod, f"end() {{ kill 0; }}\ntrap end EXIT\nsleep 60 &\nexit {code}", form) == code


REAL = {
    "crash.py": "raise RuntimeError('boom')",
    "survives.py": "import traceback\ntry: 1 / 0\nexcept Exception: traceback.print_exc()",
    "catches.py": "import logging\ntry: 1 / 0\nexcept Exception: logging.exception('failed')\n"
    "try: raise SystemExit(1)\nexcept SystemExit: pass",
    "exits.py": """import logging, os, sys
try: 1 / 0
except Exception: logging.exception('failed')
exec(sys.argv[1])""",
    "monitor.py": """import signal, time
def stop(*_): raise RuntimeError('stopped')
signal.signal(signal.SIGTERM, stop); open('/tmp/up', 'w'); time.sleep(60)""",
    "endless.py": "while True: print(1)",
    "parent.py": "import os; os.system('python3 /data/crash.py | cat')",
    "ooms.py": "import os; os.kill(os.getpid(), 9)",
    "leaves.py": "import os, sys; os.execv('/usr/bin/true', ['true']) if sys.argv[1:] else os._exit(0)",
    "dies.py": "import os; os.kill(os.getpid(), 11)",
}


def run_real(pod, shell, script):
    for name, text in (REAL | {"train.sh": f"cd /data\n{script}"}).items():
        (pod.root / "data" / name).write_text(text)
    return pod.run(f"{shell} /data/train.sh", env_vars={"PATH": "/usr/bin"}), pod.report["note"]


@pytest.mark.parametrize("shell", ["sh", "bash"])
@pytest.mark.parametrize(
    "script",
    [
        "python3 crash.py 2>&1 | tee /tmp/log; seq 50",
        "train() {\n  python3 crash.py \\\n --rate ${RATE} 2>&1 | tee /tmp/log\n}\ntrain\necho done",
        "(cd /data && python3 -m crash; echo done) >/dev/null 2>&1",
        "rm /absent || true; main() { timeout 60 python3 crash.py | cat && echo done; }; main",
        "sh -c 'python3 crash.py | cat'",
        "train() { python3 dies.py; echo done; }; train",
        "set -e; main() { python3 ooms.py | tee /tmp/log; }; main",
        "(python3 dies.py 2>&1 | cat)",
        "main() { python3 crash.py check || true; python3 crash.py train | cat; }; main; echo done",
        "f() { python3 exits.py 'sys.exit(1)'; echo done; }; f",
        "(python3 exits.py 'exit(\"failed\")' 2>&1 | cat; seq 50)",
        "f() { python3 exits.py 'os._exit(1)' >/dev/null 2>&1 | cat; }; f",
        "f() { python3 exits.py 'raise SystemExit(1)' | cat; }; f",
        "(python3 exits.py 'with open(os.devnull): raise SystemExit(\"failed\")'; seq 50)",
        "python3 crash.py &\npython3 leaves.py &\nwait; seq 50",
        "for gpu in 0 1; do nohup python3 dies.py >/dev/null 2>&1 & done; wait",
    ],
)
def test_a_crash_fails_the_job_without_bash_and_in_functions_and_subshells(pod, shell, script):
    assert run_real(pod, shell, script) == (1, "HiddenCrash")


@pytest.mark.parametrize("shell", ["sh", "bash"])
@pytest.mark.parametrize(
    "script",
    [
        "f() { python3 survives.py 2>&1 | tee /tmp/log; }; f",
        "f() { python3 endless.py | head -1; }; f",
        "f() { python3 crash.py || true; }; f",
        "f() {\n python3 crash.py\n}\ng() { f; }\nif g; then :; fi",
        "(\n python3 crash.py\n) || true",
        "f() { python3 crash.py; [ $? = 1 ]; }; f",
        "f() { version=$(python3 crash.py); :; }; f",
        "sh -c 'python3 crash.py' || true",
        "python3 parent.py",
        "f() { python3 exits.py 'sys.exit(0)' | cat; }; f",
        "f() { python3 exits.py 'try: sys.exit(1)\nexcept SystemExit as e: e.code'; }; f",
        "f() { python3 exits.py 'raise SystemExit(0)' | cat; }; f",
        "f() { python3 catches.py | cat; }; f",
        "f() { python3 exits.py 'for _ in range(20000): (lambda: 0)()\nassert not sys.gettrace()' | cat; }; f",
        "python3 crash.py & wait $! || true",
        "python3 monitor.py &\nuntil [ -e /tmp/up ]; do sleep 0.1; done; kill $!; wait",
        "python3 endless.py >/tmp/up &\nuntil [ -s /tmp/up ]; do sleep 0.1; done",
        "f() { python3 leaves.py | cat; python3 leaves.py by exec | cat; }; f",
        "f() { timeout 0.5 python3 endless.py >/dev/null | cat; }; f",
    ],
)
def test_the_harmless_cases_stay_complete_there_too(pod, shell, script):
    assert run_real(pod, shell, script) == (0, "")


def test_without_bash_or_python_a_traceback_that_ends_the_output_is_a_crash(tmp_path):
    pod = PodShell(tmp_path, "busybox")
    (tmp_path / "data/train").write_text(PYTHON)
    (tmp_path / "data/train").chmod(0o755)
    assert [pod.run(f"/data/train {how} 2>&1 | tee /tmp/log; echo done") for how in ("survive", "crash")] == [0, 1]


def test_a_monitor_that_is_left_running_keeps_no_post_command_from_running(pod):
    (pod.root / "data/endless.py").write_text(REAL["endless.py"])
    script = "python3 /data/endless.py >/tmp/up &\nuntil [ -s /tmp/up ]; do sleep 0.1; done"
    assert pod.run(script, post_commands=["touch /data/published"], env_vars={"PATH": "/usr/bin"}) == 0
    assert (pod.root / "data/published").exists()
