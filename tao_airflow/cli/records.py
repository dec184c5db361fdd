"""The commands that read the store, and answer at once for jobs that have ended."""

import time
from typing import Any, get_args

import click

from tao_airflow.cli.output import answer, describe_tags, exit_with, json_option, log, show_end, status_rows
from tao_airflow.cli.running import exact_option, job_id_argument, looking_after, takes_over_unwatched, with_store
from tao_airflow.reporting import bad_nodes
from tao_airflow.reporting.listing import has_tag, list_statuses
from tao_airflow.reporting.status import job_status, latest_status
from tao_airflow.state.attempt import Phase
from tao_airflow.state.ids import is_sweep_id
from tao_airflow.state.record import State
from tao_airflow.state.sites import ClusterRef


@click.command(epilog="Example: tao-airflow status dino-train-3fa9c2 --json")
@job_id_argument
@click.option("--wait", is_flag=True, help="Watch the job to its end, as `submit --wait` does.")
@exact_option
@json_option
@takes_over_unwatched
def status(job_id: str, wait: bool, exact: bool) -> None:
    """Show a job's state, and why, and who is watching it.

    For a sweep's id it shows the trials.
    """
    # Another tool's job has only a record.
    attempt = None if is_sweep_id(job_id) else with_store(lambda store: store.find_attempt(job_id))
    if attempt and not exact:
        attempt = with_store(lambda store: store.latest_attempt(job_id))
    if is_sweep_id(job_id) or (attempt and (wait or attempt.phase < Phase.CLEANED_UP)):
        from tao_airflow.cli import cluster_access, sweeps  # noqa: PLC0415

        if wait:
            with looking_after([job_id]):
                cluster_access.follow(job_id)
        if not attempt:
            exit_with(failed=sweeps.show_sweep(job_id)["state"] != "COMPLETE" and wait)
        if not wait:
            cluster_access.refresh(attempt)
    found = with_store(lambda store: store.query(job_status if exact else latest_status, job_id, time.time()))
    if wait:
        show_end(found)
    else:
        answer(found, status_rows(found))


@click.command("list", epilog="Example: tao-airflow list --state error --limit 10")
@click.option("--state", type=click.Choice(get_args(State), case_sensitive=False), help="Only jobs in this state.")
@click.option("--name", help="Only jobs with this `name`.")
@click.option(
    "--tag", "tags", multiple=True, metavar="KEY[=VALUE]", help="Only jobs with this tag. It can be repeated."
)
@click.option("--owner", help="Only jobs of this user.")
@click.option("--team", help="Only jobs of this team.")
@click.option("--limit", type=click.IntRange(1), help="Only the newest.")
@json_option
@takes_over_unwatched
def list_jobs(
    state: str | None, name: str | None, tags: tuple[str, ...], limit: int | None, **whose: str | None
) -> None:
    """List the store's jobs, newest first, as their records last saw them."""
    found = with_store(lambda store: list_statuses(store, time.time(), log, state=state, name=name, tags={}, **whose))
    jobs = [job for job in found if all(has_tag(job["tags"], tag) for tag in tags)][:limit]
    inherited = {(job["retry_of"], warning) for job in jobs for warning in job["warnings"]}
    for job in jobs:
        for warning in (each for each in job["warnings"] if (job["id"], each) not in inherited):
            log(f"Warning: {warning}" if job["id"] in warning else f"Warning: {job['id']}: {warning}")
    header = ["ID", "STATE", "REASON", "GPUS", "SUBMITTED", "RESULTS", "OWNER", "TEAM"]
    if any(job["name"] or job["tags"] for job in jobs):
        header += ["NAME", "TAGS"]
    if any(job["cluster"] not in (None, ClusterRef().conn_id) for job in jobs):
        header += ["CLUSTER"]
    is_filtered = state or name or tags or any(whose.values())
    none = "No job matches." if is_filtered else "There are no jobs. `tao-airflow submit JOB_FILE` starts one."
    answer(jobs, [_row(job, header) for job in jobs], header, if_none=none)


def _row(job: dict[str, Any], header: list[str]) -> list[str]:
    shape = f"{job['num_nodes']}x{job['gpu_count']}" if job["num_nodes"] else "-"
    reason = f"{job['reason']}#{job['position']}" if job["position"] else job["reason"] or "-"
    cells = {name: job[name] or "-" for name in ("id", "state", "owner", "team", "name", "cluster")}
    cells |= {"reason": reason, "gpus": shape, "tags": describe_tags(job["tags"]) or "-"}
    cells |= {"submitted": job["submitted_at"][:16], "results": job["results_dir"]}
    return [cells[title.lower()] for title in header]


@click.command(epilog="Example: tao-airflow nodes --forgive gpu-7")
@click.option("--forgive", metavar="NODE", help="Let jobs use this node again.")
@json_option
def nodes(forgive: str | None) -> None:
    """List the nodes that failed jobs have blamed, with the evidence, and until when all jobs avoid them."""
    if forgive is not None:
        with_store(lambda store: bad_nodes.forgive(store, forgive, time.time()))
        log(f"Node {forgive} is forgiven.")
    blamed = with_store(lambda store: bad_nodes.list_blamed(store, time.time()))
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
    answer(blamed, rows, ["NODE", "AVOIDED UNTIL", "JOB", "REASON", "EVIDENCE"], if_none="No node is blamed.")
