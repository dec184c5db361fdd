"""Asks once whether a cluster answers, so that a dead one costs its jobs no more than that."""

import asyncio
from contextlib import suppress

from tao_airflow.context import Context
from tao_airflow.engine.opening import force_hint, require_same_cluster
from tao_airflow.errors import RetryableError, TaoError, Unavailable, WrongCluster
from tao_airflow.kube.client import ApiError, TransientApiError
from tao_airflow.retrying import monotonic
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.sites import ClusterRef


class Contact:
    """An answer stands for `seconds`."""

    def __init__(self, ctx: Context, seconds: float) -> None:
        self._ctx, self._seconds = ctx, seconds
        self._pings: dict[ClusterRef, tuple[float, asyncio.Task[None]]] = {}
        self._answers: dict[ClusterRef, TaoError | None] = {}

    async def error(self, cluster: ClusterRef, within: float | None = None) -> TaoError | None:
        """Why it does not answer. After `within` seconds, what was known before."""
        asked_at, ping = self._pings.get(cluster, (0.0, None))
        if ping is None or (ping.done() and monotonic() - asked_at > self._seconds):
            ping = asyncio.create_task(self._ping(cluster))
            self._pings[cluster] = monotonic(), ping
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.shield(ping), within)
        return self._answers.get(cluster)

    def close(self) -> None:
        for _, ping in self._pings.values():
            ping.cancel()

    async def _ping(self, cluster: ClusterRef) -> None:
        try:
            await self._ctx.clusters[cluster].ping()
        except TaoError as error:
            self._answers[cluster] = error
        else:
            self._answers[cluster] = None


async def is_cluster_gone(ctx: Context, attempt: Attempt, *, force: bool) -> bool:
    """For a stop. Only with `force` may the job's cluster be missing; without it that is an error."""
    if attempt.is_unplaced:
        return False
    try:
        await ctx.clusters[attempt.cluster].ping()
        await require_same_cluster(ctx, attempt)
    except (RetryableError, ApiError) as error:
        if force:
            return True
        raise error if isinstance(error, WrongCluster) else Unavailable(f"{error} {force_hint(attempt)}") from None
    return False


def is_silence(error: TaoError | None) -> bool:
    """The cluster was asked and failed. A process that lacks credentials knows nothing of the job."""
    return isinstance(error, TransientApiError)
