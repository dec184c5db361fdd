"""A job's output for someone who only looks: piece by piece, at the reader's pace, and without a write to the store."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, nullcontext, suppress
from io import BytesIO
from typing import Any

from tao_airflow.context import Context
from tao_airflow.engine.logs.collector import streams_in
from tao_airflow.engine.logs.display import readable_lines
from tao_airflow.engine.logs.follower import pod_copy_path
from tao_airflow.engine.logs.parser import LogParser, gap_line
from tao_airflow.engine.logs.search import TextSearch
from tao_airflow.errors import InvalidInput, TaoError, Unavailable
from tao_airflow.job.containers import MAIN_CONTAINER
from tao_airflow.kube.client import ApiError
from tao_airflow.pod.facts import own_containers
from tao_airflow.pod.setup import logs_folder
from tao_airflow.state.attempt import Attempt, Phase
from tao_airflow.state.attempt_parts import LogStream
from tao_airflow.state.log_cursor import Cursor

_TAIL_BYTES = 2 << 20
_MAX_IDLE_SECONDS = 300.0
MAX_MATCHES = 1000


def check_rank(attempt: Attempt, rank: int | None) -> None:
    ranks = attempt.job_field("num_nodes")
    if rank is not None and not 0 <= rank < ranks:
        raise InvalidInput(f"Job {attempt.id} has no rank {rank}. Its ranks are 0 to {ranks - 1}.")


class LogView:
    """The archive, then whatever the cluster has beyond it. Without the cluster, `warnings` says what is missing."""

    def __init__(self, ctx: Context, attempt: Attempt, rank: int | None) -> None:
        check_rank(attempt, rank)
        self._ctx, self._attempt, self._rank = ctx, attempt, rank
        self._live = bool(attempt.job_uid) and attempt.phase < Phase.FINALIZED
        self.warnings: list[str] = []
        if attempt.archive.unseen_pods:
            self.warnings.append(f"Some pods ended before their output was read. Look in {logs_folder(attempt)}.")

    def of(self, attempt: Attempt) -> "LogView":
        """The same ranks of another attempt."""
        return LogView(self._ctx, attempt, self._rank)

    async def streams(self) -> list[LogStream]:
        attempt, streams = self._attempt, dict(self._attempt.archive.streams)
        if self._live:
            try:
                async with self._ctx.job_feed(attempt) as feed:
                    streams = streams_in(await feed.fetch_snapshot(attempt.id, str(attempt.job_uid))) | streams
            except TaoError as error:
                self._lose_cluster(error)

        def place(stream: LogStream) -> tuple[int, float, bool]:
            pod = attempt.pods.get(stream.pod)
            return stream.rank, pod.created_at if pod else float("inf"), stream.container == MAIN_CONTAINER

        return sorted((each for each in streams.values() if self._rank in (None, each.rank)), key=place)

    async def tail(self, stream: LogStream, lines: int) -> dict[str, Any]:
        archive = self._ctx.store.blocking.archive(self._attempt.id, stream)
        segments, cursor = await self._ctx.store.call(archive.end)
        text = await self._ctx.store.call(archive.tail, segments, lines, _TAIL_BYTES)
        size = cursor.offset
        async for more in self._beyond(stream, self._parser(stream, cursor)):
            text, size = (text + more)[-_TAIL_BYTES:], size + len(more)
        last = _last_lines(text, lines)
        shown = await asyncio.to_thread(readable_lines, last)
        return _about(stream) | {"lines": shown, "truncated": size > len(last), "bytes": size}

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

    async def search(
        self, streams: list[LogStream], text: str, room: int = MAX_MATCHES
    ) -> AsyncIterator[dict[str, Any]]:
        """An item for each piece that was read, with its matches. Ends after `room` of them."""
        for stream in streams:
            search = TextSearch(text)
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
        archive = self._ctx.store.blocking.archive(self._attempt.id, stream)
        segments, cursor = await self._ctx.store.call(archive.end)
        parser = self._parser(stream, cursor)
        if tail is None:
            for number in range(1, segments + 1):
                yield (await self._ctx.store.call(archive.segment, number))[1]
            async with aclosing(self._beyond(stream, parser)) as beyond:
                async for piece in beyond:
                    yield piece
        else:
            text = await self._ctx.store.call(archive.tail, segments, tail)
            async for piece in self._beyond(stream, parser):
                text = _last_lines(text + piece, tail)
            yield _last_lines(text, tail)
        while follow and self._live:
            follow = await self._is_running(stream)
            with suppress(Unavailable) if follow else nullcontext():
                async for piece in self._from_cluster(stream, parser, follow=follow):
                    yield piece
            await asyncio.sleep(0.5 * follow)

    def _parser(self, stream: LogStream, cursor: Cursor) -> LogParser:
        return LogParser(cursor, self._attempt.id, pod_copy_path(self._attempt, stream))

    async def _beyond(self, stream: LogStream, parser: LogParser) -> AsyncGenerator[bytes]:
        if stream.whole is False:
            marker = gap_line(pod_copy_path(self._attempt, stream), "this output may be incomplete")
            yield b"\n" * bool(parser.cursor.column) + marker
        if self._live:
            try:
                async with aclosing(self._from_cluster(stream, parser, follow=False)) as pieces:
                    async for piece in pieces:
                        yield piece
            except TaoError as error:
                self._lose_cluster(error)

    async def _from_cluster(self, stream: LogStream, parser: LogParser, *, follow: bool) -> AsyncGenerator[bytes]:
        attempt, idle_timeout = self._attempt, _MAX_IDLE_SECONDS if follow else None
        log = self._ctx.clusters[attempt.cluster].log(
            attempt.namespace,
            stream.pod,
            stream.container,
            since=parser.reconnect(),
            follow=follow,
            idle_timeout=idle_timeout,
        )
        with suppress(ApiError):  # The pod is gone, and the archive has what there is.
            async with aclosing(log) as chunks:
                async for chunk in chunks:
                    yield parser.feed(chunk)
                    parser.statuses.clear()
            if not follow:
                yield parser.feed(b"", last=True)

    async def _is_running(self, stream: LogStream) -> bool:
        async with self._ctx.job_feed(self._attempt) as feed:
            pods = (await feed.fetch_snapshot(self._attempt.id, str(self._attempt.job_uid))).pods
        states = (own_containers(pod)[stream.container] for pod in pods if pod["metadata"]["name"] == stream.pod)
        return any("running" in state for state in states)

    def _lose_cluster(self, error: TaoError) -> None:
        self._live = False
        self.warnings.append(f"Only what is archived so far could be read. {error}")


def _about(stream: LogStream) -> dict[str, Any]:
    return {"rank": stream.rank, "pod": stream.pod, "container": stream.container}


def _last_lines(text: bytes, count: int) -> bytes:
    return b"".join(deque(BytesIO(text), maxlen=count))
