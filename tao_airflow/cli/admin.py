"""The commands about the whole store or cluster."""

from dataclasses import asdict

import click
from rich.filesize import decimal

from tao_airflow.cli.cluster_access import with_context
from tao_airflow.cli.output import answer, exit_with, json_option, log
from tao_airflow.configuration import read_settings
from tao_airflow.job.ages import parse_age
from tao_airflow.kube.permissions import rbac_manifests
from tao_airflow.pod.templates import as_yaml
from tao_airflow.supervisor.gc_actions import GcOptions
from tao_airflow.supervisor.janitor import Janitor


@click.command(epilog="Example: tao-airflow gc --older-than 90d --results --dry-run")
@click.option("--dry-run", is_flag=True, help="Only say what would be done.")
@click.option("--older-than", metavar="AGE", help="Delete jobs that ended this long ago. Default: [tao] keep_for.")
@click.option("--results", is_flag=True, help="With --older-than, delete their results too.")
@click.option(
    "--unsubmitted-after",
    type=click.FloatRange(0),
    default=86400,
    show_default=True,
    help="Seconds for which a record may stay open without a Job.",
)
@json_option
def gc(dry_run: bool, older_than: str | None, results: bool, unsubmitted_after: float) -> None:
    """Take over jobs that nobody watches, remove ownerless objects, and delete old jobs. An AGE is like 30d or 12h.

    Stopping Jobs whose task has ended takes Airflow's knowledge, and is the janitor DAG's work.
    """
    age = None if older_than is None else parse_age(older_than, "--older-than")
    options = GcOptions(dry_run, unsubmitted_after, older_than=age, results=results)
    actions = with_context(lambda ctx: Janitor(ctx, options).collect())
    sizes = [each.bytes for each in actions if each.bytes is not None]
    rows = [
        [f"{'would ' * dry_run}{each.action}", each.subject, *[_size(each.bytes)] * bool(sizes), each.why]
        for each in actions
    ]
    document = {"dry_run": dry_run, "chores": [asdict(each) for each in actions], "bytes": sum(sizes)}
    answer(document, rows, if_none="Nothing to do.")
    if sizes:
        log(f"That {'would free' if dry_run else 'freed'} {decimal(sum(sizes))}{' in the store' * (not dry_run)}.")
    exit_with(failed=any(each.failed for each in actions))


def _size(size: int | None) -> str:
    return "-" if size is None else decimal(size)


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
@click.option("--no-service-accounts", is_flag=True, help="Only grant the rights. For accounts that Helm creates.")
@click.option("--namespace-only", is_flag=True, help="No cluster-wide rights. Capacity is then unknown.")
@click.option("--shell", is_flag=True, help="Also allow `tao-airflow shell`, for a person's account.")
@json_option
def rbac(
    namespace: str | None,
    accounts: tuple[str, ...],
    service_account_namespace: str | None,
    no_service_accounts: bool,
    namespace_only: bool,
    shell: bool,
) -> None:
    """Print the least privileges that Airflow needs, as manifests."""
    namespace = namespace or read_settings().namespace
    manifests = rbac_manifests(
        namespace, accounts, service_account_namespace or namespace, namespace_only=namespace_only, shell=shell
    )
    if no_service_accounts:
        manifests = [each for each in manifests if each["kind"] != "ServiceAccount"]
    answer({"apiVersion": "v1", "kind": "List", "items": manifests}, as_yaml(manifests))
