"""Keeps this process's lease up to date while it looks after jobs."""

import asyncio
import contextvars
import uuid
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

from tao_airflow.context import Context
from tao_airflow.errors import TaoError
from tao_airflow.state.lease import LEASE_SECONDS

_IDS_WRITTEN_PER_SECOND = 500  # A triggerer whose jobs come and go must not rewrite a long list for each.
_GIVE_UP_SECONDS = 2.0


@asynccontextmanager
async def holding_lease(ctx: Context, lease_id: str) -> AsyncIterator[None]:
    """A store that fails never stops the work inside."""
    with ctx.shared.use(_LeaseKeeper, partial(_LeaseKeeper, ctx), close=lambda _: None) as keeper:
        renewing = keeper.count(lease_id, 1)
        try:
            yield
        finally:
            keeper.count(lease_id, -1)
            if not keeper.ids:
                await asyncio.wait([renewing], timeout=_GIVE_UP_SECONDS)


class _LeaseKeeper:
    def __init__(self, ctx: Context) -> None:
        self.ids: Counter[str] = Counter()
        self._ctx, self._name, self._changed = ctx, uuid.uuid4().hex, asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def count(self, lease_id: str, change: int) -> asyncio.Task[None]:
        self.ids[lease_id] += change
        if not self.ids[lease_id]:
            del self.ids[lease_id]
        self._changed.set()
        if not self._task or self._task.done():  # In a context of its own, since it outlives the trigger that began it.
            self._task = asyncio.create_task(self._renew(), context=contextvars.Context())
        return self._task

    async def _renew(self) -> None:
        ctx, store = self._ctx, self._ctx.store.within(0)
        while self.ids or self._changed.is_set():
            self._changed.clear()
            with suppress(TaoError):
                await store.call(store.blocking.leases.renew, self._name, ctx.host, sorted(self.ids), ctx.now())
            await asyncio.sleep(len(self.ids) / _IDS_WRITTEN_PER_SECOND)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), LEASE_SECONDS / 3 if self.ids else 0)
