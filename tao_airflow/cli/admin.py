"""The commands about the whole store or site."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from tao_airflow.cli.output import as_json, on_site, say, show, show_json, show_table
from tao_airflow.model.errors import TaoError, Unavailable

if TYPE_CHECKING:
    from tao_airflow.lifecycle.site import Site

_STATES = ("PENDING", "RUNNING", "COMPLETE", "ERROR", "CANCELED", "UNKNOWN")


@click.command("list", epilog="Example: tao-airflow list --state error --limit 10")
@click.option("--state", type=click.Choice(_STATES, case_sensitive=False), help="Only jobs in this state.")
@click.option("--limit", type=click.IntRange(1), help="Only the newest.")
@as_json
def list_jobs(state: str | None, limit: int | None, as_json: bool) -> None:
    """List the store's jobs, newest first, as their records last saw them."""
    import asyncio

    from tao_airflow.lifecycle.reports import report

    async def one(site: "Site", job_id: str) -> dict[str, Any] | None:
        try:
            return await site.stored(report, site.store, job_id)
        except Unavailable:
            raise
        except TaoError as error:
            say(f"Warning: {error}")
            return None

    async def read(site: "Site") -> list[dict[str, Any] | None]:
        return await asyncio.gather(*(one(site, job_id) for job_id in await site.stored(site.store.ids)))

    found = [job for job in on_site(read) if job and state in (None, job["state"])]
    jobs = sorted(found, key=lambda job: job["submitted_at"], reverse=True)[:limit]
    if as_json:
        show_json(jobs)
    elif jobs:
        show_table(["ID", "STATE", "REASON", "GPUS", "SUBMITTED", "RESULTS"], map(_row, jobs))
    else:
        say("There are no jobs. `tao-airflow submit JOB_FILE` starts one.")


def _row(job: dict[str, Any]) -> list[str]:
    shape = f"{job['num_nodes']}x{job['gpu_count']}" if job["num_nodes"] else "-"
    return [job["id"], job["state"], job["reason"] or "-", shape, job["submitted_at"][:16], job["results_dir"]]


@click.command(epilog="Example: tao-airflow gc --dry-run")
@click.option("--dry-run", is_flag=True, help="Only say what would be done.")
@click.option(
    "--unsubmitted-after",
    type=click.FloatRange(0),
    default=86400,
    show_default=True,
    help="Seconds for which a record may stay open without a Job.",
)
@as_json
def gc(dry_run: bool, unsubmitted_after: float, as_json: bool) -> None:
    """Settle stale records and remove ownerless objects. Results are never deleted.

    Stopping Jobs whose task has ended takes Airflow's knowledge, and is the janitor DAG's work.
    """
    from tao_airflow.lifecycle.janitor import Janitor

    chores = on_site(lambda site: Janitor(site, dry_run=dry_run, unsubmitted_after=unsubmitted_after).sweep())
    if as_json:
        show_json({"dry_run": dry_run, "chores": [asdict(chore) for chore in chores]})
    elif chores:
        show_table([], [[f"{'would ' * dry_run}{chore.action}", chore.subject, chore.why] for chore in chores])
    else:
        say("Nothing to do.")
    click.get_current_context().exit(int(any(chore.failed for chore in chores)))


@click.command(epilog="Example: tao-airflow rbac --namespace tao-jobs | kubectl apply -f -")
@click.option("--namespace", help="Where jobs run. Default: [tao] namespace.")
@click.option(
    "--service-account",
    "accounts",
    multiple=True,
    default=["tao-airflow"],
    show_default=True,
    help="An account that Airflow uses. Repeat it for the workers', the triggerer's and the API server's.",
)
@click.option("--service-account-namespace", help="Where that account is. Default: with the jobs.")
@click.option("--namespace-only", is_flag=True, help="No cluster-wide rights. Capacity is then unknown.")
@as_json
def rbac(
    namespace: str | None,
    accounts: tuple[str, ...],
    service_account_namespace: str | None,
    namespace_only: bool,
    as_json: bool,
) -> None:
    """Print the least privileges that Airflow needs, as manifests."""
    from tao_airflow.lifecycle.configuration import read_settings
    from tao_airflow.rules.permissions import rbac_manifests
    from tao_airflow.rules.templates import as_yaml

    namespace = namespace or read_settings().namespace
    manifests = rbac_manifests(
        namespace, accounts, service_account_namespace or namespace, namespace_only=namespace_only
    )
    if as_json:
        show_json({"apiVersion": "v1", "kind": "List", "items": manifests})
    else:
        show(as_yaml(manifests))


COMMANDS = (list_jobs, gc, rbac)
