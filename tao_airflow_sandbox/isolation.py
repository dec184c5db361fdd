"""Turns the first process of a new PID namespace into a machine of its own: mounts, hardware and network."""

import os
import re
import socket
import subprocess
from pathlib import Path

from tao_airflow_sandbox import cgroups, linux
from tao_airflow_sandbox.folder import Folder

GATEWAY = "10.88.0.1"
POD_NETWORK = "10.88.0.0/16"
SERVICE_NETWORK = "10.96.0.0/16"
API_SERVICE = "10.96.0.1"
BRIDGE = "br0"
NODE_CPUS = 64
NODE_MEMORY_GIB = 512
# Where programs inside see the sandbox's folder. Its real path may be too long for a socket's name.
INSIDE = Folder(Path("/run/sandbox"))

_PRIVATE_FOLDERS = (Path("/run"), Path("/var/lib"), Path("/var/log"))
DEVICE_PLUGINS = Path("/var/lib/kubelet/device-plugins")
# The kubelet rewrites these kernel settings; private copies leave the host's alone.
_KUBELET_SYSCTLS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}


def isolate(folder: Folder, needed_folders: list[Path]) -> None:
    linux.unshare(linux.NEW_MOUNTS | linux.NEW_CGROUPS | linux.NEW_HOSTNAME | linux.NEW_IPC | linux.NEW_NETWORK)
    linux.mount("none", "/", flags=linux.RECURSIVE | linux.PRIVATE)
    socket.sethostname("sandbox")
    _mount_kernel_filesystems()
    _hide_host_state([folder.root, *needed_folders])
    INSIDE.root.mkdir()
    linux.mount(folder.root, INSIDE.root, flags=linux.BIND)
    os.chdir(INSIDE.run)
    for name, value in _KUBELET_SYSCTLS.items():
        _cover(Path("/proc/sys", name), f"{value}\n")
    _show_large_machine()
    DEVICE_PLUGINS.mkdir(parents=True)
    linux.mount("tmpfs", DEVICE_PLUGINS, "tmpfs")  # A mount, so that each kubelet can cover it for itself alone.
    linux.mount("none", "/", flags=linux.RECURSIVE | linux.SHARED)
    _create_network()


def _mount_kernel_filesystems() -> None:
    v2, hierarchies = cgroups.is_v2(), cgroups.v1_hierarchies()
    linux.detach(cgroups.ROOT)
    linux.mount("proc", "/proc", "proc")
    linux.mount("sysfs", "/sys", "sysfs")
    if v2:
        linux.mount("cgroup2", cgroups.ROOT, "cgroup2")
        cgroups.delegate_v2()
        return
    linux.mount("tmpfs", cgroups.ROOT, "tmpfs")
    for names in hierarchies:
        (cgroups.ROOT / names).mkdir()
        linux.mount("cgroup", cgroups.ROOT / names, "cgroup", options=names)
        for alias in set(names.split(",")) - {names}:
            (cgroups.ROOT / alias).symlink_to(names)


def _hide_host_state(needed_folders: list[Path]) -> None:
    """The kubelet, containerd and CNI write to fixed paths. Our own folders may lie among them, as in a CI home."""
    kept = {
        folder: os.open(folder, os.O_PATH)
        for folder in needed_folders
        if any(folder.is_relative_to(private) for private in _PRIVATE_FOLDERS)
    }
    for private in _PRIVATE_FOLDERS:
        linux.mount("tmpfs", private, "tmpfs", options="mode=755")
    for folder, descriptor in kept.items():
        folder.mkdir(parents=True, exist_ok=True)
        linux.mount(f"/proc/self/fd/{descriptor}", folder, flags=linux.BIND)
        os.close(descriptor)


def _cover(path: Path, content: str) -> None:
    if path.exists():
        copy = Path("/run", path.name)
        copy.write_text(content)
        linux.mount(copy, path, flags=linux.BIND)


def _show_large_machine() -> None:
    """Kubelets report what they read here, so jobs sized for GPU servers get scheduled. Pods see the real machine."""
    memory = Path("/proc/meminfo")
    _cover(memory, re.sub(r"MemTotal:\s+\d+", f"MemTotal: {NODE_MEMORY_GIB << 20}", memory.read_text()))
    system = Path("/sys/devices/system")
    for name in ("cpu", "node"):
        if (system / name).exists():
            linux.mount("tmpfs", system / name, "tmpfs")
    for name in ("online", "possible", "present"):
        (system / "cpu" / name).write_text(f"0-{NODE_CPUS - 1}\n")
    for cpu in range(NODE_CPUS):
        topology = system / f"cpu/cpu{cpu}/topology"
        topology.mkdir(parents=True)
        (topology / "core_id").write_text(f"{cpu}\n")
        (topology / "physical_package_id").write_text("0\n")


def _create_network() -> None:
    commands = [
        "link set lo up",
        # A fixed MAC: a bridge otherwise takes its ports' lowest, and pods' ARP entries go stale.
        f"link add {BRIDGE} address 02:00:00:88:00:01 type bridge",
        f"address add {GATEWAY}/16 dev {BRIDGE}",
        # With its Service's address on this machine, pods reach the API server without a kube-proxy.
        f"address add {API_SERVICE}/32 dev lo",
        f"link set {BRIDGE} up",
    ]
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)
