"""The commands that read the store, and answer at once for jobs that have ended."""

import time
from typing import Any, get_args

import click

from tao_airflow.cli.output import as_json, describe_tags, log, show_end, show_json, show_table, status_rows
from tao_airflow.cli.running import exact_option, job_id_argument, looking_after, takes_over_unwatched, with_store
from tao_airflow.reporting import bad_nodes
from tao_airflow.reporting.listing import list_queue, list_statuses
from tao_airflow.reporting.status import job_status
from tao_airflow.state.attempt import Attempt, Phase
from tao_airflow.state.ids import is_sweep_id
from tao_airflow.state.record import State


@click.command(epilog="Example: tao-airflow status dino-train-3fa9c2 --json")
@job_id_argument
@click.option("--wait", is_flag=True, help="Watch the job to its end, as `submit --wait` does.")
@exact_option
@as_json
@takes_over_unwatched
def status(job_id: str, wait: bool, exact: bool, as_json: bool) -> None:
    """Show a job's state, and why, and who is watching it.

    For a sweep's id it shows the trials.
    """
    if is_sweep_id(job_id):
        from tao_airflow.cli.sweeps import show_sweep_status  # noqa: PLC0415

        show_sweep_status(job_id, wait=wait, as_json=as_json)
    # Another tool's job has only a record.
    if attempt := with_store(lambda store: store.find_attempt(job_id)):
        _catch_up(attempt if exact else with_store(lambda store: store.latest_attempt(job_id)), wait=wait)
        if not exact:  # Catching up may have opened a retry.
            job_id = with_store(lambda store: store.latest_attempt(job_id)).id
    found = with_store(lambda store: store.query(job_status, job_id, time.time()))
    if wait:
        show_end(found, as_json)
    elif as_json:
        show_json(found)
    else:
        show_table([], status_rows(found))


def _catch_up(attempt: Attempt, *, wait: bool) -> None:
    if wait or attempt.phase < Phase.CLEANED_UP:
        from tao_airflow.cli import cluster_access  # noqa: PLC0415

        if wait:
            with looking_after([attempt.id]):
                cluster_access.follow(attempt.id)
        else:
            cluster_access.refresh(attempt)


@click.command("list", epilog="Example: tao-airflow list --state error --limit 10")
@click.option("--state", type=click.Choice(get_args(State), case_sensitive=False), help="Only jobs in this state.")
@click.option("--name", help="Only jobs with this `name`.")
@click.option(
    "--tag", "tags", multiple=True, metavar="KEY[=VALUE]", help="Only jobs with this tag. It can be repeated."
)
@click.option("--limit", type=click.IntRange(1), help="Only the newest.")
@as_json
@takes_over_unwatched
def list_jobs(state: str | None, name: str | None, tags: tuple[str, ...], limit: int | None, as_json: bool) -> None:
    """List the store's jobs, newest first, as their records last saw them."""
    wanted = {key: value if sign else None for key, sign, value in (tag.partition("=") for tag in tags)}
    found = with_store(lambda store: list_statuses(store, time.time(), log, state=state, name=name, tags=wanted))
    for warning in (warning for job in found for warning in job["warnings"]):
        log(f"Warning: {warning}")
    jobs = found[:limit]
    if as_json:
        show_json(jobs)
    elif jobs:
        shown = 8 if any(job["name"] or job["tags"] for job in jobs) else 6
        header = ["ID", "STATE", "REASON", "GPUS", "SUBMITTED", "RESULTS", "NAME", "TAGS"]
        show_table(header[:shown], (_row(job)[:shown] for job in jobs))
    elif state or name or tags:
        log("No job matches.")
    else:
        log("There are no jobs. `tao-airflow submit JOB_FILE` starts one.")


def _row(job: dict[str, Any]) -> list[str]:
    shape = f"{job['num_nodes']}x{job['gpu_count']}" if job["num_nodes"] else "-"
    reason = f"{job['reason']}#{job['position']}" if job["position"] else job["reason"] or "-"
    labels = [job["name"] or "-", describe_tags(job["tags"]) or "-"]
    return [job["id"], job["state"], reason, shape, job["submitted_at"][:16], job["results_dir"], *labels]


@click.command(epilog="Example: tao-airflow queue --json")
@as_json
@takes_over_unwatched
def queue(as_json: bool) -> None:
    """List the jobs that wait at the gate, in their order, with what each waits for."""
    rows = with_store(lambda store: list_queue(store, time.time()))
    if as_json:
        show_json(rows)
    elif rows:
        columns = ["position", "id", "priority", "since", *["cluster"] * (len({row["cluster"] for row in rows}) > 1)]
        columns.append("reason")
        show_table([name.upper() for name in columns], [[str(row[name]) for name in columns] for row in rows])
    else:
        log("No job waits at the gate. Those in a Kueue or Volcano queue show in `tao-airflow list --state pending`.")


@click.command(epilog="Example: tao-airflow nodes --forgive gpu-7")
@click.option("--forgive", metavar="NODE", help="Let jobs use this node again.")
@as_json
def nodes(forgive: str | None, as_json: bool) -> None:
    """List the nodes that failed jobs have blamed, with the evidence, and until when all jobs avoid them."""
    if forgive is not None:
        with_store(lambda store: bad_nodes.forgive(store, forgive, time.time()))
        log(f"Node {forgive} is forgiven.")
    blamed = with_store(lambda store: bad_nodes.list_blamed(store, time.time()))
    if as_json:
        show_json(blamed)
    elif blamed:
        rows = [
            [
                each["node"],
                each["until"] if each["avoided"] else "not avoided",
                why["job_id"],
                why["reason"],
                why["message"],
            ]
            for each in blamed
            for why in each["evidence"]
        ]
        show_table(["NODE", "AVOIDED UNTIL", "JOB", "REASON", "EVIDENCE"], rows)
    else:
        log("No node is blamed.")
