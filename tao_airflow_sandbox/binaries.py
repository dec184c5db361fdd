"""Programs from conda-forge, at exact versions, each set in a prefix of its own."""

import asyncio
import importlib.util
import os
import platform
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from tao_airflow.errors import Refused, Unavailable
from tao_airflow_sandbox.cache import cached

DEFAULT_KUBERNETES = "1.34.3"
KUBERNETES_VERSION = os.environ.get("TAO_SANDBOX_KUBERNETES", DEFAULT_KUBERNETES)
KUBERNETES_MINOR = int(KUBERNETES_VERSION.split(".")[1])
PACKAGES = {
    "kubernetes": (
        f"kubernetes-server =={KUBERNETES_VERSION}",
        f"kubernetes-node =={KUBERNETES_VERSION}",
        f"kubernetes-client =={KUBERNETES_VERSION}",
        "etcd ==3.4.16",
        "coredns ==1.8.4",
        "cni-plugins ==1.3.0",
        "runc ==1.4.1",
    ),
    "python": ("python ==3.11.17", "pyyaml ==6.0.3", "bash ==5.2.37"),
    "torch": ("python ==3.11.17", "pytorch ==2.10.0 cpu_generic*"),
    "openmpi": ("python ==3.11.17", "openmpi ==5.0.11", "mpi4py 4.1.*"),
    "mpich": ("python ==3.11.17", "mpich ==5.0.2", "mpi4py 4.1.*"),
    "rclone": ("rclone ==1.73.3",),
    "minio": ("minio-server ==2025.01.20.14.49.07",),
}
DOWNLOAD_ADVICE = "Check the network, the proxy settings and the free disk space, then try again."


def require_extra() -> None:
    if not all(importlib.util.find_spec(module) for module in ("rattler", "cryptography")):
        raise Refused("The sandbox needs py-rattler and cryptography. Install tao-airflow with its [sandbox] extra.")


def prefix(name: str, packages: tuple[str, ...] = ()) -> Path:
    """Where `packages`, or else that set of PACKAGES, are installed. The first call downloads them."""
    packages = packages or PACKAGES[name]
    return cached(name, [platform.machine(), *packages], lambda folder: install(folder, packages, ", ".join(packages)))


def install(folder: Path, packages: Sequence[str], what: str) -> None:
    # In a process of its own, because rattler's threads outlive a Ctrl-C and can crash the interpreter's exit.
    done = subprocess.run([sys.executable, "-m", __name__, folder, *packages], capture_output=True, text=True)
    if not (folder / ".installed").exists():
        evidence = (done.stderr.strip().splitlines() or [f"exit code {done.returncode}"])[-1]
        raise Unavailable(f"Cannot install {what} from conda-forge: {evidence}. {DOWNLOAD_ADVICE}")


async def _install(folder: Path, packages: list[str]) -> None:
    import rattler

    try:
        records = await rattler.solve(["conda-forge"], packages, virtual_packages=rattler.VirtualPackage.detect())
        await rattler.install(records, folder, show_progress=False)
    except Exception as error:  # rattler's errors share no base class
        sys.exit(" ".join(str(error).split()))
    (folder / ".installed").touch()


if __name__ == "__main__":
    asyncio.run(_install(Path(sys.argv[1]), sys.argv[2:]))
