"""Fills the gaps in an archive, and reads the reports that nobody saw, from the pods' copies beside the results.

Airflow cannot mount the volume, and may not reach the bucket, so a helper pod does. Its own log would rotate as the
job's did, so the copies are read through exec.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from tao_airflow.context import Context
from tao_airflow.engine.diagnosis.failure import rank_in_name
from tao_airflow.engine.helper_jobs.idle_pod import IDLE, Pod, idle_pod
from tao_airflow.engine.helper_jobs.placement import beside_results
from tao_airflow.engine.helper_jobs.runner import remove_helper
from tao_airflow.engine.logs.collector import save_progress
from tao_airflow.engine.logs.display import readable_lines
from tao_airflow.engine.logs.follower import SEGMENT_BYTES, label_of, pod_copy_path
from tao_airflow.engine.logs.points import output_metrics
from tao_airflow.engine.opening import require_same_cluster
from tao_airflow.errors import TaoError
from tao_airflow.job.clouds import in_bucket
from tao_airflow.job.containers import MAIN_CONTAINER
from tao_airflow.pod.facts import with_report
from tao_airflow.pod.setup import logs_folder
from tao_airflow.state.attempt import Attempt, Role
from tao_airflow.state.attempt_parts import ArchiveState, LogStream
from tao_airflow.state.log_cursor import Cursor
from tao_airflow.state.pod_facts import PodFacts
from tao_airflow.state.updates import LogFn, no_log
from tao_airflow.training.metrics.history import merge_history, with_output_of_copy
from tao_airflow.transfers.instructions import RCLONE, rclone_remote

_START_TIMEOUT_SECONDS = 90.0
_MAX_READERS = 4
_REPORT_BYTES = 4096  # As Kubernetes limits a termination message.
_RCLONE = (*RCLONE, "--retries=1", "--low-level-retries=3")


def has_gaps(attempt: Attempt, archive: ArchiveState) -> bool:
    """That the pods' own copies could fill."""
    is_short = any(pod_copy_path(attempt, each) and not each.whole for each in archive.streams.values())
    return attempt.role == Role.JOB and (archive.unseen_pods or is_short)


async def fill_gaps(ctx: Context, attempt: Attempt, archive: ArchiveState, log: LogFn) -> tuple[Attempt, ArchiveState]:
    """Does nothing where the archive is known to be whole."""
    streams, unseen = dict(archive.streams), archive.unseen_pods
    if not has_gaps(attempt, archive):
        return attempt, archive
    log("The log archive may have gaps; reading the pods' own copies.")
    try:
        await require_same_cluster(ctx, attempt)
        job = await beside_results(ctx, attempt, IDLE, start_timeout=20)
        async with idle_pod(ctx, attempt, Role.LOG_READER, job, no_log, _START_TIMEOUT_SECONDS) as reader:
            names = await _list_copies(attempt, reader)
            for pod in _pods_among(names, ".report", attempt):
                attempt = await _recover_report(ctx, attempt, pod, reader)
            for pod in _pods_among(names, ".log", attempt):
                stream = LogStream(pod, MAIN_CONTAINER, rank_in_name(pod))
                if not streams.get(stream.name, stream).whole and (
                    copied := await _refill(ctx, attempt, stream, reader, log)
                ):
                    streams[stream.name] = copied
        unseen = len({stream.pod for stream in streams.values()} | attempt.pods.keys()) < attempt.seen.pods_made
    except TaoError as error:
        log(f"The copies in {logs_folder(attempt)} could not be read, so the gaps stay marked. {error}")
        return attempt, ArchiveState(streams, unseen, copies_unread=True)
    return attempt, ArchiveState(streams, unseen)


async def fill_gaps_again(ctx: Context, attempt: Attempt, log: LogFn) -> Attempt:
    """For a finalized archive whose copies could not be read then. Each try costs a pod, so they are limited."""
    if not attempt.archive.copies_unread or attempt.results_deleted or len(attempt.log_readers) >= _MAX_READERS:
        return attempt
    attempt, archive = await fill_gaps(ctx, attempt, replace(attempt.archive, copies_unread=False), log)
    return await ctx.store.update_attempt(attempt.id, Attempt.mend_archive, archive)


async def remove_readers(ctx: Context, attempt: Attempt) -> None:
    for reader_id in attempt.log_readers:
        with suppress(TaoError):  # Its starter is removing it too, or else the janitor will.
            if await ctx.store.find_attempt(reader_id):
                await remove_helper(ctx, reader_id)


