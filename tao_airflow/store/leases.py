"""The leases of the processes that look after jobs."""

import os
import socket
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from tao_airflow.state.lease import LEASE_SECONDS, Holders, Host, Lease
from tao_airflow.store.backend import Backend

_FOLDER = "leases"


class LeaseStore:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def renew(self, name: str, host: Host, ids: list[str], now: float) -> None:
        """For this process. Without ids the lease is given up."""
        if not ids:
            self._backend.delete(f"{_FOLDER}/{name}")
            return
        (machine, namespace), now = _this_machine(), self._backend.shared_time(now)
        lease = Lease(
            host=host, machine=machine, pid_namespace=namespace, pid=os.getpid(), until=now + LEASE_SECONDS, ids=ids
        )
        self._backend.update(f"{_FOLDER}/{name}", lambda _: msgspec.json.encode(lease))

    def holders(self, now: float) -> Holders:
        """Of several leases on one job, that of its task."""
        live = [lease for name in self._backend.names(_FOLDER) if (lease := self._read_if_live(name, now))]
        return {each: lease for lease in sorted(live, key=lambda lease: lease.host.serves_tasks) for each in lease.ids}

    def delete_lapsed(self, now: float) -> None:
        for name in self._backend.names(_FOLDER):
            if not self._read_if_live(name, now):
                self._backend.delete(f"{_FOLDER}/{name}")

    def _read_if_live(self, name: str, now: float) -> Lease | None:
        """A process that has died on this very machine is known to be gone before its lease ends.

        No lease is given for long, so one that ends far ahead is from a clock that was wrong.
        """
        now = self._backend.shared_time(now)
        with suppress(msgspec.DecodeError, UnicodeDecodeError, psutil.Error):
            lease = msgspec.json.decode(self._backend.read(f"{_FOLDER}/{name}") or b"", type=Lease)
            is_local = (lease.machine, lease.pid_namespace) == _this_machine()
            is_current = now < lease.until <= now + 2 * LEASE_SECONDS
            if is_current and not (is_local and _has_ended(psutil.Process(lease.pid))):
                return lease
        return None


def _has_ended(process: psutil.Process) -> bool:
    """It shows as a zombie once its first thread is gone, but keeps its locks until the last one is."""
    return bool(process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1)


def _this_machine() -> tuple[str, str]:
    """Containers can share a host name and have process ids of their own."""
    namespace = Path("/proc/self/ns/pid")
    return socket.gethostname(), str(namespace.readlink()) if namespace.exists() else ""
