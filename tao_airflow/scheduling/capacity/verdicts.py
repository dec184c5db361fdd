"""Verdicts on one demand, and a wait for room that takes no place in the queue."""

import asyncio

from tao_airflow.context import Context
from tao_airflow.errors import Refused
from tao_airflow.retrying import monotonic
from tao_airflow.scheduling.capacity.demand import Demand
from tao_airflow.scheduling.capacity.feed import capacity_feed
from tao_airflow.scheduling.capacity.fit import CapacityVerdict, check_fit
from tao_airflow.state.sites import ClusterRef
from tao_airflow.state.updates import LogFn, StatusUpdate

_POLL_SECONDS = 2.0
_REST_FACTOR = 10  # However large the cluster and however many wait, looking takes a tenth of the time at most.


async def current_verdict(
    ctx: Context, cluster: ClusterRef, demand: Demand, *, with_pods: bool = True
) -> CapacityVerdict:
    with capacity_feed(ctx, cluster) as feed:
        # Where nodes are added on demand, other pods cannot hold a job back.
        view = await feed.view(demand, with_pods=with_pods and not ctx.settings.autoscaled)
        async with feed.fit_lock:
            return await asyncio.to_thread(check_fit, demand, view, autoscaled=ctx.settings.autoscaled)


def refuse_never(capacity: CapacityVerdict) -> CapacityVerdict:
    if capacity.verdict == "never":
        raise Refused(f"The job can never start on this cluster. Capacity: {capacity}")
    return capacity


async def wait_for_room(ctx: Context, cluster: ClusterRef, demand: Demand, log: LogFn) -> CapacityVerdict:
    """The first verdict other than `later`."""
    with capacity_feed(ctx, cluster):
        capacity, logged_reason, seconds = await current_verdict(ctx, cluster, demand), "", 0.0
        while capacity.verdict == "later":
            if capacity.reason != logged_reason:
                logged_reason = capacity.reason
                log(StatusUpdate("capacity", f"Capacity: {capacity}"))
            await asyncio.sleep(max(_POLL_SECONDS, _REST_FACTOR * seconds))
            began = monotonic()
            capacity, seconds = await current_verdict(ctx, cluster, demand), monotonic() - began
        return capacity
