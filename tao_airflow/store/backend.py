"""What the store needs from a folder or a bucket."""

from collections.abc import Callable
from typing import Protocol


class Backend(Protocol):
    """Keys are relative paths. No reader sees half a write. A fault raises `StoreUnavailable`."""

    def read(self, key: str) -> bytes | None: ...

    def create(self, key: str, data: bytes) -> bool:
        """Write unless the key exists. Of racing writers exactly one gets True."""

    def update(self, key: str, change: Callable[[bytes | None], bytes]) -> bytes:
        """Replace the content with `change(content)`, losing no racing update. `change` may run more than once."""

    def shared_time(self, now: float) -> float:
        """This machine's time `now`, by the store's clock. It never fails."""

    def names(self, folder: str) -> list[str]:
        """The files directly in a folder, sorted."""

    def sizes(self, folder: str) -> dict[str, int]:
        """The bytes of each file in a folder or below it, by its path from there."""

    def delete(self, key: str) -> None: ...

    def delete_folder(self, folder: str) -> None: ...
