"""A job's Secret. It is made once where the credentials are, and kept until the job's last attempt has ended.

So any process can start a retry or a sweep's trial, although none may read a Secret.
"""

import asyncio
import base64
import os
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from tao_airflow.context import Context
from tao_airflow.engine.contact import require_same_cluster
from tao_airflow.engine.pulse import why_down
from tao_airflow.engine.secret_values import (
    access_key_digest,
    has_values_anywhere,
    lends_own_keys,
    masked_variables,
    secret_values,
    values_for_reading,
)
from tao_airflow.errors import InvalidInput, MissingSecretValue, NeedsCredentials, Refused, TaoError, Unavailable
from tao_airflow.job.model import TaoJob
from tao_airflow.kube.client import ApiError, TransientApiError
from tao_airflow.pod.manifests import labels_of
from tao_airflow.retrying import retry_for
from tao_airflow.state import labels
from tao_airflow.state.attempt import Attempt, Role
from tao_airflow.state.attempt_parts import SecretFacts
from tao_airflow.state.ids import is_secret_of_sweep, secret_name
from tao_airflow.state.lease import Host
from tao_airflow.state.sites import Site
from tao_airflow.state.stored_job import job_of, read_stored_job
from tao_airflow.state.sweep import Sweep

_FRESH_SECONDS, _SITE_SECONDS = 600.0, 15.0


def owns_secret(attempt: Attempt) -> bool:
    name = attempt.secret.name
    return name == secret_name(attempt.id) or bool(name and attempt.role == Role.JOB and not is_secret_of_sweep(name))


def look_up_values(ctx: Context, job: TaoJob) -> dict[str, str]:
    """Blocks. What this process would put in the job's Secret."""
    return secret_values(job, ctx.store.blocking, lend_keys=lends_own_keys(ctx.host))


async def create_secret(ctx: Context, attempt: Attempt, reads: Attempt | None = None) -> Attempt:
    """Does nothing for a job that needs none. `reads` is the job whose logs a helper is to read."""
    if attempt.is_unplaced:
        for site in await _answering(ctx, attempt.sites):
            with (
                suppress(NeedsCredentials) if any(each.secret.is_looked_up for each in attempt.sites) else nullcontext()
            ):
                attempt = await create_secret_at(ctx, attempt, site.name)
        return attempt
    if attempt.secret.is_looked_up or attempt.outcome:
        return attempt
    job, store = job_of(attempt), ctx.store.blocking
    if attempt.role == Role.JOB:
        await _require_credentials(ctx, attempt, job)
    look_up = partial(values_for_reading, job, reads, store) if reads else partial(look_up_values, ctx, job)
    values = await _patiently(ctx, attempt, look_up)
    # A job that takes its credentials from its service account has none, and that is worth knowing too.
    return await _save(ctx, attempt, secret_name(attempt.id), values) if values or job.needs_staging else attempt


async def create_secret_at(ctx: Context, attempt: Attempt, name: str) -> Attempt:
    """On one of the clusters at which it waits. Whoever sees it admitted there may lack the credentials."""
    site = attempt.site(name)
    if site.secret.is_looked_up or site.is_refused or attempt.outcome:
        return attempt
    there = replace(attempt.at(site), secret=SecretFacts(was_checked=attempt.secret.was_checked))
    changes = await _secret_at(ctx, there, labels_of(there, await ctx.store.identity()))
    attempt = await ctx.store.update_attempt(attempt.id, Attempt.change_site, name, **changes)
    if attempt.outcome and not attempt.retried_by:  # Cancelled meanwhile, and perhaps cleaned up already.
        await delete_secrets_at(ctx, [attempt.site(name)], attempt.id)
    return attempt


