"""A job's output as `tao-airflow logs` prints it: container after container, or all at once while they run."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

from tao_airflow.context import Context
from tao_airflow.engine.helper_jobs.log_recovery import fill_gaps_again
from tao_airflow.engine.logs.follower import label_of
from tao_airflow.engine.logs.parser import gap_line
from tao_airflow.engine.logs.viewer import LogView
from tao_airflow.engine.observer import observe_once
from tao_airflow.engine.watching import refresh_job
from tao_airflow.errors import Refused, Unavailable, WrongCluster
from tao_airflow.state.attempt import Attempt, Phase
from tao_airflow.state.updates import LogFn

Write = Callable[[bytes], object]


async def read_logs(
    ctx: Context, attempt: Attempt, write: Write, log: LogFn, *, rank: int | None, tail: int | None, follow: bool
) -> None:
    """`tail` counts the lines of each container. With `rank`, lines have no prefix."""
    readers: dict[str, asyncio.Task[None]] = {}
    if attempt.cached_from:
        log(f"This is the output of job {attempt.cached_from}, whose results {attempt.id} hands on.")
        attempt = await ctx.store.attempt(attempt.cached_from)
    # The archive can be read without the cluster, and the view says so.
    with suppress(Unavailable, Refused, WrongCluster):
        attempt = await fill_gaps_again(ctx, await refresh_job(ctx, attempt, log), log)
    while True:
        view = LogView(ctx, attempt, rank)
        for stream in await view.streams():
            if stream.name not in readers:
                label = label_of(attempt, stream) if rank is None else ""
                readers[stream.name] = asyncio.create_task(_print(view.pieces(stream, tail, follow), label, write))
                if not follow or attempt.phase >= Phase.FINALIZED:
                    await readers[stream.name]
        if not follow or attempt.outcome:
            break
        await asyncio.sleep(2)
        for reader in readers.values():
            if reader.done():
                reader.result()  # As when the pipe was closed.
        attempt, _ = await observe_once(ctx, await ctx.store.attempt(attempt.id))
    await asyncio.gather(*readers.values())
    for warning in view.warnings:
        write(gap_line(None, warning))


async def _print(pieces: AsyncIterator[bytes], label: str, write: Write) -> None:
    """With a label, only whole lines are written, so that those of several ranks do not run together."""
    prefix, unfinished = label.encode(), b""
    async for piece in pieces:
        if label:
            *lines, unfinished = (unfinished + piece).split(b"\n")
            write(b"".join(prefix + line + b"\n" for line in lines))
        elif piece:
            write(piece)
            unfinished = piece[-1:].strip(b"\n")
    if unfinished:
        write(prefix + unfinished + b"\n" if label else b"\n")
