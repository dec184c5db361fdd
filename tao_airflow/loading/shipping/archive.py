"""A job's code as one archive. The same files give the same bytes, whose hash names them."""

import gzip
import hashlib
import io
import subprocess
import tarfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from tao_airflow.errors import InvalidInput
from tao_airflow.job.credential_lint import lint_source
from tao_airflow.loading.shipping.selection import Selection, select_files
from tao_airflow.state.attempt import Code

_FIXED_TIME = 946_684_800  # The zip format, and with it pip, refuses times before 1980.
_MAX_LINTED_BYTES = 1 << 20


class Packed(NamedTuple):
    code: Code
    archive: bytes


def pack(paths: Sequence[str], allowed_literals: Collection[str] = ()) -> Packed:
    selection = select_files(paths)
    try:
        archive = _archive_of(selection, allowed_literals)
    except OSError as error:
        raise InvalidInput(f"The job's code cannot be read: {error}. Check the paths in `code`.") from None
    commit = _git(paths, "rev-parse", "HEAD")
    is_dirty = bool(commit and _git(paths, "status", "--porcelain", "--", *paths))
    return Packed(Code(hashlib.sha256(archive).hexdigest(), len(archive), commit or None, is_dirty), archive)


def files_in(archive: bytes) -> dict[str, tuple[int, bytes]]:
    """The mode and the content of each. A link's content is its target."""
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        return {
            member.name: (
                member.mode,
                file.read() if (file := member.isfile() and tar.extractfile(member)) else _link(member),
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
            member, content = tarfile.TarInfo(name), b"" if file.link else file.path.read_bytes()
            member.mtime, member.size, member.mode = _FIXED_TIME, len(content), 0o755 if file.is_executable else 0o644
            if file.link:
                member.type, member.linkname = tarfile.SYMTYPE, file.link
            if not (file.is_named and file.is_private) and len(content) <= _MAX_LINTED_BYTES and b"\0" not in content:
                lint_source(f"code/{name}", content.decode(errors="replace"), allowed_literals)
            tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def _git(paths: Sequence[str], *arguments: str) -> str:
    """Empty outside a repository, and without git."""
    first = Path(paths[0])
    command = ["git", "--no-optional-locks", "--literal-pathspecs", "-C", first if first.is_dir() else first.parent]
    try:
        done = subprocess.run([*map(str, command), *arguments], capture_output=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.decode(errors="replace").strip()
