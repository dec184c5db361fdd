"""The outcome is true however the job's script behaves. The many cases are in `tests/integration`."""

import json

import pytest

from tao_airflow.store.progress import read_progress
from tao_airflow_sandbox import images
from tests.support.tao import HELD
from tests.support.waiting import eventually

CRASH = """python3 -c 'raise RuntimeError("boom")'"""
SURVIVES = """python3 -c 'import traceback
try: 1 / 0
except ZeroDivisionError: traceback.print_exc()'"""
HANGS = """
import threading, time
threading.Thread(target=time.sleep, args=[600]).start()
raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
"""


def side_by_side(tao, *jobs):
    watchers = [tao.watch(tao.launch(command, **{"image": images.TRAINER, **fields})) for command, fields in jobs]
    return [tao.status(watcher.result().id) for watcher in watchers]


def test_a_crash_that_the_shell_hides_is_an_error_and_a_fine_script_is_not(tao):
    fine = f"yes | head -1; grep x /dev/null; {SURVIVES} | cat; seq 30"
    scripts = [f"{CRASH} 2>&1 | tee {{results_dir}}/log", f"{CRASH}\nseq 1000", fine, f"{CRASH} & wait"]
    piped, followed, survived, behind = side_by_side(tao, *((script, {}) for script in scripts))

    assert [each["reason"] for each in (piped, followed)] == ["Traceback", "HiddenCrash"]
    assert all(each["state"] == "ERROR" and "RuntimeError: boom" in each["message"] for each in (piped, followed))
    assert (survived["state"], survived["message"]) == ("COMPLETE", "The command exited 0.")
    assert (behind["state"], "RuntimeError: boom" in behind["message"]) == ("ERROR", True)


@pytest.mark.extended
def test_a_job_that_signals_its_group_is_judged_by_its_exit_code(tao):
    jobs = [
        (f"trap 'kill 0' EXIT; sleep 600 & echo done; exit {code}", {"image": image, "infra_retries": 1})
        for code in (0, 3)
        for image in (images.TRAINER, images.BUSYBOX)
    ]
    ends = [(each["state"], each["exit_code"], each["attempt"]) for each in side_by_side(tao, *jobs)]
    assert ends == [("COMPLETE", None, 1)] * 2 + [("ERROR", 3, 1)] * 2


def test_long_and_odd_status_lines_cost_no_log_line(tao):
    program = """
import json, os
with open(os.environ["TAO_RESULTS_ROOT"] + "/status.json", "w", buffering=1) as status:
    for epoch in range(40):
        print(json.dumps({"epoch": epoch, "message": "\\udce9" * 8000, "kpi": {"loss": epoch}}), file=status)
    line = 0
    while not os.path.exists("/tao/work/last-status"):
        print(line := line + 1)
        os.system("")
print("last", line)
"""
    [status] = side_by_side(tao, (["python3", "-c", program], {"status_file": "status.json"}))
    *lines, last = tao.logs(status["id"]).splitlines()
    assert lines == [str(number) for number in range(1, int(last.split()[1]) + 1)]
    assert (status["state"], status["metrics"], len(read_progress(tao.store, status["id"]))) == (
        "COMPLETE",
        {"loss": 39},
        40,
    )


@pytest.mark.extended
def test_a_stall_after_a_gpu_fault_names_it_and_is_retried_elsewhere(tao):
    [status] = side_by_side(tao, (["python3", "-c", HANGS], {"stall_timeout": 5, "infra_retries": 1}))
    assert (status["reason"], status["err_class"], status["attempt"]) == ("StallTimeout", "ERR_INFRA", 2)
    assert "uncorrectable ECC error" in status["message"]
    assert status["node"] != tao.status(status["retry_of"], "--exact")["node"]


@pytest.mark.extended
def test_the_status_says_that_a_rank_has_ended_while_another_runs(tao):
    job_id = tao.launch(f"[ $NODE_RANK = 0 ] || {{ {HELD}; }}", num_nodes=2, nccl_probe=False)
    said = "Rank 0 has ended with exit code 0, and rank 1 still runs."
    eventually(lambda: tao.status(job_id)["message"].endswith(said), 90, interval=1)
    tao.watch(job_id).wait_for(said)


@pytest.mark.extended
def test_a_user_id_without_a_name_works(tao):
    program = "import getpass, pathlib; (pathlib.Path.home() / getpass.getuser()).touch()"
    as_user = {"pod_overlay": {"spec": {"securityContext": {"runAsUser": 1234}}}}
    assert side_by_side(tao, (["python3", "-c", program], as_user))[0]["state"] == "COMPLETE"


@pytest.mark.extended
def test_an_init_container_that_the_job_does_not_know_meets_start_timeout(tao):
    added = {"name": "login", "image": images.BUSYBOX, "command": ["sh", "-c", "echo denied; sleep 600"]}
    job_id = tao.launch(pod_overlay={"spec": {"initContainers": [added]}}, grace_period=1)
    path = tao.store.folder / "runs" / job_id / "run.json"  # From here on, it is as if a webhook had added it.
    stored = json.loads(path.read_text())
    path.write_text(json.dumps(stored | {"job": stored["job"] | {"pod_overlay": {}, "start_timeout": 15}}))
    outcome = tao.watch(job_id).result().outcome
    assert (outcome.reason, "container login" in outcome.message) == ("StartTimeout", True)
    assert "webhook" in outcome.suggestion
