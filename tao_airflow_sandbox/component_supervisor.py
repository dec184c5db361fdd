"""Runs one of Airflow's components or a server, and ends all that it started with it: `python -m ... HOME COMMAND...`.

SIGTERM is passed on. SIGHUP kills, and so does standard input closing without the word `detach`.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path

import psutil

from tao_airflow_sandbox import linux

_DETACH = b"detach"
MODULE = "tao_airflow_sandbox.component_supervisor"


def start(home: Path, command: list[str], environment: Mapping[str, str], log: Path) -> subprocess.Popen[bytes]:
    with log.open("ab") as output:
        return subprocess.Popen(
            [sys.executable, "-m", MODULE, home, *command],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            cwd=home,
            env=environment,
            start_new_session=True,
        )


def detach(supervisor: subprocess.Popen[bytes]) -> None:
    """Leave it running, until `kill_all_of` its home."""
    assert supervisor.stdin
    with supervisor.stdin:
        supervisor.stdin.write(_DETACH)


def kill_all_of(home: Path) -> bool:
    """End the components that an earlier process left running in a home. Returns whether there were any."""
    supervisors = [
        process
        for process in psutil.process_iter(["cmdline"])
        if (process.info["cmdline"] or [])[1:4] == ["-m", MODULE, str(home)]
    ]
    for supervisor in supervisors:
        with contextlib.suppress(psutil.NoSuchProcess):
            supervisor.send_signal(signal.SIGHUP)
    psutil.wait_procs(supervisors, timeout=30)
    return bool(supervisors)


def _guard(command: list[str]) -> int:
    linux.adopt_orphans()
    component = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    signal.signal(signal.SIGTERM, lambda *_: os.kill(component.pid, signal.SIGTERM))
    signal.signal(signal.SIGHUP, lambda *_: os.kill(component.pid, signal.SIGKILL))

    def follow_starter() -> None:
        if os.read(0, 64) != _DETACH:
            os.kill(os.getpid(), signal.SIGHUP)

    threading.Thread(target=follow_starter, daemon=True).start()
    while (ended := os.wait())[0] != component.pid:
        pass
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        os.wait()
    return os.waitstatus_to_exitcode(ended[1])


if __name__ == "__main__":
    sys.exit(_guard(sys.argv[2:]))
