"""Reads a model's files through a pod beside them, a chunk at a time."""

import asyncio
import json
import re
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import NamedTuple

from tao_airflow.context import Context
from tao_airflow.engine.helper_jobs.idle_pod import Pod, results_reader
from tao_airflow.errors import Refused, Unavailable
from tao_airflow.job.clouds import cloud_of, in_bucket
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.stored_job import job_of
from tao_airflow.state.updates import LogFn
from tao_airflow.transfers.instructions import CONFIG, rclone_remote

_RCLONE = f"sh {CONFIG}/rclone.sh"
# Links are followed, so that *_latest.pth is a checkpoint here too. One that leads nowhere fails the listing.
_LIST_VOLUME = """if [ -d "$1" ]; then cd "$1" && find -L . ! -type d -exec stat -L -c '%s;%Y;%n' {} +
elif [ -e "$1" ]; then stat -L -c '%s;%Y;' "$1"; fi"""
_ENTRY = re.compile(r"(\d+);(\d+);(?:\./(.+))?")
_SILENCE_SECONDS = 300.0
_CHUNKS_AHEAD = 16


class File(NamedTuple):
    size: int
    modified: str


class Reader:
    def __init__(self, pod: Pod) -> None:
        self._pod = pod

    async def files(self, path: str) -> dict[str, File]:
        """Those in a folder by their paths from there, or the file itself under the empty name."""
        found = await (self._in_bucket(rclone_remote(path)) if in_bucket(path) else self._on_volume(path))
        if odd := [name for name in found if name and not is_plain_path(name)]:
            raise Refused(f"{path} holds a file named {odd[0]!r}, which MLflow cannot keep. Rename it.")
        return found

    async def _on_volume(self, path: str) -> dict[str, File]:
        lines = (await self._output(_LIST_VOLUME, path)).split("\n")[:-1]
        entries = [entry for line in lines if (entry := _ENTRY.fullmatch(line))]
        if len(entries) < len(lines):
            raise Refused(f"{path} holds a file with a line break in its name. Rename it.")
        return {entry[3] or "": File(int(entry[1]), entry[2]) for entry in entries}

    async def _in_bucket(self, remote: str) -> dict[str, File]:
        listing = f'{_RCLONE} lsjson --no-mimetype --use-server-modtime "$@" || [ $? = 3 ]'
        own = json.loads(await self._output(listing, "--stat", remote) or "null")
        if own and not own["IsDir"]:
            return {"": File(own["Size"], own["ModTime"])}
        text = await self._output(listing, "--recursive", "--files-only", remote)
        inside = json.loads(text) if text.rstrip().endswith("]") else []
        return {each["Path"]: File(each["Size"], each["ModTime"]) for each in inside}

    async def _output(self, script: str, *arguments: str) -> str:
        output = bytearray()
        await self._pod.check(script, *arguments, stdout=output.extend, idle_timeout=_SILENCE_SECONDS)
        return output.decode(errors="replace")

    async def chunks(self, path: str, size: int) -> AsyncGenerator[bytes]:
        """The last one is held back until the file is known to be whole, so that no receiver takes a part for it."""
        script, name = (f'{_RCLONE} cat "$1"', rclone_remote(path)) if in_bucket(path) else ('cat "$1"', path)
        queue: asyncio.Queue[bytes | Exception | None] = asyncio.Queue(_CHUNKS_AHEAD)

        async def read() -> None:
            try:
                await self._pod.check(script, name, stdout=queue.put, idle_timeout=_SILENCE_SECONDS)
            except Exception as error:
                await queue.put(error)
            await queue.put(None)

        reading, held, count = asyncio.create_task(read()), b"", 0
        try:
            while count <= size and (chunk := await queue.get()) is not None:
                if isinstance(chunk, Exception):
                    raise Unavailable(f"{path} could not be read. {chunk}")
                if held and count < size:
                    yield held
                held, count = chunk, count + len(chunk)
            if count != size:
                raise Unavailable(f"{path} has changed while it was read: it had {size:,} bytes. Check what writes it.")
            yield held
        finally:
            reading.cancel()


def is_plain_path(name: str) -> bool:
    """One that stays within its folder, also where a server decodes it once more."""
    return not {"", ".", ".."} & set(name.split("/")) and not re.search(r"[\x00-\x1f\\#?\ufffd]|%[0-9a-fA-F]{2}", name)


@asynccontextmanager
async def reader_of(ctx: Context, attempt: Attempt, path: str, log: LogFn) -> AsyncIterator[Reader]:
    """For a path that the job's pods reach."""
    job = job_of(attempt)
    if not (cloud_of(path) == cloud_of(attempt.results_dir) if in_bucket(path) else job.mount_of(path)):
        raise Refused(
            f"{path} is neither on a volume of job {attempt.id} nor in the cloud that has its results, so it cannot be "
            "copied to MLflow. Correct `source`, or register only its address with upload=False."
        )
    async with AsyncExitStack() as stack:
        try:
            pod = await stack.enter_async_context(results_reader(ctx, attempt, log))
        except Refused as error:
            raise Refused(
                f"{path} cannot be copied to MLflow. {error} Or register only its address with upload=False."
            ) from None
        yield Reader(pod)
