"""A job's code as one archive. The same files give the same bytes, whose hash names them."""

import copy
import gzip
import hashlib
import io
import tarfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from tao_airflow.errors import InvalidInput
from tao_airflow.job.credential_lint import lint_source
from tao_airflow.loading.shipping.folders import CodeFile
from tao_airflow.loading.shipping.git import ask_git
from tao_airflow.loading.shipping.private import has_private_name, is_credential_file, text_of
from tao_airflow.loading.shipping.selection import Selection, select_files
from tao_airflow.state.code import Code
from tao_airflow.state.left_out import summarised

_FIXED_TIME = 946_684_800  # The zip format, and with it pip, refuses times before 1980.


class Packed(NamedTuple):
    code: Code
    archive: bytes


def pack(paths: Sequence[str], allowed_literals: Collection[str] = ()) -> Packed:
    selection = select_files(paths)
    try:
        archive = _archive_of(selection, allowed_literals)
    except OSError as error:
        raise InvalidInput(f"The job's code cannot be read: {error}. Check the paths in `code`.") from None
    folder = first if (first := Path(paths[0])).is_dir() else first.parent
    commit = (ask_git(folder, "rev-parse", "HEAD") or "").strip()
    # git's status says nothing of a file that it ignores.
    has_more = not all(file.is_tracked for file in selection.files.values())
    is_dirty = bool(commit and (has_more or ask_git(folder, "status", "--porcelain", "--", *paths)))
    sha256, left_out = hashlib.sha256(archive).hexdigest(), summarised(selection.left_out)
    return Packed(Code(sha256, len(archive), commit or None, is_dirty, left_out), archive)


def files_in(archive: bytes) -> dict[str, tuple[int, bytes]]:
    """The mode and the content of each. A link's content is its target."""
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        return {
            member.name: (
                member.mode,
                file.read() if (file := not member.issym() and tar.extractfile(member)) else _link(member),
            )
            for member in tar
        }


def _link(member: tarfile.TarInfo) -> bytes:
    return f"a link to {member.linkname}\n".encode(errors="surrogateescape")


def _archive_of(selection: Selection, allowed_literals: Collection[str]) -> bytes:
    buffer = io.BytesIO()
    with (
        gzip.GzipFile(fileobj=buffer, mode="wb", compresslevel=2, mtime=0) as compressed,
        # Busybox reads GNU's long names, and they need not be UTF-8.
        tarfile.open(fileobj=compressed, mode="w", format=tarfile.GNU_FORMAT) as tar,
    ):
        for name, file in sorted(selection.files.items()):
            if (content := _content_of(file)) is None:
                continue
            member = tarfile.TarInfo(name)
            member.mtime, member.size, member.mode = _FIXED_TIME, len(content), 0o755 if file.is_executable else 0o644
            if file.link:
                member.type, member.linkname = tarfile.SYMTYPE, file.link
            if not _is_named_as_private(file) and (text := text_of(content)):
                lint_source(f"code/{name}", text, allowed_literals)
            tar.addfile(member, io.BytesIO(content))
        members = {member.name: member for member in tar.getmembers()}
        for name, original in sorted(selection.copies.items()):
            if original not in members:
                continue
            member = copy.copy(members[original])
            member.name, member.size = name, 0
            if member.isfile():
                member.type, member.linkname = tarfile.LNKTYPE, original
            tar.addfile(member)
    return buffer.getvalue()


def _content_of(file: CodeFile) -> bytes | None:
    """None for a file that has gone since its folder was listed, as an editor's temporary one does."""
    try:
        return b"" if file.link else file.path.read_bytes()
    except FileNotFoundError:
        if file.is_named:
            raise
        return None


def _is_named_as_private(file: CodeFile) -> bool:
    return file.is_named and (has_private_name(file.path.name) or is_credential_file(file.path))
