"""The commands that read the store, and answer at once for jobs that have ended."""

import asyncio
import time
from functools import partial
from typing import Any, get_args

import click

from tao_airflow.cli.output import as_json, detaching, log, show_end, show_json, show_table, status_rows
from tao_airflow.cli.running import exact_option, job_id_argument, with_store
from tao_airflow.errors import Unavailable
from tao_airflow.reporting.status import job_status
from tao_airflow.state.attempt import Phase
from tao_airflow.state.queue import Waiting
from tao_airflow.state.record import State, timestamp
from tao_airflow.store.async_store import AsyncStore
from tao_airflow.store.store import is_about_one_file


@click.command(epilog="Example: tao-airflow status dino-train-3fa9c2 --json")
@job_id_argument
@click.option("--wait", is_flag=True, help="Watch the job to its end, as `submit --wait` does.")
@exact_option
@as_json
def status(job_id: str, wait: bool, exact: bool, as_json: bool) -> None:
    """Show a job's state, and why. If it has ended unwatched, this saves its outcome and logs."""
    with detaching([job_id] * wait):
        attempt = with_store(lambda store: store.find_attempt(job_id))  # Another tool's job has only a record.
        if attempt and attempt.retried_by and not exact:
            attempt = with_store(lambda store: store.latest_attempt(job_id))
        if attempt and (wait or attempt.phase < Phase.CLEANED_UP):
            from tao_airflow.cli.background import in_background_if_interrupted  # noqa: PLC0415
            from tao_airflow.cli.cluster_access import attach, refresh, with_context  # noqa: PLC0415

            with in_background_if_interrupted([job_id] * wait):
                attempt = with_context(partial(attach if wait else refresh, attempt=attempt), patient=wait)
        shown_id = attempt.id if attempt else job_id
        found = with_store(lambda store: store.call(job_status, store.blocking, shown_id, time.time()))
    if wait:
        show_end(found, as_json)
    elif as_json:
        show_json(found)
    else:
        show_table([], status_rows(found))


@click.command("list", epilog="Example: tao-airflow list --state error --limit 10")
@click.option("--state", type=click.Choice(get_args(State), case_sensitive=False), help="Only jobs in this state.")
@click.option("--limit", type=click.IntRange(1), help="Only the newest.")
@as_json
def list_jobs(state: str | None, limit: int | None, as_json: bool) -> None:
    """List the store's jobs, newest first, as their records last saw them."""

    async def one(store: AsyncStore, job_id: str, waiting: Waiting) -> dict[str, Any] | None:
        try:
            return await store.call(job_status, store.blocking, job_id, time.time(), waiting)
        except Exception as error:
            if isinstance(error, Unavailable) and not is_about_one_file(error):
                raise
            log(f"Warning: {job_id} is left out. {error}")
            return None

    async def read(store: AsyncStore) -> list[dict[str, Any] | None]:
        waiting = (await store.queue(time.time())).waiting()
        return await asyncio.gather(*(one(store, job_id, waiting) for job_id in await store.ids()))

    found = [job for job in with_store(read) if job and state in (None, job["state"])]
    for warning in (warning for job in found for warning in job["warnings"]):
        log(f"Warning: {warning}")
    jobs = sorted(found, key=lambda job: job["submitted_at"], reverse=True)[:limit]
    if as_json:
        show_json(jobs)
    elif jobs:
        show_table(["ID", "STATE", "REASON", "GPUS", "SUBMITTED", "RESULTS"], map(_row, jobs))
    else:
        log("There are no jobs. `tao-airflow submit JOB_FILE` starts one.")


def _row(job: dict[str, Any]) -> list[str]:
    shape = f"{job['num_nodes']}x{job['gpu_count']}" if job["num_nodes"] else "-"
    reason = f"{job['reason']}#{job['position']}" if job["position"] else job["reason"] or "-"
    return [job["id"], job["state"], reason, shape, job["submitted_at"][:16], job["results_dir"]]


@click.command(epilog="Example: tao-airflow queue --json")
@as_json
def queue(as_json: bool) -> None:
    """List the jobs that wait at the gate, in their order, with what each waits for."""
    waiting = with_store(lambda store: store.queue(time.time())).waiting()
    rows = [
        {"id": job_id, "position": position, "priority": entry.priority, "since": timestamp(entry.since)}
        | {"cluster": entry.cluster[0], "reason": entry.why}
        for job_id, (position, entry) in waiting.items()
    ]
    if as_json:
        show_json(rows)
    elif rows:
        columns = ["position", "id", "priority", "since", *["cluster"] * (len({row["cluster"] for row in rows}) > 1)]
        columns.append("reason")
        show_table([name.upper() for name in columns], [[str(row[name]) for name in columns] for row in rows])
    else:
        log("No job waits at the gate. Those in a Kueue or Volcano queue show in `tao-airflow list --state pending`.")
