"""`tao-airflow sandbox`: a real local cluster to try things on."""

import json
import shlex
import signal
import time
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tao_airflow.cli.output import answer, json_option, log, wants_json
from tao_airflow_sandbox import host, images, objects
from tao_airflow_sandbox.real_tao import environment

if TYPE_CHECKING:
    from tao_airflow_sandbox.cluster import Sandbox

_directory = click.option(
    "--dir",
    "directory",
    type=click.Path(file_okay=False, readable=False, path_type=Path),
    default=lambda: Path.home() / ".local/state/tao-airflow/sandbox",
    show_default="~/.local/state/tao-airflow/sandbox",
    help="The sandbox's folder. Sandboxes in different folders run side by side.",
)


@click.group()
def sandbox() -> None:
    """Run a real Kubernetes cluster on this machine. Needs Linux and root, but no Docker, registry or GPU."""


@sandbox.command()
@_directory
@click.option("--nodes", type=click.IntRange(1, 16), default=2, show_default=True, help="Nodes of 8 GPUs each.")
@click.option("--foreground", is_flag=True, help="Keep running, and stop the sandbox on Ctrl-C.")
@click.option("--tao", is_flag=True, help="First install NVIDIA's TAO, as `install-tao` does.")
@json_option
def up(directory: Path, nodes: int, foreground: bool, tao: bool) -> None:
    """Start a sandbox, and print the shell lines that select it."""
    host.require_privileges()  # before the imports that only Linux has
    from tao_airflow_sandbox import launch  # noqa: PLC0415

    for number in (signal.SIGINT, signal.SIGTERM):  # a shell's background jobs start with SIGINT ignored
        signal.signal(number, signal.default_int_handler)
    if tao:
        environment.prefix(log)
    with launch.running(directory, nodes, log, detach=not foreground) as cluster:
        click.echo(_describe(cluster))
        stop = "Ctrl-C" if foreground else f"`tao-airflow sandbox down --dir {shlex.quote(str(cluster.dir))}`"
        log(f"Ready. The claim tao-data in the namespace tao is the folder {cluster.volume}. Stop with {stop}.")
        if foreground:
            _wait_for_the_end(cluster)


@sandbox.command()
@_directory
@click.option("--purge", is_flag=True, help="Also delete the folder, with the results on its volume.")
@json_option
def down(directory: Path, purge: bool) -> None:
    """Stop a sandbox and all its pods. The results on its volume stay."""
    host.require_privileges()
    from tao_airflow_sandbox import launch  # noqa: PLC0415

    stopped = launch.down(directory, purge)
    log(f"Stopped the sandbox in {directory}." if stopped else f"No sandbox was running in {directory}.")
    answer({"dir": str(directory.resolve()), "stopped": stopped})


@sandbox.command()
@json_option
def install_tao() -> None:
    """Install NVIDIA's TAO for the CPU, about 2 GB. Sandboxes that are running can use it at once."""
    host.require_privileges()

    prefix = environment.prefix(log)
    log(f"TAO is installed in {prefix}. Jobs on a sandbox get it with the image {images.TAO}.")
    answer({"prefix": str(prefix), "image": images.TAO})


def _describe(cluster: "Sandbox") -> str:
    if wants_json():
        facts = {
            "dir": cluster.dir,
            "kubeconfig": cluster.kubeconfig,
            "kubectl": cluster.kubectl_path,
            "server": cluster.server,
            "namespace": objects.NAMESPACE,
            "claim": objects.CLAIM,
            "volume": cluster.volume,
            "images": [images.BUSYBOX, images.TRAINER, images.RCLONE, images.TAO],
        }
        return json.dumps(facts, indent=2, default=str)
    return "\n".join(f"export {name}={shlex.quote(value)}" for name, value in cluster.environment().items())


def _wait_for_the_end(cluster: "Sandbox") -> None:
    try:
        while cluster.folder.in_use():
            time.sleep(0.5)
    except KeyboardInterrupt:
        log("Stopping the sandbox")
