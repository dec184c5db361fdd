"""Stops a job: by request, or because a step before its start has failed."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from tao_airflow.lifecycle.observation import Observer, queue_kind, require_same_cluster
from tao_airflow.lifecycle.site import Say, Site, unsaid
from tao_airflow.lifecycle.submission import adopt
from tao_airflow.lifecycle.watcher import watch
from tao_airflow.model.errors import InvalidInput, Refused, TaoError
from tao_airflow.model.run import Outcome, Run
from tao_airflow.model.sighting import Sighting
from tao_airflow.rules.pod_facts import is_working


def canceled(reason: str, message: str) -> Outcome:
    return Outcome("CANCELED", reason, message)


async def look(site: Site, run: Run) -> tuple[Run, Sighting]:
    """Brings a run up to date with one look at the cluster."""
    run = await adopt(site, run)
    if not run.job_uid or run.sealed:
        return run, Sighting()
    observer = Observer(site, run, unsaid)
    async with site.job_feed(run) as feed:
        sighting = await feed.look(run.id, run.job_uid, why=not run.outcome, queue_kind=queue_kind(observer.job))
    observer.notice(sighting)
    await observer.judge(sighting)
    return observer.run, sighting


async def refresh(site: Site, run: Run, say: Say = unsaid) -> Run:
    """What `status` and `gc` do for a job that nobody watches. It does not wait out a grace period."""
    if run.settled:
        return run
    run, sighting = await look(site, run)
    if run.outcome and not any(map(is_working, sighting.pods)):
        return await watch(site, run.id, say, echo=False)
    if run.outcome and not run.outcome.provisional:
        with suppress(TimeoutError):
            await asyncio.wait_for(watch(site, run.id, say, echo=False), 5)
        return await site.run(run.id)
    return run


async def request_stop(site: Site, job_id: str, outcome: Outcome) -> Run:
    """Saves the decision for the job's last attempt, and rules out another. A finished job keeps its verdict."""
    run = await site.run(job_id)
    while True:
        if not run.outcome:
            await require_same_cluster(site, run)
            run, _ = await look(site, run)

        def change(run: Run) -> None:
            run.closed, run.outcome = True, run.outcome or outcome

        run = await site.update(run.id, change)
        if not run.retried_by:
            return run
        run = await site.run(run.retried_by)


async def stop(site: Site, job_id: str, outcome: Outcome, say: Say = unsaid, *, echo: bool = False) -> Run:
    """Returns once the logs are saved and the pods are gone."""
    run = await request_stop(site, job_id, outcome)
    if not run.settled:
        await asyncio.gather(*(stop(site, helper, outcome) for helper in run.helpers))
    return await watch(site, run.id, say, echo=echo)


async def discard(site: Site, helper: Run) -> None:
    """Removes a helper that no run lists, from the cluster and from the store."""
    await site.stored(site.store.forget, await stop(site, helper.id, canceled("Done", "The helper has done its work.")))


@asynccontextmanager
async def failing_cleanly(site: Site, job_id: str) -> AsyncIterator[None]:
    """A refusal between the record and the submit ends the record and leaves nothing in the cluster."""
    try:
        yield
    except (InvalidInput, Refused) as error:
        with suppress(TaoError):
            await stop(site, job_id, Outcome("ERROR", "NotSubmitted", str(error), err_class="ERR_PROGRAM"))
        raise
