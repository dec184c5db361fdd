"""Fills the gaps in an archive from the copies that the pods kept beside the results.

Airflow cannot mount the volume, and may not reach the bucket, so a helper pod does. Its own log would rotate as the
job's did, so the copies are read through exec.
"""

import asyncio
import uuid
from collections.abc import AsyncIterator
from contextlib import suppress

from msgspec.structs import replace

from tao_airflow.lifecycle.helpers import open_helper
from tao_airflow.lifecycle.log_collection import label_of
from tao_airflow.lifecycle.log_follower import SEGMENT_BYTES, copy_of
from tao_airflow.lifecycle.observation import Observer
from tao_airflow.lifecycle.site import Say, Site, unsaid
from tao_airflow.lifecycle.stopping import discard
from tao_airflow.lifecycle.submission import create_secret, submit
from tao_airflow.model.cursor import Cursor
from tao_airflow.model.errors import Refused, TaoError
from tao_airflow.model.job import TaoJob, parse_job
from tao_airflow.model.run import MAIN_CONTAINER, LogStream, Run
from tao_airflow.rules.diagnosis import rank_in_name
from tao_airflow.rules.helper_jobs import for_transfers, without_gpus
from tao_airflow.rules.log_display import readable_lines
from tao_airflow.rules.overlay import merge
from tao_airflow.rules.pod_setup import logs_folder
from tao_airflow.rules.transfers import RCLONE, s3_remote

_START_WITHIN = 90.0
_RCLONE = (*RCLONE, "--retries=1", "--low-level-retries=3")


async def recover(
    site: Site, run: Run, streams: dict[str, LogStream], unseen: bool, say: Say
) -> tuple[dict[str, LogStream], bool]:
    """The streams as they stand afterwards, and whether pods are still unaccounted for."""
    streams, reader = dict(streams), None
    say("The log archive may have gaps; reading the pods' own copies.")
    try:
        if not await site.api(run.cluster).allowed("get", "", "pods/exec", run.namespace):
            raise Refused("That takes the permission pods/exec.")
        idle = _idle_reader(site, run)
        reader = await open_helper(site, run, "log-reader", uuid.uuid4().hex, lambda _: idle)
        reader_id = reader.id
        await site.update(run.id, lambda run: run.log_readers.append(reader_id))
        reader = await create_secret(site, reader)  # The job's own may be gone with its Job.
        async with asyncio.timeout(_START_WITHIN):
            source = _Copies(site, run, await _running_pod(site, await submit(site, reader)))
        for pod in await source.pods():
            stream = LogStream(pod, MAIN_CONTAINER, rank_in_name(pod))
            if not streams.get(stream.name, stream).whole and (copied := await _refill(site, run, stream, source, say)):
                streams[stream.name] = copied
        unseen = len({stream.pod for stream in streams.values()} | run.pods.keys()) < run.pods_made
    except (TaoError, TimeoutError) as error:
        say(f"The copies in {logs_folder(run)} could not be read, so the gaps stay marked. {error}")
    finally:
        if reader:
            with suppress(TaoError):
                await discard(site, reader)
    return streams, unseen


async def discard_readers(site: Site, run: Run) -> None:
    for reader_id in run.log_readers:
        with suppress(TaoError):  # Its starter is discarding it too, or else the janitor will.
            if reader := await site.stored(site.store.find_run, reader_id):
                await discard(site, reader)


