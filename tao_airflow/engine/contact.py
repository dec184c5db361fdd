"""Whether a cluster answers, and whether it is the one that a job was submitted to."""

import asyncio
from contextlib import suppress

from tao_airflow.context import Context
from tao_airflow.errors import RetryableError, TaoError, Unavailable, WrongCluster
from tao_airflow.kube.client import ApiError, TransientApiError
from tao_airflow.retrying import monotonic
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.fingerprints import fingerprint_of, marks_of
from tao_airflow.state.sites import ClusterRef
from tao_airflow.state.sweep import Sweep


class Contact:
    """Asks once, so that a dead cluster costs its jobs no more than that. An answer stands for `seconds`."""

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


async def cluster_fingerprint(ctx: Context, cluster: ClusterRef, namespace: str) -> list[str]:
    return (await _identify(ctx, cluster, namespace))[0]


async def _identify(ctx: Context, cluster: ClusterRef, namespace: str) -> tuple[list[str], bool]:
    """Its fingerprint, and whether the namespace may be read."""
    api, found, is_readable = ctx.clusters[cluster], None, False
    credentials = await api.client.credentials()
    with suppress(ApiError):
        found, is_readable = await api.get("Namespace", None, namespace), True
    uid = found["metadata"]["uid"] if found else ""
    return fingerprint_of(credentials.server, credentials.authority, namespace, uid), is_readable


async def require_same_cluster(ctx: Context, attempt: Attempt | Sweep) -> None:
    """A Job is absent from every other cluster, which must not be taken for its end. Many clusters share an address."""
    if attempt.is_unplaced:
        return
    (here, is_readable), there = await _identify(ctx, attempt.cluster, attempt.namespace), attempt.cluster_fingerprint
    by_uid = is_readable and bool(marks_of(there).uid)
    if not there or here[by_uid] == there[by_uid]:
        return
    where = here[0] if here[0] != there[0] else f"a cluster at that address without its namespace {attempt.namespace}"
    raise WrongCluster(
        f"Job {attempt.id} was submitted to {there[0]}, but the credentials here lead to {where}. Nothing was changed. "
        f"Point KUBECONFIG, or Connection {attempt.cluster.conn_id!r}, at the job's cluster. {force_hint(attempt)}"
    )


def force_hint(attempt: Attempt | Sweep) -> str:
    return f"If its cluster or namespace is gone for good, run `tao-airflow cancel {attempt.id} --force`."
