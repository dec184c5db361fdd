"""Saves an attempt's logs and the cause of its end. Only then may its Job expire."""

import asyncio
import dataclasses
from contextlib import suppress

from msgspec.structs import replace

from tao_airflow.compat import metrics
from tao_airflow.context import Context
from tao_airflow.engine.bad_nodes import record_blame
from tao_airflow.engine.deadline import STORE_PATIENCE_SECONDS
from tao_airflow.engine.diagnosis.failure import Output, after_progress, diagnose
from tao_airflow.engine.diagnosis.left_out import with_left_out
from tao_airflow.engine.diagnosis.log_rules import load_rules
from tao_airflow.engine.diagnosis.stacks import LOG_PREFIX
from tao_airflow.engine.disruptions import with_unseen_disruption
from tao_airflow.engine.diverging import with_divergence
from tao_airflow.engine.logs.collector import save_progress
from tao_airflow.engine.logs.display import readable_lines
from tao_airflow.engine.logs.follower import pod_copy_path
from tao_airflow.errors import InvalidInput, PermanentError, StoreUnavailable
from tao_airflow.job.containers import MAIN_CONTAINER
from tao_airflow.pod.facts import current_ranks
from tao_airflow.state.attempt import Attempt, Role
from tao_airflow.state.attempt_parts import ArchiveState, LogStream
from tao_airflow.state.outcome import Outcome
from tao_airflow.state.pod_facts import PodFacts
from tao_airflow.state.reasons import Reason
from tao_airflow.state.stored_job import job_of
from tao_airflow.state.updates import LogFn, no_log
from tao_airflow.training.checkpoints.resuming import with_fallback
from tao_airflow.training.goodput import goodput, has_progressed, reported_goodput
from tao_airflow.training.metrics.latest import latest_values
from tao_airflow.training.metrics.points import WARNING_LINES_FROM, Point, metric_names, source_of
from tao_airflow.training.metrics.positions import has_made_step
from tao_airflow.training.metrics.tao_lines import points_of
from tao_airflow.training.tao.invocation import network_of
from tao_airflow.training.usage import known_until, own_gpu_seconds, time_spent

_TAIL_LINES, _TAIL_BYTES = 300, 512 << 10
_LAST_LINE_BYTES = 2500  # As in run.sh.


async def check_archive(ctx: Context, attempt: Attempt, drained: set[str]) -> ArchiveState:
    """`drained` names the streams that were read to their end."""
    assert attempt.outcome
    streams = {
        name: await _checked(ctx, attempt, each, name in drained) for name, each in attempt.archive.streams.items()
    }
    return ArchiveState(streams, _may_have_run_unseen(attempt) or (attempt.outcome.state == "UNKNOWN" and not streams))


async def finalize(ctx: Context, attempt: Attempt, archive: ArchiveState, log: LogFn = no_log) -> Attempt:
    assert attempt.outcome
    await _save_last_lines(ctx, attempt)
    if attempt.cached_from:
        points = await ctx.store.progress(attempt.cached_from)
        await ctx.store.update_progress(attempt.id, lambda own: own or points)
    outcome = await _diagnosed(ctx, attempt, archive.streams, log) if attempt.outcome.provisional else attempt.outcome
    history = await ctx.store.progress(attempt.id) if attempt.role == Role.JOB else []
    ended_at = await _end_of(ctx, attempt, history)
    progressed, was_finalized = has_progressed(attempt, outcome.reason, history), []
    if progressed:
        outcome = after_progress(job_of(attempt), current_ranks(attempt.pods), outcome)
    outcome = with_fallback(attempt, outcome, has_stepped=has_made_step(history))
    outcome = with_divergence(attempt, outcome, history)

    def change(saved: Attempt) -> None:
        was_finalized.append(saved.finalized)
        saved.finalize(outcome, archive, ended_at, progressed)

    attempt = await ctx.store.update_attempt(attempt.id, change)
    if attempt.role == Role.JOB and not was_finalized[-1]:  # Of several watchers, only one tells others.
        _count_end(attempt, history, ctx.now())
        await record_blame(ctx, attempt, log)
    return attempt


async def _end_of(ctx: Context, attempt: Attempt, history: list[Point]) -> float:
    """A pod that was not seen to end, as in a forced close, counts for as long as it was known to run."""
    unseen = ctx.now()
    if attempt.role == Role.JOB and attempt.outcome and attempt.outcome.reason == Reason.CLUSTER_GONE:
        with suppress(PermanentError):
            record, holders = await ctx.store.record(attempt.id), await ctx.store.lease_holders(unseen)
            unseen = known_until(record, attempt, history, holders, unseen)
    ends = [pod.ended_at or unseen for pod in attempt.pods.values() if pod.ended_at or pod.placed_at]
    return max(ends, default=ctx.now())


async def _save_last_lines(ctx: Context, attempt: Attempt) -> None:
    """The pods' last words stand in for a log whose end is lost. A long line is cut there."""
    points = points_of(network_of(attempt.job), (pod.last_status for pod in attempt.pods.values()))
    if any("unusable" in point for point in points):
        history = await ctx.store.progress(attempt.id)
        has_end = max((each["line"] for each in history if source_of(each) == "file"), default=0) >= points[-1]["line"]
        is_cut = any(len(pod.last_status.encode()) >= _LAST_LINE_BYTES for pod in attempt.pods.values())
        if has_end:
            return
        if is_cut:
            lost = {"line": points[-1]["line"], "own": True, "kpi": {}, "unknown": metric_names(latest_values(history))}
            points = [
                lost | {"cut": True},
                {"line": WARNING_LINES_FROM, "warning": "The last metrics were lost with the pod's log."},
            ]
    if points:
        await save_progress(ctx, attempt.id, points)


