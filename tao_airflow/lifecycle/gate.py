"""The capacity gate."""

import asyncio
import time
from contextlib import suppress

from tao_airflow.lifecycle.planning import Plan
from tao_airflow.lifecycle.site import Say, Site
from tao_airflow.model.checks import Capacity
from tao_airflow.model.errors import Refused
from tao_airflow.model.run import ClusterRef
from tao_airflow.rules.capacity import Demand, demand_of, judge

_SETTLING = 0.1


def demand(site: Site, plan: Plan) -> Demand:
    return demand_of(plan.preview(site.settings).job, plan.job.gpu_resource)


async def ask(site: Site, cluster: ClusterRef, wanted: Demand) -> Capacity:
    with site.capacity_feed(cluster) as feed:
        view = await feed.view(wanted, await feed.fixed_part(wanted))
        return judge(wanted, view, autoscaled=site.settings.autoscaled)


def refuse_never(capacity: Capacity) -> Capacity:
    if capacity.verdict == "never":
        raise Refused(f"The job can never start on this cluster. Capacity: {capacity}")
    return capacity


async def wait(site: Site, cluster: ClusterRef, wanted: Demand, say: Say, deadline: float | None = None) -> Capacity:
    """The first verdict other than `later`, or `later` at the deadline."""
    said = ""
    with site.capacity_feed(cluster) as feed:
        fixed = await feed.fixed_part(wanted)
        while True:
            view = await feed.view(wanted, fixed)
            changed, began = feed.changed, time.monotonic()
            capacity = judge(wanted, view, autoscaled=site.settings.autoscaled)
            cost = time.monotonic() - began
            if capacity.verdict != "later" or (deadline and time.time() >= deadline):
                return capacity
            if capacity.reason != said:
                said = capacity.reason
                say(f"Capacity: {capacity}")
            with suppress(TimeoutError):
                async with asyncio.timeout(deadline and deadline - time.time()):
                    await changed.wait()
                    # However busy the cluster, each gate takes at most a hundredth of the loop's time.
                    await asyncio.sleep(max(_SETTLING, 100 * cost))
