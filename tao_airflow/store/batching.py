"""Makes one write of all that is due for a file in this process, since each write is of the whole file."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from tao_airflow.retrying import monotonic

Item = TypeVar("Item")
Result = TypeVar("Result")


class BatchWriter(Generic[Item, Result]):
    def __init__(self, rest_after: Callable[[Result], float] = lambda _: 0) -> None:
        """`rest_after` gives the seconds that must pass between that write and the next."""
        self._due: dict[asyncio.Future[Result | Exception], Item] = {}
        self._written: asyncio.Event | None = None  # Of the write that is under way. It wakes all callers at once.
        self._rest_after, self._rests_until = rest_after, 0.0

    async def add(self, item: Item, write: Callable[[list[Item]], Awaitable[Result]]) -> Result:
        """Whoever is first writes for all, and all get that write's result or error."""
        done: asyncio.Future[Result | Exception] = asyncio.get_running_loop().create_future()
        self._due[done] = item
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

    async def _write_all(self, write: Callable[[list[Item]], Awaitable[Result]]) -> None:
        await asyncio.sleep(max(self._rests_until - monotonic(), 0))
        batch = dict(self._due)
        result: Result | Exception
        try:
            result = await write(list(batch.values()))
        except Exception as error:
            result = error
        else:
            self._rests_until = monotonic() + self._rest_after(result)
        for done in batch:
            self._due.pop(done, None)
            done.set_result(result)
