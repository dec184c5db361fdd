"""Reads a job's output: the archive, then whatever the cluster has beyond it. It writes nothing."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

from tao_airflow.cluster.client import Rejected, Silent
from tao_airflow.lifecycle.log_collection import label_of, streams_in
from tao_airflow.lifecycle.log_follower import copy_of
from tao_airflow.lifecycle.site import Site
from tao_airflow.lifecycle.stopping import look, refresh
from tao_airflow.model.errors import InvalidInput, Unavailable
from tao_airflow.model.run import MAIN_CONTAINER, LogStream, Run
from tao_airflow.rules.log_stream import LogParser, gap_line
from tao_airflow.rules.pod_facts import own_containers
from tao_airflow.rules.pod_setup import logs_folder

Write = Callable[[bytes], object]


async def read_logs(
    site: Site, run: Run, write: Write, *, rank: int | None = None, tail: int | None = None, follow: bool = False
) -> None:
    """`tail` counts the lines of each container. With `rank`, lines have no prefix."""
    ranks = run.job.get("num_nodes", 1)
    if rank is not None and not 0 <= rank < ranks:
        raise InvalidInput(f"Job {run.id} has no rank {rank}. Its ranks are 0 to {ranks - 1}.")
    readers: dict[str, asyncio.Task[None]] = {}
    run = await refresh(site, run)
    while True:
        live = {} if run.sealed else streams_in((await look(site, run))[1])
        for stream in in_order(run, run.streams | live):
            if stream.name not in readers and rank in (None, stream.rank):
                out = write if rank is not None else _prefixed(label_of(run, stream), write)
                readers[stream.name] = asyncio.create_task(_read(site, run, stream, out, tail, follow))
                if not follow or run.sealed:
                    await readers[stream.name]
        if not follow or run.outcome:
            break
        await asyncio.sleep(2)
        run, _ = await look(site, await site.run(run.id))
    await asyncio.gather(*readers.values())
    if run.unseen_pods:
        write(gap_line(logs_folder(run), "some pods ended before their output was read"))


def in_order(run: Run, streams: dict[str, LogStream]) -> list[LogStream]:
    def place(stream: LogStream) -> tuple[int, float, bool]:
        pod = run.pods.get(stream.pod)
        return stream.rank, pod.created_at if pod else 0.0, stream.container == MAIN_CONTAINER

    return sorted(streams.values(), key=place)


async def _read(site: Site, run: Run, stream: LogStream, write: Write, tail: int | None, follow: bool) -> None:
    archive = site.store.archive(run.id, stream)
    segments, cursor = await site.stored(archive.end)
    parser = LogParser(cursor, run.id, copy_of(run, stream))
    last = b"\n"

    def emit(text: bytes) -> None:
        nonlocal last
        last = text[-1:] or last
        write(text)

    async def so_far() -> AsyncIterator[bytes]:
        if tail is not None:
            yield await site.stored(archive.tail, segments, tail)
        for number in range(1, segments + 1) if tail is None else ():
            yield (await site.stored(archive.segment, number))[1]
        if not run.sealed:
            async for text in _live(site, run, stream, parser, follow=False):
                yield text

    async for text in so_far() if tail is None else _last_lines(so_far(), tail):
        emit(text)
    if follow and not run.sealed:
        async for text in _followed(site, run, stream, parser):
            emit(text)
    if last != b"\n":
        write(b"\n")
    if stream.whole is False:
        write(gap_line(copy_of(run, stream), "this output may be incomplete"))


async def _followed(site: Site, run: Run, stream: LogStream, parser: LogParser) -> AsyncIterator[bytes]:
    while await _is_running(site, run, stream):
        with suppress(Unavailable):
            async for text in _live(site, run, stream, parser, follow=True):
                yield text
        await asyncio.sleep(0.5)
    async for text in _live(site, run, stream, parser, follow=False):
        yield text


async def _live(site: Site, run: Run, stream: LogStream, parser: LogParser, *, follow: bool) -> AsyncIterator[bytes]:
    chunks = site.api(run.cluster).log(
        run.namespace, stream.pod, stream.container, since=parser.reconnect(), follow=follow, silence=300 * follow
    )
    with suppress(Rejected, *([Silent] * follow)):  # The pod is gone, and the archive has what there is.
        async for chunk in chunks:
            yield parser.feed(chunk)
            parser.statuses.clear()
        if not follow:
            yield parser.feed(b"", last=True)


async def _is_running(site: Site, run: Run, stream: LogStream) -> bool:
    async with site.job_feed(run) as feed:
        pods = (await feed.look(run.id, str(run.job_uid))).pods
    return any(
        "running" in own_containers(pod)[stream.container] for pod in pods if pod["metadata"]["name"] == stream.pod
    )


async def _last_lines(texts: AsyncIterator[bytes], count: int) -> AsyncIterator[bytes]:
    lines: deque[bytes] = deque(maxlen=count)
    unfinished = b""
    async for text in texts:
        *whole, unfinished = (unfinished + text).split(b"\n")
        lines.extend(line + b"\n" for line in whole[-count:])
    lines.extend([unfinished] if unfinished else [])
    yield b"".join(lines)


def _prefixed(label: str, write: Write) -> Write:
    if not label:
        return write
    prefix, unfinished = label.encode(), b""

    def write_lines(text: bytes) -> None:
        nonlocal unfinished
        *lines, unfinished = (unfinished + text).split(b"\n")
        write(b"".join(prefix + line + b"\n" for line in lines))

    return write_lines