def _count_end(attempt: Attempt, history: list[Point], now: float) -> None:
    """`docs/production.md` lists these metrics."""
    assert attempt.outcome
    dag_id = attempt.origin.dag_id if attempt.origin else "none"
    metrics.count("attempts.ended", state=attempt.outcome.state, reason=str(attempt.outcome.reason), dag_id=dag_id)
    metrics.count("gpu_seconds", round(own_gpu_seconds(attempt, now)), dag_id=dag_id)
    if attempt.gpus and attempt.gpus.utilization is not None:
        metrics.gauge("gpu_utilization", attempt.gpus.utilization, dag_id=dag_id)
        metrics.count("idle_gpu_seconds", round(3600 * (attempt.gpus.idle_gpu_hours or 0)), dag_id=dag_id)
    for phase, spent in time_spent(attempt, now).items():
        metrics.timing("attempts.duration", spent, phase=phase, dag_id=dag_id)
    seconds = reported_goodput(attempt, history, now)
    counted = attempt.earlier.seconds if attempt.earlier.reached else {}
    for part, total in seconds.items():
        metrics.count("goodput_seconds", round(total - counted.get(part, 0)), part=part, dag_id=dag_id)
    if (share := goodput(seconds)) is not None:
        metrics.gauge("goodput", share, dag_id=dag_id)


def _may_have_run_unseen(attempt: Attempt) -> bool:
    """A pod that nobody saw, or that was last seen before its start and then was gone."""
    unstarted = [pod for pod in attempt.pods.values() if f"{pod.name}.{MAIN_CONTAINER}" not in attempt.archive.streams]
    lost = any(pod.exit_code is None and not pod.deleted_at and not pod.reason for pod in unstarted)
    return lost or attempt.archive.unseen_pods or attempt.seen.pods_made > len(attempt.pods)


async def tail_of(ctx: Context, attempt: Attempt, stream: LogStream, more_lines: int = 0) -> list[str]:
    archive, count = ctx.store.blocking.archive(attempt.id, stream), _TAIL_LINES + more_lines
    text = await ctx.store.call(lambda: archive.tail(archive.end()[0], count, _TAIL_BYTES))
    lines = readable_lines(b"\n".join(text.split(b"\n")[-count:]))
    return [line for line in lines if not line.startswith(LOG_PREFIX)]


async def _checked(ctx: Context, attempt: Attempt, stream: LogStream, drained: bool) -> LogStream:
    """Whole means proven: by the pod's own count of its lines, or by a read without a gap where it keeps no copy."""
    _, cursor = await ctx.store.call(ctx.store.blocking.archive(attempt.id, stream).end)
    pod = attempt.pods[stream.pod]
    if pod.lines is not None and pod.container == stream.container:
        return replace(stream, whole=not cursor.gap and cursor.lines >= pod.lines)
    return replace(stream, whole=drained and not cursor.gap and not pod_copy_path(attempt, stream))


async def _diagnosed(ctx: Context, attempt: Attempt, streams: dict[str, LogStream], log: LogFn) -> Outcome:
    recovered = {each.pod: PodFacts(each.pod, each.rank) for each in streams.values()}
    ranks = current_ranks(recovered | attempt.pods)
    output = await output_of_ranks(ctx, attempt, ranks, streams, log)
    ranks = await with_unseen_disruption(ctx, attempt, ranks)
    # A Job that was deleted at once has named no pod, and the times of all its pods may lie within one second.
    first = next((pod.name for pod in ranks if attempt.outcome and pod.rank == attempt.outcome.rank), "")
    outcome = await asyncio.to_thread(diagnose, job_of(attempt), ranks, attempt.seen.condition or first, output)
    return with_left_out(outcome, attempt.code.left_out) if attempt.code else outcome


async def output_of_ranks(
    ctx: Context, attempt: Attempt, ranks: list[PodFacts], streams: dict[str, LogStream], log: LogFn
) -> Output:
    tails, rules, earlier = {}, None, None
    for pod in ranks:
        stream = streams.get(f"{pod.name}.{pod.container}") or streams.get(f"{pod.name}.{MAIN_CONTAINER}")
        if stream:
            with suppress(PermanentError):
                tails[pod.name] = await tail_of(ctx, attempt, stream)
    try:
        rules = await asyncio.to_thread(load_rules, ctx.settings.failure_rules)
    except InvalidInput as error:
        log(f"Warning: only the built-in rules were used. {error}")
    with suppress(PermanentError):
        earlier = (await ctx.store.attempt(attempt.retry_of)).outcome if attempt.retry_of else None
    return Output(tails, rules, earlier.reason if earlier else None)


async def output_at_hand(ctx: Context, attempt: Attempt, ranks: list[PodFacts], log: LogFn) -> Output:
    """For a stop, which does not wait for the store."""
    impatient = dataclasses.replace(ctx, store=ctx.store.within(STORE_PATIENCE_SECONDS))
    with suppress(StoreUnavailable):
        return await output_of_ranks(impatient, attempt, ranks, attempt.archive.streams, log)
    return Output({}, None, None)
