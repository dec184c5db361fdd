"""Records, runs and their archives. Every call blocks, and every call can be repeated."""

import uuid
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

import msgspec

from tao_airflow.model.errors import InvalidInput, TaoError
from tao_airflow.model.ids import check_id, is_id
from tao_airflow.model.record import Record
from tao_airflow.model.run import FORMAT_VERSION, LogStream, Run
from tao_airflow.store.archive import Archive
from tao_airflow.store.backend import Backend
from tao_airflow.store.bucket import Bucket
from tao_airflow.store.folder import Folder

T = TypeVar("T")


class _Versioned(msgspec.Struct):
    format_version: int = FORMAT_VERSION


class _Note(_Versioned):
    value: Any = None


class Store:
    def __init__(self, location: str) -> None:
        self.location = location
        self.conn_id: str | None = None
        self.folder: Path | None = None
        self._backend: Backend
        url = urlsplit(location)
        if url.scheme == "s3" and url.hostname and url.password is None:
            conn_id, _, bucket = url.netloc.rpartition("@")
            self.conn_id = conn_id or None
            self.location = f"s3://{bucket}{url.path}".rstrip("/")
            self._backend = Bucket(self.conn_id, bucket, url.path.strip("/"))
            return
        self.folder = Path(unquote(url.path) if url.scheme == "file" else location).expanduser()
        if not self.folder.is_absolute():
            raise InvalidInput(
                "[tao] store (or TAO_STATE_DIR) is neither an absolute folder nor s3://conn_id@bucket/prefix. "
                "Set it to one of those; S3 keys belong in the Connection."
            )
        self.location = str(self.folder)
        self._backend = Folder(self.folder)

    @cached_property
    def identity(self) -> str:
        """Labels all that this store owns in a cluster, so that two Airflows can share a namespace."""
        return str(self.note("store") or self.update_note("store", lambda known: known or uuid.uuid4().hex[:16]))

    def open(self, run: Run, record: Record | None) -> Run | None:
        """Reserve the id. Returns the run saved under it with the same key, or None if the id is someone else's."""
        if not self._backend.read(_run_key(run.id)) and self._backend.read(_record_key(run.id)):
            return None
        self._backend.create(_run_key(run.id), _encode(run))
        saved = self.run(run.id)
        if saved.key != run.key:
            return None
        if not saved.settled:
            self._backend.create(f"active/{run.id}", b"")
        if record:
            self._backend.create(_record_key(run.id), _encode(record))
        return saved

    def record(self, job_id: str) -> Record:
        return self._decode(_record_key(job_id), self._backend.read(_record_key(job_id)), Record, job_id)

    def find_run(self, job_id: str) -> Run | None:
        data = self._backend.read(_run_key(job_id))
        return None if data is None else self._decode(_run_key(job_id), data, Run, job_id)

    def run(self, job_id: str) -> Run:
        if run := self.find_run(job_id):
            return run
        raise InvalidInput(
            f"Job {job_id} was submitted by another tool (platform {self.record(job_id).platform}), "
            "so only its record can be read here. Use that tool for its logs or to cancel it."
        )

    def latest(self, job_id: str) -> Run:
        """The last attempt of the job."""
        run = self.run(job_id)
        while run.retried_by:
            run = self.run(run.retried_by)
        return run

    def update_record(self, job_id: str, change: Callable[[Record], object]) -> Record:
        return self._update(_record_key(job_id), Record, change, job_id)

    def update_run(self, job_id: str, change: Callable[[Run], object]) -> Run:
        run = self._update(_run_key(job_id), Run, change, job_id)
        if run.settled:
            self._backend.delete(f"active/{job_id}")
        return run

    def forget(self, run: Run) -> None:
        """Remove a helper that nothing refers to."""
        self._backend.delete_folder(f"runs/{check_id(run.id)}")

    def ids(self) -> list[str]:
        stems = [name.removesuffix(".json") for name in self._backend.names("jobs") if name.endswith(".json")]
        return [stem for stem in stems if is_id(stem)]

    def active_ids(self) -> list[str]:
        """The runs that are not settled, found without reading every record."""
        return self._backend.names("active")

    def archive(self, job_id: str, stream: LogStream) -> Archive:
        return Archive(self._backend, check_id(job_id), stream)

    def note(self, name: str) -> Any:
        """A small versioned JSON value, or None."""
        data = self._backend.read(f"{name}.json")
        return None if data is None else self._decode(f"{name}.json", data, _Note).value

    def update_note(self, name: str, change: Callable[[Any], Any]) -> Any:
        def rewrite(data: bytes | None) -> bytes:
            old = None if data is None else self._decode(f"{name}.json", data, _Note).value
            return msgspec.json.encode(_Note(value=change(old)))

        return self._decode(f"{name}.json", self._backend.update(f"{name}.json", rewrite), _Note).value

    def replace_note(self, name: str, value: Any) -> None:
        """Whatever was there, also if it is damaged."""
        data = msgspec.json.encode(_Note(value=value))
        self._backend.update(f"{name}.json", lambda _: data)

    def _update(self, key: str, kind: type[T], change: Callable[[T], object], job_id: str) -> T:
        def rewrite(data: bytes | None) -> bytes:
            value = self._decode(key, data, kind, job_id)
            change(value)
            return _encode(value)

        return self._decode(key, self._backend.update(key, rewrite), kind, job_id)

    def _decode(self, key: str, data: bytes | None, kind: type[T], job_id: str = "") -> T:
        if data is None:
            raise InvalidInput(
                f"There is no job {job_id} in the store at {self.location}. "
                "Check the id with `tao-airflow list`, and that [tao] store is the same wherever jobs are handled."
            )
        try:
            version = msgspec.json.decode(data, type=_Versioned).format_version
            if version > FORMAT_VERSION:
                raise TaoError(
                    f"{self.location}/{key} has format {version}, and this release reads up to {FORMAT_VERSION}. "
                    "Upgrade tao-airflow here."
                )
            return msgspec.json.decode(data, type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise TaoError(
                f"{self.location}/{key} is damaged: {error}. It was left as it is; repair it or restore a backup."
            ) from None


def _record_key(job_id: str) -> str:
    return f"jobs/{check_id(job_id)}.json"


def _run_key(job_id: str) -> str:
    return f"runs/{check_id(job_id)}/run.json"


def _encode(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value), indent=2) + b"\n"