async def _list_copies(attempt: Attempt, reader: Pod) -> list[str]:
    folder, listing = logs_folder(attempt), bytearray()
    command = ["sh", "-c", '[ ! -d "$0" ] || ls "$0"', folder]
    if in_bucket(folder):
        command = [*_RCLONE, "lsf", f"{rclone_remote(folder)}/"]
    await reader.check('exec "$@"', *command, stdout=listing.extend, idle_timeout=reader.api.client.timeout)
    return listing.decode(errors="replace").split("\n")


def _pods_among(names: list[str], suffix: str, attempt: Attempt) -> list[str]:
    """The workload can write there too, and a name becomes part of a path in the store."""
    stems = [name.removesuffix(suffix) for name in names if name.endswith(suffix)]
    return [stem for stem in stems if stem.startswith(f"{attempt.id}-") and stem.replace("-", "").isalnum()]


async def _recover_report(ctx: Context, attempt: Attempt, pod_name: str, reader: Pod) -> Attempt:
    """A pod that succeeds leaves a copy of its termination message."""
    facts = attempt.pods.get(pod_name) or PodFacts(pod_name, rank_in_name(pod_name))
    if facts.lines is not None or not attempt.outcome or attempt.outcome.state != "COMPLETE":
        return attempt
    report = bytearray()

    def take(chunk: bytes) -> None:
        report.extend(chunk[: _REPORT_BYTES - len(report)])

    await _read(reader, f"{logs_folder(attempt)}/{pod_name}.report", take)
    facts = with_report(facts, report.decode(errors="replace"))
    return await ctx.store.update_attempt(attempt.id, Attempt.note_report, facts)


async def _read(reader: Pod, path: str, take: Callable[[bytes], Awaitable[None] | None]) -> None:
    command = [*_RCLONE, "cat", rclone_remote(path)] if in_bucket(path) else ["cat", path]
    await reader.check('exec "$@"', *command, stdout=take, idle_timeout=reader.api.client.timeout)


async def _refill(ctx: Context, attempt: Attempt, stream: LogStream, reader: Pod, log: LogFn) -> LogStream | None:
    """Archives the copy beside what was collected. Fixed-size segments come out alike for all who race to do so."""
    copied, in_output = replace(stream, from_copy=True), output_metrics(attempt, stream)
    archive, path = ctx.store.blocking.archive(attempt.id, copied), str(pod_copy_path(attempt, stream))
    cursor, number, pending, last = Cursor(), 0, bytearray(), b""
    _, collected = await ctx.store.call(ctx.store.blocking.archive(attempt.id, stream).end)
    lines = in_output.lines if in_output else range(0)
    recovered = [point for point in await ctx.store.progress(attempt.id) if point["line"] < lines.start]

    async def save(text: bytes) -> None:
        nonlocal number, last, recovered
        number, last = number + 1, text
        cursor.offset, cursor.lines = cursor.offset + len(text), cursor.lines + text.count(b"\n")
        await ctx.store.call(archive.append, number, cursor, text)
        if in_output and (points := await asyncio.to_thread(in_output.feed, text, cursor.offset)):
            if collected.gap:
                recovered = await asyncio.to_thread(merge_history, recovered, points)
            else:
                await save_progress(ctx, attempt.id, points)

    async def take(chunk: bytes) -> None:
        pending.extend(chunk)
        while len(pending) >= SEGMENT_BYTES:
            await save(bytes(pending[:SEGMENT_BYTES]))
            del pending[:SEGMENT_BYTES]

    await _read(reader, path, take)
    if pending:
        await save(bytes(pending))
    whole, gained = _is_final(attempt, stream.pod, cursor.lines), cursor.lines - collected.lines
    # A copy can be the poorer of the two, as when the volume ran full or the last upload never came.
    if gained < 0 or (collected.gap and not whole):
        return None
    if in_output and collected.gap:
        await ctx.store.update_progress(attempt.id, partial(with_output_of_copy, recovered=recovered, lines=lines))
    for line in readable_lines(last[-65536:])[-min(gained, 20) :] if gained else ():
        log(label_of(attempt, stream) + line)
    return replace(copied, whole=whole)


def _is_final(attempt: Attempt, pod_name: str, lines: int) -> bool:
    """Whether a copy of that many lines is known to hold the pod's last."""
    pod = attempt.pods.get(pod_name)
    if pod and pod.lines is not None:
        return lines >= pod.lines
    if f"/{pod_name} failed with exit code" in attempt.seen.condition or (
        attempt.outcome and attempt.outcome.state == "COMPLETE"
    ):
        return True
    # A killed container has written all to a volume, unless its node went down with it. It has not uploaded all.
    return bool(pod and pod.exit_code == 137 and not in_bucket(attempt.results_dir))
