"""The commands that take a job file."""

from dataclasses import asdict
from pathlib import Path

import click

from tao_airflow.cli.cluster_access import cluster_runtimes, submit_plan, with_context
from tao_airflow.cli.output import answer, exit_with, json_option, log
from tao_airflow.cli.running import changes_of, set_option, takes_over_unwatched
from tao_airflow.configuration import read_settings
from tao_airflow.engine.planning import plan_job
from tao_airflow.errors import InvalidInput, TaoError, Unavailable
from tao_airflow.job.documents.nested import Json
from tao_airflow.job.model import TaoJob
from tao_airflow.loading.connection_defaults import clusters_in_force
from tao_airflow.loading.jobs import convert_manifest
from tao_airflow.pod.templates import as_yaml
from tao_airflow.state.checks import Check
from tao_airflow.state.sites import ClusterRef
from tao_airflow.supervisor import submitting
from tao_airflow.training.tao.spec.check import spec_warnings

_FILE = click.Path(dir_okay=False, readable=False)
connection_option = click.option(
    "--kubernetes-conn-id", "conn_id", default="kubernetes_default", help="A Connection; without one, the kubeconfig."
)


def _load(job_file: str, conn_id: str, settings: tuple[str, ...] = ()) -> TaoJob:
    defaults, changes = read_settings().job_defaults, changes_of(settings)
    job = submitting.load(Path(job_file), changes=changes, find_runtime=cluster_runtimes(conn_id), note=_note)
    is_chosen = conn_id not in ("", ClusterRef().conn_id)
    if is_chosen and set(clusters_in_force(job.clusters, conn_id, defaults)) - {conn_id}:
        raise InvalidInput(
            f"--kubernetes-conn-id names {conn_id}, but the job has `clusters: [{', '.join(job.clusters)}]`. "
            f"Leave the option out. To run it on {conn_id} alone, submit it with `--set clusters={conn_id}`."
        )
    return job


def _note(text: str) -> None:
    log(f"Note: {text}")


@click.command(epilog="Example: tao-airflow convert pytorchjob.yaml > job.yaml")
@click.argument("manifest_file", metavar="FILE", type=_FILE)
@connection_option
@json_option
def convert(manifest_file: str, conn_id: str) -> None:
    """Print a PyTorchJob, MPIJob, TFJob, JAXJob or TrainJob as a job file, and what works differently.

    The cluster is asked only for a TrainJob's runtime that is not in the file.
    """

    def find_runtime(kind: str, namespace: str | None, name: str, clusters: list[str]) -> Json | str:
        try:
            return cluster_runtimes(conn_id)(kind, namespace, name, clusters)
        except TaoError:
            return "no cluster could be asked (`tao-airflow preflight` says why)"

    defaults = read_settings().job_defaults
    job = convert_manifest(Path(manifest_file), base=Path.cwd(), defaults=defaults, find_runtime=find_runtime)
    for text in job.notes:
        _note(text)
    answer(job.fields, as_yaml([job.fields]))


@click.command(epilog="Example: tao-airflow render job.yaml | less")
@click.argument("job_file", type=_FILE)
@json_option
def render(job_file: str) -> None:
    """Print a job's manifests, without a cluster. The id in them is a sample, and the Secret is left out."""
    job = submitting.load(Path(job_file), note=_note)
    for warning in spec_warnings(job):
        log(f"Warning: {warning}")
    manifests = submitting.render(job)
    answer({"apiVersion": "v1", "kind": "List", "items": manifests}, as_yaml(manifests))


@click.command(epilog="Example: tao-airflow preflight job.yaml")
@click.argument("job_file", type=_FILE, required=False)
@connection_option
@json_option
def preflight(job_file: str | None, conn_id: str) -> None:
    """Check the cluster, the permissions and, given a job, all that it names."""
    job = _load(job_file, conn_id) if job_file else None
    try:
        checks = with_context(lambda ctx: submitting.check(ctx, job, conn_id))
    except Unavailable as error:
        checks = [Check("cluster", "failed", str(error))]
    passed = all(each.status != "failed" for each in checks)
    rows = [[each.status, each.name, each.message + (each.remedy and f" Fix: {each.remedy}")] for each in checks]
    answer({"ok": passed, "checks": [asdict(each) for each in checks]}, rows)
    exit_with(failed=not passed)


@click.command(epilog="Example: tao-airflow capacity job.yaml --json")
@click.argument("job_file", type=_FILE)
@connection_option
@json_option
def capacity(job_file: str, conn_id: str) -> None:
    """Say whether a job fits now, later or never. Exits 1 for never."""
    job = _load(job_file, conn_id)
    verdict = with_context(lambda ctx: submitting.forecast(ctx, job, conn_id))
    answer(asdict(verdict), str(verdict))
    exit_with(failed=verdict.verdict == "never")


@click.command(epilog="Example: id=$(tao-airflow submit job.yaml --set priority=5)")
@click.argument("job_file", type=_FILE)
@set_option
@click.option("--wait", is_flag=True, help="Show the job's output until it ends. Ctrl-C detaches.")
@connection_option
@json_option
@takes_over_unwatched
def submit(job_file: str, settings: tuple[str, ...], wait: bool, conn_id: str) -> None:
    """Start a job, and print its id.

    Without --wait, a process in the background looks after it until it ends.
    """
    job = _load(job_file, conn_id, settings)
    submit_plan(lambda ctx: plan_job(ctx, job, conn_id), wait=wait)
