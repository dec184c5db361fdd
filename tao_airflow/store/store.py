"""Records, attempts and their archives. Every call blocks, and every call can be repeated."""

import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast
from urllib.parse import unquote, urlsplit

import msgspec

from tao_airflow.errors import DamagedFile, InvalidInput, NewerFormat, StoreUnavailable
from tao_airflow.job.clouds import S3, cloud_of
from tao_airflow.job.documents.nested import Json
from tao_airflow.state.attempt import FORMAT_VERSION, Attempt, Phase
from tao_airflow.state.attempt_parts import LogStream
from tao_airflow.state.blame import Blames
from tao_airflow.state.ids import check_id, is_id, is_sweep_id
from tao_airflow.state.queue import GateQueue
from tao_airflow.state.record import Record
from tao_airflow.state.sites import ClusterRef
from tao_airflow.state.sweep import Sweep
from tao_airflow.state.usage import TeamHours
from tao_airflow.store.archive import Archive
from tao_airflow.store.backend import Backend
from tao_airflow.store.code import CodeStore
from tao_airflow.store.folder import FolderBackend
from tao_airflow.store.leases import LeaseStore
from tao_airflow.store.ledger import Ledger
from tao_airflow.store.notices import NoticeStore
from tao_airflow.store.obstore_backend import ObstoreBackend
from tao_airflow.store.removals import RemovalStore
from tao_airflow.store.s3 import S3Backend
from tao_airflow.store.unknown_fields import with_unknown_fields

T = TypeVar("T")
_QUEUE_KEY, _BLAMES_KEY = "queue.json", "nodes.json"


class _Versioned(msgspec.Struct):
    format_version: int = FORMAT_VERSION


class _JsonFile(_Versioned):
    value: Any = None


class _Point(msgspec.Struct):
    line: int
    kpi: dict[str, float] = {}


class _ProgressFile(_Versioned):
    value: list[_Point] | None = None


class _PlacesFile(_Versioned):
    value: list[Annotated[list[str], msgspec.Meta(min_length=3)]] = []


def is_outage(error: BaseException) -> bool:
    """A fault of one file is none: it does not pass by itself, and says nothing of the rest of the store."""
    of_one_file = PermissionError | NotADirectoryError | IsADirectoryError | FileExistsError
    return isinstance(error, StoreUnavailable) and not isinstance(error.__cause__, of_one_file)


