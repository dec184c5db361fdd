"""The file of the gate's queue."""

import asyncio
from collections.abc import Awaitable, Callable

from tao_airflow.retrying import monotonic
from tao_airflow.state.queue import GateQueue
from tao_airflow.store.decoding import compact_encoder, decode_or_empty
from tao_airflow.store.store import QUEUE_KEY, Store

Change = Callable[[GateQueue, float], object]
# A growing queue is written the more rarely the longer it is, so a stream of arrivals costs the same at any length.
_ENTRIES_WRITTEN_PER_SECOND = 2000


def read_queue(store: Store, now: float) -> GateQueue:
    """A damaged one reads as empty, and its jobs join again."""
    queue = decode_or_empty(store.path_of(QUEUE_KEY), store.backend.read(QUEUE_KEY), GateQueue)
    if queue.entries or queue.accounts:
        queue.drop_expired(store.backend.shared_time(now))
    return queue


def update_queue(store: Store, change: Change, clock: Callable[[], float]) -> GateQueue:
    """`change` gets the store's time at each try, since a write may lose many races."""
    path = store.path_of(QUEUE_KEY)

    def rewrite(data: bytes | None) -> bytes:
        queue, now = decode_or_empty(path, data, GateQueue), store.backend.shared_time(clock())
        encode = compact_encoder(data if queue.entries else None, queue)
        queue.drop_expired(now)
        change(queue, now)
        queue.drop_expired(now)
        return encode()

    return decode_or_empty(path, store.backend.update(QUEUE_KEY, rewrite), GateQueue)


class QueueWriter:
    """Makes one write of all the changes that are due in this process, since each write is of the whole queue."""

    def __init__(self) -> None:
        self._due: dict[asyncio.Future[GateQueue | Exception], Change] = {}
        self._written: asyncio.Event | None = None  # Of the write that is under way. It wakes all callers at once.
        self._length, self._rests_until = 0, 0.0

    async def apply(self, change: Change, write: Callable[[Change], Awaitable[GateQueue]]) -> GateQueue:
        """The queue afterwards, which other callers get too. Whoever is first writes for all."""
        done: asyncio.Future[GateQueue | Exception] = asyncio.get_running_loop().create_future()
        self._due[done] = change
        try:
            while self._written and not done.done():
                await self._written.wait()
            if not done.done():
                self._written = written = asyncio.Event()
                try:
                    await self._write_all(write)
                finally:
                    self._written = None
                    written.set()
        finally:
            self._due.pop(done, None)
        if isinstance(result := done.result(), Exception):
            raise result
        return result

    async def _write_all(self, write: Callable[[Change], Awaitable[GateQueue]]) -> None:
        await asyncio.sleep(max(self._rests_until - monotonic(), 0))
        batch = dict(self._due)
        result: GateQueue | Exception
        try:
            result = await write(lambda queue, now: [change(queue, now) for change in batch.values()])
        except Exception as error:
            result = error
        else:
            if len(result.entries) > self._length:
                self._rests_until = monotonic() + len(result.entries) / _ENTRIES_WRITTEN_PER_SECOND
            self._length = len(result.entries)
        for done in batch:
            self._due.pop(done, None)
            done.set_result(result)
