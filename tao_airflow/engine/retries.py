"""Opens the attempt that follows a failed one."""

from contextlib import suppress

from msgspec.structs import replace

from tao_airflow.context import Context
from tao_airflow.engine.job_secret import secret_for_retry
from tao_airflow.engine.logs.collector import save_progress
from tao_airflow.engine.opening import reserve_id
from tao_airflow.engine.submission import demand_of_attempt
from tao_airflow.kube.client import ApiError
from tao_airflow.scheduling.capacity import verdicts
from tao_airflow.settings import NCCL_WORKAROUND_SECONDS
from tao_airflow.state.attempt import Attempt, JobState
from tao_airflow.state.attempt_parts import Admission, Avoidance, EarlierAttempts
from tao_airflow.state.ids import derive_id
from tao_airflow.state.outcome import Wait
from tao_airflow.state.reasons import Reason
from tao_airflow.state.record import timestamp
from tao_airflow.state.retry import Retry
from tao_airflow.state.stored_job import job_of
from tao_airflow.training.checkpoints.resuming import has_lost_work, has_never_run, may_still_run
from tao_airflow.training.goodput import goodput_seconds
from tao_airflow.training.metrics.history import carried_over
from tao_airflow.training.metrics.points import Point
from tao_airflow.training.metrics.positions import furthest
from tao_airflow.training.usage import cost, gpu_seconds

_MAX_REFUSED = 20


async def open_retry(ctx: Context, old: Attempt, retry: Retry) -> Attempt:
    history = await ctx.store.progress(old.id)
    draft = _draft(old, retry, history, ctx.now())
    draft.secret = await secret_for_retry(ctx, old)
    if old.sites:
        here = replace(old.site(old.cluster.conn_id).with_job(draft.job), secret=draft.secret)
        draft.sites = [replace(here if each.name == here.name else each, has_unsure_secret=False) for each in old.sites]
        draft.is_unplaced = old.may_move
    # The watcher has seen the old pods end. Their Job would only hold the quota.
    if old.job_uid and not old.is_given_up:
        with suppress(ApiError):
            await ctx.clusters[old.cluster].delete("Job", old.namespace, old.id, uid=old.job_uid)
    if retry.avoid_nodes and not old.is_given_up:
        demand = await demand_of_attempt(ctx, draft)
        capacity = await verdicts.current_verdict(ctx, old.cluster, demand, with_pods=False)
        draft.avoidance = replace(draft.avoidance, must_avoid_own=capacity.verdict != "never")
    title = job_of(old).title
    new = await reserve_id(ctx, lambda collisions: replace(draft, id=derive_id(title, draft.key, collisions)))
    if earlier := carried_over(history):
        await save_progress(ctx, new.id, earlier)
    return new


def _draft(old: Attempt, retry: Retry, history: list[Point], now: float) -> Attempt:
    if seconds := goodput_seconds(old, history, now):
        seconds["waiting"] += max(now - (old.ended_at or now), 0)
    due = now + retry.backoff_seconds
    refused = [old.outcome.refused_checkpoint] if old.outcome and old.outcome.refused_checkpoint else []
    draft = Attempt(
        **{name: getattr(old, name) for name in JobState.__struct_fields__},
        id=old.id,
        key=f"retry/{old.key}",
        number=old.number + 1,
        retry_of=old.id,
        requested_at=now,
        waiting_since=due,
        earlier=EarlierAttempts(
            retry.retries_used,
            gpu_seconds(old, now),
            seconds,
            furthest(old.earlier.reached, history),
            refused_checkpoints=[*old.earlier.refused_checkpoints, *refused][-_MAX_REFUSED:],
            diverged_checkpoints=old.earlier.diverged_checkpoints,
            has_unended_pods=may_still_run(old),
            have_never_run=has_never_run(old),
            preemptions=old.earlier.preemptions + bool(old.outcome and old.outcome.reason == Reason.PREEMPTED),
            unsaved_ends=old.earlier.unsaved_ends + has_lost_work(old),
            checkpoint=next((pod.checkpoint for pod in old.pods.values() if pod.checkpoint), old.earlier.checkpoint),
            cost=cost(old, now),
        ),
        avoidance=Avoidance(retry.avoid_nodes),
    )
    draft.first_requested_at = old.first_requested_at or old.requested_at
    if retry.memory:
        draft.job = old.job | {"memory": retry.memory}
    if old.preparation.nccl_env and now - (old.preparation.probed_at or old.requested_at) > NCCL_WORKAROUND_SECONDS:
        draft.preparation = replace(old.preparation, nccl_env=None)
    draft.preparation = replace(draft.preparation, paths_listed=False)
    if retry.backoff_seconds and old.outcome:
        why = f"After {old.outcome.reason} it waits {retry.backoff_seconds:g} s without GPUs, until {timestamp(due)}."
        draft.admission, draft.wait = Admission(not_before=due), Wait("busy", Reason.BACKING_OFF, why)
    return draft