def _idle_reader(site: Site, run: Run) -> TaoJob:
    job, command = parse_job(run.job), ["sleep", "3600"]
    if run.results_dir.startswith("s3://"):
        return for_transfers(job, site.settings.transfer_image, command, start_timeout=20)
    # The job's own nodes have its image, which others might not pull in time.
    sound = {pod.node for pod in run.pods.values() if pod.node} - {
        run.outcome and run.outcome.blames_node and run.outcome.node
    }
    fields = [[{"key": "metadata.name", "operator": "In", "values": [node]}] for node in sorted(sound)[:8]]
    preferred = [{"weight": 100, "preference": {"matchFields": each}} for each in fields]
    near = {"spec": {"affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}}}}
    return without_gpus(parse_job(run.job | {"pod_overlay": merge(job.pod_overlay, near)}), command, start_timeout=20)


async def _running_pod(site: Site, reader: Run) -> str:
    observer = Observer(site, reader, unsaid)
    async with site.job_feed(reader) as feed:
        with feed.subscribe(reader.id, str(reader.job_uid)) as subscription:
            while True:
                observer.notice(sighting := await subscription.see())
                await observer.judge(sighting)
                if observer.run.outcome:
                    raise Refused(observer.run.outcome.headline)
                if not observer.run.wait:
                    return str(sighting.pods[0]["metadata"]["name"])
                await subscription.changed(1)


class _Copies:
    def __init__(self, site: Site, run: Run, reader_pod: str) -> None:
        self._api, self._run, self._pod = site.api(run.cluster), run, reader_pod
        self._on_s3 = run.results_dir.startswith("s3://")

    async def pods(self) -> list[str]:
        command = ["sh", "-c", '[ ! -d "$0" ] || ls "$0"', logs_folder(self._run)]
        if self._on_s3:
            command = [*_RCLONE, "lsf", f"{s3_remote(logs_folder(self._run))}/"]
        names = b"".join([chunk async for chunk in self._execute(command)]).decode(errors="replace").split("\n")
        # The workload can write there too, and a name becomes part of a path in the store.
        stems = [name.removesuffix(".log") for name in names if name.endswith(".log")]
        return [stem for stem in stems if stem.startswith(f"{self._run.id}-") and stem.replace("-", "").isalnum()]

    def read(self, stream: LogStream) -> AsyncIterator[bytes]:
        copy = str(copy_of(self._run, stream))
        return self._execute([*_RCLONE, "cat", s3_remote(copy)] if self._on_s3 else ["cat", copy])

    def _execute(self, command: list[str]) -> AsyncIterator[bytes]:
        return self._api.execute(self._run.namespace, self._pod, MAIN_CONTAINER, command)


async def _refill(site: Site, run: Run, stream: LogStream, source: _Copies, say: Say) -> LogStream | None:
    """Archives the copy beside what was collected. Fixed-size segments come out alike for all who race to do so."""
    copied = replace(stream, from_copy=True)
    archive, cursor, number, pending, last = site.store.archive(run.id, copied), Cursor(), 0, bytearray(), b""

    async def save(text: bytes) -> None:
        nonlocal number, last
        number, last = number + 1, text
        cursor.offset, cursor.lines = cursor.offset + len(text), cursor.lines + text.count(b"\n")
        await site.stored(archive.append, number, cursor, text)

    async for chunk in source.read(stream):
        pending += chunk
        while len(pending) >= SEGMENT_BYTES:
            await save(bytes(pending[:SEGMENT_BYTES]))
            del pending[:SEGMENT_BYTES]
    if pending:
        await save(bytes(pending))
    _, collected = await site.stored(site.store.archive(run.id, stream).end)
    whole, gained = _is_final(run, stream.pod, cursor.lines), cursor.lines - collected.lines
    # A copy can be the poorer of the two, as when the volume ran full or the last upload never came.
    if gained < 0 or (collected.gap and not whole):
        return None
    for line in readable_lines(last[-65536:])[-min(gained, 20) :] if gained else ():
        say(label_of(run, stream) + line)
    return replace(copied, whole=whole)


def _is_final(run: Run, pod_name: str, lines: int) -> bool:
    """Whether a copy of that many lines is known to hold the pod's last."""
    pod = run.pods.get(pod_name)
    if pod and pod.lines is not None:
        return lines >= pod.lines
    if f"/{pod_name} failed with exit code" in run.job_condition or (run.outcome and run.outcome.state == "COMPLETE"):
        return True
    # A killed container has written all to a volume, unless its node went down with it. It has not uploaded all.
    return bool(pod and pod.exit_code == 137 and not run.results_dir.startswith("s3://"))
