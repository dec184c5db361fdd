"""Enters ended attempts in the ledger of use."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress

from msgspec.structs import replace

from tao_airflow.context import Context
from tao_airflow.engine.pricing import current_prices, find_rates
from tao_airflow.errors import DamagedFile, TaoError
from tao_airflow.state.attempt import Attempt, Phase, Role
from tao_airflow.state.updates import LogFn, no_log
from tao_airflow.state.usage import Use
from tao_airflow.store.store import Store
from tao_airflow.training.usage import gpu_spans, rates_of, use_of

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


def job_behind(store: Store, attempt: Attempt) -> Attempt:
    """Whose account a helper's GPUs go on."""
    with suppress(DamagedFile):
        if attempt.role != Role.JOB:
            return store.find_attempt(attempt.first_id) or attempt
    return attempt


def past_uses(store: Store, attempt: Attempt, prices: Mapping[str, float]) -> list[Use]:
    """Of a finalized attempt and its helpers, which an older release may have ended. It asks no cluster."""
    ended = [attempt]
    for helper_id in attempt.helpers:
        with suppress(DamagedFile):
            ended += [each for each in [store.find_attempt(helper_id)] if each and each.finalized]
    job = job_behind(store, attempt)
    uses = (use_of(replace(each, rates=rates_of(each, {}, prices)), job, each.requested_at) for each in ended)
    return list(filter(None, uses))
