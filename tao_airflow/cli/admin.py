"""The commands about the whole store or cluster."""

from dataclasses import asdict

import click

from tao_airflow.cli.cluster_access import with_context
from tao_airflow.cli.output import answer, exit_with, json_option
from tao_airflow.configuration import read_settings
from tao_airflow.kube.permissions import rbac_manifests
from tao_airflow.pod.templates import as_yaml
from tao_airflow.supervisor.gc_actions import GcOptions
from tao_airflow.supervisor.janitor import Janitor


@click.command(epilog="Example: tao-airflow gc --dry-run")
@click.option("--dry-run", is_flag=True, help="Only say what would be done.")
@click.option(
    "--unsubmitted-after",
    type=click.FloatRange(0),
    default=86400,
    show_default=True,
    help="Seconds for which a record may stay open without a Job.",
)
@json_option
def gc(dry_run: bool, unsubmitted_after: float) -> None:
    """Take over jobs that nobody watches, and remove ownerless objects. Results are never deleted.

    Stopping Jobs whose task has ended takes Airflow's knowledge, and is the janitor DAG's work.
    """
    actions = with_context(lambda ctx: Janitor(ctx, GcOptions(dry_run, unsubmitted_after)).collect())
    rows = [[f"{'would ' * dry_run}{each.action}", each.subject, each.why] for each in actions]
    answer({"dry_run": dry_run, "chores": [asdict(each) for each in actions]}, rows, if_none="Nothing to do.")
    exit_with(failed=any(each.failed for each in actions))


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
