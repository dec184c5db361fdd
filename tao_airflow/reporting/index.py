"""Every job in a line, for lists. A job that has ended never changes, so its line is made once and saved in the store.

The saved index is only a cache: it can be deleted at any time, and no job's own path writes it.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from datetime import UTC, datetime

import msgspec

from tao_airflow.concurrency import for_each
from tao_airflow.context import Context
from tao_airflow.errors import DamagedFile, InvalidInput, MissingConnection, NewerFormat, TaoError
from tao_airflow.reporting.status import summarise
from tao_airflow.retrying import monotonic
from tao_airflow.state.attempt import Phase, Role
from tao_airflow.state.lease import Holders, is_unwatched
from tao_airflow.state.record import State
from tao_airflow.state.sites import ClusterRef
from tao_airflow.state.task_ref import TaskRef
from tao_airflow.store.progress import read_progress
from tao_airflow.store.store import Store, is_outage
from tao_airflow.training.metric_names import main_metric
from tao_airflow.training.tao.invocation import ranked_by

INDEX_FILE = "index/jobs-5"  # Another shape of IndexEntry takes another name, so that two releases can share a store.
_READERS = 3  # For each of the two tasks, which leaves some of the store's threads to requests.
_SAVE_INTERVAL_SECONDS = 60.0


class IndexEntry(msgspec.Struct, array_like=True):
    """One attempt. What only our attempts know is None for another tool's record."""

    id: str
    state: State
    reason: str | None = None
    image: str = ""
    submitted_at: float = 0.0
    ended_at: float | None = None
    running_seconds: float | None = None
    gpu_hours: float | None = None  # Without those of earlier attempts, so that entries add up.
    epoch: int | None = None
    max_epoch: int | None = None
    num_nodes: int | None = None
    gpu_count: int | None = None
    attempt: int | None = None
    retry_of: str | None = None
    namespace: str | None = None
    task: TaskRef | None = None
    name: str | None = None
    tags: dict[str, str] = {}
    step: int | None = None
    metric: str | None = None
    value: float | None = None
    utilization: float | None = None
    idle_gpu_hours: float | None = None
    findings: tuple[str, ...] = ()
    owner: str | None = None
    team: str | None = None
    conn_id: str | None = None
    final: bool = False
    # The rest is kept only until the entry is final.
    message: str = ""
    helpers: tuple[str, ...] = ()
    cluster: ClusterRef | None = None
    lease_id: str | None = None  # Set if somebody should hold a lease on it.
    avoiding: str = ""
    working_gpus: int | None = None

    def is_unwatched(self, holders: Holders) -> bool:
        return self.lease_id is not None and self.lease_id not in holders


def entry_of(store: Store, job_id: str, now: float, holders: Holders) -> IndexEntry | None:
    """Blocks on the store. None for what has no record, such as a helper."""
    try:
        attempt = store.find_attempt(job_id)  # First, as the record's last write comes before the attempt's.
        if attempt and attempt.role != Role.JOB:
            return None
        record = store.record(job_id)
        summary = summarise(record, attempt, read_progress(store, job_id) if attempt else [], now, holders)
    except InvalidInput:
        return None
    except Exception as error:
        if is_outage(error) or isinstance(error, MissingConnection):
            raise
        return IndexEntry(job_id, "UNKNOWN", "Unreadable", message=str(error))
    entry = IndexEntry(job_id, record.state, summary["reason"], record.image)
    entry.submitted_at, entry.retry_of = _seconds(record.submitted_at), record.retry_of
    if attempt is None:
        entry.final = record.terminal_state is not None
        entry.ended_at = _seconds(record.transitions[-1].ts) if entry.final and record.transitions else None
        return entry
    counts = {key: int(value) for key, value in (summary["progress"] or {}).items() if isinstance(value, int | float)}
    entry.epoch, entry.max_epoch = counts.get("epoch"), counts.get("max_epoch")
    entry.name, entry.tags, entry.step = summary["name"], summary["tags"], counts.get("step")
    entry.metric = main_metric(ranked_by(attempt.job), summary["metrics"])
    entry.value = summary["metrics"].get(entry.metric)
    entry.owner, entry.team, entry.conn_id = attempt.user, attempt.team, summary["cluster"]
    entry.gpu_hours = summary["attempt_gpu_hours"]
    entry.running_seconds, entry.ended_at = summary["seconds"]["running"], attempt.ended_at
    entry.num_nodes, entry.gpu_count, entry.attempt = summary["num_nodes"], summary["gpu_count"], attempt.number
    entry.namespace, entry.task, entry.final = (
        attempt.namespace,
        attempt.owner or attempt.origin,
        attempt.phase == Phase.CLEANED_UP,
    )
    if use := attempt.gpus:
        entry.utilization, entry.idle_gpu_hours = use.utilization, use.idle_gpu_hours
        entry.findings = tuple(dict.fromkeys(each.kind for each in use.findings))
        entry.working_gpus = None if attempt.outcome or attempt.wait else use.working
    if not entry.final:
        entry.message, entry.helpers = summary["message"], tuple(attempt.helpers)
        entry.cluster = None if attempt.is_unplaced else attempt.cluster
        entry.lease_id = attempt.first_id if not attempt.outcome and is_unwatched(attempt, {}, now) else None
        entry.avoiding = attempt.avoidance.note
    return entry


