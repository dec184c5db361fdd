"""Whose lease counts."""

import subprocess
import sys

import psutil

from tao_airflow.store.store import Store
from tests.support.waiting import eventually

_FIRST_THREAD_ENDS = """
import ctypes, sys, threading
from tao_airflow.state.lease import Host
from tao_airflow.store.store import Store
Store(sys.argv[1]).leases.renew("mine", Host.BACKGROUND, ["job"], now=0)
threading.Thread(target=threading.Event().wait).start()
ctypes.CDLL(None).pthread_exit(None)
"""


def test_a_lease_counts_until_the_last_thread_of_its_process_has_let_go_of_its_locks(tmp_path):
    leases = Store(str(tmp_path)).leases
    with subprocess.Popen([sys.executable, "-c", _FIRST_THREAD_ENDS, tmp_path]) as process:
        try:
            eventually(lambda: psutil.Process(process.pid).status() == psutil.STATUS_ZOMBIE)
            assert leases.holders(now=1)["job"].pid == process.pid
        finally:
            process.kill()
        eventually(lambda: not leases.holders(now=1))
