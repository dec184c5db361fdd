"""System calls that Python 3.11 does not wrap."""

import ctypes
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

NEW_MOUNTS, NEW_CGROUPS, NEW_HOSTNAME = 0x20000, 0x2000000, 0x4000000
NEW_IPC, NEW_PIDS, NEW_NETWORK = 0x8000000, 0x20000000, 0x40000000
BIND, RECURSIVE, PRIVATE, SHARED = 0x1000, 0x4000, 0x40000, 0x100000
_DETACH = 2
_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36


def _call(name: str, *arguments: object, subject: str | None = None) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments) != 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}", subject)


def unshare(namespaces: int) -> None:
    _call("unshare", namespaces)


def mount(source: str | Path, target: str | Path, kind: str = "", flags: int = 0, options: str = "") -> None:
    arguments = os.fsencode(source), os.fsencode(target), kind.encode(), ctypes.c_ulong(flags), options.encode()
    _call("mount", *arguments, subject=str(target))


def detach(target: str | Path) -> None:
    _call("umount2", os.fsencode(target), _DETACH, subject=str(target))


def die_with_parent() -> None:
    _call("prctl", _SET_PARENT_DEATH_SIGNAL, ctypes.c_ulong(signal.SIGKILL))


def adopt_orphans() -> None:
    _call("prctl", _SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def listen_in_network_of(pid: int, address: str, port: int = 0) -> socket.socket:
    """A listener in another process's network, by default on a free port."""

    def listen() -> socket.socket:
        with Path(f"/proc/{pid}/ns/net").open() as network:
            _call("setns", network.fileno(), NEW_NETWORK)
        return socket.create_server((address, port))

    # setns moves only the calling thread, and this one ends here.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(listen).result()
