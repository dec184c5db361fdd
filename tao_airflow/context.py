"""What every step works with: the settings, the store, the clusters and the clock. One serves one event loop."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

from tao_airflow.concurrency import start_in
from tao_airflow.configuration import read_settings
from tao_airflow.kube.api import ClusterPool
from tao_airflow.kube.client import Client
from tao_airflow.kube.job_feed import JobFeed
from tao_airflow.settings import Settings
from tao_airflow.shared_objects import SharedObjects
from tao_airflow.state import labels
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.lease import Host
from tao_airflow.state.record import Source
from tao_airflow.store.async_store import AsyncStore
from tao_airflow.store.store import Store

_ERRANDS_SECONDS = 15.0


@dataclass
class Context:
    settings: Settings
    store: AsyncStore
    clusters: ClusterPool
    now: Callable[[], float]  # Seconds since the epoch. Durations are timed by the event loop.
    outage_timeout: float
    host: Host = Host.WORKER
    shared_watches: bool = False  # One set of watches serves all the jobs of a namespace.
    source: Source = "agent"  # Who a record says made its transitions.
    shared: SharedObjects = field(default_factory=SharedObjects)
    errands: set[asyncio.Task[None]] = field(default_factory=set)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    def start_errand(self, work: Coroutine[Any, Any, None]) -> None:
        """For work that no job is to wait for. Only `close` does, for a while."""
        start_in(self.errands, work)

    async def close(self) -> None:
        try:
            if self.errands:
                await asyncio.wait(self.errands, timeout=_ERRANDS_SECONDS)
        finally:
            for task in self.errands:
                task.cancel()
            self.shared.close()
            await self.clusters.close()
            self.store.close()

    @asynccontextmanager
    async def job_feed(self, attempt: Attempt) -> AsyncIterator[JobFeed]:
        selector = f"{labels.STORE}={await self.store.identity()}"
        if not self.shared_watches:
            selector += f",{labels.JOB_ID}={attempt.id}"
        make = partial(JobFeed, self.clusters[attempt.cluster], attempt.namespace, selector)
        with self.shared.use((attempt.cluster, attempt.namespace, selector), make, JobFeed.close) as feed:
            yield feed


def open_context(
    host: Host, settings: Settings | None = None, *, outage_timeout: float = math.inf, long_lived: bool = False
) -> Context:
    """On the real store, clusters and clock."""
    settings = settings or read_settings()
    timeout = min(settings.outage_timeout, outage_timeout)
    store = AsyncStore(Store(settings.store), timeout)
    clusters = ClusterPool(lambda cluster: Client(cluster, host, timeout))
    return Context(settings, store, clusters, time.time, timeout, host, long_lived, "poller" if long_lived else "agent")
