"""The things that a task can wait for. The triggerer and a blocking worker run the same code."""

import asyncio
import time

from tao_airflow.lifecycle import gate, launching
from tao_airflow.lifecycle.site import Say, Site
from tao_airflow.lifecycle.stopping import canceled, stop
from tao_airflow.lifecycle.watcher import watch
from tao_airflow.model.run import ClusterRef
from tao_airflow.rules.capacity import Demand
from tao_airflow.triggers.wait_for import WaitFor

TIMED_OUT = canceled("ExecutionTimeout", "Its task ran for longer than its timeout.")


async def wait(site: Site, wait_for: WaitFor, say: Say) -> None:
    """Returns when it has happened or the deadline has passed. The store, or the gate, then tells which."""
    if wait_for.what == "capacity":
        cluster, demand = ClusterRef(*wait_for.cluster or ()), Demand(**wait_for.demand or {})
        await gate.wait(site, cluster, demand, say, wait_for.deadline)
        return
    limit = asyncio.timeout(wait_for.deadline and wait_for.deadline - time.time())
    try:
        async with limit:
            await (watch if wait_for.what == "end" else launching.prepare)(site, wait_for.job_id, say)
    except TimeoutError:
        if not limit.expired():
            raise
        if wait_for.owns_job:
            await stop(site, wait_for.job_id, TIMED_OUT, say, echo=True)