class Store:
    def __init__(self, location: str, backend: Backend | None = None) -> None:
        """Without a `backend`, the one that `location` names."""
        self.conn_id: str | None = None
        self.folder: Path | None = None
        url = urlsplit(location)
        if (cloud := cloud_of(f"{url.scheme}://")) and url.hostname and url.password is None:
            conn_id, _, bucket = url.netloc.rpartition("@")
            self.conn_id = conn_id or None
            self.location = f"{url.scheme}://{bucket}{url.path}".rstrip("/")
            kind = S3Backend if cloud is S3 else ObstoreBackend
            self._backend: Backend = backend or kind(cloud, self.conn_id, bucket, url.path.strip("/"))
        else:
            self.folder = Path(unquote(url.path) if url.scheme == "file" else location).expanduser()
            if not self.folder.is_absolute():
                raise InvalidInput(
                    "[tao] store (or TAO_STATE_DIR) is neither an absolute folder nor s3://conn_id@bucket/prefix "
                    "(or gs://, az://). Set it to one of those; keys belong in the Connection."
                )
            self.location = str(self.folder)
            self._backend = backend or FolderBackend(self.folder, self_healing=[_QUEUE_KEY])
        self.code = CodeStore(self._backend, self.location)
        self.removals = RemovalStore(self._backend, self.location)
        self.leases = LeaseStore(self._backend)
        self.notices = NoticeStore(self._backend)
        self.ledger = Ledger(self._backend, self.location)

    @cached_property
    def identity(self) -> str:
        """Labels all that this store owns in a cluster, so that two Airflows can share a namespace."""
        return str(self.read_json("store") or self.update_json("store", lambda known: known or uuid.uuid4().hex[:16]))

    def open(self, attempt: Attempt, record: Record | None) -> Attempt | None:
        """Reserve the id. Returns the attempt saved under it with the same key, or None if the id is someone else's."""
        # The record first: ours is written after its attempt, which a racing opener may do between these reads.
        if self._backend.read(_record_key(attempt.id)) and not self._backend.read(_attempt_key(attempt.id)):
            return None
        self._backend.create(_attempt_key(attempt.id), _encode(attempt.to_stored()))
        saved = self.attempt(attempt.id)
        if saved.key != attempt.key:
            return None
        if saved.phase < Phase.CLEANED_UP:
            self._backend.create(f"active/{attempt.id}", b"")
            if record and saved.number == 1 and saved.job.get("tracking"):
                self._backend.create(f"untracked/{attempt.id}", b"")
        if record:
            self._backend.create(_record_key(attempt.id), _encode(record))
        return saved

    def record(self, job_id: str) -> Record:
        return self._decode(_record_key(job_id), self._backend.read(_record_key(job_id)), Record, job_id)

    def find_attempt(self, job_id: str) -> Attempt | None:
        data = self._backend.read(_attempt_key(job_id))
        return None if data is None else self._decode(_attempt_key(job_id), data, Attempt, job_id)

    def attempt(self, job_id: str) -> Attempt:
        if attempt := self.find_attempt(job_id):
            return attempt
        raise InvalidInput(
            f"Job {job_id} was submitted by another tool (platform {self.record(job_id).platform}), "
            "so only its record can be read here. Use that tool for its logs or to cancel it."
        )

    def latest_attempt(self, job_id: str) -> Attempt:
        """The last attempt of the job."""
        attempt = self.attempt(job_id)
        while attempt.retried_by:
            attempt = self.attempt(attempt.retried_by)
        return attempt

    def update_record(self, job_id: str, change: Callable[[Record], object]) -> Record:
        return self._update(_record_key(job_id), Record, change, job_id)

    def update_attempt(self, job_id: str, change: Callable[[Attempt], object]) -> Attempt:
        attempt = self._update(_attempt_key(job_id), Attempt, change, job_id)
        if attempt.phase == Phase.CLEANED_UP:
            self._backend.delete(f"active/{job_id}")
        return attempt

    def delete_helper(self, attempt: Attempt) -> None:
        """Remove a helper that nothing refers to."""
        self._backend.delete_folder(f"runs/{check_id(attempt.id)}")

    def ids(self) -> list[str]:
        return list(filter(is_id, self._json_files("jobs")))

    def active_ids(self) -> list[str]:
        """The attempts that are not cleaned up, found without reading every record."""
        return list(filter(is_id, self._backend.names("active")))

    def open_sweep(self, sweep: Sweep) -> Sweep | None:
        """Returns the sweep saved under its id with the same key, or None if the id is another's."""
        self._backend.create(_sweep_key(sweep.id), msgspec.json.encode(sweep))
        if (saved := self.sweep(sweep.id)).key != sweep.key:
            return None
        for folder in () if saved.outcome else ("active-sweeps", *["untracked"] * ("tracking" in saved.job)):
            self._backend.create(f"{folder}/{sweep.id}", b"")
        return saved

    def sweep(self, sweep_id: str) -> Sweep:
        return self._decode(_sweep_key(sweep_id), self._backend.read(_sweep_key(sweep_id)), Sweep, sweep_id)

    def has_sweep(self, sweep_id: str) -> bool:
        return is_id(sweep_id) and self._backend.read(_sweep_key(sweep_id)) is not None

    def update_sweep(self, sweep_id: str, change: Callable[[Sweep], object]) -> Sweep:
        key = _sweep_key(sweep_id)

        def rewrite(data: bytes | None) -> bytes:
            encode = _compact_encoder(data, sweep := self._decode(key, data, Sweep, sweep_id))
            change(sweep)
            return encode()

        sweep = self._decode(key, self._backend.update(key, rewrite), Sweep, sweep_id)
        if sweep.outcome and not sweep.secret.name:
            self._backend.delete(f"active-sweeps/{sweep_id}")
        return sweep

    def sweep_ids(self) -> list[str]:
        return list(filter(is_sweep_id, self._json_files("sweeps")))

    def active_sweep_ids(self) -> list[str]:
        return list(filter(is_sweep_id, self._backend.names("active-sweeps")))

    def untracked_ids(self) -> list[str]:
        """The jobs and sweeps whose end MLflow has yet to learn of."""
        return list(filter(is_id, self._backend.names("untracked")))

    def mark_tracked(self, either_id: str) -> None:
        self._backend.delete(f"untracked/{check_id(either_id)}")

    def archive(self, job_id: str, stream: LogStream) -> Archive:
        return Archive(self._backend, check_id(job_id), stream)

    def has_attempt(self, job_id: str) -> bool:
        """Also a damaged one."""
        return is_id(job_id) and self._backend.read(_attempt_key(job_id)) is not None

    def progress(self, job_id: str) -> list[Json]:
        """The status lines that the job has reported, those of earlier attempts first."""
        key = f"runs/{job_id}/progress.json"
        return self._points(key, self._backend.read(key))

    def update_progress(self, job_id: str, change: Callable[[list[Json]], list[Json]]) -> None:
        key = f"runs/{job_id}/progress.json"

        def rewrite(data: bytes | None) -> bytes:
            return msgspec.json.encode(_JsonFile(value=change(self._points(key, data, set_aside=True))))

        self._backend.update(key, rewrite)

    def _points(self, key: str, data: bytes | None, *, set_aside: bool = False) -> list[Json]:
        """Curves are not worth a stuck job, so a damaged file reads as one point that says so."""
        if data is None:
            return []
        try:
            self._decode(key, data, _ProgressFile)
        except DamagedFile:
            if set_aside:
                self._backend.create(f"{key}.damaged", data)
            return [{"line": -(2**40), "damage": f"{self.location}/{key} was damaged, so metrics may be missing."}]
        return self._decode(key, data, _JsonFile).value or []

    def repair_record(self, record: Record) -> None:
        """Puts it in the place of a damaged one, which is kept beside it."""
        key = _record_key(record.id)

        def rewrite(data: bytes | None) -> bytes:
            with suppress(DamagedFile):
                if data is not None and self._decode(key, data, Record):
                    return data
            self._backend.create(f"{key}.damaged", data or b"")
            return _encode(record)

        self._backend.update(key, rewrite)

    def queue(self, now: float) -> GateQueue:
        """A damaged one reads as empty, and its jobs join again."""
        queue = self._or_empty(_QUEUE_KEY, self._backend.read(_QUEUE_KEY), GateQueue)
        if queue.entries or queue.accounts:
            queue.drop_expired(self._backend.shared_time(now))
        return queue

    def update_queue(self, change: Callable[[GateQueue, float], object], clock: Callable[[], float]) -> GateQueue:
        """`change` gets the store's time at each try, since a write may lose many races."""

        def rewrite(data: bytes | None) -> bytes:
            queue, now = self._or_empty(_QUEUE_KEY, data, GateQueue), self._backend.shared_time(clock())
            encode = _compact_encoder(data if queue.entries else None, queue)
            queue.drop_expired(now)
            change(queue, now)
            queue.drop_expired(now)
            return encode()

        return self._or_empty(_QUEUE_KEY, self._backend.update(_QUEUE_KEY, rewrite), GateQueue)

    def team_hours(self) -> TeamHours:
        """The GPU-hours of ended attempts on each of the last 62 days at least. A damaged file reads as empty."""
        return self.ledger.team_hours()

    def blames(self, now: float) -> Blames:
        blames = self._or_empty(_BLAMES_KEY, self._backend.read(_BLAMES_KEY), Blames)
        blames.drop_expired(now)
        return blames

    def update_blames(self, change: Callable[[Blames], object], now: float) -> Blames:
        def rewrite(data: bytes | None) -> bytes:
            blames = self._or_empty(_BLAMES_KEY, data, Blames)
            blames.drop_expired(now)
            change(blames)
            return _encode(blames)

        return self._or_empty(_BLAMES_KEY, self._backend.update(_BLAMES_KEY, rewrite), Blames)

    def _or_empty(self, key: str, data: bytes | None, kind: type[T]) -> T:
        with suppress(DamagedFile):
            if data is not None:
                return self._decode(key, data, kind)
        return kind()

    def known_namespaces(self) -> list[tuple[ClusterRef, str]]:
        """Wherever a job has ever run."""
        data = self._backend.read("places.json")
        places = self._decode("places.json", data, _PlacesFile).value if data is not None else []
        return [(ClusterRef(conn_id, context), name) for conn_id, context, name, *_ in places]

    def add_known_namespace(self, cluster: ClusterRef, namespace: str) -> None:
        new = (cluster.conn_id, cluster.context, namespace)
        try:
            self.known_namespaces()
        except DamagedFile:  # It is only where the janitor looks for leftovers, and fills again.
            self._backend.create("places.json.damaged", self._backend.read("places.json") or b"")
            self.replace_json("places", [])
        self.update_json("places", lambda known: sorted({*map(tuple, known or ()), new}))

    def missing_guarantee(self) -> str:
        """Tries each kind of request. Returns what the store does wrong without an error, if anything."""
        name = uuid.uuid4().hex
        key = f"probes/{name}"
        seen: list[bytes | None] = []

        def overtaken(content: bytes | None) -> bytes:
            if not seen:
                self._backend.update(key, lambda _: b"second")
            seen.append(content)
            return b"third"

        self._backend.create(key, b"first")
        try:
            if self._backend.create(key, b"again"):
                return "overwrites a file that it was told only to create"
            if not self.folder:  # A folder's lock lets no write overtake another.
                self._backend.update(key, overtaken)
                if seen[-1] != b"second":
                    return "overwrites a file that has changed since it was read"
            return "" if name in self._backend.names("probes") else "does not list a file that was just written"
        finally:
            self._backend.delete(key)

    def read_json(self, name: str) -> Any:
        """A small versioned JSON value, or None."""
        data = self._backend.read(f"{name}.json")
        return None if data is None else self._decode(f"{name}.json", data, _JsonFile).value

    def update_json(self, name: str, change: Callable[[Any], Any]) -> Any:
        def rewrite(data: bytes | None) -> bytes:
            old = None if data is None else self._decode(f"{name}.json", data, _JsonFile).value
            return msgspec.json.encode(_JsonFile(value=change(old)))

        return self._decode(f"{name}.json", self._backend.update(f"{name}.json", rewrite), _JsonFile).value

    def replace_json(self, name: str, value: Any) -> None:
        """Whatever was there, also if it is damaged."""
        data = msgspec.json.encode(_JsonFile(value=value))
        self._backend.update(f"{name}.json", lambda _: data)

    def _json_files(self, folder: str) -> list[str]:
        return [name.removesuffix(".json") for name in self._backend.names(folder) if name.endswith(".json")]

    def _update(self, key: str, kind: type[T], change: Callable[[T], object], job_id: str) -> T:
        def rewrite(data: bytes | None) -> bytes:
            value = self._decode(key, data, kind, job_id)
            before = _as_stored(value)
            change(value)
            return _encode(with_unknown_fields(msgspec.json.decode(data or b""), before, _as_stored(value)))

        return self._decode(key, self._backend.update(key, rewrite), kind, job_id)

    def _decode(self, key: str, data: bytes | None, kind: type[T], job_id: str = "") -> T:
        if data is None:
            raise InvalidInput(
                f"There is no {'sweep' if kind is Sweep else 'job'} {job_id} in the store at {self.location}. "
                "Check the id with `tao-airflow list`, and that [tao] store is the same wherever jobs are handled. "
                "An old one may have been deleted by `gc --older-than` or [tao] keep_for."
            )
        try:
            version = msgspec.json.decode(data, type=_Versioned).format_version
            if version > FORMAT_VERSION:
                raise NewerFormat(
                    f"{self.location}/{key} has format {version}, and this release reads up to {FORMAT_VERSION}. "
                    "Upgrade tao-airflow here."
                )
            if kind is Attempt:
                return cast(T, Attempt.from_stored(msgspec.json.decode(data, type=dict[str, Any])))
            return msgspec.json.decode(data, type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise DamagedFile(
                f"{self.location}/{key} is damaged: {error}. It was left as it is; repair it or restore a backup."
            ) from None


def _record_key(job_id: str) -> str:
    return f"jobs/{check_id(job_id)}.json"


def _attempt_key(job_id: str) -> str:
    return f"runs/{check_id(job_id)}/run.json"


def _sweep_key(sweep_id: str) -> str:
    return f"sweeps/{check_id(sweep_id)}.json"


def _compact_encoder(data: bytes | None, value: object) -> Callable[[], bytes]:
    """For a large `value`, read from `data` and about to change. Merging is slow, and only for unknown fields."""
    if data is None or msgspec.json.encode(value) == data:
        return lambda: msgspec.json.encode(value)
    stored, before = msgspec.json.decode(data), msgspec.to_builtins(value)
    return lambda: msgspec.json.encode(with_unknown_fields(stored, before, msgspec.to_builtins(value)))


def _as_stored(value: object) -> Any:
    return value.to_stored() if isinstance(value, Attempt) else msgspec.to_builtins(value)


def _encode(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value), indent=2) + b"\n"
