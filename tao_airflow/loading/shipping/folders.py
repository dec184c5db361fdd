"""What a folder holds that may be shipped: what git tracks, and what it would add."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from tao_airflow.errors import InvalidInput
from tao_airflow.loading.shipping.git import is_in_pruned_checkout, tracked_in
from tao_airflow.loading.shipping.ignoring import ignores_above, ignores_of, is_ignored
from tao_airflow.loading.shipping.private import has_private_name
from tao_airflow.state.left_out import Why

_NEVER = (".git", ".hg", ".svn", "__pycache__")


class CodeFile(NamedTuple):
    path: Path
    size: int
    is_executable: bool = False
    is_named: bool = False  # The job names this very file.
    link: str | None = None  # Relative, and within the code.
    is_tracked: bool = False
    is_ignored: bool = False  # It is shipped only because it is tracked.


def plain_file(path: Path) -> CodeFile:
    if not stat.S_ISREG((info := path.stat()).st_mode):
        raise InvalidInput(f"`code` names {path}, which is neither a folder nor a plain file.")
    return CodeFile(path, info.st_size, bool(info.st_mode & 0o111))


class Walk:
    """Gives each file by its path from the root, or else why it is left out. A folder's name ends in a slash."""

    def __init__(self, root: Path) -> None:
        self._root, self._is_all_tracked = root, is_in_pruned_checkout(root)
        self._is_submodule: dict[Path, bool] = {}
        self._tracked: set[Path] = set()  # With the folders that lead there.

    def __iter__(self) -> Iterator[tuple[str, CodeFile | Why]]:
        folders = [(self._root, ignores_above(self._root), False)]
        while folders:
            folder, ignores, is_hidden = folders.pop()
            if folder == self._root or (folder / ".git").exists():
                self._read_repository(folder)
            ignores = [*ignores, *ignores_of(folder)]
            for entry in _entries(folder):
                path, is_folder = Path(entry.path), entry.is_dir(follow_symlinks=False)
                name = self._name(path) + "/" * is_folder
                ignored = is_hidden or is_ignored(path, is_folder, ignores)
                tracked = self._is_all_tracked or path in self._tracked
                if ignored and not tracked:
                    yield from _ignored(name, path, is_folder)
                elif has_private_name(entry.name):
                    yield name, Why.PRIVATE
                elif is_folder:
                    folders.append((path, ignores, ignored))
                elif entry.is_symlink() or entry.is_file():
                    with suppress(FileNotFoundError):  # A temporary file may have gone since it was listed.
                        yield name, self._file(path, tracked, ignored)
        yield from self._absent()

    def _name(self, path: Path) -> str:
        return path.relative_to(self._root).as_posix()

    def _read_repository(self, folder: Path) -> None:
        self._is_submodule |= (found := tracked_in(folder))
        for path in found:
            while path != folder and path not in self._tracked:
                self._tracked.add(path)
                path = path.parent

    def _file(self, path: Path, tracked: bool, ignored: bool) -> CodeFile | Why:
        if not path.is_symlink():
            return plain_file(path)._replace(is_tracked=tracked, is_ignored=ignored)
        if (target := Path(os.path.realpath(path))).is_relative_to(self._root):
            return CodeFile(path, 0, link=os.path.relpath(target, path.parent), is_tracked=tracked, is_ignored=ignored)
        if ignored:
            return Why.OUTSIDE
        raise InvalidInput(
            f"The link {path} leads out of the job's code, to {target}. "
            "List it in .gitignore, or put a copy in its place."
        )

    def _absent(self) -> Iterator[tuple[str, Why]]:
        for path, is_submodule in self._is_submodule.items():
            if is_submodule and not (path.is_dir() and any(path.iterdir())):
                yield f"{self._name(path)}/", Why.SUBMODULE
            elif not os.path.lexists(path):
                yield self._name(path), Why.DELETED


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    entries = []
    with suppress(FileNotFoundError), os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    return [entry for entry in entries if entry.name not in _NEVER and not _is_virtual_environment(entry)]


def _is_virtual_environment(entry: os.DirEntry[str]) -> bool:
    return entry.is_dir() and os.path.isfile(f"{entry.path}/pyvenv.cfg")  # noqa: PTH113 (pathlib raises if denied)


def _ignored(name: str, path: Path, is_folder: bool) -> Iterator[tuple[str, Why]]:
    """A folder such as wandb/ or datasets/ has a package's name, and only its content tells whether it is one."""
    yield name, Why.OUTSIDE if path.is_symlink() and path.is_dir() else Why.IGNORED
    if is_folder and _holds_python(path):
        yield f"{name}*.py", Why.IGNORED


def _holds_python(folder: Path) -> bool:
    """By a look that a data set does not make slow."""
    with suppress(OSError), os.scandir(folder) as listing:
        return any(
            Path(each, "__init__.py").exists() if each.is_dir() else each.name.endswith(".py")
            for each in islice(listing, 200)
        )
    return False