async def _secret_at(ctx: Context, there: Attempt | Sweep, own_labels: dict[str, str]) -> dict[str, Any]:
    """What changes of the site."""
    await _require_credentials(ctx, there, job := read_stored_job(there.job))
    values = await _patiently(ctx, there, partial(look_up_values, ctx, job))
    try:
        async with asyncio.timeout(_SITE_SECONDS):
            return {"secret": await _put(ctx, there, job, secret_name(there.id), values, own_labels)}
    except Refused as error:
        return {"is_refused": True, "note": str(error)}
    except (TransientApiError, TimeoutError):
        return {"has_unsure_secret": True}


async def _answering(ctx: Context, sites: list[Site]) -> list[Site]:
    """Of those that lack their Secret."""
    lacking = [site for site in sites if not site.secret.is_looked_up and not site.is_refused]
    reasons = await asyncio.gather(*(why_down(ctx, site.cluster) for site in lacking))
    return [site for site, why in zip(lacking, reasons, strict=True) if not why]


async def delete_secrets_at(ctx: Context, sites: list[Site], whose_id: str) -> None:
    """Raises if one is known to be left. A trial leaves those of its sweep."""

    async def delete(site: Site) -> None:
        name = site.secret.name or secret_name(whose_id)  # Whoever made it may have died before saving its name.
        if is_secret_of_sweep(name) and name != secret_name(whose_id):
            return
        if not (why := await why_down(ctx, site.cluster)):
            with nullcontext() if site.secret.name else suppress(ApiError):
                await ctx.clusters[site.cluster].delete("Secret", site.namespace, name)
        elif site.secret.name or site.has_unsure_secret:
            raise Unavailable(f"Its Secret on {site.name} cannot be deleted yet. {why}")

    wanted = [site for site in sites if site.secret.name or not (site.secret.is_looked_up or site.is_refused)]
    for error in await asyncio.gather(*map(delete, wanted), return_exceptions=True):
        if error:
            raise error


async def create_sweeps_secret(ctx: Context, sweep: Sweep) -> Sweep:
    if sweep.secret.is_looked_up or sweep.stop or sweep.outcome:
        return sweep
    if sweep.sites:
        return await _create_sweeps_secrets(ctx, sweep)
    await _require_credentials(ctx, sweep, job := read_stored_job(sweep.job))
    values = await _patiently(ctx, sweep, partial(look_up_values, ctx, job))
    secret = await _put(ctx, sweep, job, secret_name(sweep.id), values, {labels.STORE: await ctx.store.identity()})
    return await ctx.store.update_sweep(sweep.id, Sweep.set_secret, secret)


async def _create_sweeps_secrets(ctx: Context, sweep: Sweep) -> Sweep:
    """On a cluster that is down now, each trial makes its own."""
    for site in await _answering(ctx, sweep.sites):
        there = replace(sweep, job=site.fields_of(sweep.job), cluster=site.cluster, namespace=site.namespace)
        changes = await _secret_at(ctx, there, {labels.STORE: await ctx.store.identity()})
        sweep = await ctx.store.update_sweep(sweep.id, Sweep.set_site, replace(site, **changes))
    facts = SecretFacts(secret_name(sweep.id), made_at=ctx.now(), was_checked=True)
    return await ctx.store.update_sweep(sweep.id, Sweep.set_secret, facts)


async def renew_secret(ctx: Context, attempt: Attempt) -> Attempt:
    """Credentials may have expired or been rotated since it was made. Where it cannot be replaced, it serves."""
    age = ctx.now() - (attempt.secret.made_at or ctx.now())
    is_at_home = ctx.host.serves_tasks if attempt.origin else ctx.host.is_interactive
    if age < _FRESH_SECONDS or not is_at_home or attempt.job_uid or attempt.outcome:
        return attempt
    job, store, values = job_of(attempt), ctx.store.blocking, {}
    if ctx.host == Host.WORKER or await asyncio.to_thread(has_values_anywhere, job, store):
        with suppress(TaoError):
            values = await asyncio.to_thread(look_up_values, ctx, job)
    if not values:
        return attempt
    name = attempt.secret.name if owns_secret(attempt) else secret_name(attempt.id)
    try:
        await ctx.clusters[attempt.cluster].delete("Secret", attempt.namespace, name)
    except ApiError:
        return attempt
    return await _save(ctx, attempt, name, values)


