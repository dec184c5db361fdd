"""The cgroups that hold a sandbox, so that all it starts can be found, ended and removed."""

import contextlib
import os
import signal
import time
from pathlib import Path

from tao_airflow.errors import Refused, TaoError

ROOT = Path("/sys/fs/cgroup")
_NEEDED_V2 = {"cpu", "memory", "pids"}
# On a busy machine the whole cluster would otherwise get as much CPU as one of Airflow's polling loops.
_SHARE_OF_FOUR_PROCESSES = {"cpu.shares": "4096", "cpu.weight": "400"}


def is_v2() -> bool:
    return (ROOT / "cgroup.controllers").exists()


def v1_hierarchies() -> dict[str, str]:
    """This process's cgroup in each hierarchy that has controllers, by names such as `cpu,cpuacct`."""
    rows = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    return {names: path for _, names, path in rows if names and "=" not in names and (ROOT / names).exists()}


def plan(name: str) -> list[Path]:
    if is_v2():
        # Only the root may both hold processes and hand controllers down, so the caller's own cgroup will not do.
        if missing := _NEEDED_V2 - set((ROOT / "cgroup.subtree_control").read_text().split()):
            raise Refused(
                f"The sandbox needs the cgroup controllers {', '.join(sorted(missing))}, and changes no host setting. "
                f"Enable them with: {_command_to_enable(missing)}"
            )
        return [ROOT / name]
    # Below the caller's own cgroup, so that its limits hold. A container may see that one as the root.
    parents = ((ROOT / names / path.lstrip("/"), ROOT / names) for names, path in v1_hierarchies().items())
    return [(own if own.exists() else root) / name for own, root in parents]


def _command_to_enable(controllers: set[str]) -> str:
    wanted = " ".join(f"+{controller}" for controller in sorted(controllers))
    enable = f"echo '{wanted}' > {ROOT}/cgroup.subtree_control"
    if not (ROOT / "cgroup.type").exists():
        return enable
    # The host's root has no type. A container's is an ordinary cgroup, which must be empty to hand controllers down.
    return f"mkdir -p {ROOT}/init; xargs -rn1 < {ROOT}/cgroup.procs > {ROOT}/init/cgroup.procs; {enable}"


def create_and_join(groups: list[Path]) -> None:
    for group in groups:
        group.mkdir(exist_ok=True)
        if not is_v2():
            for setting in ("cpuset.cpus", "cpuset.mems"):
                if (group / setting).exists():
                    (group / setting).write_text((group.parent / setting).read_text())
        for setting, value in _SHARE_OF_FOUR_PROCESSES.items():
            if (group / setting).exists():
                (group / setting).write_text(value)
        (group / "cgroup.procs").write_text("0")


def delegate_v2() -> None:
    """Inside the cgroup namespace: step aside into a leaf, so that containers can have controllers."""
    (ROOT / "system").mkdir()
    (ROOT / "system/cgroup.procs").write_text("0")
    controllers = (ROOT / "cgroup.controllers").read_text().split()
    (ROOT / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in controllers))


def remove(groups: list[Path], timeout: float = 60) -> None:
    """End every process in the groups, and remove them with all below."""
    deadline = time.monotonic() + timeout
    while left := [group for group in groups if group.exists()]:
        if time.monotonic() > deadline:
            raise TaoError(f"Processes in {left[0]} do not end, even on SIGKILL. Run `sandbox down` again later.")
        for group in left:
            for folder, _, _ in os.walk(group, topdown=False):
                _empty_and_remove(Path(folder))
        time.sleep(0.02)


def _empty_and_remove(group: Path) -> None:
    with contextlib.suppress(OSError):
        for pid in map(int, (group / "cgroup.procs").read_text().split()):
            if pid:  # 0 stands for a process that this namespace cannot see
                os.kill(pid, signal.SIGKILL)
        if (freezer := group / "freezer.state").exists():
            freezer.write_text("THAWED")
        group.rmdir()
