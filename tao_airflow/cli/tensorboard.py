"""TensorBoard on this machine, over copies of jobs' event files."""

import asyncio
import io
import tempfile
from contextlib import redirect_stderr
from pathlib import Path

import click

from tao_airflow.cli.cluster_access import with_context
from tao_airflow.cli.output import answer, json_option, log
from tao_airflow.cli.running import complete_id, hangup_as_interrupt, with_store
from tao_airflow.context import Context
from tao_airflow.engine.inspection.events import jobs_of, mirrored
from tao_airflow.errors import InvalidInput, Refused

_HOST = "127.0.0.1"  # TensorBoard asks nobody for a password.


@click.command(epilog="Example: tao-airflow tensorboard dino-train-3fa9c2 dino-train-77b01e")
@click.argument("ids", metavar="ID...", nargs=-1, required=True, shell_complete=complete_id)
@click.option("--port", type=click.IntRange(0, 65535), help="By default 6006, or the next free one. 0 takes any.")
@json_option
def tensorboard(ids: tuple[str, ...], port: int | None) -> None:
    """Open the event files in the results of jobs, or of a sweep's trials, in TensorBoard until Ctrl-C.

    It prints the address, which only this machine reaches. Those of running jobs keep updating.
    """
    job_ids, is_open = with_store(lambda store: store.query(jobs_of, ids)), False

    async def serve(ctx: Context) -> None:
        nonlocal is_open
        async with mirrored(ctx, job_ids, Path(folder), log) as jobs:
            answer({"url": url, "jobs": jobs}, url)
            log("TensorBoard is open. Ctrl-C closes it.")
            is_open = True
            await asyncio.Future()

    try:
        with hangup_as_interrupt(), tempfile.TemporaryDirectory(prefix="tao-tensorboard-") as folder:
            url = _launch(folder, port)
            with_context(serve)
    except KeyboardInterrupt:
        if not is_open:
            raise


def _launch(folder: str, port: int | None) -> str:
    """In this process, which it therefore cannot outlive."""
    with redirect_stderr(io.StringIO()):  # Its advice is about its own command line.
        try:
            from tensorboard import program  # noqa: PLC0415
        except ImportError as error:
            raise Refused(f"That takes TensorBoard ({error}). Run: pip install 'tao-airflow[tensorboard]'") from None
        server = program.TensorBoard()
        # Ranks and attempts write files side by side, of which it would otherwise follow only the last.
        server.configure(logdir=folder, host=_HOST, port=port, reload_interval=2, reload_multifile=True)
        try:
            return str(server.launch())
        except (program.TensorBoardServerException, OSError) as error:
            why = getattr(error, "msg", error)
    raise InvalidInput(f"TensorBoard cannot listen on {_HOST}: {why}. Give another --port, or 0 for any.")
