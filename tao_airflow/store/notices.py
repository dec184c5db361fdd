"""The notices that are yet to be sent, and an empty marker for each that was. Every call blocks."""

import hashlib
from collections.abc import Callable
from contextlib import suppress

import msgspec

from tao_airflow.state.ids import check_id, is_id
from tao_airflow.state.notice import NOTICE_SECONDS, Letter, Notice
from tao_airflow.store.backend import Backend

_CLAIM_SECONDS = 120.0
_MAX_POSTS = 3  # A webhook that posts all and answers nothing must not fill its channel.


class NoticeStore:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def mark_unnoticed(self, either_id: str) -> None:
        """Before its end is saved as done, so that the janitor looks at it if no watcher lives to."""
        self._backend.create(f"notices/unnoticed/{check_id(either_id)}", b"")

    def mark_noticed(self, either_id: str) -> None:
        self._backend.delete(f"notices/unnoticed/{check_id(either_id)}")

    def unnoticed_ids(self) -> list[str]:
        return list(filter(is_id, self._backend.names("notices/unnoticed")))

    def add(self, conn_id: str, notice: Notice, now: float) -> Letter | None:
        """None if it was sent before."""
        letter = Letter(conn_id=conn_id, notice=notice, written_at=self._backend.shared_time(now))
        if self._is_closed(letter):
            return None
        self._backend.create(_key("unsent", letter), msgspec.json.encode(letter))
        return letter

    def unsent(self) -> list[Letter]:
        """Oldest first. What cannot be read is passed over."""
        found = (self._backend.read(f"notices/unsent/{name}") for name in self._backend.names("notices/unsent"))
        return sorted(filter(None, map(_decoded, found)), key=lambda letter: letter.written_at)

    def is_stale(self, letter: Letter, now: float) -> bool:
        return self._backend.shared_time(now) > letter.written_at + NOTICE_SECONDS

    def claim(self, letter: Letter, by: str, now: float) -> bool:
        """Whether `by` is to post it. The claim of a process that dies lapses."""
        now = self._backend.shared_time(now)

        def take(saved: Letter) -> None:
            if saved.claimed_by != by and saved.claimed_until <= now:
                saved.claimed_by, saved.claimed_until, saved.posts = by, now + _CLAIM_SECONDS, saved.posts + 1

        if (saved := self._update(letter, take)).claimed_by != by:
            return False
        # Only now, since another sender may have closed it just before the claim wrote it anew.
        if saved.posts > _MAX_POSTS or self._is_closed(letter):
            self.close(letter)
            return False
        return True

    def release(self, letter: Letter, by: str, *, may_have_arrived: bool) -> None:
        def give_back(saved: Letter) -> None:
            if saved.claimed_by == by:
                saved.claimed_by, saved.claimed_until = "", 0.0
                saved.posts -= not may_have_arrived

        self._update(letter, give_back)

    def close(self, letter: Letter) -> None:
        """It is never sent again."""
        self._backend.create(_key("sent", letter), b"")
        self.discard(letter)

    def discard(self, letter: Letter) -> None:
        self._backend.delete(_key("unsent", letter))

    def _is_closed(self, letter: Letter) -> bool:
        return self._backend.read(_key("sent", letter)) is not None

    def _update(self, letter: Letter, change: Callable[[Letter], None]) -> Letter:
        def rewrite(data: bytes | None) -> bytes:
            change(saved := _decoded(data) or msgspec.structs.replace(letter))
            return msgspec.json.encode(saved)

        return msgspec.json.decode(self._backend.update(_key("unsent", letter), rewrite), type=Letter)


def _key(folder: str, letter: Letter) -> str:
    digest = hashlib.sha256(msgspec.json.encode([letter.conn_id, letter.notice.key])).hexdigest()
    return f"notices/{folder}/{digest[:32]}"


def _decoded(data: bytes | None) -> Letter | None:
    with suppress(msgspec.DecodeError, UnicodeDecodeError):
        return msgspec.json.decode(data or b"", type=Letter)
    return None
