"""Every job in a line, for lists. A job that has ended never changes, so its line is made once and saved in the store.

The saved index is only a cache: it can be deleted at any time, and no job's own path writes it.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from datetime import UTC, datetime

import msgspec

from tao_airflow.lifecycle.reports import history, summarise
from tao_airflow.lifecycle.site import Site
from tao_airflow.model.errors import InvalidInput, TaoError, Unavailable
from tao_airflow.model.record import State
from tao_airflow.model.run import TaskRef
from tao_airflow.rules.progress import gpu_seconds
from tao_airflow.store.store import Store

_NOTE = "index/jobs-1"  # Another shape of Entry takes another name, so that two releases can share a store.
_READERS = 3  # For each of the two chores, which leaves some of the Site's threads to requests.
_SAVE_EVERY = 60.0


class Entry(msgspec.Struct, array_like=True):
    """One attempt. What only our runs know is None for another tool's record."""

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
    final: bool = False
    # These two are kept only until the entry is final.
    message: str = ""
    helpers: tuple[str, ...] = ()


def entry_of(store: Store, job_id: str) -> Entry | None:
    """Blocks on the store. None for what has no record, such as a helper."""
    try:
        run = store.find_run(job_id)  # First: the record of a run that is settled has had its last write.
        if run and run.role != "job":
            return None
        record = store.record(job_id)
        summary = summarise(record, run, history(store, job_id) if run else [])
    except Unavailable:
        raise
    except InvalidInput:
        return None
    except TaoError as error:
        return Entry(job_id, "UNKNOWN", "Unreadable", message=str(error))
    entry = Entry(job_id, record.state, summary["reason"], record.image)
    entry.submitted_at, entry.retry_of = _seconds(record.submitted_at), record.retry_of
    if run is None:
        entry.final = record.terminal_state is not None
        entry.ended_at = _seconds(record.transitions[-1].ts) if entry.final and record.transitions else None
        return entry
    counts = {key: value for key, value in (summary["progress"] or {}).items() if isinstance(value, int)}
    entry.epoch, entry.max_epoch = counts.get("epoch"), counts.get("max_epoch")
    entry.gpu_hours = round((gpu_seconds(run, time.time()) - run.earlier_gpu_seconds) / 3600, 6)
    entry.running_seconds, entry.ended_at = summary["seconds"]["running"], run.ended_at
    entry.num_nodes, entry.gpu_count, entry.attempt = summary["num_nodes"], summary["gpu_count"], run.attempt
    entry.namespace, entry.task, entry.final = run.namespace, run.owner or run.origin, run.settled
    if not entry.final:
        entry.message, entry.helpers = summary["message"], tuple(run.helpers)
    return entry


def _seconds(timestamp: str) -> float:
    try:
        moment = datetime.fromisoformat(timestamp)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except ValueError:
        return 0.0


class _Chore:
    """Work that is done on demand, and after which it rests `rest` times as long as it took."""

    def __init__(self, work: Callable[[], Awaitable[None]], rest: float) -> None:
        self._work, self._rest = work, rest
        self._due = 0.0
        self.task: asyncio.Task[None] | None = None
        self.fault: TaoError | None = None

    def start(self) -> asyncio.Task[None]:
        if self.task is None or (self.task.done() and time.monotonic() >= self._due):
            self.task = asyncio.create_task(self._run())
        return self.task

    async def _run(self) -> None:
        began = time.monotonic()
        try:
            await self._work()
        except TaoError as error:
            self.fault = error
        else:
            self.fault, self._due = None, time.monotonic() + min(self._rest * (time.monotonic() - began), 60)


class JobIndex:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._entries: dict[str, Entry] = {}
        self._unsaved, self._saved_at = False, -math.inf
        self._loading = _Chore(self._load, 0)
        self._loaded = False
        # Listing 10,000 keys on S3 takes seconds, so the live jobs are found apart from that, by their markers.
        self._live, self._others = _Chore(self._follow_live, 2), _Chore(self._scan, 15)

    async def entries(self, within: float = 0.4) -> tuple[list[Entry], bool]:
        """In no order, and whether they are up to date. What takes longer than `within` seconds goes on afterwards."""
        await self._require_saved()
        done, pending = await asyncio.wait([self._live.start(), self._others.start()], timeout=within)
        for task in done:
            task.result()
        if fault := self._live.fault or self._others.fault:
            raise fault
        return list(self._entries.values()), not pending

    async def warm_up(self) -> None:
        """Returns when the saved index and the live jobs are read. The search for others goes on."""
        await self._require_saved()
        await asyncio.shield(self._live.start())
        self._others.start()

    def close(self) -> None:
        for chore in (self._loading, self._live, self._others):
            if chore.task:
                chore.task.cancel()

    async def _require_saved(self) -> None:
        if not self._loaded:
            await asyncio.shield(self._loading.start())
            if self._loading.fault:
                raise self._loading.fault

    async def _load(self) -> None:
        def load() -> list[Entry]:
            try:
                return msgspec.convert(self._site.store.note(_NOTE) or [], list[Entry])
            except (Unavailable, InvalidInput):
                raise
            except (TaoError, msgspec.ValidationError):
                return []

        self._entries = {entry.id: entry for entry in await self._site.stored(load)}
        self._loaded = True

    async def _follow_live(self) -> None:
        active = await self._site.stored(self._site.store.active_ids)
        await self._read({*active, *(each.id for each in self._entries.values() if each.attempt and not each.final)})

    async def _scan(self) -> None:
        """Finds what the markers do not tell: other tools' records, deleted ones, and jobs that ended unseen."""
        known = dict(self._entries)
        ids = set(await self._site.stored(self._site.store.ids))
        for job_id in known.keys() - ids:
            self._entries.pop(job_id, None)
            self._unsaved = True
        await self._read(ids - {each.id for each in self._entries.values() if each.final or each.attempt})
        await self._save()

    async def _read(self, ids: Iterable[str]) -> None:
        remaining = iter(ids)

        async def reader() -> None:
            for job_id in remaining:
                if (old := self._entries.get(job_id)) and old.final:
                    continue
                entry = await self._site.stored(entry_of, self._site.store, job_id)
                if entry is None:
                    self._entries.pop(job_id, None)
                elif not ((old := self._entries.get(job_id)) and old.final):  # The other chore may have been faster.
                    self._entries[job_id] = entry
                    self._unsaved |= entry.final

        for result in await asyncio.gather(*(reader() for _ in range(_READERS)), return_exceptions=True):
            if result:
                raise result

    async def _save(self) -> None:
        if self._unsaved and time.monotonic() - self._saved_at >= _SAVE_EVERY:
            self._unsaved, self._saved_at = False, time.monotonic()
            final = [entry for entry in self._entries.values() if entry.final]
            with suppress(TaoError):  # An API server may be allowed only to read the store.
                await asyncio.to_thread(self._site.store.replace_note, _NOTE, final)