async def detach_secret(ctx: Context, attempt: Attempt) -> None:
    """Kubernetes would otherwise delete it with the Job."""
    if owns_secret(attempt):
        with suppress(ApiError):
            changes = {"metadata": {"ownerReferences": None}}
            await ctx.clusters[attempt.cluster].patch("Secret", attempt.namespace, attempt.secret.name, changes)


async def secret_for_retry(ctx: Context, attempt: Attempt) -> SecretFacts:
    if owns_secret(attempt) and attempt.is_given_up:  # It goes with the Job, should that cluster come back.
        return SecretFacts(was_checked=True)
    if owns_secret(attempt):
        await detach_secret(ctx, attempt)
        found = None
        with suppress(ApiError):
            found = await ctx.clusters[attempt.cluster].metadata("Secret", attempt.namespace, attempt.secret.name)
        if not found or found.get("ownerReferences"):
            await require_same_cluster(ctx, attempt)
            return SecretFacts(was_checked=True)
    return replace(attempt.secret, was_checked=True)


async def _require_credentials(ctx: Context, whose: Attempt | Sweep, job: TaoJob) -> None:
    has_own_variables = ctx.host == Host.WORKER or (ctx.host.is_interactive and not whose.origin)
    if not has_own_variables and not await asyncio.to_thread(has_values_anywhere, job, ctx.store.blocking):
        fix = (
            "Its task has them." if whose.origin else f"Run `tao-airflow status {whose.id} --wait` where they are set."
        )
        raise NeedsCredentials(f"{whose.id} has no Secret, and the {ctx.host} lacks its credentials. {fix}")


async def _patiently(ctx: Context, whose: Attempt | Sweep, look_up: Callable[[], dict[str, str]]) -> dict[str, str]:
    patience, once = ctx.outage_timeout if whose.secret.was_checked else 0, partial(asyncio.to_thread, look_up)
    try:
        return await retry_for(patience, once, lambda error: isinstance(error, MissingSecretValue), "A secret's lookup")
    except MissingSecretValue as error:
        if not whose.secret.was_checked:
            raise InvalidInput(str(error)) from None
        raise MissingSecretValue(
            f"{error} It had a value earlier, so the secrets backend may be down. {whose.id} was left open."
        ) from None


async def _save(ctx: Context, attempt: Attempt, name: str, values: dict[str, str]) -> Attempt:
    secret = await _put(ctx, attempt, job_of(attempt), name, values, labels_of(attempt, await ctx.store.identity()))
    attempt = await ctx.store.update_attempt(attempt.id, Attempt.set_secret, secret)
    if values and attempt.outcome and not attempt.retried_by:  # Cancelled meanwhile, and perhaps cleaned up already.
        await ctx.clusters[attempt.cluster].delete("Secret", attempt.namespace, name)
    return attempt


async def _put(
    ctx: Context, whose: Attempt | Sweep, job: TaoJob, name: str, values: dict[str, str], own_labels: dict[str, str]
) -> SecretFacts:
    if not values:
        return SecretFacts(made_at=ctx.now(), was_checked=True)
    data = {variable: base64.b64encode(os.fsencode(value)).decode() for variable, value in values.items()}
    metadata = {"name": name, "namespace": whose.namespace, "labels": own_labels}
    try:
        await ctx.clusters[whose.cluster].create(
            {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "immutable": True, "data": data}
        )
    except ApiError as error:
        # An admission webhook may quote the object that it refuses.
        message = error.message
        for value in sorted((*values.values(), *data.values()), key=len, reverse=True):
            message = message.replace(value, "***")
        raise Refused(f"The Secret {name} was refused ({error.status}): {message}") from None
    return SecretFacts(
        name, masked_variables(job, values), ctx.now(), True, access_key_digest(values, job.results_cloud)
    )
