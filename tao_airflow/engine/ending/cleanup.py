"""Closes the record of a finalized attempt, deletes its objects and lets its Job expire."""

import asyncio

from tao_airflow.context import Context
from tao_airflow.engine.contact import require_same_cluster
from tao_airflow.engine.job_secret import delete_secrets_at
from tao_airflow.engine.pulse import why_down
from tao_airflow.engine.records import close_record, mark_for_notice
from tao_airflow.engine.submission import find_lost_job, owned_objects_of
from tao_airflow.errors import TaoError, Unavailable
from tao_airflow.pod.code import config_map_names
from tao_airflow.state import labels
from tao_airflow.state.attempt import Attempt, Phase
from tao_airflow.state.ids import secret_name
from tao_airflow.state.updates import LogFn, no_log

_CLEANUP_SECONDS = 120.0


async def clean_up(ctx: Context, attempt: Attempt, log: LogFn = no_log, *, check_cluster: bool = False) -> Attempt:
    """What the cluster refuses, or does not answer, is left to the janitor. It never changes the outcome."""
    if attempt.phase == Phase.CLEANED_UP:
        return attempt
    await close_record(ctx, attempt)
    await mark_for_notice(ctx, attempt)
    try:
        async with asyncio.timeout(_CLEANUP_SECONDS):
            if attempt.is_given_up and (why := await why_down(ctx, attempt.cluster)):
                raise Unavailable(why)
            if check_cluster or attempt.is_given_up:
                await require_same_cluster(ctx, attempt)
            if not attempt.is_unplaced:
                await _remove_objects(ctx, await find_lost_job(ctx, attempt) if attempt.is_given_up else attempt)
            others = [site for site in attempt.sites if attempt.is_unplaced or site.cluster != attempt.cluster]
            unneeded = [site for site in others if not (attempt.retried_by and site.secret.name)]
            await delete_secrets_at(ctx, unneeded, attempt.id)
    except (TaoError, TimeoutError) as error:
        why = str(error) or f"The cluster did not answer in {_CLEANUP_SECONDS:g} s."
        why = f"The clean-up of job {attempt.id} is left to the janitor, or to `tao-airflow gc`. {why}"
        log(f"Warning: {why}")
        return await ctx.store.update_attempt(attempt.id, Attempt.postpone_cleanup, why)
    return await ctx.store.update_attempt(attempt.id, Attempt.mark_cleaned_up)


async def _remove_objects(ctx: Context, attempt: Attempt) -> None:
    api, objects = ctx.clusters[attempt.cluster], set(owned_objects_of(attempt))
    objects |= {("ConfigMap", name) for name in config_map_names(attempt)}
    if not attempt.submitted_at:  # Whoever made the Secret may have died before saving its name.
        objects.add(("Secret", secret_name(attempt.id)))
    if attempt.retried_by and (retry := await ctx.store.find_attempt(attempt.retried_by)):
        objects.discard(("Secret", (retry.site(attempt.cluster.conn_id) if retry.sites else retry).secret.name))
    requests = [_delete(ctx, attempt, kind, name) for kind, name in sorted(objects)]
    if attempt.cleanup.job_left and attempt.job_uid:
        requests.append(api.delete("Job", attempt.namespace, attempt.id, uid=attempt.job_uid))
    elif attempt.job_uid:
        ttl = {"spec": {"ttlSecondsAfterFinished": attempt.job_field("ttl_seconds_after_finished")}}
        requests.append(api.patch("Job", attempt.namespace, attempt.id, ttl, uid=attempt.job_uid))
    for result in await asyncio.gather(*requests, return_exceptions=True):  # One refusal must not keep the Secret.
        if result:
            raise result


async def _delete(ctx: Context, attempt: Attempt, kind: str, name: str) -> None:
    api = ctx.clusters[attempt.cluster]
    if not attempt.job_uid:  # The name may have been another store's all along.
        found = await api.metadata(kind, attempt.namespace, name) or {}
        if found.get("labels", {}).get(labels.STORE) != await ctx.store.identity():
            return
    await api.delete(kind, attempt.namespace, name)
