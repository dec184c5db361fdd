"""Ways of running coroutines that asyncio lacks."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")


def run_blocking(work: Coroutine[Any, Any, T]) -> T:
    """In a thread, since the caller's may run an event loop, as a notebook's does. Ctrl-C cancels the work."""
    loop = asyncio.new_event_loop()
    task = loop.create_task(work, context=contextvars.copy_context())

    def serve() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(asyncio.wait([task]))

    with ThreadPoolExecutor(1) as thread:
        try:
            thread.submit(serve).result()
        except BaseException:
            with suppress(RuntimeError):  # It has ended already.
                loop.call_soon_threadsafe(task.cancel)
            raise
    return task.result()


def start_in(running: set[asyncio.Task[Any]], work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """The loop keeps only a weak reference to a task, so `running` has it until it ends."""
    running.add(task := asyncio.create_task(work))
    task.add_done_callback(running.discard)
    return task


@contextmanager
def meanwhile(work: Coroutine[Any, Any, T]) -> Iterator[asyncio.Task[T]]:
    """Runs beside the block, and is cancelled at its end."""
    task = asyncio.create_task(work)
    try:
        yield task
    finally:
        task.cancel()


async def for_each(items: Iterable[T], work: Callable[[T], Awaitable[R]], at_once: int = 8) -> list[R]:
    """A few at a time. The first error ends the rest."""
    remaining, done = enumerate(items), dict[int, R]()

    async def worker() -> None:
        for number, item in remaining:
            done[number] = await work(item)

    try:
        async with asyncio.TaskGroup() as workers:
            for _ in range(at_once):
                workers.create_task(worker())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [done[number] for number in sorted(done)]
