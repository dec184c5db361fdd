"""What the API server keeps between requests."""

import asyncio
import logging
from collections.abc import Coroutine
from functools import cached_property
from typing import Annotated, Any

from fastapi import Depends, Request

from tao_airflow.lifecycle.cluster_usage import Clusters
from tao_airflow.lifecycle.job_index import JobIndex
from tao_airflow.lifecycle.site import Site

log = logging.getLogger(__name__)
_WARM_UP = 10.0
_PATIENCE = 5.0  # Somebody is waiting, and the page asks again by itself.


class Service:
    """Its parts are made on first use, so that a wrong `[tao]` setting fails the page and not Airflow."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    @cached_property
    def site(self) -> Site:
        return Site("API server", patience=_PATIENCE, many_jobs=True)

    @cached_property
    def index(self) -> JobIndex:
        return JobIndex(self.site)

    @cached_property
    def clusters(self) -> Clusters:
        return Clusters(self.site)

    async def warm_up(self) -> None:
        """Makes the first list as quick as the rest, but holds up the server's start only briefly."""

        async def read() -> None:
            await self.index.warm_up()

        await asyncio.wait([self.carry_on(read(), "read the list of TAO jobs")], timeout=_WARM_UP)

    def carry_on(self, work: Coroutine[Any, Any, object], what: str) -> asyncio.Task[None]:
        """For work that outlasts its request."""

        async def logged() -> None:
            try:
                await work
            except Exception as error:
                log.warning("Could not %s: %s", what, error)

        task = asyncio.create_task(logged())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        if "site" in vars(self):
            self.index.close()
            self.clusters.close()
            await self.site.close()


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


ServiceDep = Annotated[Service, Depends(_service)]
