"""What is stored of the code that a job ships."""

import hashlib

from msgspec import Struct


class Code(Struct, frozen=True, omit_defaults=True):
    """A job's code as it was at submission. The hash and the size are those of its archive in the store."""

    sha256: str
    size: int
    git_commit: str | None = None
    git_dirty: bool = False  # The files differed from that commit.
    left_out: dict[str, str] = {}  # Why each path was not shipped. See `left_out`.

    def matches(self, archive: bytes) -> bool:
        return hashlib.sha256(archive).hexdigest() == self.sha256

    def __str__(self) -> str:
        commit = f", git commit {self.git_commit}{' with changes' * self.git_dirty}" if self.git_commit else ""
        return f"sha256 {self.sha256}{commit}"
