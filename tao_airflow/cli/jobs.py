"""The commands that take a job's id, and act on it."""

from typing import Any

import click

from tao_airflow.cli.cluster_access import with_context
from tao_airflow.cli.output import answer, json_option, log, stdout, wants_json
from tao_airflow.cli.running import exact_option, job_id_argument, takes_over_unwatched
from tao_airflow.cli.sweeps import show_sweep
from tao_airflow.context import Context
from tao_airflow.engine import results
from tao_airflow.engine.inspection.log_reading import read_logs
from tao_airflow.errors import InvalidInput, StopNotRecorded
from tao_airflow.reporting.status import job_status
from tao_airflow.state.attempt import ClusterRef
from tao_airflow.state.ids import is_sweep_id
from tao_airflow.supervisor import submitting


@click.command(epilog="Example: tao-airflow logs dino-train-3fa9c2 --rank 0 --tail 50 --follow")
@job_id_argument
@click.option("--rank", type=click.IntRange(0), help="Only this rank, and without prefixes.")
@click.option("--tail", type=click.IntRange(0), help="Only the last lines of each container.")
@click.option("--follow", "-f", is_flag=True, help="Go on until the job ends.")
@exact_option
@json_option
@takes_over_unwatched
def logs(job_id: str, rank: int | None, tail: int | None, follow: bool, exact: bool) -> None:
    """Print a job's output, live or archived."""
    out, collected = stdout().buffer, bytearray()

    def write(text: bytes) -> None:
        out.write(text)
        out.flush()

    async def read(ctx: Context) -> str:
        attempt = await (ctx.store.attempt if exact else ctx.store.latest_attempt)(job_id)
        await read_logs(
            ctx, attempt, collected.extend if wants_json() else write, log, rank=rank, tail=tail, follow=follow
        )
        return attempt.id

    shown = with_context(read, patient=follow)
    answer({"id": shown, "lines": collected.decode(errors="replace").split("\n")[:-1]})


@click.command(epilog="Example: tao-airflow cancel dino-train-3fa9c2")
@job_id_argument
@click.option("--force", is_flag=True, help="If the job's cluster cannot be reached, close its record all the same.")
@click.option("--namespace", help="Where to look for the job if the store cannot be read. Default: [tao] namespace.")
@click.option("--kubernetes-conn-id", "conn_id", default=ClusterRef().conn_id, help="Likewise, its Connection.")
@json_option
@takes_over_unwatched
def cancel(job_id: str, force: bool, namespace: str | None, conn_id: str) -> None:
    """Stop a job or a sweep, save the logs and wait until the pods are gone. A finished one keeps its outcome."""
    if is_sweep_id(job_id):
        with_context(
            lambda ctx: submitting.cancel_sweep(ctx, job_id, "the command line", log, force=force), patient=True
        )
        show_sweep(job_id)
        return

    async def stop(ctx: Context) -> dict[str, Any]:
        try:
            attempt = await submitting.cancel(
                ctx, job_id, "the command line", log, force=force, conn_id=conn_id, namespace=namespace
            )
        except StopNotRecorded as error:
            return {"id": job_id, "state": "UNKNOWN", "message": str(error)}
        return await ctx.store.query(job_status, attempt.id, ctx.now())

    found = with_context(stop, patient=True)
    answer(found, [[found["id"], found["state"], found["message"]]])


@click.command("delete-results", epilog="Example: tao-airflow delete-results dino-train-3fa9c2 --dry-run")
@job_id_argument
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@click.option("--dry-run", is_flag=True, help="Only check, and say what would be deleted.")
@json_option
def delete_results(job_id: str, yes: bool, dry_run: bool) -> None:
    """Delete a finished job's results folder or bucket prefix, for good. Its record and archived logs stay."""
    attempt = with_context(lambda ctx: results.check_deletable(ctx, job_id))[-1]
    if not dry_run:
        if not yes and not _confirmed(f"Delete {attempt.results_dir} with all that is in it?"):
            log("Nothing was deleted.")
            click.get_current_context().exit(1)
        with_context(lambda ctx: results.delete(ctx, job_id, log))
    done = f"{'Would delete' if dry_run else 'Deleted'} {attempt.results_dir}"
    answer({"id": attempt.id, "results_dir": attempt.results_dir, "dry_run": dry_run}, done)


def _confirmed(question: str) -> bool:
    try:
        return click.confirm(question, err=True)
    except click.Abort:
        raise InvalidInput("There was no answer, so nothing was deleted. Pass --yes to delete unasked.") from None
