"""Records, attempts and their archives. Every call blocks, and every call can be repeated."""

import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, TypeVar
from urllib.parse import unquote, urlsplit

import msgspec

from tao_airflow.errors import DamagedFile, InvalidInput, StoreUnavailable
from tao_airflow.job.clouds import S3, cloud_of
from tao_airflow.state.attempt import Attempt, Phase
from tao_airflow.state.attempt_parts import LogStream
from tao_airflow.state.ids import check_id, is_id, is_sweep_id
from tao_airflow.state.record import Record
from tao_airflow.state.sites import ClusterRef
from tao_airflow.state.sweep import Sweep
from tao_airflow.store.archive import Archive
from tao_airflow.store.backend import Backend
from tao_airflow.store.code import CodeStore
from tao_airflow.store.decoding import JsonFile, Versioned, compact_encoder, decode, indented, indented_encoder
from tao_airflow.store.folder import FolderBackend
from tao_airflow.store.leases import LeaseStore
from tao_airflow.store.ledger import Ledger
from tao_airflow.store.notices import NoticeStore
from tao_airflow.store.obstore_backend import ObstoreBackend
from tao_airflow.store.removals import RemovalStore
from tao_airflow.store.s3 import S3Backend

T = TypeVar("T")
QUEUE_KEY = "queue.json"


