"""Which files of a job's `code` are shipped."""

import json
import os
import re
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec

from tao_airflow.errors import InvalidInput

MAX_BYTES, MAX_FILES = 256 << 20, 50_000
_NEVER = (".git", ".hg", ".svn", "__pycache__")
_PRIVATE = (
    *(".env", ".env.*", "*.env", ".envrc", ".netrc", "_netrc", ".pypirc", ".npmrc", ".pgpass", ".git-credentials"),
    *(".aws", ".azure", ".docker", ".gnupg", ".kube", ".ngc", ".ssh", "kubeconfig", "*.kubeconfig"),
    *("id_rsa", "id_dsa", "id_ecdsa", "id_ed25519", "*.p12", "*.pfx", "*.ppk", "*.jks"),
)
_SAMPLES = (".example", ".sample", ".template")
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----(?:\s|\\[rn])+[\w+/:-]{8}")
_HEAD_BYTES = 16 << 10
_Ignores = list[tuple[Path, GitIgnoreSpec]]


class CodeFile(NamedTuple):
    path: Path
    size: int
    is_executable: bool = False
    is_named: bool = False  # The job names this very file.
    link: str | None = None  # Relative, and within the code.

    @property
    def is_private(self) -> bool:
        return _is_private(self.path.name) or _holds_private_key(self.path)


@dataclass
class Selection:
    files: dict[str, CodeFile] = field(default_factory=dict)  # By their path in the pod's working directory.
    private: list[str] = field(default_factory=list)  # Left out, as they may hold credentials.

    @property
    def warnings(self) -> list[str]:
        left_out = ", ".join(map(repr, self.private[:10])) + ", and more" * (len(self.private) > 10)
        advice = "Pass credentials in `secrets`, or name such a file itself in `code`."
        return [f"Left out of the code, as they may hold credentials: {left_out}. {advice}"] * bool(self.private)


def select_files(paths: Sequence[str]) -> Selection:
    """A folder's content lands in the working directory, as does a file. What is named is shipped in any case."""
    selection = Selection()
    try:
        for path in map(Path, paths):
            for name, file in _in_folder(path.resolve(), selection) if path.is_dir() else [_named(path)]:
                _add(selection, name, file)
        _refuse_too_large(selection)
        for name, file in list(selection.files.items()):
            if not file.is_named and not file.link and _holds_private_key(file.path):
                del selection.files[name]
                selection.private.append(name)
    except OSError as error:
        raise InvalidInput(f"The job's code cannot be read: {error}. Check the paths in `code`.") from None
    selection.private = [name for name in selection.private if name not in selection.files]
    if not selection.files:
        raise InvalidInput(f"The job's code, {', '.join(paths)}, has no file to ship. Check the path and .gitignore.")
    return selection


def _add(selection: Selection, name: str, file: CodeFile) -> None:
    known = selection.files.setdefault(name, file)
    if file.is_named:
        selection.files[name] = file
    if known is not file and known.path.resolve() != file.path.resolve():
        raise InvalidInput(f"`code` has two files that would both be {name!r}: {known.path} and {file.path}. Keep one.")
    if len(selection.files) > MAX_FILES:
        raise InvalidInput(
            f"The job's code has more than {MAX_FILES:,} files, as in {file.path.parent}. "
            "List data in .gitignore, and bring it in with `volumes` or `inputs`."
        )


def _refuse_too_large(selection: Selection) -> None:
    if (total := sum(file.size for file in selection.files.values())) > MAX_BYTES:
        largest = sorted(selection.files.items(), key=lambda item: -item[1].size)[:5]
        shown = ", ".join(f"{name} ({file.size / 2**20:.1f} MiB)" for name, file in largest)
        raise InvalidInput(
            f"The job's code has {total / 2**20:,.0f} MiB, and the limit is {MAX_BYTES >> 20}. The largest files are "
            f"{shown}. List them in .gitignore, and bring data in with `volumes` or `inputs`."
        )


def _named(path: Path) -> tuple[str, CodeFile]:
    return path.name, _plain(path)._replace(is_named=True)


def _plain(path: Path) -> CodeFile:
    if not stat.S_ISREG((info := path.stat()).st_mode):
        raise InvalidInput(f"`code` names {path}, which is neither a folder nor a plain file.")
    return CodeFile(path, info.st_size, bool(info.st_mode & 0o111))


def _in_folder(root: Path, selection: Selection) -> Iterator[tuple[str, CodeFile]]:
    folders = [(root, _ignores_above(root))]
    while folders:
        folder, ignores = folders.pop()
        ignores = [*ignores, *_read_ignores(folder, folder / ".gitignore")]
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
        for entry in entries:
            path, is_folder = Path(entry.path), entry.is_dir(follow_symlinks=False)
            name = path.relative_to(root).as_posix()
            if entry.name in _NEVER or _is_ignored(path, is_folder, ignores) or _is_virtual_environment(path, entry):
                continue
            if _is_private(entry.name):
                selection.private.append(name)
            elif is_folder:
                folders.append((path, ignores))
            elif entry.is_symlink():
                yield name, CodeFile(path, 0, link=_link_within(root, path))
            elif entry.is_file():
                yield name, _plain(path)


def _is_virtual_environment(path: Path, entry: os.DirEntry[str]) -> bool:
    return entry.is_dir() and (path / "pyvenv.cfg").is_file()


def _is_private(name: str) -> bool:
    return not name.endswith(_SAMPLES) and any(fnmatchcase(name.lower(), pattern) for pattern in _PRIVATE)


def _holds_private_key(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(_PRIVATE_KEY.search(file.read(_HEAD_BYTES)))


def _link_within(root: Path, link: Path) -> str:
    target = Path(os.path.realpath(link))
    if not target.is_relative_to(root):
        raise InvalidInput(
            f"The link {link} leads out of the job's code, to {target}. "
            "List it in .gitignore, or put a copy in its place."
        )
    return os.path.relpath(target, link.parent)


def _ignores_above(root: Path) -> _Ignores:
    """Those of its repository. One that hides the folder itself does not count, since the job asks for that."""
    top = next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), None)
    if top is None:
        return []
    above = [folder for folder in reversed(root.parents) if folder.is_relative_to(top)]
    files = [(top, top / ".git/info/exclude"), *((folder, folder / ".gitignore") for folder in above)]
    ignores = [each for folder, file in files for each in _read_ignores(folder, file)]
    return [each for each in ignores if each[0] == root or not _is_ignored(root, True, [each])]


def _read_ignores(folder: Path, file: Path) -> _Ignores:
    if not file.is_file():
        return []
    data = file.read_bytes()
    try:
        lines = data.decode(json.detect_encoding(data), "surrogateescape").splitlines()
        return [(folder, GitIgnoreSpec.from_lines(lines))]
    except (ValueError, re.error) as error:
        raise InvalidInput(f"{file} has a pattern that cannot be read: {error}. Correct that line.") from None


def _is_ignored(path: Path, is_folder: bool, ignores: _Ignores) -> bool:
    """The innermost file with a pattern that matches decides."""
    for folder, spec in reversed(ignores):
        if (verdict := spec.check_file(path.relative_to(folder).as_posix() + "/" * is_folder).include) is not None:
            return verdict
    return False
