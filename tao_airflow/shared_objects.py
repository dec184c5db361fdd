"""Objects that are costly to keep, such as watches, shared by all who use them at the same time."""

import asyncio
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

T = TypeVar("T")


class SharedObjects:
    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[Any, set[object]]] = {}
        self._lingering: dict[Hashable, ExitStack] = {}

    @contextmanager
    def use(self, key: Hashable, make: Callable[[], T], close: Callable[[T], object], linger: float = 0) -> Iterator[T]:
        """The first user of a key makes the object. It is closed `linger` seconds after the last has left."""
        if key not in self._entries:
            self._entries[key] = make(), set()
        (shared, users), user = self._entries[key], object()
        users.add(user)
        try:
            yield shared
            if linger:
                self._linger(key, make, close, linger)
        finally:
            users.remove(user)
            if not users:
                self.invalidate(key, shared)
                close(shared)

    def invalidate(self, key: Hashable, shared: object) -> None:
        """Leaves the object to its present users. The next one makes another."""
        if key in self._entries and self._entries[key][0] is shared:
            del self._entries[key]

    def close(self) -> None:
        for key in list(self._lingering):
            self._release(key)

    def _linger(self, key: Hashable, make: Callable[[], T], close: Callable[[T], object], seconds: float) -> None:
        stack = ExitStack()
        stack.enter_context(self.use(key, make, close))
        stack.callback(asyncio.get_running_loop().call_later(seconds, self._release, key).cancel)
        self._release(key)
        self._lingering[key] = stack

    def _release(self, key: Hashable) -> None:
        if stack := self._lingering.pop(key, None):
            stack.close()
