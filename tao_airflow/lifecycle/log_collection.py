"""Keeps a follower on every container of a job that has begun to run."""

import asyncio
import time
from contextlib import suppress
from functools import partial
from typing import Self

from tao_airflow.lifecycle.log_follower import Follower
from tao_airflow.lifecycle.reports import progress_note
from tao_airflow.lifecycle.site import Say, Site
from tao_airflow.model.errors import TaoError
from tao_airflow.model.run import MAIN_CONTAINER, LogStream, PodFacts, Run
from tao_airflow.model.sighting import Sighting
from tao_airflow.rules.pod_facts import facts_of, own_containers
from tao_airflow.rules.progress import Point, describe, latest, merge_history

_LONGEST_SILENCE = 900.0


def streams_in(sighting: Sighting) -> dict[str, LogStream]:
    streams = [
        LogStream(pod["metadata"]["name"], container, facts_of(pod).rank)
        for pod in (*sighting.gone_pods, *sighting.pods)
        for container, state in own_containers(pod).items()
        if "running" in state or (state.get("terminated", {}).get("startedAt") or "1970") > "2000"
    ]
    return {stream.name: stream for stream in streams}


def label_of(run: Run, stream: LogStream) -> str:
    """Tells a line's origin where a job has several."""
    rank = [f"rank {stream.rank}"] if run.job.get("num_nodes", 1) > 1 else []
    words = rank + ([] if stream.container == MAIN_CONTAINER else [stream.container])
    return f"[{' '.join(words)}] " if words else ""


async def save_progress(site: Site, job_id: str, points: list[Point]) -> None:
    await site.stored(site.store.update_note, progress_note(job_id), partial(merge_history, points=points))


class Collection:
    def __init__(self, site: Site, say: Say, *, echo: bool, stall_timeout: float | None) -> None:
        self.followers: dict[str, Follower] = {}
        self._site, self._say, self._echo = site, say, echo
        # A stream can go silent by a fault, so a stall needs a second connection to confirm it.
        self._silence = min(stall_timeout / 3, _LONGEST_SILENCE) if stall_timeout else _LONGEST_SILENCE
        self._progress: Point = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for follower in self.followers.values():
            follower.close()

    def follow(self, run: Run, sighting: Sighting, pods: dict[str, PodFacts]) -> None:
        for name, stream in streams_in(sighting).items():
            if name not in self.followers:
                show = partial(self._show, label_of(run, stream)) if self._echo else None
                on_progress = partial(self._on_progress, run.id)
                self.followers[name] = Follower(self._site, run, stream, show, self._say, on_progress, self._silence)
        states = {pod["metadata"]["name"]: own_containers(pod) for pod in sighting.pods}
        for follower in self.followers.values():
            pod, container = follower.stream.pod, follower.stream.container
            if "terminated" in states.get(pod, {}).get(container, {}) or pods[pod].ended_at:
                follower.end(pods[pod])

    async def secure(self, within: float) -> None:
        """Before pods are deleted: an open stream can still be read after the kubelet has removed the log."""
        with suppress(TimeoutError):
            async with asyncio.timeout(within):
                for follower in list(self.followers.values()):
                    await follower.connected.wait()

    async def drain(self, pods: dict[str, PodFacts]) -> set[str]:
        """Waits for every stream to end. Returns the names of those that were read to their end."""
        for follower in self.followers.values():
            follower.end(pods[follower.stream.pod])
        await asyncio.gather(*(follower.task for follower in self.followers.values()))
        return {name for name, follower in self.followers.items() if follower.drained}

    def quiet_for(self) -> tuple[float, bool]:
        """For how long no rank has printed, and whether that is certain."""
        heard_at = max((follower.heard_at for follower in self.followers.values()), default=time.monotonic())
        live = [follower for follower in self.followers.values() if not follower.task.done()]
        return time.monotonic() - heard_at, bool(live) and all(follower.surely_quiet for follower in live)

    def _show(self, label: str, line: str) -> None:
        self._say(label + line)

    async def _on_progress(self, job_id: str, points: list[Point]) -> None:
        before, self._progress = describe(self._progress), latest(points, self._progress)
        if describe(self._progress) != before:
            self._say(f"Progress: {describe(self._progress)}")
        with suppress(TaoError):
            await save_progress(self._site, job_id, points)
