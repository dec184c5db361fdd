"""The commands that take a job file."""

import os
from dataclasses import asdict
from pathlib import Path

import click

from tao_airflow.cli.cluster_access import submit_plan, with_context
from tao_airflow.cli.output import as_json, log, show, show_json, show_table
from tao_airflow.cli.running import takes_over_unwatched
from tao_airflow.configuration import read_settings
from tao_airflow.context import Context
from tao_airflow.engine.admitting import capacity_of
from tao_airflow.engine.planning import Plan, default_target, plan_job
from tao_airflow.engine.preflight import checks as checking
from tao_airflow.errors import Unavailable
from tao_airflow.job.model import TaoJob
from tao_airflow.loading.jobs import load_job
from tao_airflow.pod.templates import as_yaml
from tao_airflow.scheduling.capacity.fit import CapacityVerdict
from tao_airflow.state.attempt import ClusterRef
from tao_airflow.state.checks import Check
from tao_airflow.training.tao.spec.check import spec_warnings

_FILE = click.Path(dir_okay=False, readable=False)
connection_option = click.option(
    "--kubernetes-conn-id", "conn_id", default="kubernetes_default", help="A Connection; without one, the kubeconfig."
)


def _load(job_file: str) -> TaoJob:
    return load_job(Path(job_file), base=Path.cwd(), defaults=read_settings().job_defaults, environ=os.environ)


@click.command(epilog="Example: tao-airflow render job.yaml | less")
@click.argument("job_file", type=_FILE)
@as_json
def render(job_file: str, as_json: bool) -> None:
    """Print a job's manifests, without a cluster. The id in them is a sample, and the Secret is left out."""
    job, settings = _load(job_file), read_settings()
    for warning in spec_warnings(job):
        log(f"Warning: {warning}")
    manifests = Plan(job, ClusterRef(), job.namespace or settings.namespace).preview(settings).all
    if as_json:
        show_json({"apiVersion": "v1", "kind": "List", "items": manifests})
    else:
        show(as_yaml(manifests))


@click.command(epilog="Example: tao-airflow preflight job.yaml")
@click.argument("job_file", type=_FILE, required=False)
@connection_option
@as_json
def preflight(job_file: str | None, conn_id: str, as_json: bool) -> None:
    """Check the cluster, the permissions and, given a job, all that it names."""
    job = _load(job_file) if job_file else None

    async def check(ctx: Context) -> list[Check]:
        try:
            plan = await plan_job(ctx, job, conn_id) if job else None
            cluster, namespace = (plan.cluster, plan.namespace) if plan else await default_target(ctx, conn_id)
            return await checking.preflight(ctx, cluster, namespace, plan)
        except Unavailable as error:
            return [Check("cluster", "failed", str(error))]

    checks = with_context(check)
    passed = all(each.status != "failed" for each in checks)
    if as_json:
        show_json({"ok": passed, "checks": [asdict(each) for each in checks]})
    else:
        rows = [[each.status, each.name, each.message + (each.remedy and f" Fix: {each.remedy}")] for each in checks]
        show_table([], rows)
    click.get_current_context().exit(0 if passed else 1)


@click.command(epilog="Example: tao-airflow capacity job.yaml --json")
@click.argument("job_file", type=_FILE)
@connection_option
@as_json
def capacity(job_file: str, conn_id: str, as_json: bool) -> None:
    """Say whether a job fits now, later or never. Exits 1 for never."""
    job = _load(job_file)

    async def ask(ctx: Context) -> CapacityVerdict:
        return await capacity_of(ctx, await plan_job(ctx, job, conn_id))

    answer = with_context(ask)
    if as_json:
        show_json(asdict(answer))
    else:
        show(str(answer))
    click.get_current_context().exit(int(answer.verdict == "never"))


@click.command(epilog="Example: id=$(tao-airflow submit job.yaml)")
@click.argument("job_file", type=_FILE)
@click.option("--wait", is_flag=True, help="Show the job's output until it ends. Ctrl-C detaches.")
@connection_option
@as_json
@takes_over_unwatched
def submit(job_file: str, wait: bool, conn_id: str, as_json: bool) -> None:
    """Start a job, and print its id.

    Without --wait, a process in the background looks after it until it ends.
    """
    job = _load(job_file)
    submit_plan(lambda ctx: plan_job(ctx, job, conn_id), wait=wait, as_json=as_json)
