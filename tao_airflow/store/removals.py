"""Deletes jobs from the store. That takes many calls, so a note comes first, by which any process can finish."""

from collections.abc import Collection
from contextlib import suppress

import msgspec

from tao_airflow.errors import DamagedFile, Refused
from tao_airflow.state.attempt import FORMAT_VERSION
from tao_airflow.state.ids import check_id, is_sweep_id
from tao_airflow.store.backend import Backend

_FOLDER = "deleting"


class Removal(msgspec.Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    ids: list[str]  # Of a sweep, attempts and helpers. The first names the whole.
    began_at: float
    code: list[str] = []  # The hashes of the archives that they use.
    task_files: dict[str, str] = {}  # By id. A task that was cleared has put another id in its file.


class RemovalStore:
    def __init__(self, backend: Backend, location: str) -> None:
        self._backend, self._location = backend, location

    def size(self, removal: Removal) -> int:
        """In bytes, without code."""
        records = sum(len(self._backend.read(_record_key(each)) or b"") for each in removal.ids)
        return records + sum(sum(self._backend.sizes(f"runs/{check_id(each)}").values()) for each in removal.ids)

    def begin(self, removal: Removal) -> None:
        self._backend.update(_note_key(removal.ids[0]), lambda _: msgspec.json.encode(removal))

    def withdraw(self, name: str) -> None:
        self._backend.delete(_note_key(name))

    def names(self) -> list[str]:
        """Of those that have begun."""
        return [name.removesuffix(".json") for name in self._backend.names(_FOLDER)]

    def find(self, name: str) -> Removal | None:
        try:
            data = self._backend.read(_note_key(name))
            return None if data is None else msgspec.json.decode(data, type=Removal)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise DamagedFile(f"{self._location}/{_note_key(name)} is damaged: {error}. Delete that file.") from None

    def is_under_way(self, job_id: str) -> bool:
        return any(job_id in removal.ids for removal in map(self.find, self.names()) if removal)

    def is_untouched(self, name: str) -> bool:
        """Nothing of it has been deleted yet."""
        return self._backend.read(_record_key(name)) is not None

    def finish(self, removal: Removal) -> None:
        """The records go first: one without its attempt would be listed as another tool's job."""
        reopened = {*self._backend.names("active"), *self._backend.names("active-sweeps")}
        ids = [each for each in removal.ids if each not in reopened]
        for each in ids:
            self._backend.delete(_record_key(each))
        for each in ids:
            self._backend.delete_folder(f"runs/{each}")
            if left := next(iter(self._backend.sizes(f"runs/{each}")), None):
                raise Refused(f"{self._location}/runs/{each}/{left} cannot be deleted. Check its folder's permissions.")
            for key in (f"tracking/{each}.json", f"notices/unnoticed/{each}", f"{_record_key(each)}.damaged"):
                self._backend.delete(key)
            for sha256 in removal.code:
                self._backend.delete(f"code/users/{check_id(sha256)}.{each}")
        for either_id, name in removal.task_files.items():
            key = f"tasks/{check_id(name)}.json"
            if either_id in ids and f'"{either_id}"'.encode() in (self._backend.read(key) or b""):
                self._backend.delete(key)
        self.withdraw(removal.ids[0])

    def prune_indexes(self, existing: Collection[str]) -> None:
        """Those of other releases too: in each, an entry begins with its id."""

        def pruned(data: bytes | None) -> bytes:
            with suppress(msgspec.DecodeError, UnicodeDecodeError, LookupError, TypeError):
                index = msgspec.json.decode(data or b"")
                return msgspec.json.encode(index | {"value": [row for row in index["value"] if row[0] in existing]})
            return data or b"{}"

        for folder in ("index", "recent"):
            for name in self._backend.names(folder):
                self._backend.update(f"{folder}/{name}", pruned)


def _record_key(either_id: str) -> str:
    return f"{'sweeps' if is_sweep_id(either_id) else 'jobs'}/{check_id(either_id)}.json"


def _note_key(name: str) -> str:
    return f"{_FOLDER}/{check_id(name)}.json"
