"""Whether a cluster answers, for the jobs that have another to turn to. Those of a process share one question."""

import asyncio
import contextvars
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from tao_airflow.context import Context
from tao_airflow.errors import TaoError
from tao_airflow.kube.api import Api
from tao_airflow.kube.client import CredentialsFailed, TransientApiError
from tao_airflow.retrying import monotonic
from tao_airflow.state.sites import ClusterRef

_PATIENCE_SECONDS, _BEAT_SECONDS = 3.0, 3.0
_LINGER_SECONDS = 60.0  # A watcher that starts again after an outage must not count the silence anew.


async def why_down(ctx: Context, cluster: ClusterRef) -> str:
    """From one brief try. Empty if it answers."""
    try:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            await ctx.clusters[cluster].version(outage_timeout=0)
    except TimeoutError:
        return f"It did not answer in {_PATIENCE_SECONDS:g} s."
    except TaoError as error:
        return str(error)
    return ""


@contextmanager
def pulse_of(ctx: Context, cluster: ClusterRef) -> Iterator["Pulse"]:
    stack = ExitStack()  # It is closed without the block's error, which would end the lingering.
    try:
        make = partial(Pulse, ctx.clusters[cluster])
        yield stack.enter_context(ctx.shared.use((Pulse, cluster), make, Pulse.close, _LINGER_SECONDS))
    finally:
        stack.close()


class Pulse:
    def __init__(self, api: Api) -> None:
        self.error: TaoError | None = None
        self._api, self._beat = api, asyncio.Event()
        self._silent_since: float | None = None
        self._has_asked = False
        self._task = asyncio.create_task(self._run(), context=contextvars.Context())

    def close(self) -> None:
        self._task.cancel()

    async def why_down(self) -> str:
        if not self._has_asked:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._beat.wait(), _PATIENCE_SECONDS)
        return str(self.error or "") if self._has_asked else f"It did not answer in {_PATIENCE_SECONDS:g} s."

    async def until_up(self) -> None:
        while self.error or not self._has_asked:
            await self._beat.wait()

    async def until_down(self) -> str:
        while not self.error:
            await self._beat.wait()
        return str(self.error)

    async def until_silent_for(self, seconds: float) -> str:
        """Returns after a question that has just failed. Trouble with the credentials is no silence."""
        await self._beat.wait()
        while self._silent_since is None or monotonic() < self._silent_since + seconds:
            await self._beat.wait()
        return str(self.error)

    async def _run(self) -> None:
        while True:
            began = monotonic()
            try:
                await self._api.version(outage_timeout=0)
            except TaoError as error:
                is_silence = isinstance(error, TransientApiError) and not isinstance(error, CredentialsFailed)
                self.error, self._silent_since = error, (self._silent_since or began) if is_silence else None
            else:
                self.error = self._silent_since = None
            self._beat.set()
            self._beat, self._has_asked = asyncio.Event(), True
            await asyncio.sleep(_BEAT_SECONDS)
