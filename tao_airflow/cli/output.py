"""How commands print."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import click
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from tao_airflow.errors import InvalidInput, MissingConnection, TaoError
from tao_airflow.state.code import Code
from tao_airflow.state.data import DataSet
from tao_airflow.state.gpus import Finding
from tao_airflow.state.updates import LogFn, StatusUpdate
from tao_airflow.training.goodput import describe_goodput
from tao_airflow.training.metrics.latest import describe_progress

_COLOURS = {
    **dict.fromkeys(("COMPLETE", "passed", "now"), "green"),
    **dict.fromkeys(("ERROR", "failed", "never"), "red"),
    **dict.fromkeys(("PENDING", "UNKNOWN", "warning", "later"), "yellow"),
    **dict.fromkeys(("CANCELED", "unchecked"), "dim"),
    "RUNNING": "cyan",
}


def _note_json(ctx: click.Context, _: click.Parameter, wanted: bool) -> None:
    ctx.meta["as_json"] = wanted


json_option = click.option(
    "--json", is_flag=True, callback=_note_json, expose_value=False, help="Print one JSON document."
)


def wants_json() -> bool:
    return bool(click.get_current_context().meta.get("as_json"))


def stdout() -> Any:
    return click.get_current_context().meta["stdout"]


def log(line: str | StatusUpdate) -> None:
    click.echo(str(line), err=True)


def show(text: str) -> None:
    click.echo(text, file=stdout())


def show_id(either_id: str) -> None:
    """As soon as there is one. With --json, stdout is kept for the document."""
    (log if wants_json() else show)(either_id)


def answer(
    document: object, text: str | Iterable[list[str]] = "", header: Sequence[str] = (), *, if_none: str = ""
) -> None:
    """The document with --json, and else the text or table. `if_none` is logged in place of an empty one."""
    if wants_json():
        show(json.dumps(document, indent=2))
    elif not (content := text if isinstance(text, str) else list(text)):
        click.echo(if_none, err=True, nl=bool(if_none))
    elif isinstance(content, str):
        show(content)
    else:
        show_table(list(header), content)


def exit_code_of(error: TaoError) -> int:
    return 2 if isinstance(error, InvalidInput | MissingConnection) else 1


def exit_with(*, failed: object) -> NoReturn:
    click.get_current_context().exit(int(bool(failed)))


def show_table(header: list[str], rows: Iterable[list[str]]) -> None:
    """Wrapped and coloured on a terminal; in a pipe, one line for each row."""
    rows = [header, *rows] if header else list(rows)
    if not stdout().isatty():
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            show("  ".join(map(str.ljust, row, widths)).rstrip())
        return
    table = Table(box=None, pad_edge=False, show_header=bool(header))
    for number, title in enumerate(rows[0]):
        table.add_column(title, no_wrap=number < len(rows[0]) - 1, overflow="fold")
    for row in rows[bool(header) :]:
        table.add_row(*(Text(cell, _COLOURS.get(cell, "")) for cell in row))
    Console(file=stdout()).print(table)


@contextmanager
def live_progress() -> Iterator[LogFn]:
    """On a terminal the job's state stays on the last line, under its output."""
    if not sys.stderr.isatty():
        yield log
        return
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    state = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1))
    columns = SpinnerColumn(), TimeElapsedColumn(), state
    with Progress(*columns, console=console, expand=True, transient=True, redirect_stdout=False) as progress:
        task = progress.add_task("Starting")

        def log_live(line: str | StatusUpdate) -> None:
            if isinstance(line, StatusUpdate):
                progress.update(task, description=line.text.partition("\n")[0])
            if not isinstance(line, StatusUpdate) or line.kind != "progress":
                console.print(str(line))

        yield log_live


def show_end(status: dict[str, Any]) -> None:
    """After a submit or a wait, where the job's failure is the command's."""
    answer(status)
    if status["state"] not in ("PENDING", "RUNNING"):
        log("\n".join(f"{name}: {value}" if name else value for name, value in status_rows(status)))
        exit_with(failed=status["state"] != "COMPLETE")


def describe_tags(tags: dict[str, str]) -> str:
    return ", ".join(f"{key}={value}" for key, value in tags.items())


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def status_rows(status: dict[str, Any]) -> list[list[str]]:
    task, seconds, gpus = status["task"], status["seconds"] or {}, status["gpus"]
    derived = {
        "task": task and f"{task['dag_id']}.{task['task_id']} in {task['run_id']}",
        "progress": describe_progress({"own": True} | (status["progress"] or {})),
        "metrics": describe_progress({"kpi": status["metrics"]}),
        "seconds": ", ".join(f"{value:g} {phase}" for phase, value in seconds.items()),
        "goodput": status["goodput_seconds"] and describe_goodput(status["goodput_seconds"]),
        "gpus": gpus and f"{percent(gpus['utilization'])} used, {percent(gpus['memory'])} of memory at most",
        "tags": describe_tags(status["tags"]),
        "code": status["code"] and str(Code(**status["code"])),
        "data": None,
        "attempt": status["attempt"] if status["retry_of"] else None,
        "attempt_gpu_hours": status["attempt_gpu_hours"] if status["retry_of"] else None,
        "attempt_cost": status["attempt_cost"] if status["retry_of"] else None,
    }
    hidden = ("log_lines", "warnings", "storage_tier", "num_nodes", "gpu_count", "goodput_seconds", "passed_over")
    rows = [
        [name, str(value)]
        for name, value in (status | derived).items()
        if name not in hidden and value not in (None, "", [])
    ]
    rows += [["data", f"{each['source']}: {DataSet(**each)}"] for each in status["data"]]
    rows += [["passed over", f"{name}: {why}"] for name, why in status["passed_over"].items() if status["cluster"]]
    rows += [["finding", str(Finding(**each))] for each in (gpus["findings"] if gpus else ())]
    return (
        rows + [["warning", text] for text in status["warnings"]] + [["", f"| {line}"] for line in status["log_lines"]]
    )
