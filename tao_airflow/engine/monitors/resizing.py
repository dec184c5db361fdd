"""Keeps an elastic Job's `parallelism` at what the gate has given it.

Left to itself the Job would replace a lost pod at once, and that pod would take the next GPUs ahead of the queue.
"""

import asyncio
from collections.abc import Callable

from tao_airflow.context import Context
from tao_airflow.engine.diagnosis.elastic import is_running
from tao_airflow.engine.queueing import admitting, queue_entries
from tao_airflow.engine.records import record_transition
from tao_airflow.job.model import TaoJob
from tao_airflow.pod.facts import current_ranks
from tao_airflow.state import labels
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.snapshot import JobSnapshot
from tao_airflow.state.updates import LogFn

# After a pod's failure the Job controller makes no other for 10 s, which doubles with each failure up to this.
_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 10.0, 600.0


class Resizer:
    def __init__(self, ctx: Context, log: LogFn, on_admitted: Callable[[], None]) -> None:
        self._ctx, self._log, self._on_admitted = ctx, log, on_admitted
        self._growing: asyncio.Task[int] | None = None
        self._patched_generation = 0  # Until the watch has shown a change of ours, the snapshots are out of date.
        self._told: set[str] | None = None

    def close(self) -> None:
        if self._growing:
            self._growing.cancel()
            self._growing = None

    async def check(self, attempt: Attempt, job: TaoJob, snapshot: JobSnapshot) -> float | None:
        """Returns the seconds after which to check again, if any."""
        ranks, manifest = current_ranks(attempt.pods), snapshot.job
        if not job.is_elastic or not manifest or attempt.outcome or attempt.wait or any(pod.ended_at for pod in ranks):
            self.close()
            return None
        await self._tell_departures(attempt)
        if not attempt.admission.size or manifest["metadata"].get("generation", 0) <= self._patched_generation:
            return None  # Without a size the gate cannot see the nodes, and pending pods are what brings new ones.
        size, nodes = manifest["spec"]["parallelism"], [pod.node for pod in ranks if pod.node]
        annotations, now = manifest["metadata"]["annotations"], self._ctx.now()
        if len(nodes) < size:
            self.close()
            expected_until = float(annotations.get(labels.GROWING_UNTIL, 0))
            if any(not pod.node for pod in ranks):  # Someone else has taken its room.
                expected_until = max(pod.created_at for pod in ranks) + self._ctx.settings.gang_timeout
            if now < expected_until:
                return expected_until - now
            await self._resize(attempt, snapshot, len(nodes), None)
            await queue_entries.end_growth(self._ctx, attempt)
        elif labels.GROWING_UNTIL in annotations:
            await self._resize(attempt, snapshot, size, None)
            await queue_entries.end_growth(self._ctx, attempt)
        elif self._growing and self._growing.done():
            more, self._growing = min(self._growing.result(), job.num_nodes - size), None
            await self._resize(attempt, snapshot, size + more, now + self._seconds_to_appear(attempt))
        elif size < job.num_nodes and not self._growing and all(map(is_running, ranks)):
            self._growing = asyncio.create_task(admitting.wait_to_grow(self._ctx, attempt, nodes))
            self._growing.add_done_callback(lambda _: self._on_admitted())
        return None

    def _seconds_to_appear(self, attempt: Attempt) -> float:
        left = [pod.ended_at or self._ctx.now() for pod in attempt.pods.values() if pod.left]
        backoff = min(_BACKOFF_SECONDS * 2 ** min(len(left) - 1, 10), _MAX_BACKOFF_SECONDS)
        return max(max(left, default=0) + backoff - self._ctx.now(), 0) + self._ctx.settings.gang_timeout

    async def _resize(self, attempt: Attempt, snapshot: JobSnapshot, size: int, growing_until: float | None) -> None:
        assert snapshot.job
        metadata = {"annotations": {labels.GROWING_UNTIL: growing_until and str(round(growing_until))}}
        changes = {"metadata": metadata, "spec": {"parallelism": size}}
        api = self._ctx.clusters[attempt.cluster]
        await api.patch("Job", attempt.namespace, attempt.id, changes, uid=attempt.job_uid)
        if size != (before := snapshot.job["spec"]["parallelism"]):
            self._patched_generation = snapshot.job["metadata"].get("generation", 0)
            await queue_entries.note_size(self._ctx, attempt, size)
            await self._tell(attempt, f"{'Growing' if size > before else 'Shrinking'} from {before} to {size} nodes.")

    async def _tell_departures(self, attempt: Attempt) -> None:
        left = {name: pod for name, pod in attempt.pods.items() if pod.left and pod.started_at}
        for name in sorted(left.keys() - self._told) if self._told is not None else ():
            why = left[name].disruption or "deleted"
            await self._tell(attempt, f"Rank {left[name].rank} on {left[name].node} was lost ({why}). The job goes on.")
        self._told = set(left)

    async def _tell(self, attempt: Attempt, message: str) -> None:
        self._log(message)
        await record_transition(self._ctx, attempt, "RUNNING", message)
