"""Starting and stopping a sandbox."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from tao_airflow.errors import InvalidInput, Refused, Unavailable
from tao_airflow_sandbox import binaries, components, host, host_supervisor, images, objects
from tao_airflow_sandbox.cluster import Sandbox
from tao_airflow_sandbox.folder import Folder, log_tail

Progress = Callable[[str], None]


@contextlib.contextmanager
def running(
    directory: Path, nodes: int = 2, progress: Progress = lambda _: None, detach: bool = False
) -> Iterator[Sandbox]:
    """A ready sandbox. It ends with the block or with this process; with `detach`, only if the block fails."""
    host.require_privileges()
    host.require_programs()
    binaries.require_extra()
    folder = Folder(directory.resolve())
    host_supervisor.cgroups_for(folder)
    folder.adopt()
    if (lock := folder.try_lock()) is None:
        raise Refused(
            f"A sandbox is already running in {folder.root}. "
            f"Stop it with `tao-airflow sandbox down --dir {folder.root}`, or name another folder."
        )
    try:
        os.truncate(lock, 0)
        progress("Fetching Kubernetes and building the images (slow only the first time)")
        tools, archives = binaries.prefix("kubernetes"), [*images.archives(), images.tao_archive()]
        process = _start_host_supervisor(folder, tools, lock)
    finally:
        os.close(lock)
    assert process.stdin
    detached = False
    try:
        sandbox = _boot(folder, process, tools, archives, nodes, progress)
        try:
            yield sandbox
        finally:
            sandbox.stop_exposing()
        if detach:
            process.stdin.write(host_supervisor.DETACH)
            detached = True
    finally:
        process.stdin.close()
        if not detached:
            process.terminate()
            if process.wait() < 0 and (lock := folder.try_lock()) is not None:  # killed before it could clean up
                _clean_up(folder, lock)


def down(directory: Path, purge: bool = False) -> bool:
    """Stop the sandbox in a folder, or clear up after one that crashed. Returns whether one was running."""
    host.require_privileges()
    folder = Folder(directory.resolve())
    if not folder.root.exists():
        return False
    if not folder.marker.exists():
        raise InvalidInput(
            f"{folder.root} is not a sandbox's folder, so it was left alone. Name the one given to `up`."
        )
    was_running = False
    deadline = time.monotonic() + 120
    while (lock := folder.try_lock()) is None:
        was_running = True
        if time.monotonic() > deadline:
            raise Unavailable(f"The sandbox in {folder.root} does not stop. See {folder.log / 'host-supervisor'}.")
        _signal_host_supervisor(folder)
        time.sleep(0.1)
    _clean_up(folder, lock, purge)
    return was_running


def _signal_host_supervisor(folder: Folder) -> None:
    # There is no pid while `up` is still downloading, and the one that a crash left may be another process's now.
    with contextlib.suppress(OSError, ValueError):
        pid = int(folder.marker.read_text())
        if host_supervisor.__name__.encode() in Path(f"/proc/{pid}/cmdline").read_bytes():
            os.kill(pid, signal.SIGTERM)


def _clean_up(folder: Folder, lock: int, purge: bool = False) -> None:
    try:
        os.truncate(lock, 0)
        host_supervisor.clean_up(folder)
        if purge:
            shutil.rmtree(folder.root)
    finally:
        os.close(lock)


def _start_host_supervisor(folder: Folder, tools: Path, lock: int) -> subprocess.Popen[bytes]:
    host_supervisor.clean_up(folder)
    for stale in (folder.log, folder.claims):
        shutil.rmtree(stale, ignore_errors=True)
    folder.log.mkdir(0o700)
    folder.run.mkdir(0o700)
    # Nothing of the caller's environment goes in: no proxy, no credential, no kubeconfig.
    environment = {
        "PATH": f"{tools / 'bin'}:{host.SYSTEM_PATH}",
        "HOME": str(folder.run),
        "GOGC": "400",  # Kubernetes' programs trade some memory for CPU.
        # Whenever one of them wakes, Go's spare threads spin in search of work.
        "GOMAXPROCS": str(max(1, len(os.sched_getaffinity(0)) // 2)),
        "PYTHONPATH": os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path),
    }
    with (folder.log / "host-supervisor").open("wb") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", host_supervisor.__name__, folder.root, tools, str(lock)],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            bufsize=0,
            cwd="/",
            env=environment,
            pass_fds=[lock],
            start_new_session=True,
            umask=0o022,
        )
    os.write(lock, str(process.pid).encode())
    return process


def _boot(
    folder: Folder, process: subprocess.Popen[bytes], tools: Path, archives: list[Path], nodes: int, progress: Progress
) -> Sandbox:
    try:
        while not (folder.state.exists() and (sandbox := Sandbox(folder.root)).supervisor.is_listening()):
            if process.poll() is not None:
                raise ChildProcessError(f"its supervisor exited with code {process.returncode}")
            time.sleep(0.05)
        components.configure(folder, tools, sandbox.server, nodes)
        _start_cluster(sandbox, archives, [components.node_name(number + 1) for number in range(nodes)], progress)
    except OSError as error:
        log = folder.log / "host-supervisor"
        raise Unavailable(f"The sandbox ended while it was starting: {error}. From {log}:\n{log_tail(log)}") from None
    return sandbox


def _start_cluster(sandbox: Sandbox, archives: list[Path], nodes: list[str], progress: Progress) -> None:
    supervisor = sandbox.supervisor
    progress("Starting the control plane")
    supervisor.start("etcd", components.ETCD)
    for node in nodes:
        supervisor.start(f"containerd-{node}", components.containerd(node))
        supervisor.start(f"images-{node}", components.import_images(node, archives))
    sandbox.start_apiserver()
    supervisor.start("controllers", components.CONTROLLERS)
    supervisor.start("scheduler", components.SCHEDULER)
    supervisor.start("dns", components.DNS)

    progress(f"Starting {', '.join(nodes)}")
    sandbox.create(*map(objects.node, nodes))
    for node in nodes:
        sandbox.start_kubelet(node, wait=False)
    sandbox.create_namespace(objects.NAMESPACE)
    sandbox.create_claim(objects.NAMESPACE, objects.CLAIM, sandbox.volume)
    imports = {f"images-{node}" for node in nodes}
    sandbox.wait_until(lambda: all(supervisor.exit_codes().get(name) == 0 for name in imports), "the images")
    for node in nodes:
        sandbox.wait_for_node(node)
