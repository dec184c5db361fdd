"""Tells staging which of the jobs that hold an input on a volume have ended."""

from collections.abc import Mapping

from tao_airflow.context import Context
from tao_airflow.errors import PermanentError
from tao_airflow.state.ids import is_id, is_sweep_id
from tao_airflow.state.retry import needs_no_more_care
from tao_airflow.training.checkpoints.resuming import may_still_run

# A running pod renews its hold every hour.
_HOLD_SECONDS = 7 * 86400


async def ended_readers(ctx: Context, ages: Mapping[str, int]) -> list[str]:
    """Where the store cannot tell, as for another store's job, the age of the hold decides."""
    verdicts = {reader: await _has_ended(ctx, reader) for reader in ages}
    return [reader for reader, ended in verdicts.items() if ended or (ended is None and ages[reader] > _HOLD_SECONDS)]


async def _has_ended(ctx: Context, reader: str) -> bool | None:
    try:
        if not is_id(reader) or not await ctx.store.find_attempt(reader):
            return None
        last = await ctx.store.latest_attempt(reader)
        # The trials of a sweep share the hold of the first.
        parent = last.job.get("parent_job") or ""
        if not needs_no_more_care(last) or (is_sweep_id(parent) and not (await ctx.store.sweep(parent)).outcome):
            return False
    except PermanentError:
        return None
    return None if may_still_run(last) else True
