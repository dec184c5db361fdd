"""Which files of a job's `code` are shipped, and to which place."""

import posixpath
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from tao_airflow.errors import InvalidInput
from tao_airflow.loading.shipping.folders import CodeFile, Walk, plain_file
from tao_airflow.loading.shipping.git import tracked_in
from tao_airflow.loading.shipping.private import is_credential_file, is_ignored_as_secret
from tao_airflow.state.left_out import EXPLANATIONS, Why, is_source

MAX_BYTES, MAX_FILES = 256 << 20, 50_000


@dataclass
class Selection:
    """All go by their path in the pod's working directory."""

    files: dict[str, CodeFile] = field(default_factory=dict)
    copies: dict[str, str] = field(default_factory=dict)  # Further names of those files.
    left_out: dict[str, Why] = field(default_factory=dict)

    def leave_out(self, name: str, why: Why) -> None:
        del self.files[name]
        self.left_out[name] = why

    @property
    def warnings(self) -> list[str]:
        """Data and results are ignored on purpose, and need no word."""
        warnings = []
        for why, (clause, fix) in EXPLANATIONS.items():
            names = [name for name, each in self.left_out.items() if each == why]
            if why in (Why.IGNORED, Why.DELETED, Why.OUTSIDE):
                names = list(filter(is_source, names))
            shown = ", ".join(repr(name.rstrip("/")) for name in names[:10]) + ", and more" * (len(names) > 10)
            warnings += [f"Left out of the code, as {clause}: {shown}. {fix}"] * bool(names)
        return warnings + list(islice(self._broken_links(), 10))

    def _broken_links(self) -> Iterator[str]:
        for name, file in self.files.items():
            if file.link:
                target = posixpath.normpath(posixpath.join(posixpath.dirname(name), file.link))
                places = (target, *(f"{each}/" for each in (target, *_folders_of(target))))
                why = next(filter(None, map(self.left_out.get, places)), None)
                if why and not any(each == target or each.startswith(f"{target}/") for each in self.files):
                    yield f"The link {name!r} leads to {target!r}, which is left out. {EXPLANATIONS[why][1]}"


def select_files(paths: Sequence[str]) -> Selection:
    """A folder's content lands in the working directory, as does a file. What is named is shipped in any case."""
    selection = Selection()
    try:
        named = [path.resolve() if path.is_dir() else path.parent.resolve() / path.name for path in map(Path, paths)]
        for path in named:
            _add_named(selection, path, named)
        _fit(selection)
        for name, file in list(selection.files.items()):
            if not file.is_named and not file.link and _may_hold_credentials(name, file):
                selection.leave_out(name, Why.PRIVATE)
    except OSError as error:
        raise InvalidInput(f"The job's code cannot be read: {error}. Check the paths in `code`.") from None
    if not selection.files:
        raise InvalidInput(f"The job's code, {', '.join(paths)}, has no file to ship. Check the path and .gitignore.")
    _drop_copies_without_room(selection)
    return selection


def _add_named(selection: Selection, path: Path, named: list[Path]) -> None:
    place, is_also_at_top = _place_of(path, named)
    if place and path.is_dir():
        for stale in (place, f"{place}*.py"):
            selection.left_out.pop(stale, None)
    for name, file in Walk(path) if path.is_dir() else [(path.name, _named_file(path))]:
        if isinstance(file, Why):
            selection.left_out[place + name] = file
            continue
        _add(selection, place + name, file)
        if place and is_also_at_top:
            selection.copies.setdefault(name, place + name)


def _place_of(path: Path, named: list[Path]) -> tuple[str, bool]:
    """Where a file or a folder's content goes, and whether to the top too, where a package's module would hide others.

    Its place is counted from the outermost named folder that holds it, or else from another named file above it.
    """
    home = path if path.is_dir() else path.parent
    holders = [each for each in named if home.is_relative_to(each)]
    beside = [each.parent for each in named if not each.is_dir() and home.is_relative_to(each.parent)]
    if (top := min(holders or beside, key=lambda each: len(each.parts))) == home:
        return "", True
    return f"{home.relative_to(top).as_posix()}/", not (holders and (home / "__init__.py").exists())


def _named_file(path: Path) -> CodeFile:
    return plain_file(path)._replace(is_named=True, is_tracked=path in tracked_in(path.parent))


def _add(selection: Selection, name: str, file: CodeFile) -> None:
    known = selection.files.setdefault(name, file)
    if file.is_named or (known.is_ignored and not file.is_ignored):
        selection.files[name] = file
    if known is not file and known.path.resolve() != file.path.resolve():
        raise InvalidInput(f"`code` has two files that would both be {name!r}: {known.path} and {file.path}. Keep one.")
    # Checked on the way, so that a data set is not walked to its end.
    if not file.is_tracked and len(selection.files) % MAX_FILES == 1:
        _refuse_too_many([each for each in selection.files.values() if not each.is_ignored])


def _refuse_too_many(files: list[CodeFile]) -> None:
    if len(files) > MAX_FILES:
        raise InvalidInput(
            f"The job's code has more than {MAX_FILES:,} files, as in {files[-1].path.parent}. "
            "List data in .gitignore, and bring it in with `volumes` or `inputs`."
        )


def _fit(selection: Selection) -> None:
    """Tracked files that .gitignore lists give way: sources last, and otherwise the largest first."""
    files = selection.files
    total = sum(file.size for file in files.values())
    optional = [name for name, file in files.items() if file.is_ignored]
    for name in sorted(optional, key=lambda name: (is_source(name), -files[name].size)):
        if total > MAX_BYTES or len(files) > MAX_FILES:
            total -= files[name].size
            selection.leave_out(name, Why.TOO_LARGE)
    _refuse_too_many(list(files.values()))
    if total > MAX_BYTES:
        largest = sorted(files.items(), key=lambda item: -item[1].size)[:5]
        shown = ", ".join(f"{name} ({file.size / 2**20:.1f} MiB)" for name, file in largest)
        raise InvalidInput(
            f"The job's code has {total / 2**20:,.0f} MiB, and the limit is {MAX_BYTES >> 20}. The largest files are "
            f"{shown}. List them in .gitignore, and bring data in with `volumes` or `inputs`."
        )


def _may_hold_credentials(name: str, file: CodeFile) -> bool:
    with suppress(FileNotFoundError):  # The archive does without it.
        return is_credential_file(file.path) or (file.is_ignored and is_ignored_as_secret(name, file.path))
    return False


def _drop_copies_without_room(selection: Selection) -> None:
    files, copies = selection.files, {}
    folders = {folder for name in files for folder in _folders_of(name)}
    for name, original in selection.copies.items():
        above = set(_folders_of(name))
        is_taken = name in files or name in folders or any(each in files or each in copies for each in above)
        if original in files and not is_taken:
            copies[name] = original
            folders |= above
    selection.copies = copies
    selection.left_out = {name: why for name, why in selection.left_out.items() if name not in files}


def _folders_of(name: str) -> Iterator[str]:
    while name := posixpath.dirname(name):
        yield name
