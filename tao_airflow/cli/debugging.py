"""The commands for finding out what a job did, and for trying again."""

import json
import time
from pathlib import Path
from typing import Any

import click

from tao_airflow.cli.cluster_access import submit_plan, with_context
from tao_airflow.cli.output import answer, exit_with, json_option, log, show, wants_json
from tao_airflow.cli.running import (
    changes_of,
    exact_option,
    job_id_argument,
    set_option,
    takes_over_unwatched,
    with_store,
)
from tao_airflow.cli.terminal import local_streams
from tao_airflow.context import Context
from tao_airflow.engine.inspection.copying import fetch_results
from tao_airflow.engine.inspection.shell import in_working_directory, pod_for_shell, run_command
from tao_airflow.engine.rerunning import plan_rerun
from tao_airflow.engine.stacks import stacks_of
from tao_airflow.errors import InvalidInput
from tao_airflow.reporting.differences import differences


@click.command(epilog="Example: tao-airflow rerun dino-train-3fa9c2 --set spec.train.num_epochs=24 --resume")
@job_id_argument
@set_option
@click.option("--resume", is_flag=True, help="Go on from the job's checkpoint, in its own results.")
@click.option("--wait", is_flag=True, help="Watch the job, as `submit --wait` does.")
@json_option
@takes_over_unwatched
def rerun(job_id: str, settings: tuple[str, ...], resume: bool, wait: bool) -> None:
    """Run the same job with the same code again, and print the new id."""
    changes = changes_of(settings)
    submit_plan(lambda ctx: plan_rerun(ctx, job_id, changes, resume=resume), wait=wait)


@click.command(epilog="Example: tao-airflow cp dino-train-3fa9c2:checkpoint model.pth")
@click.argument("source", metavar="ID:PATH")
@click.argument("destination", metavar="DEST", type=click.Path())
@json_option
def cp(source: str, destination: str) -> None:
    """Fetch a file or folder from a job's results. PATH starts there; `checkpoint` is the job's checkpoint."""
    job_id, colon, path = source.partition(":")
    if not colon:
        raise InvalidInput(f"The source is ID:PATH, as in {job_id}:checkpoint, or {job_id}:. for all results.")
    target: Path = with_context(lambda ctx: fetch_results(ctx, job_id, path, destination, log))
    answer({"id": job_id, "path": path, "destination": str(target)}, str(target))


@click.command(epilog="Example: tao-airflow shell dino-train-3fa9c2 --rank 1 -- nvidia-smi")
@job_id_argument
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
@click.option("--rank", type=click.IntRange(0), default=0, show_default=True)
@json_option
def shell(job_id: str, command: tuple[str, ...], rank: int) -> None:
    """Open a shell, or run COMMAND, in the job's running pod, or else in a copy of it that is removed afterwards."""
    if wants_json() and not command:
        raise InvalidInput("--json needs a command, as in `tao-airflow shell ID --json -- ls`.")

    async def run(ctx: Context) -> int:
        async with pod_for_shell(ctx, job_id, rank, log) as pod:
            with local_streams() as streams:
                return await pod.run(in_working_directory(command), streams)

    if wants_json():
        answer(result := with_context(lambda ctx: run_command(ctx, job_id, rank, command, log)))
        code = result["exit_code"]
    elif (code := with_context(run)) and command:
        log(f"The command exited {code}.")
    exit_with(failed=code)


@click.command(epilog="Example: tao-airflow stacks dino-train-3fa9c2")
@job_id_argument
@exact_option
@json_option
def stacks(job_id: str, exact: bool) -> None:
    """Show where each rank is now, with alike ranks grouped. The job goes on. Exits 1 if no stack could be taken.

    For a job that a timeout has ended, these are the stacks that were taken then.
    """
    found = with_context(lambda ctx: stacks_of(ctx, job_id, exact=exact))
    if not found["live"]:
        log(f"These were taken at {found['at']}, before a timeout.")
    answer(found, found["text"])
    exit_with(failed=not any(process["frames"] for process in found["processes"]))


@click.command(epilog="Example: tao-airflow diff dino-train-3fa9c2 dino-train-77b01e")
@click.argument("first", metavar="A")
@click.argument("second", metavar="B")
@json_option
def diff(first: str, second: str) -> None:
    """Show what differs between two jobs, in their keys, spec, image, data, code and metrics."""
    found = with_store(lambda store: store.query(differences, first, second, time.time()))
    prefixes = {"job": "", "spec": "spec.", "data": "data ", "metrics": "metrics."}
    rows = [
        [prefix + key, *map(_shown, pair)] for part, prefix in prefixes.items() for key, pair in found[part].items()
    ]
    answer(found, rows, ["KEY", *found["ids"]], if_none="They do not differ." * (not found["code"]))
    for name, text in () if wants_json() else found["code"].items():
        show(f"\n{name}\n{text}")


def _shown(value: Any) -> str:
    return "-" if value is None else json.dumps(value, ensure_ascii=False)
