"""The command that deletes a job's results."""

import click

from tao_airflow.cli.output import as_json, on_site, say, show, show_json
from tao_airflow.cli.running import job_id_argument
from tao_airflow.model.errors import InvalidInput


@click.command("delete-results", epilog="Example: tao-airflow delete-results dino-train-3fa9c2 --dry-run")
@job_id_argument
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@click.option("--dry-run", is_flag=True, help="Only check, and say what would be deleted.")
@as_json
def delete_results(job_id: str, yes: bool, dry_run: bool, as_json: bool) -> None:
    """Delete a finished job's results folder or S3 prefix, for good. Its record and archived logs stay."""
    from tao_airflow.lifecycle import results

    run = on_site(lambda site: results.check_deletable(site, job_id))[-1]
    if not dry_run:
        if not yes and not _confirmed(f"Delete {run.results_dir} with all that is in it?"):
            say("Nothing was deleted.")
            click.get_current_context().exit(1)
        on_site(lambda site: results.delete(site, job_id, say))
    if as_json:
        show_json({"id": run.id, "results_dir": run.results_dir, "dry_run": dry_run})
    else:
        show(f"{'Would delete' if dry_run else 'Deleted'} {run.results_dir}")


def _confirmed(question: str) -> bool:
    try:
        return click.confirm(question, err=True)
    except click.Abort:
        raise InvalidInput("There was no answer, so nothing was deleted. Pass --yes to delete unasked.") from None
