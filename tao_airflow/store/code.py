"""Jobs' code in the store: each archive once, and an empty marker for each job that uses it."""

from collections import defaultdict
from collections.abc import Callable

from tao_airflow.errors import Refused
from tao_airflow.state.code import Code
from tao_airflow.store.backend import Backend

_SUFFIX, _ASIDE = ".tar.gz", ".aside"


class CodeStore:
    def __init__(self, backend: Backend, location: str) -> None:
        self._backend, self._location = backend, location

    def put(self, code: Code, archive: bytes) -> None:
        if code.sha256 not in self._hashes():
            self._backend.create(_key(code.sha256), archive)

    def add_user(self, code: Code, job_id: str) -> None:
        self._backend.create(f"code/users/{code.sha256}.{job_id}", b"")

    def read(self, code: Code) -> bytes:
        key = _key(code.sha256)  # It may be set aside, and put back between the first two reads.
        archive = self._backend.read(key) or self._backend.read(key + _ASIDE) or self._backend.read(key)
        if archive is None or not code.matches(archive):
            raise Refused(
                f"The job's code, {self._location}/{_key(code.sha256)}, is missing or damaged. "
                "Restore it from a backup, or delete it and submit the job anew."
            )
        return archive

    def unused(self, job_exists: Callable[[str], bool]) -> dict[str, int]:
        """The size of each archive that no job refers to any more, by its hash."""
        hashes, users = self._hashes(), self._users()
        unused = [sha256 for sha256 in hashes if not any(map(job_exists, users[sha256]))]
        sizes = self._backend.sizes("code") if unused else {}
        return {sha256: sizes.get(sha256 + _SUFFIX, 0) for sha256 in unused}

    def remove(self, sha256: str, job_exists: Callable[[str], bool]) -> None:
        """A job marks its use before it makes sure of the archive. So one that came meanwhile shows afterwards.

        Until then a copy is set aside, in case this process dies.
        """
        if archive := self._backend.read(_key(sha256)):
            self._backend.create(_key(sha256) + _ASIDE, archive)
            self._backend.delete(_key(sha256))
            self._restore_if_used(sha256, archive, job_exists)

    def finish_removals(self, job_exists: Callable[[str], bool]) -> None:
        for name in self._backend.names("code"):
            if name.endswith(_ASIDE):
                self._restore_if_used(name.partition(".")[0], self._backend.read(f"code/{name}"), job_exists)

    def _restore_if_used(self, sha256: str, archive: bytes | None, job_exists: Callable[[str], bool]) -> None:
        for job_id in self._users()[sha256]:
            if not job_exists(job_id):
                self._backend.delete(f"code/users/{sha256}.{job_id}")
            elif archive:
                self._backend.create(_key(sha256), archive)
        self._backend.delete(_key(sha256) + _ASIDE)

    def _hashes(self) -> list[str]:
        return [name.removesuffix(_SUFFIX) for name in self._backend.names("code") if name.endswith(_SUFFIX)]

    def _users(self) -> dict[str, list[str]]:
        users = defaultdict(list)
        for sha256, _, job_id in (name.partition(".") for name in self._backend.names("code/users")):
            users[sha256].append(job_id)
        return users


def _key(sha256: str) -> str:
    return f"code/{sha256}{_SUFFIX}"
