"""A job's output for someone who only looks: piece by piece, at the reader's pace, and without a write to the store."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, nullcontext, suppress
from typing import Any

from tao_airflow.cluster.client import Rejected
from tao_airflow.lifecycle.log_collection import streams_in
from tao_airflow.lifecycle.log_follower import copy_of
from tao_airflow.lifecycle.site import Site
from tao_airflow.model.cursor import Cursor
from tao_airflow.model.errors import InvalidInput, TaoError, Unavailable
from tao_airflow.model.run import MAIN_CONTAINER, LogStream, Run
from tao_airflow.rules.log_display import readable_lines
from tao_airflow.rules.log_search import Search
from tao_airflow.rules.log_stream import LogParser, gap_line
from tao_airflow.rules.pod_facts import own_containers
from tao_airflow.rules.pod_setup import logs_folder

_TAIL_BYTES = 2 << 20
_LONGEST_SILENCE = 300.0
MAX_MATCHES = 1000


class LogView:
    """The archive, then whatever the cluster has beyond it. Without the cluster, `warnings` says what is missing."""

    def __init__(self, site: Site, run: Run, rank: int | None) -> None:
        ranks = run.job.get("num_nodes", 1)
        if rank is not None and not 0 <= rank < ranks:
            raise InvalidInput(f"Job {run.id} has no rank {rank}. Its ranks are 0 to {ranks - 1}.")
        self._site, self._run, self._rank = site, run, rank
        self._live = bool(run.job_uid) and not run.sealed
        self.warnings: list[str] = []
        if run.unseen_pods:
            self.warnings.append(f"Some pods ended before their output was read. Look in {logs_folder(run)}.")

    async def streams(self) -> list[LogStream]:
        run, streams = self._run, dict(self._run.streams)
        if self._live:
            try:
                async with self._site.job_feed(run) as feed:
                    streams = streams_in(await feed.look(run.id, str(run.job_uid))) | streams
            except TaoError as error:
                self._lose_cluster(error)

        def place(stream: LogStream) -> tuple[int, float, bool]:
            pod = run.pods.get(stream.pod)
            return stream.rank, pod.created_at if pod else float("inf"), stream.container == MAIN_CONTAINER

        return sorted((each for each in streams.values() if self._rank in (None, each.rank)), key=place)

    async def tail(self, stream: LogStream, lines: int) -> dict[str, Any]:
        archive = self._site.store.archive(self._run.id, stream)
        segments, cursor = await self._site.stored(archive.end)
        text = await self._site.stored(archive.tail, segments, lines, _TAIL_BYTES)
        size = cursor.offset
        async for more in self._beyond(stream, self._parser(stream, cursor)):
            text, size = (text + more)[-_TAIL_BYTES:], size + len(more)
        last = text.removesuffix(b"\n").rsplit(b"\n", lines)
        shown = await asyncio.to_thread(readable_lines, b"\n".join(last[-lines:]) + b"\n" * bool(text))
        return _about(stream) | {"lines": shown, "truncated": len(last) > lines or size > len(text), "bytes": size}

    async def download(self, streams: list[LogStream]) -> AsyncIterator[bytes]:
        """Every byte. Where there are several containers, a line names each."""
        last = b"\n"
        for stream in streams:
            if len(streams) > 1:
                yield b"\n" * (last != b"\n") + f"==> rank {stream.rank}, {stream.name} <==\n".encode()
                last = b"\n"
            async with aclosing(self.pieces(stream)) as pieces:
                async for piece in pieces:
                    last = piece[-1:] or last
                    yield piece
        for warning in self.warnings:
            yield b"\n" * (last != b"\n") + gap_line(None, warning)
            last = b"\n"

    async def search(self, streams: list[LogStream], text: str) -> AsyncIterator[dict[str, Any]]:
        """An item for each piece that was read, with its matches. Ends after MAX_MATCHES of them."""
        room = MAX_MATCHES
        for stream in streams:
            search = Search(text)
            async with aclosing(self.pieces(stream)) as pieces:
                async for piece in pieces:
                    found = await asyncio.to_thread(search.feed, piece, room)
                    yield _about(stream) | {"bytes": len(piece), "matches": found}
                    if not (room := room - len(found)):
                        return
            if found := search.feed(b"\n", room):
                yield _about(stream) | {"bytes": 0, "matches": found}
                room -= len(found)

    async def pieces(self, stream: LogStream, tail: int | None = None, follow: bool = False) -> AsyncGenerator[bytes]:
        """All of one container's output, or its last `tail` lines; with `follow`, also what it prints from now on."""
        archive = self._site.store.archive(self._run.id, stream)
        segments, cursor = await self._site.stored(archive.end)
        parser = self._parser(stream, cursor)

        async def so_far() -> AsyncGenerator[bytes]:
            if tail is not None:
                yield await self._site.stored(archive.tail, segments, tail)
            for number in range(1, segments + 1) if tail is None else ():
                yield (await self._site.stored(archive.segment, number))[1]
            async with aclosing(self._beyond(stream, parser)) as beyond:
                async for piece in beyond:
                    yield piece

        async with aclosing(so_far() if tail is None else _last_lines(so_far(), tail)) as pieces:
            async for piece in pieces:
                yield piece
        while follow and self._live:
            follow = await self._is_running(stream)
            with suppress(Unavailable) if follow else nullcontext():
                async for piece in self._from_cluster(stream, parser, follow=follow):
                    yield piece
            await asyncio.sleep(0.5 * follow)

    def _parser(self, stream: LogStream, cursor: Cursor) -> LogParser:
        return LogParser(cursor, self._run.id, copy_of(self._run, stream))

    async def _beyond(self, stream: LogStream, parser: LogParser) -> AsyncGenerator[bytes]:
        if stream.whole is False:
            marker = gap_line(copy_of(self._run, stream), "this output may be incomplete")
            yield b"\n" * bool(parser.cursor.column) + marker
        if self._live:
            try:
                async with aclosing(self._from_cluster(stream, parser, follow=False)) as pieces:
                    async for piece in pieces:
                        yield piece
            except TaoError as error:
                self._lose_cluster(error)

    async def _from_cluster(self, stream: LogStream, parser: LogParser, *, follow: bool) -> AsyncGenerator[bytes]:
        run, silence = self._run, _LONGEST_SILENCE if follow else None
        log = self._site.api(run.cluster).log(
            run.namespace, stream.pod, stream.container, since=parser.reconnect(), follow=follow, silence=silence
        )
        with suppress(Rejected):  # The pod is gone, and the archive has what there is.
            async with aclosing(log) as chunks:
                async for chunk in chunks:
                    yield parser.feed(chunk)
                    parser.statuses.clear()
            if not follow:
                yield parser.feed(b"", last=True)

    async def _is_running(self, stream: LogStream) -> bool:
        async with self._site.job_feed(self._run) as feed:
            pods = (await feed.look(self._run.id, str(self._run.job_uid))).pods
        states = (own_containers(pod)[stream.container] for pod in pods if pod["metadata"]["name"] == stream.pod)
        return any("running" in state for state in states)

    def _lose_cluster(self, error: TaoError) -> None:
        self._live = False
        self.warnings.append(f"Only what is archived so far could be read. {error}")


def _about(stream: LogStream) -> dict[str, Any]:
    return {"rank": stream.rank, "pod": stream.pod, "container": stream.container}


async def _last_lines(texts: AsyncIterator[bytes], count: int) -> AsyncGenerator[bytes]:
    lines: deque[bytes] = deque(maxlen=count)
    unfinished = b""
    async for text in texts:
        *whole, unfinished = (unfinished + text).split(b"\n")
        lines.extend(line + b"\n" for line in whole[-count:])
    lines.extend([unfinished] if unfinished else [])
    yield b"".join(lines)
