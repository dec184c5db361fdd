"""The commands that take jobs' ids, and act on them."""

from typing import Any

import click

from tao_airflow.cli.cluster_access import with_context
from tao_airflow.cli.output import answer, exit_code_of, exit_with, json_option, log, stdout, wants_json
from tao_airflow.cli.running import complete_id, exact_option, job_id_argument, takes_over_unwatched
from tao_airflow.cli.sweeps import show_sweep
from tao_airflow.context import Context
from tao_airflow.engine.inspection.log_reading import read_logs
from tao_airflow.errors import InvalidInput, TaoError
from tao_airflow.state.ids import is_sweep_id
from tao_airflow.state.sites import ClusterRef
from tao_airflow.supervisor.housekeeping import results
from tao_airflow.supervisor.housekeeping.results import Folder
from tao_airflow.supervisor.selecting import cancel_each, select

_ids_argument = click.argument("job_id", metavar="[ID]...", nargs=-1, shell_complete=complete_id)
_tag_option = click.option(
    "--tag", "tags", multiple=True, metavar="KEY[=VALUE]", help="In place of ids, the jobs with all these tags."
)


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


@click.command(epilog="Example: tao-airflow cancel dino-train-3fa9c2 dino-train-77b01e")
@_ids_argument
@_tag_option
@click.option("--force", is_flag=True, help="If the job's cluster cannot be reached, close its record all the same.")
@click.option("--namespace", help="Where to look for the job if the store cannot be read. Default: [tao] namespace.")
@click.option("--kubernetes-conn-id", "conn_id", default=ClusterRef().conn_id, help="Likewise, its Connection.")
@json_option
@takes_over_unwatched
def cancel(job_id: tuple[str, ...], tags: tuple[str, ...], force: bool, namespace: str | None, conn_id: str) -> None:
    """Stop jobs or sweeps, save the logs and wait until the pods are gone. A finished one keeps its outcome."""

    async def stop(ctx: Context) -> dict[str, dict[str, Any] | TaoError]:
        chosen = await select(ctx, job_id, tags, live=True)
        return await cancel_each(
            ctx, chosen, "the command line", log, force=force, conn_id=conn_id, namespace=namespace
        )

    ends = with_context(stop, patient=True)
    errors = [each for each in ends.values() if isinstance(each, TaoError)]
    found = [{"id": key, "error": str(end)} if isinstance(end, TaoError) else end for key, end in ends.items()]
    rows = [[each["id"], each["state"], each["message"]] for each in found if "error" not in each]
    if len(job_id) != 1:
        answer(found, rows, if_none="" if errors else "No unfinished job has those tags.")
        _exit_after(errors)
    elif errors:
        raise errors[0]
    elif is_sweep_id(job_id[0]):
        show_sweep(job_id[0])
    else:
        answer(found[0], rows)


@click.command("delete-results", epilog="Example: tao-airflow delete-results --tag project=demo --dry-run")
@_ids_argument
@_tag_option
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@click.option("--dry-run", is_flag=True, help="Only check, and say what would be deleted.")
@click.option("--force", is_flag=True, help="Also those of a promoted model, whose file is then lost.")
@json_option
def delete_results(job_id: tuple[str, ...], tags: tuple[str, ...], yes: bool, dry_run: bool, force: bool) -> None:
    """Delete the results of finished jobs, or of a sweep's trials, for good. Records and archived logs stay."""
    is_one = len(job_id) == 1 and not is_sweep_id(job_id[0])
    chosen = with_context(lambda ctx: select(ctx, job_id, tags, live=False))

    def delete(job_ids: list[str], *, dry_run: bool) -> list[Folder]:
        folders = with_context(lambda ctx: results.delete_results(ctx, job_ids, log, dry_run=dry_run, force=force))
        if is_one and folders[0].error:
            raise folders[0].error
        return folders

    folders = delete(chosen, dry_run=True)
    if not dry_run and (free := [each for each in folders if not each.error]):
        places = "".join(f"{each.last.results_dir}\n" for each in free)
        question = f"Delete {places.strip()} with all that is in it?"
        if not yes and not _confirmed(question if len(free) == 1 else f"{places}Delete these {len(free)} folders?"):
            log("Nothing was deleted.")
            exit_with(failed=True)
        agreed = [attempt.id for each in free for attempt in each.attempts]
        folders = [*delete(agreed, dry_run=False), *(each for each in folders if each.error)]
    found = [each.summary(dry_run=dry_run) for each in folders]
    done = [f"{'Would delete' if dry_run else 'Deleted'} {each.last.results_dir}" for each in folders if not each.error]
    answer(found[0] if is_one else found, "\n".join(done), if_none="" if folders else "No such job has results.")
    _exit_after([each.error for each in folders if each.error])


def _exit_after(errors: list[TaoError]) -> None:
    for error in errors:
        log(f"Error: {error}")
    click.get_current_context().exit(max(map(exit_code_of, errors), default=0))


def _confirmed(question: str) -> bool:
    try:
        return click.confirm(question, err=True)
    except click.Abort:
        raise InvalidInput("There was no answer, so nothing was deleted. Pass --yes to delete unasked.") from None
