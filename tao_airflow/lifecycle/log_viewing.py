"""A job's output for someone who only looks: piece by piece, at the reader's pace, and without a write to the store."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress
from typing import Any

from tao_airflow.cluster.client import Rejected
from tao_airflow.lifecycle.log_collection import streams_in
from tao_airflow.lifecycle.log_follower import copy_of
from tao_airflow.lifecycle.site import Site
from tao_airflow.model.cursor import Cursor
from tao_airflow.model.errors import InvalidInput, TaoError
from tao_airflow.model.run import MAIN_CONTAINER, LogStream, Run
from tao_airflow.rules.log_display import readable_lines
from tao_airflow.rules.log_search import Search
from tao_airflow.rules.log_stream import LogParser, gap_line
from tao_airflow.rules.pod_setup import logs_folder

_TAIL_BYTES = 2 << 20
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
        async for more in self._beyond(stream, cursor):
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
            async with aclosing(self._pieces(stream)) as pieces:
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
            async with aclosing(self._pieces(stream)) as pieces:
                async for piece in pieces:
                    found = await asyncio.to_thread(search.feed, piece, room)
                    yield _about(stream) | {"bytes": len(piece), "matches": found}
                    if not (room := room - len(found)):
                        return
            if found := search.feed(b"\n", room):
                yield _about(stream) | {"bytes": 0, "matches": found}
                room -= len(found)

    async def _pieces(self, stream: LogStream) -> AsyncGenerator[bytes]:
        archive = self._site.store.archive(self._run.id, stream)
        segments, cursor = await self._site.stored(archive.end)
        for number in range(1, segments + 1):
            yield (await self._site.stored(archive.segment, number))[1]
        async with aclosing(self._beyond(stream, cursor)) as pieces:
            async for piece in pieces:
                yield piece

    async def _beyond(self, stream: LogStream, cursor: Cursor) -> AsyncGenerator[bytes]:
        run, copy = self._run, copy_of(self._run, stream)
        if stream.whole is False:
            yield b"\n" * bool(cursor.column) + gap_line(copy, "this output may be incomplete")
        if not self._live:
            return
        parser, api = LogParser(cursor, run.id, copy), self._site.api(run.cluster)
        log = api.log(run.namespace, stream.pod, stream.container, since=parser.reconnect(), follow=False)
        try:
            with suppress(Rejected):  # The pod is gone, and the archive has what there is.
                async with aclosing(log) as chunks:
                    async for chunk in chunks:
                        yield parser.feed(chunk)
                        parser.statuses.clear()
                yield parser.feed(b"", last=True)
        except TaoError as error:
            self._lose_cluster(error)

    def _lose_cluster(self, error: TaoError) -> None:
        self._live = False
        self.warnings.append(f"Only what is archived so far could be read. {error}")


def _about(stream: LogStream) -> dict[str, Any]:
    return {"rank": stream.rank, "pod": stream.pod, "container": stream.container}
