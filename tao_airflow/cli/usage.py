"""What the jobs have used, as a table or as CSV."""

import time
from typing import Any

import click

from tao_airflow.cli.output import answer, json_option, log, stdout, wants_json
from tao_airflow.cli.running import with_store
from tao_airflow.configuration import read_settings
from tao_airflow.errors import InvalidInput
from tao_airflow.loading.prices import load_prices
from tao_airflow.reporting.spreadsheet import to_csv
from tao_airflow.reporting.usage import FIGURES, UsageQuery, report_usage

_TITLES = ("GPU-HOURS", "IDLE", "COST", "HOURS WITHOUT A PRICE")


@click.command(epilog="Example: tao-airflow usage --by owner --since 2026-03-01 --until 2026-04-01")
@click.option(
    "--by", default="team", metavar="team|owner|dag|cluster|tag:KEY", help="What a row stands for. Default: team."
)
@click.option("--since", metavar="DATE", help="From the start of this day in UTC, or from a time in ISO 8601.")
@click.option("--until", metavar="DATE", help="Up to the start of this day, which itself does not count.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV for a spreadsheet.")
@json_option
def usage(by: str, since: str | None, until: str | None, as_csv: bool) -> None:
    """Add up GPU-hours, idle GPU-hours and cost, also of running and of deleted jobs."""
    if as_csv and wants_json():
        raise InvalidInput("--csv and --json are two forms of the same answer. Give one of them.")
    query, prices = UsageQuery.parse(by, since, until), load_prices(read_settings().teams, log)
    rows = with_store(lambda store: report_usage(store, query, prices, time.time(), log))
    if as_csv:
        click.echo(to_csv([by, *FIGURES], rows), file=stdout(), nl=False)
        return
    is_partly_priced = any(row["cost"] is not None for row in rows) and any(row["unpriced_gpu_hours"] for row in rows)
    shown = 4 + is_partly_priced
    header = [by if ":" in by else by.upper(), *_TITLES][:shown]
    answer(rows, (_cells(by, row)[:shown] for row in rows), header, if_none="No job held a GPU in that period.")


def _cells(by: str, row: dict[str, Any]) -> list[str]:
    figures = (row[name] for name in FIGURES)
    return [
        row[by] or "-",
        *("-" if each is None else f"{each:.2g}" if each < 0.1 else f"{each:.2f}" for each in figures),
    ]
