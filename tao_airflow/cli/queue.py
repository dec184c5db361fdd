"""The commands for the jobs that wait at the gate."""

import time

import click

from tao_airflow.cli.output import answer, json_option
from tao_airflow.cli.running import job_id_argument, takes_over_unwatched, with_store
from tao_airflow.job.requester import DEFAULT_TEAM
from tao_airflow.reporting.listing import list_queue
from tao_airflow.reporting.status import job_status

_NONE = "No job waits at the gate. Those in a Kueue or Volcano queue show in `tao-airflow list --state pending`."


@click.command(epilog="Example: tao-airflow queue --team vision")
@click.option("--team", help="Only this team's jobs.")
@click.option("--owner", help="Only this user's jobs.")
@json_option
@takes_over_unwatched
def queue(team: str | None, owner: str | None) -> None:
    """List the jobs that wait at the gate, in their order, with what each waits for."""
    rows = with_store(lambda store: list_queue(store, time.time(), team=team, owner=owner))
    is_shown = {
        "team": any(row["team"] != DEFAULT_TEAM for row in rows),
        "likely_start": any(row["likely_start"] for row in rows),
        "cluster": len({row["cluster"] for row in rows}) > 1,
    }
    names = ("position", "id", "owner", "team", "priority", "since", "likely_start", "cluster", "reason")
    columns = [name for name in names if is_shown.get(name, True)]
    cells = (["-" if row[name] is None else str(row[name]) for name in columns] for row in rows)
    header = [name.upper().replace("_", " ") for name in columns]
    answer(rows, cells, header, if_none="No waiting job matches." if team or owner else _NONE)


@click.command(
    epilog="Example: tao-airflow prioritize dino-train-3fa9c2 10", context_settings={"ignore_unknown_options": True}
)
@job_id_argument
@click.argument("priority", type=int)
@json_option
@takes_over_unwatched
def prioritize(job_id: str, priority: int) -> None:
    """Change the priority of a job that waits at the gate. Higher goes first."""
    from tao_airflow.cli.cluster_access import with_context  # noqa: PLC0415
    from tao_airflow.engine.queueing import prioritizing  # noqa: PLC0415

    attempt = with_context(lambda ctx: prioritizing.prioritize(ctx, job_id, priority))
    status = with_store(lambda store: store.query(job_status, attempt.id, time.time()))
    place = f", and position {status['position']} in the queue" if status["position"] else ""
    answer(status | {"priority": priority}, f"Job {attempt.id} has priority {priority}{place}.")
