"""The process that looks after jobs once their command has returned. It ends with the last of them."""

import asyncio
import fcntl
import os
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from tao_airflow.context import Context, open_context
from tao_airflow.errors import TaoError
from tao_airflow.state.lease import LEASE_SECONDS, Host
from tao_airflow.state.record import timestamp
from tao_airflow.state.updates import StatusUpdate
from tao_airflow.supervisor.handover import ids_in, locked, read_subject
from tao_airflow.supervisor.supervising import supervise_unattended

_POLL_SECONDS = 0.25


async def serve(ctx: Context, folder: Path) -> None:
    tasks: dict[str, asyncio.Task[None]] = {}
    giving_way = asyncio.create_task(_give_way_to_tasks(ctx, folder))
    try:
        while ids := ids_in(folder):
            for name in [name for name, task in tasks.items() if task.done() or name not in ids]:
                tasks.pop(name).cancel()
            tasks |= {name: asyncio.create_task(_look_after(ctx, folder / name)) for name in ids - tasks.keys()}
            await asyncio.sleep(_POLL_SECONDS)
    finally:
        for task in (giving_way, *tasks.values()):
            task.cancel()
        await asyncio.gather(giving_way, *tasks.values(), return_exceptions=True)


async def _look_after(ctx: Context, marker: Path) -> None:
    log = partial(_log, marker.name)
    log("Looking after it.")
    if error := await supervise_unattended(ctx, marker.name, log):
        log(f"This process cannot look after it. {error}")
    else:
        with suppress(TaoError):
            log(f"It has ended: {(await ctx.store.query(read_subject, marker.name)).outcome}")
    await asyncio.to_thread(marker.unlink, missing_ok=True)


async def _give_way_to_tasks(ctx: Context, folder: Path) -> None:
    """The janitor hands on a DAG's job while its triggerer is down."""
    while True:
        await asyncio.sleep(LEASE_SECONDS)
        with suppress(TaoError):
            holders = await ctx.store.lease_holders(ctx.now())
            for name in ids_in(folder) & {name for name, lease in holders.items() if lease.host.serves_tasks}:
                _log(name, "Its task looks after it again.")
                (folder / name).unlink(missing_ok=True)


def _log(lease_id: str, line: str | StatusUpdate) -> None:
    """Not a job's progress, which would fill the disk in months. A disk that is full ends no job's care."""
    if not isinstance(line, StatusUpdate) or line.reason:
        with suppress(OSError):
            print(f"{timestamp(time.time())} [{os.getpid()}] {lease_id}: {line}", flush=True)


def _main(folder: Path) -> None:
    """A job that comes as this is about to end finds the lock held, so the folder is read again without it."""

    async def run() -> None:
        async with open_context(Host.BACKGROUND, long_lived=True) as ctx:
            await serve(ctx, folder)

    while ids_in(folder):
        with suppress(FileNotFoundError), locked(folder, fcntl.LOCK_EX) as is_ours:
            if not is_ours:
                return
            asyncio.run(run())


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
