"""The commands about the whole store or cluster."""

from dataclasses import asdict

import click

from tao_airflow.cli.cluster_access import with_context
from tao_airflow.cli.output import as_json, log, show, show_json, show_table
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
@as_json
def gc(dry_run: bool, unsubmitted_after: float, as_json: bool) -> None:
    """Take over jobs that nobody watches, and remove ownerless objects. Results are never deleted.

    Stopping Jobs whose task has ended takes Airflow's knowledge, and is the janitor DAG's work.
    """
    actions = with_context(lambda ctx: Janitor(ctx, GcOptions(dry_run, unsubmitted_after)).collect())
    if as_json:
        show_json({"dry_run": dry_run, "chores": [asdict(each) for each in actions]})
    elif actions:
        show_table([], [[f"{'would ' * dry_run}{each.action}", each.subject, each.why] for each in actions])
    else:
        log("Nothing to do.")
    click.get_current_context().exit(int(any(each.failed for each in actions)))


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
@as_json
def rbac(
    namespace: str | None,
    accounts: tuple[str, ...],
    service_account_namespace: str | None,
    no_service_accounts: bool,
    namespace_only: bool,
    shell: bool,
    as_json: bool,
) -> None:
    """Print the least privileges that Airflow needs, as manifests."""
    namespace = namespace or read_settings().namespace
    manifests = rbac_manifests(
        namespace, accounts, service_account_namespace or namespace, namespace_only=namespace_only, shell=shell
    )
    if no_service_accounts:
        manifests = [each for each in manifests if each["kind"] != "ServiceAccount"]
    if as_json:
        show_json({"apiVersion": "v1", "kind": "List", "items": manifests})
    else:
        show(as_yaml(manifests))
