"""Deletes a finished job's results, and nothing that is or may be another job's."""

import asyncio
import uuid
from contextlib import suppress

from tao_airflow.lifecycle.helpers import open_helper
from tao_airflow.lifecycle.observation import require_same_cluster
from tao_airflow.lifecycle.site import Say, Site
from tao_airflow.lifecycle.stopping import discard
from tao_airflow.lifecycle.submission import create_secret, submit
from tao_airflow.lifecycle.watcher import watch
from tao_airflow.model.errors import Refused, TaoError
from tao_airflow.model.job import parse_job
from tao_airflow.model.job_values import overlap
from tao_airflow.model.run import Run
from tao_airflow.rules.helper_jobs import for_transfers, without_gpus
from tao_airflow.rules.result_owners import is_finished, is_root, objection
from tao_airflow.rules.transfers import CONFIG


async def check_deletable(site: Site, job_id: str) -> list[Run]:
    """The job's attempts, first to last. Raises Refused unless their results are theirs alone, and out of use."""
    attempts = [await site.latest(job_id)]
    while earlier := attempts[0].retry_of:
        attempts.insert(0, await site.run(earlier))
    run = attempts[-1]
    if not is_finished(run):
        raise Refused(
            f"Job {run.id} has not finished, or is due for another attempt, so its results were left alone. "
            f"Wait for it with `tao-airflow status {run.id} --wait`, or stop it with `tao-airflow cancel {run.id}`."
        )

    async def ask(other_id: str) -> str:
        record, other = await site.stored(site.store.record, other_id), await site.stored(site.store.find_run, other_id)
        return objection(run, record, other)

    own = {attempt.id for attempt in attempts}
    reasons = await asyncio.gather(*(ask(other) for other in await site.stored(site.store.ids) if other not in own))
    if is_root(run):
        reasons.insert(0, "it is the root of a bucket or volume, or holds a mount")
    if overlap(run.results_dir, site.store.location):
        reasons.insert(0, "it overlaps the store")
    if found := [reason for reason in reasons if reason]:
        raise Refused(
            f"{run.results_dir} was left alone, since {'; '.join(found[:5])}. "
            "Wait for the jobs that use it to end, or delete the files that you mean by hand."
        )
    return attempts


async def delete(site: Site, job_id: str, say: Say) -> None:
    """A pod does it: only pods reach the volume, and the bucket's endpoint is the one that pods use."""
    attempts = await check_deletable(site, job_id)
    run, job = attempts[-1], parse_job(attempts[-1].job)
    await require_same_cluster(site, run)
    command = ["sh", f"{CONFIG}/remove.sh", run.results_dir]
    on_s3 = run.results_dir.startswith("s3://")
    # On a volume, the job's own image has the user who owns the files.
    remover = for_transfers(job, site.settings.transfer_image, command) if on_s3 else without_gpus(job, command)
    helper = await open_helper(site, run, "results-remover", uuid.uuid4().hex, lambda _: remover)
    try:
        await submit(site, await create_secret(site, helper))
        outcome = (await watch(site, helper.id, say)).outcome
    finally:
        with suppress(TaoError):
            await discard(site, helper)
    assert outcome
    if outcome.state != "COMPLETE":
        evidence = "".join(f"\n  | {line}" for line in outcome.log_lines)
        raise Refused(f"Not all of {run.results_dir} could be deleted. {outcome.headline}{evidence}")
    for attempt in attempts:
        await site.assign(attempt.id, results_deleted=True)
