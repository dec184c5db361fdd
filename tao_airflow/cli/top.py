"""The GPUs of running jobs in a terminal."""

import time
from collections.abc import Iterator
from typing import Any

import click

from tao_airflow.cli.output import answer, json_option, percent, show, stdout, wants_json
from tao_airflow.cli.running import complete_id, with_store
from tao_airflow.errors import InvalidInput
from tao_airflow.reporting.gpus import gpus_of_jobs
from tao_airflow.state.gpus import Finding
from tao_airflow.state.ids import is_sweep_id

_HEADER = ("JOB", "RANK", "NODE", "GPU", "USE", "MEMORY", "POWER", "CLOCK", "TEMP", "AGE", "SLOWED BY")
_REFRESH_SECONDS = 5
_NO_SAMPLE = "No sample is saved. That takes a running command, and an nvidia-smi that shows only the pod's own GPUs."


@click.command(epilog="Example: tao-airflow top dino-train-3fa9c2")
@click.argument("job_id", metavar="[ID]", required=False, shell_complete=complete_id)
@click.option("--once", is_flag=True, help="Print once, as in a pipe or with --json.")
@json_option
def top(job_id: str | None, once: bool) -> None:
    """Show each GPU of the running jobs, or of one job, with what was found. It refreshes until Ctrl-C."""
    if job_id and is_sweep_id(job_id):
        raise InvalidInput(f"{job_id} is a sweep. Give one of the jobs that `tao-airflow status {job_id}` lists.")
    is_live = stdout().isatty() and not once and not wants_json()
    while True:
        jobs = with_store(lambda store: store.query(gpus_of_jobs, job_id))
        if is_live:
            click.clear()
        answer(jobs, [row for job in jobs for row in _rows(job)], _HEADER, if_none="No running job holds a GPU.")
        for job in () if wants_json() else jobs:
            if not job["devices"]:
                show(f"{job['id']}: {_NO_SAMPLE}")
            for finding in job["gpus"]["findings"] if job["gpus"] else ():
                show(f"{job['id']}: {Finding(**finding)}")
        if not is_live:
            return
        time.sleep(_REFRESH_SECONDS)


def _rows(job: dict[str, Any]) -> Iterator[list[str]]:
    if not job["devices"]:
        yield [job["id"], *"-" * (len(_HEADER) - 1)]
    for each in job["devices"]:
        shares = [percent(each[name]) for name in ("utilization", "memory", "power", "clock")]
        heat = "-" if each["temperature"] is None else f"{each['temperature']:.0f} C"
        place = [job["id"], str(each["rank"]), each["node"] or "-", str(each["gpu"])]
        yield [*place, *shares, heat, f"{max(time.time() - each['at'], 0):.0f} s", each["slowdown"] or "-"]
