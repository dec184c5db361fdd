"""`sweep`, and what `status` and `cancel` do with a sweep's id."""

import time
from pathlib import Path
from typing import Any

import click

from tao_airflow.cli.cluster_access import cluster_runtimes, follow, with_context
from tao_airflow.cli.job_files import connection_option
from tao_airflow.cli.output import answer, exit_with, json_option, log, show, show_id, show_table, wants_json
from tao_airflow.cli.running import looking_after, takes_over_unwatched, with_store
from tao_airflow.configuration import read_settings
from tao_airflow.loading.sweeps import load_sweep_from
from tao_airflow.supervisor import submitting
from tao_airflow.sweeps.status import sweep_status


@click.command(epilog="Example: tao-airflow sweep sweep.yaml --wait")
@click.argument("sweep_file", metavar="FILE", type=click.Path(dir_okay=False, readable=False, path_type=Path))
@click.option("--wait", is_flag=True, help="Run it here, and show its trials at the end. Ctrl-C detaches.")
@connection_option
@json_option
@takes_over_unwatched
def sweep(sweep_file: Path, wait: bool, conn_id: str) -> None:
    """Search over a job's spec values and variables, and print the sweep's id.

    Without --wait it is left to a process in the background. `status` and `cancel` take its id.
    """
    loaded = load_sweep_from(sweep_file, read_settings().job_defaults, cluster_runtimes(conn_id))
    sweep_id = with_context(lambda ctx: submitting.open_checked_sweep(ctx, loaded, conn_id, log)).id
    with looking_after([sweep_id]):
        show_id(sweep_id)
        if wait:
            follow(sweep_id)
    if wait or wants_json():
        result = show_sweep(sweep_id)
        exit_with(failed=wait and result["state"] != "COMPLETE")


def show_sweep(sweep_id: str) -> dict[str, Any]:
    result = with_store(lambda store: store.query(sweep_status, sweep_id, time.time()))
    (answer if wants_json() else _show_trials)(result)
    return result


def _show_trials(result: dict[str, Any]) -> None:
    rows = [
        [
            f"{trial['number']}{' *' * (trial == result['best'])}",
            trial["job_id"] or "",
            trial["state"],
            "" if trial["value"] is None else f"{trial['value']:.6g}",
            " ".join(f"{key}={value}" for key, value in trial["params"].items()),
        ]
        for trial in result["trials"]
    ]
    show_table(["TRIAL", "JOB", "STATE", result["metric"], "VALUES"], rows)
    show(f"{result['state']} after {result['gpu_hours']:.3g} GPU-hours. {result['message']}")
    if result["watched_by"]:
        show(f"Watched by: {result['watched_by']}")
    for warning in result["warnings"]:
        show(f"Warning: {warning}")
    if result["suggestion"]:
        show(f"Fix: {result['suggestion']}")
    if result["best"] and result["best"]["checkpoint"]:
        show(f"Its checkpoint is {result['best']['checkpoint']}")
