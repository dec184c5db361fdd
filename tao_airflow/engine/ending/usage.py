"""Enters ended attempts in the ledger of use."""

import asyncio

from tao_airflow.context import Context
from tao_airflow.engine.pricing import current_prices, find_rates
from tao_airflow.errors import TaoError
from tao_airflow.state.attempt import Attempt, Phase, Role
from tao_airflow.state.updates import LogFn, no_log
from tao_airflow.state.usage import Use
from tao_airflow.store.usage import job_behind, past_uses
from tao_airflow.training.usage import gpu_spans, use_of

_PATIENCE_SECONDS = 60.0


async def record_usage(ctx: Context, attempt: Attempt) -> Attempt:
    """It can be repeated, and raises if the ledger cannot be written. Returns the attempt with its final prices."""
    uses: list[Use] = []
    if attempt.phase == Phase.CLEANED_UP:
        uses = await ctx.store.query(past_uses, attempt, await current_prices(ctx))
    elif attempt.finalized and gpu_spans(attempt, ctx.now()):
        if not attempt.rates_are_final and (rates := await find_rates(ctx, attempt)):
            attempt = await ctx.store.update_attempt(attempt.id, Attempt.set_rates, rates, are_final=True)
        job = attempt if attempt.role == Role.JOB else await ctx.store.query(job_behind, attempt)
        uses = list(filter(None, [use_of(attempt, job, ctx.now())]))
    if uses:
        await ctx.store.add_uses(uses, ctx.now())
    return attempt


async def try_record_usage(ctx: Context, attempt: Attempt, log: LogFn = no_log) -> Attempt:
    """For a watcher, which has a retry to open and a clean-up to do whatever becomes of the ledger."""
    if attempt.phase == Phase.CLEANED_UP:
        return attempt
    try:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            return await record_usage(ctx, attempt)
    except (TaoError, TimeoutError) as error:
        why = str(error) or f"The store did not answer in {_PATIENCE_SECONDS:g} s."
        log(f"Warning: the janitor or `tao-airflow usage` will record the GPU-hours of {attempt.id} later. {why}")
        return attempt
