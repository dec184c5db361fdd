"""A job that nobody waits for is looked after by a real process in the background."""

import os
import signal

import pytest

from tao_airflow.supervisor.handover import background_log
from tests.support.tao import HELD
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("background")


def test_a_plain_submit_is_retried_and_the_next_command_takes_over_from_a_process_that_was_killed(tao):
    submitted = tao.cli("submit", tao.file(HELD, secrets={"KEY": "env:PATH"}))
    assert "No janitor has run on this store" in submitted.stderr
    first = submitted.stdout.strip()
    eventually(lambda: tao.store.record(first).state == "RUNNING", 90)
    assert tao.json("list")[0]["watched_by"].startswith("background process")

    os.kill(tao.lease_on(first).pid, signal.SIGKILL)
    eventually(lambda: not tao.lease_on(first), 10)
    listed = tao.cli("list")
    assert f"Warning: Nobody is watching {first}" in listed.stderr
    assert f"Nobody was watching {first}. A process in the background takes over" in listed.stderr
    eventually(lambda: tao.lease_on(first), 60)

    tao.evict(*tao.pods(first))
    second = eventually(lambda: tao.store.attempt(first).retried_by, 90)
    tao.release()
    eventually(lambda: not tao.store.active_ids() and not tao.lease_on(first), 90)
    assert (tao.store.record(second).state, tao.logs(second)) == ("COMPLETE", "started\nreleased\n")
    assert f"{first}: Starting attempt 2 ({second})" in background_log().read_text()
    tao.assert_clean()
    tao.cli("gc")
    assert "passed" in next(line for line in tao.cli("preflight").stdout.splitlines() if "janitor" in line)


@pytest.mark.parametrize("number", [signal.SIGHUP, pytest.param(signal.SIGTERM, marks=pytest.mark.extended)])
def test_closing_the_terminal_of_a_wait_leaves_the_job_looked_after(tao, number):
    waiting = tao.spawn("submit", tao.file(HELD), "--wait")
    job_id = waiting.stdout.readline().strip()
    assert any("started" in line for line in waiting.stderr)
    waiting.stderr.close()
    waiting.send_signal(number)
    waiting.wait(60)
    assert tao.lease_on(job_id).host == "background process"
    tao.release()
    eventually(lambda: tao.store.record(job_id).state == "COMPLETE", 90)
    tao.assert_clean()
