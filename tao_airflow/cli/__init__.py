"""The `tao-airflow` command."""

import sys
from importlib import import_module
from typing import Any

import click

from tao_airflow.cli.output import answer, exit_code_of, log
from tao_airflow.errors import TaoError

_EXAMPLES = """\b
Examples:
  tao-airflow preflight job.yaml
  tao-airflow submit job.yaml --wait
  tao-airflow logs dino-train-3fa9c2 --follow

\b
Results go to stdout, progress to stderr.
Exit 0: done; 1: the job or check failed; 2: bad input.

\b
Shell completion, also of job ids (or zsh_source, fish_source):
  eval "$(_TAO_AIRFLOW_COMPLETE=bash_source tao-airflow)"
"""
# Each command's module, and its line in the help. Only the module of the command that is run is imported.
_COMMANDS = {
    "render": ("job_files", "Print a job's manifests, without a cluster."),
    "convert": ("job_files", "Print a Kubeflow manifest as a job file."),
    "preflight": ("job_files", "Check the cluster, the permissions and a job."),
    "capacity": ("job_files", "Say whether a job fits now, later or never."),
    "submit": ("job_files", "Start a job, and print its id."),
    "sweep": ("sweeps", "Search for a job's best values, and stop bad trials early."),
    "status": ("records", "Show a job's state, and why."),
    "list": ("records", "List the jobs, newest first."),
    "usage": ("usage", "Add up GPU-hours and cost by team, owner, DAG or tag."),
    "queue": ("queue", "List the jobs that wait at the gate, in their order."),
    "prioritize": ("queue", "Change the priority of a job that waits."),
    "nodes": ("records", "List the nodes that failed jobs have blamed, or forgive one."),
    "logs": ("jobs", "Print a job's output, live or archived."),
    "metrics": ("metrics", "Show a job's curves."),
    "top": ("top", "Show the GPUs of running jobs, live."),
    "tensorboard": ("tensorboard", "Open jobs' event files in TensorBoard, on a local port."),
    "cancel": ("jobs", "Stop jobs or sweeps, and save their logs."),
    "rerun": ("debugging", "Run a job again, with the same code."),
    "cp": ("debugging", "Fetch a job's checkpoint or other results."),
    "shell": ("debugging", "Open a shell in a job's pod, or in a copy of it."),
    "stacks": ("debugging", "Show where each rank of a job is now."),
    "diff": ("debugging", "Show what differs between two jobs."),
    "delete-results": ("jobs", "Delete finished jobs' results."),
    "diagnose": ("diagnose", "Explain the failure in a log file."),
    "networks": ("networks", "List TAO's networks, or one network's spec keys."),
    "gc": ("admin", "Take over unwatched jobs, and delete leftovers and old jobs."),
    "rbac": ("admin", "Print the least privileges that Airflow needs."),
    "sandbox": ("sandbox", "Run a real Kubernetes cluster on this machine."),
}


class _Main(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        members = vars(import_module(f"{__name__}.{_COMMANDS[cmd_name][0]}")).values() if cmd_name in _COMMANDS else ()
        return next((each for each in members if isinstance(each, click.Command) and each.name == cmd_name), None)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in _COMMANDS.items()])

    def invoke(self, ctx: click.Context) -> Any:
        ctx.meta["stdout"] = sys.stdout
        try:
            return super().invoke(ctx)
        except TaoError as error:
            log(f"Error: {error}")
            answer({"error": str(error)})
            ctx.exit(exit_code_of(error))
        except KeyboardInterrupt:
            ctx.exit(130)


@click.group(cls=_Main, epilog=_EXAMPLES, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="tao-airflow")
def main() -> None:
    """Run NVIDIA TAO and torchrun jobs on Kubernetes, with the same steps and store as the Airflow operators."""
