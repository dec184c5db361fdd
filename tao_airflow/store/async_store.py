"""The store for code on an event loop. Calls run in threads, and are repeated through an outage."""

import asyncio
import contextvars
import copy
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from typing import Any, Concatenate, ParamSpec, TypeVar

from tao_airflow.retrying import monotonic, retry_for
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.lease import Holders
from tao_airflow.state.queue import GateQueue
from tao_airflow.state.sweep import Sweep
from tao_airflow.state.usage import TeamHours, Use
from tao_airflow.store.batching import BatchWriter
from tao_airflow.store.blames import read_blames, update_blames
from tao_airflow.store.progress import read_progress, update_progress
from tao_airflow.store.queue import Change, queue_writer, read_queue, update_queue
from tao_airflow.store.store import Store, is_outage

T = TypeVar("T")
P = ParamSpec("P")
_BRIEF_OUTAGE_SECONDS, _REMINDER_SECONDS = 3.0, 600.0


def _in_thread(
    method: Callable[Concatenate[Store, P], T],
) -> "Callable[Concatenate[AsyncStore, P], Coroutine[Any, Any, T]]":
    return lambda self, /, *args, **kwargs: self.query(method, *args, **kwargs)


class AsyncStore:
    def __init__(self, store: Store, outage_timeout: float) -> None:
        self.blocking = store
        self._outage_timeout = outage_timeout
        self._identity, self._queue_writer = "", queue_writer()
        self._ledger_writer = BatchWriter[list[Use], None]()
        self._on_outage: Callable[[Exception], None] = lambda _: None
        # Threads of its own, so that a hung store cannot starve the rest of a triggerer.
        self._threads = ThreadPoolExecutor(8, thread_name_prefix="tao-store")

    def within(self, outage_timeout: float) -> "AsyncStore":
        """The same store, for a caller that has something better to do than to wait."""
        other = copy.copy(self)
        other._outage_timeout = min(outage_timeout, self._outage_timeout)
        return other

    def telling(self, warn: Callable[[Exception], object]) -> "AsyncStore":
        """The same store, which says now and then why it keeps its callers waiting."""
        other, silent_until = copy.copy(self), 0.0

        def on_outage(error: Exception) -> None:
            nonlocal silent_until
            if monotonic() >= silent_until:
                silent_until = monotonic() + _REMINDER_SECONDS
                warn(error)

        other._on_outage = on_outage
        return other

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def call(self, blocking: Callable[..., T], *args: Any) -> T:
        """For any function that blocks on the store."""
        return await self._through_outage(partial(self._once, blocking, *args))

    async def _once(self, blocking: Callable[..., T], *args: Any) -> T:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._threads, contextvars.copy_context().run, blocking, *args)

    async def _through_outage(self, call: Callable[[], Awaitable[T]]) -> T:
        began = monotonic()

        def goes_on(error: Exception) -> bool:
            if is_outage(error) and monotonic() >= began + _BRIEF_OUTAGE_SECONDS:
                self._on_outage(error)
            return is_outage(error)

        return await retry_for(self._outage_timeout, call, goes_on, "A call to the store")

    async def update_queue(self, change: Change, clock: Callable[[], float]) -> GateQueue:
        """The queue that it returns is shared, and only to be read."""
        write = partial(self._once, partial(update_queue, self.blocking, clock=clock))
        return await self._through_outage(partial(self._queue_writer.add, change, write))

    async def add_uses(self, uses: list[Use], now: float) -> None:
        write = partial(self._once, lambda batch: self.blocking.ledger.add(chain.from_iterable(batch), now))
        await self._through_outage(partial(self._ledger_writer.add, uses, write))

    async def query(self, function: Callable[Concatenate[Store, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """For one that takes the blocking store first."""
        return await self.call(partial(function, self.blocking, *args, **kwargs))

    async def identity(self) -> str:
        self._identity = self._identity or await self.call(lambda: self.blocking.identity)
        return self._identity

    async def update_attempt(
        self, job_id: str, change: Callable[Concatenate[Attempt, P], object], *args: P.args, **kwargs: P.kwargs
    ) -> Attempt:
        """As in `update_attempt(job_id, Attempt.end, outcome)`."""
        return await self.call(self.blocking.update_attempt, job_id, lambda attempt: change(attempt, *args, **kwargs))

    async def update_sweep(
        self, sweep_id: str, change: Callable[Concatenate[Sweep, P], object], *args: P.args, **kwargs: P.kwargs
    ) -> Sweep:
        return await self.call(self.blocking.update_sweep, sweep_id, lambda sweep: change(sweep, *args, **kwargs))

    async def lease_holders(self, now: float) -> Holders:
        return await self.call(self.blocking.leases.holders, now)

    async def team_hours(self) -> TeamHours:
        """The GPU-hours of ended attempts on each of the last 62 days at least. A damaged file reads as empty."""
        return await self.call(self.blocking.ledger.team_hours)

    open_sweep = _in_thread(Store.open_sweep)
    sweep = _in_thread(Store.sweep)
    open = _in_thread(Store.open)
    record = _in_thread(Store.record)
    repair_record = _in_thread(Store.repair_record)
    update_record = _in_thread(Store.update_record)
    attempt = _in_thread(Store.attempt)
    find_attempt = _in_thread(Store.find_attempt)
    latest_attempt = _in_thread(Store.latest_attempt)
    delete_helper = _in_thread(Store.delete_helper)
    ids = _in_thread(Store.ids)
    active_ids = _in_thread(Store.active_ids)
    progress = _in_thread(read_progress)
    update_progress = _in_thread(update_progress)
    queue = _in_thread(read_queue)
    blames = _in_thread(read_blames)
    update_blames = _in_thread(update_blames)
    known_namespaces = _in_thread(Store.known_namespaces)
    add_known_namespace = _in_thread(Store.add_known_namespace)
    read_json = _in_thread(Store.read_json)
    update_json = _in_thread(Store.update_json)
    replace_json = _in_thread(Store.replace_json)
