"""From ids or tags to the jobs and sweeps that a command acts on."""

import asyncio
from collections.abc import Sequence
from typing import Any

from tao_airflow.context import Context
from tao_airflow.errors import InvalidInput, StopNotRecorded, TaoError
from tao_airflow.reporting.listing import has_tag
from tao_airflow.reporting.status import job_status
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.ids import check_id, is_sweep_id
from tao_airflow.state.retry import needs_no_more_care
from tao_airflow.state.sweep import Sweep
from tao_airflow.state.updates import LogFn
from tao_airflow.supervisor import submitting
from tao_airflow.supervisor.housekeeping.inventory import take_inventory
from tao_airflow.sweeps.status import sweep_status


async def select(ctx: Context, ids: Sequence[str], tags: Sequence[str], *, live: bool) -> list[str]:
    """The ids as they are, or else those with all the tags: the unfinished if `live`, or else those with results."""
    if bool(ids) == bool(tags):
        raise InvalidInput("Name the jobs either by their ids or by tags. `tao-airflow list` shows both.")
    if ids:
        return list(dict.fromkeys(map(check_id, ids)))
    inventory = await take_inventory(ctx)

    def matches(each: Attempt | Sweep) -> bool:
        return all(has_tag(each.job.get("tags", {}), tag) for tag in tags)

    latest = [each for each in inventory.attempts if not each.retried_by and matches(each)]
    if not live:
        return [each.id for each in latest if not each.results_deleted]
    # A sweep would start other trials in the place of cancelled ones.
    sweeps = {each.id: each for each in inventory.sweeps.values() if not each.outcome and matches(each)}
    trials = {trial.job_id for sweep in sweeps.values() for trial in sweep.trials}
    return [*sweeps, *(each.id for each in latest if not needs_no_more_care(each) and each.first_id not in trials)]


async def cancel_each(
    ctx: Context, ids: Sequence[str], who: str, log: LogFn, *, force: bool, **place: Any
) -> dict[str, dict[str, Any] | TaoError]:
    """All at once, so that no waiting job takes another's GPUs for long. One's error does not keep the others going.

    Gives the status of each. `place` is where to look for a job if the store cannot be read.
    """

    async def one(either_id: str) -> dict[str, Any] | TaoError:
        try:
            if is_sweep_id(either_id):
                await submitting.cancel_sweep(ctx, either_id, who, log, force=force)
                return await ctx.store.query(sweep_status, either_id, ctx.now())
            try:
                attempt = await submitting.cancel(ctx, either_id, who, log, force=force, **place)
            except StopNotRecorded as error:
                return {"id": either_id, "state": "UNKNOWN", "message": str(error)}
            return await ctx.store.query(job_status, attempt.id, ctx.now())
        except TaoError as error:
            return error

    return dict(zip(ids, await asyncio.gather(*map(one, ids)), strict=True))
