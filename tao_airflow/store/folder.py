"""The store in a folder, local or on a shared file system."""

import fcntl
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tao_airflow.errors import StoreUnavailable


class FolderBackend:
    def __init__(self, root: Path) -> None:
        self.root = root

    def read(self, key: str) -> bytes | None:
        with self._explained():
            try:
                return (self.root / key).read_bytes()
            except FileNotFoundError:
                return None

    def create(self, key: str, data: bytes) -> bool:
        path = self.root / key
        with self._explained(), _draft(path, data) as draft:
            try:
                os.link(draft, path)
            except FileExistsError:
                return False
            except OSError:  # SMB and most FUSE file systems have no hard links.
                with _locked(path):
                    if path.exists():
                        return False
                    draft.replace(path)
            return True

    def update(self, key: str, change: Callable[[bytes | None], bytes]) -> bytes:
        path = self.root / key
        with self._explained(), _locked(path):
            old = self.read(key)
            new = change(old)
            if new != old:
                with _draft(path, new) as draft:
                    draft.replace(path)
            return new

    def names(self, folder: str) -> list[str]:
        with self._explained():
            try:
                with os.scandir(self.root / folder) as entries:
                    return sorted(entry.name for entry in entries if entry.is_file() and entry.name[0] != ".")
            except FileNotFoundError:
                return []

    def delete(self, key: str) -> None:
        with self._explained():
            for path in (self.root / key, _lock_of(self.root / key)):
                path.unlink(missing_ok=True)

    def delete_folder(self, folder: str) -> None:
        shutil.rmtree(self.root / folder, ignore_errors=True)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreUnavailable(
                f"The store at {self.root} cannot be used: {error}. "
                "Make that folder writable for Airflow, or point [tao] store at another."
            ) from error


@contextmanager
def _draft(path: Path, data: bytes) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        yield draft
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with _lock_of(path).open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _lock_of(path: Path) -> Path:
    """NVIDIA's tools lock the same file, so they and we can update one record."""
    return path.with_name(f".{path.name}.lock")
