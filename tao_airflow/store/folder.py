"""The store in a folder, local or on a shared file system."""

import errno
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tao_airflow.errors import StoreUnavailable
from tao_airflow.store.clock import StoreClock
from tao_airflow.store.locks import Locks, lock_of


class FolderBackend:
    def __init__(self, root: Path, self_healing: Iterable[str] = ()) -> None:
        self.root = root
        self._locks, self._clock = Locks({root / key for key in self_healing}), StoreClock(self._stamp)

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
                found: list[bytes | None] = []

                def unless_there(old: bytes | None) -> bytes:
                    found.append(old)
                    return data if old is None else old

                self.update(key, unless_there)
                return found[-1] is None
            return True

    def update(self, key: str, change: Callable[[bytes | None], bytes]) -> bytes:
        """What changes nothing takes no lock."""
        path = self.root / key
        with self._explained():
            new = change(old := self.read(key))
            while new != old:
                with self._locks.turn(path) as draft:
                    if (current := self.read(key)) != old:
                        new = change(old := current)
                    try:
                        _write(draft, "r+b", new)
                        draft.replace(path)
                        break
                    except OSError as error:
                        if error.errno not in (errno.ENOENT, errno.ESTALE):  # Else it was overtaken, and starts again.
                            raise
            return new

    def shared_time(self, now: float) -> float:
        return self._clock.corrected(now)

    def _stamp(self) -> float:
        with self._explained(), tempfile.TemporaryFile(dir=self.root, prefix=".") as file:
            return os.fstat(file.fileno()).st_mtime

    def names(self, folder: str) -> list[str]:
        with self._explained():
            try:
                with os.scandir(self.root / folder) as entries:
                    return sorted(entry.name for entry in entries if entry.is_file() and entry.name[0] != ".")
            except FileNotFoundError:
                return []

    def sizes(self, folder: str) -> dict[str, int]:
        sizes, top = {}, self.root / folder
        with self._explained():
            for parent, _, names in os.walk(top):
                for path in (Path(parent, name) for name in names):
                    with suppress(FileNotFoundError):
                        sizes[path.relative_to(top).as_posix()] = path.stat().st_size
        return sizes

    def delete(self, key: str) -> None:
        with self._explained():
            for path in (self.root / key, lock_of(self.root / key)):
                path.unlink(missing_ok=True)

    def delete_folder(self, folder: str) -> None:
        shutil.rmtree(self.root / folder, ignore_errors=True)  # Another process may be deleting it too.

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            fix = "Make room on its disk" if is_full else "Make that folder writable for Airflow"
            raise StoreUnavailable(
                f"The store at {self.root} cannot be used: {error}. {fix}, or point [tao] store at another."
            ) from error


@contextmanager
def _draft(path: Path, data: bytes) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        _write(draft, "wb", data)
        yield draft
    finally:
        draft.unlink(missing_ok=True)


def _write(path: Path, mode: str, data: bytes) -> None:
    with path.open(mode) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