def _seconds(timestamp: str) -> float:
    try:
        moment = datetime.fromisoformat(timestamp)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except ValueError:
        return 0.0


class _ThrottledTask:
    """Work that is done on demand, and after which it rests `rest` times as long as it took."""

    def __init__(self, work: Callable[[], Awaitable[None]], rest: float) -> None:
        self._work, self._rest = work, rest
        self._due = 0.0
        self.task: asyncio.Task[None] | None = None
        self.error: TaoError | None = None

    def start(self) -> asyncio.Task[None]:
        if self.task is None or (self.task.done() and monotonic() >= self._due):
            self.task = asyncio.create_task(self._run())
        return self.task

    async def _run(self) -> None:
        began = monotonic()
        try:
            await self._work()
        except TaoError as error:
            self.error = error
        else:
            self.error, self._due = None, monotonic() + min(self._rest * (monotonic() - began), 60)


class JobIndex:
    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._entries: dict[str, IndexEntry] = {}
        self._unsaved, self._saved_at = False, -math.inf
        self._loading = _ThrottledTask(self._load, 0)
        self._loaded = False
        # Listing 10,000 keys on S3 takes seconds, so the live jobs are found apart from that, by their markers.
        self._live, self._others = _ThrottledTask(self._follow_live, 2), _ThrottledTask(self._scan, 15)

    async def entries(self, within: float = 0.4) -> tuple[list[IndexEntry], bool]:
        """In no order, and whether they are up to date. What takes longer than `within` seconds goes on afterwards."""
        await self._require_saved()
        done, pending = await asyncio.wait([self._live.start(), self._others.start()], timeout=within)
        for task in done:
            task.result()
        if error := self._live.error or self._others.error:
            raise error
        return list(self._entries.values()), not pending

    async def warm_up(self) -> None:
        """Returns when the saved index and the live jobs are read. The search for others goes on."""
        await self._require_saved()
        await asyncio.shield(self._live.start())
        self._others.start()

    def close(self) -> None:
        for task in (self._loading, self._live, self._others):
            if task.task:
                task.task.cancel()

    async def _require_saved(self) -> None:
        if not self._loaded:
            await asyncio.shield(self._loading.start())
            if self._loading.error:
                raise self._loading.error

    async def _load(self) -> None:
        def load() -> list[IndexEntry]:
            try:
                return msgspec.convert(self._ctx.store.blocking.read_json(INDEX_FILE) or [], list[IndexEntry])
            except (DamagedFile, NewerFormat, msgspec.ValidationError):
                return []

        self._entries = {entry.id: entry for entry in await self._ctx.store.call(load)}
        self._loaded = True

    async def _follow_live(self) -> None:
        active = await self._ctx.store.active_ids()
        await self._read({*active, *(each.id for each in self._entries.values() if each.attempt and not each.final)})

    async def _scan(self) -> None:
        """Finds what the markers do not tell: other tools' records, deleted ones, and jobs that ended unseen."""
        known = dict(self._entries)
        ids = set(await self._ctx.store.ids())
        for job_id in known.keys() - ids:
            self._entries.pop(job_id, None)
            self._unsaved = True
        await self._read(ids - {each.id for each in self._entries.values() if each.final or each.attempt})
        await self._save()

    async def _read(self, ids: Iterable[str]) -> None:
        holders = await self._ctx.store.lease_holders(self._ctx.now())

        async def read(job_id: str) -> None:
            if (old := self._entries.get(job_id)) and old.final:
                return
            entry = await self._ctx.store.query(entry_of, job_id, self._ctx.now(), holders)
            if entry is None:
                self._entries.pop(job_id, None)
            elif not ((old := self._entries.get(job_id)) and old.final):  # The other task may have been faster.
                self._entries[job_id] = entry
                self._unsaved |= entry.final

        await for_each(ids, read, _READERS)

    async def _save(self) -> None:
        if self._unsaved and monotonic() - self._saved_at >= _SAVE_INTERVAL_SECONDS:
            self._unsaved, self._saved_at = False, monotonic()
            final = [entry for entry in self._entries.values() if entry.final]
            with suppress(TaoError):  # An API server may be allowed only to read the store.
                await asyncio.to_thread(self._ctx.store.blocking.replace_json, INDEX_FILE, final)
