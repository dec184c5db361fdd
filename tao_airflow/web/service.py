"""What the API server keeps between requests."""

import asyncio
import logging
from collections.abc import Coroutine
from functools import cached_property
from typing import Annotated, Any

from fastapi import Depends, Request

from tao_airflow.concurrency import start_in
from tao_airflow.context import Context, open_context
from tao_airflow.engine.contact import Contact, is_silence
from tao_airflow.errors import TaoError
from tao_airflow.kube.client import CredentialsFailed
from tao_airflow.reporting.index import JobIndex
from tao_airflow.state.lease import Holders, Host
from tao_airflow.state.line import Waiting, waiting_jobs
from tao_airflow.state.sites import ClusterRef

log = logging.getLogger(__name__)
_WARM_UP_SECONDS = 10.0
_CONTACT_SECONDS = 15.0
_OUTAGE_SECONDS = 5.0  # Somebody is waiting, and the page asks again by itself.


class Service:
    """Its parts are made on first use, so that a wrong `[tao]` setting fails the page and not Airflow."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()
        self.ended_sweeps: dict[str, dict[str, Any]] = {}  # Their lines in the list, which never change.

    @cached_property
    def ctx(self) -> Context:
        return open_context(Host.API_SERVER, outage_timeout=_OUTAGE_SECONDS, long_lived=True)

    @cached_property
    def index(self) -> JobIndex:
        return JobIndex(self.ctx)

    @cached_property
    def contact(self) -> Contact:
        return Contact(self.ctx, _CONTACT_SECONDS)

    async def lost_contact(self, cluster: ClusterRef, within: float) -> TaoError | None:
        """So that a job on a dead cluster does not read as running. Looking saves nothing."""
        error = await self.contact.error(cluster, within)
        return error if is_silence(error) and not isinstance(error, CredentialsFailed) else None

    async def waiting(self) -> Waiting:
        return waiting_jobs(await self.ctx.store.queue(self.ctx.now()), self.ctx.now())

    async def lease_holders(self) -> Holders:
        return await self.ctx.store.lease_holders(self.ctx.now())

    async def warm_up(self) -> None:
        """Makes the first list as quick as the rest, but holds up the server's start only briefly."""

        async def read() -> None:
            await self.index.warm_up()

        await asyncio.wait([self.run_in_background(read(), "read the list of TAO jobs")], timeout=_WARM_UP_SECONDS)

    def run_in_background(self, work: Coroutine[Any, Any, object], what: str) -> asyncio.Task[None]:
        """For work that outlasts its request."""

        async def logged() -> None:
            try:
                await work
            except Exception as error:
                log.warning("Could not %s: %s", what, error)

        return start_in(self._tasks, logged())

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        if "ctx" in vars(self):
            self.index.close()
            self.contact.close()
            await self.ctx.close()


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


ServiceDep = Annotated[Service, Depends(_service)]