class _PlacesFile(Versioned):
    value: tuple[Annotated[list[str], msgspec.Meta(min_length=3)], ...] = ()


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
            self.backend: Backend = backend or kind(cloud, self.conn_id, bucket, url.path.strip("/"))
        else:
            self.folder = Path(unquote(url.path) if url.scheme == "file" else location).expanduser()
            if not self.folder.is_absolute():
                raise InvalidInput(
                    "[tao] store (or TAO_STATE_DIR) is neither an absolute folder nor s3://conn_id@bucket/prefix "
                    "(or gs://, az://). Set it to one of those; keys belong in the Connection."
                )
            self.location = str(self.folder)
            self.backend = backend or FolderBackend(self.folder, self_healing=[QUEUE_KEY])
        self.code = CodeStore(self.backend, self.location)
        self.removals = RemovalStore(self.backend, self.location)
        self.leases = LeaseStore(self.backend)
        self.notices = NoticeStore(self.backend)
        self.ledger = Ledger(self.backend, self.location)

    @cached_property
    def identity(self) -> str:
        """Labels all that this store owns in a cluster, so that two Airflows can share a namespace."""
        return str(self.read_json("store") or self.update_json("store", lambda known: known or uuid.uuid4().hex[:16]))

    def path_of(self, key: str) -> str:
        return f"{self.location}/{key}"

    def open(self, attempt: Attempt, record: Record | None) -> Attempt | None:
        """Reserve the id. Returns the attempt saved under it with the same key, or None if the id is someone else's."""
        # The record first: ours is written after its attempt, which a racing opener may do between these reads.
        if self.backend.read(_record_key(attempt.id)) and not self.backend.read(_attempt_key(attempt.id)):
            return None
        self.backend.create(_attempt_key(attempt.id), indented(attempt.to_stored()))
        saved = self.attempt(attempt.id)
        if saved.key != attempt.key:
            return None
        if saved.phase < Phase.CLEANED_UP:
            self.backend.create(f"active/{attempt.id}", b"")
            if record and saved.number == 1 and saved.job.get("tracking"):
                self.backend.create(f"untracked/{attempt.id}", b"")
        if record:
            self.backend.create(_record_key(attempt.id), indented(record))
        return saved

    def record(self, job_id: str) -> Record:
        return self._decode(_record_key(job_id), self.backend.read(_record_key(job_id)), Record, job_id)

    def find_attempt(self, job_id: str) -> Attempt | None:
        data = self.backend.read(_attempt_key(job_id))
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
            self.backend.delete(f"active/{job_id}")
        return attempt

    def delete_helper(self, attempt: Attempt) -> None:
        """Remove a helper that nothing refers to."""
        self.backend.delete_folder(f"runs/{check_id(attempt.id)}")

    def ids(self) -> list[str]:
        return list(filter(is_id, self._json_files("jobs")))

    def active_ids(self) -> list[str]:
        """The attempts that are not cleaned up, found without reading every record."""
        return list(filter(is_id, self.backend.names("active")))

    def open_sweep(self, sweep: Sweep) -> Sweep | None:
        """Returns the sweep saved under its id with the same key, or None if the id is another's."""
        self.backend.create(_sweep_key(sweep.id), msgspec.json.encode(sweep))
        if (saved := self.sweep(sweep.id)).key != sweep.key:
            return None
        for folder in () if saved.outcome else ("active-sweeps", *["untracked"] * ("tracking" in saved.job)):
            self.backend.create(f"{folder}/{sweep.id}", b"")
        return saved

    def sweep(self, sweep_id: str) -> Sweep:
        return self._decode(_sweep_key(sweep_id), self.backend.read(_sweep_key(sweep_id)), Sweep, sweep_id)

    def has_sweep(self, sweep_id: str) -> bool:
        return is_id(sweep_id) and self.backend.read(_sweep_key(sweep_id)) is not None

    def update_sweep(self, sweep_id: str, change: Callable[[Sweep], object]) -> Sweep:
        sweep = self._update(_sweep_key(sweep_id), Sweep, change, sweep_id)
        if sweep.outcome and not sweep.secret.name:
            self.backend.delete(f"active-sweeps/{sweep_id}")
        return sweep

    def sweep_ids(self) -> list[str]:
        return list(filter(is_sweep_id, self._json_files("sweeps")))

    def active_sweep_ids(self) -> list[str]:
        return list(filter(is_sweep_id, self.backend.names("active-sweeps")))

    def untracked_ids(self) -> list[str]:
        """The jobs and sweeps whose end MLflow has yet to learn of."""
        return list(filter(is_id, self.backend.names("untracked")))

    def mark_tracked(self, either_id: str) -> None:
        self.backend.delete(f"untracked/{check_id(either_id)}")

    def archive(self, job_id: str, stream: LogStream) -> Archive:
        return Archive(self.backend, check_id(job_id), stream)

    def has_attempt(self, job_id: str) -> bool:
        """Also a damaged one."""
        return is_id(job_id) and self.backend.read(_attempt_key(job_id)) is not None

    def repair_record(self, record: Record) -> None:
        """Puts it in the place of a damaged one, which is kept beside it."""
        key = _record_key(record.id)

        def rewrite(data: bytes | None) -> bytes:
            with suppress(DamagedFile):
                if data is not None and self._decode(key, data, Record):
                    return data
            self.backend.create(f"{key}.damaged", data or b"")
            return indented(record)

        self.backend.update(key, rewrite)

    def known_namespaces(self) -> list[tuple[ClusterRef, str]]:
        """Wherever a job has ever run."""
        data = self.backend.read("places.json")
        places = self._decode("places.json", data, _PlacesFile).value if data is not None else ()
        return [(ClusterRef(conn_id, context), name) for conn_id, context, name, *_ in places]

    def add_known_namespace(self, cluster: ClusterRef, namespace: str) -> None:
        new = (cluster.conn_id, cluster.context, namespace)
        try:
            self.known_namespaces()
        except DamagedFile:  # It is only where the janitor looks for leftovers, and fills again.
            self.backend.create("places.json.damaged", self.backend.read("places.json") or b"")
            self.replace_json("places", [])
        self.update_json("places", lambda known: sorted({*map(tuple, known or ()), new}))

    def read_json(self, name: str) -> Any:
        """A small versioned JSON value, or None."""
        return self._value(name, self.backend.read(f"{name}.json"))

    def update_json(self, name: str, change: Callable[[Any], Any]) -> Any:
        def rewrite(data: bytes | None) -> bytes:
            return msgspec.json.encode(JsonFile(value=change(self._value(name, data))))

        return self._value(name, self.backend.update(f"{name}.json", rewrite))

    def replace_json(self, name: str, value: Any) -> None:
        """Whatever was there, also if it is damaged."""
        data = msgspec.json.encode(JsonFile(value=value))
        self.backend.update(f"{name}.json", lambda _: data)

    def read_expendable(self, name: str, kind: type[T]) -> T:
        """A JSON value that is not worth a stuck job. One that is missing or damaged reads as `kind()`."""
        return self._value_or_empty(name, self.backend.read(f"{name}.json"), kind)

    def update_expendable(self, name: str, kind: type[T], change: Callable[[T], T]) -> T:
        tries: list[T] = []

        def rewrite(data: bytes | None) -> bytes:
            tries.append(change(self._value_or_empty(name, data, kind)))
            return msgspec.json.encode(JsonFile(value=tries[-1]))

        self.backend.update(f"{name}.json", rewrite)
        return tries[-1]

    def _value(self, name: str, data: bytes | None) -> Any:
        return None if data is None else self._decode(f"{name}.json", data, JsonFile).value

    def _value_or_empty(self, name: str, data: bytes | None, kind: type[T]) -> T:
        with suppress(DamagedFile, msgspec.ValidationError):
            return msgspec.convert(self._value(name, data), kind, str_keys=True)
        return kind()

    def _json_files(self, folder: str) -> list[str]:
        return [name.removesuffix(".json") for name in self.backend.names(folder) if name.endswith(".json")]

    def _update(self, key: str, kind: type[T], change: Callable[[T], object], job_id: str) -> T:
        def rewrite(data: bytes | None) -> bytes:
            value = self._decode(key, data, kind, job_id)
            encode = (compact_encoder if kind is Sweep else indented_encoder)(data, value)
            change(value)
            return encode()

        return self._decode(key, self.backend.update(key, rewrite), kind, job_id)

    def _decode(self, key: str, data: bytes | None, kind: type[T], job_id: str = "") -> T:
        if data is None:
            raise InvalidInput(
                f"There is no {'sweep' if kind is Sweep else 'job'} {job_id} in the store at {self.location}. "
                "Check the id with `tao-airflow list`, and that [tao] store is the same wherever jobs are handled. "
                "An old one may have been deleted by `gc --older-than` or [tao] keep_for."
            )
        return decode(self.path_of(key), data, kind)


def _record_key(job_id: str) -> str:
    return f"jobs/{check_id(job_id)}.json"


def _attempt_key(job_id: str) -> str:
    return f"runs/{check_id(job_id)}/run.json"


def _sweep_key(sweep_id: str) -> str:
    return f"sweeps/{check_id(sweep_id)}.json"
