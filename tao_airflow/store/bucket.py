"""What the store does alike in every cloud. Conditional writes take the place of locks."""

import random
import threading
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from tao_airflow.compat.connections import find_connection, missing_connection
from tao_airflow.errors import InvalidInput, MissingConnection, StoreUnavailable
from tao_airflow.job.clouds import Cloud
from tao_airflow.store.clock import StoreClock

_MAX_RACES = 100


class StoredObject(NamedTuple):
    data: bytes
    version: Any  # What the service compares in a conditional write.


class BucketBackend(ABC):
    def __init__(self, cloud: Cloud, conn_id: str | None, bucket: str, prefix: str) -> None:
        self._cloud, self._conn_id, self._bucket = cloud, conn_id, bucket
        self._prefix = f"{prefix}/" if prefix else ""
        self._client: Any = None
        self._should_reconnect = False
        self._connecting = threading.Lock()
        self._clock = StoreClock(self._stamp)

    @abstractmethod
    def delete(self, key: str) -> None: ...

    @abstractmethod
    def _get(self, key: str) -> StoredObject | None: ...

    @abstractmethod
    def _head(self, key: str) -> object:
        """The metadata, which is empty or None if there is no such object."""

    @abstractmethod
    def _written_at(self, key: str) -> float: ...

    @abstractmethod
    def _put(self, key: str, data: bytes, replaces: StoredObject | None) -> bool:
        """False if the key does not hold `replaces`, or another write to it was under way."""

    @abstractmethod
    def _list(self, folder: str, *, recursive: bool) -> Iterator[tuple[str, int]]:
        """Names relative to the folder, with their sizes."""

    @abstractmethod
    def _new_client(self) -> Any: ...

    def read(self, key: str) -> bytes | None:
        stored = self._get(key)
        return stored.data if stored else None

    def create(self, key: str, data: bytes) -> bool:
        # A conflict only says that another write was under way, and that one may fail.
        for _ in range(_MAX_RACES):
            if self._put(key, data, None):
                return True
            if self._head(key):
                return False
        raise self._contended(key)

    def update(self, key: str, change: Callable[[bytes | None], bytes]) -> bytes:
        for races in range(_MAX_RACES):
            old = self._get(key)
            new = change(old.data if old else None)
            if (old and new == old.data) or self._put(key, new, old):
                return new
            time.sleep(random.uniform(0, min(0.02 * races, 0.5)))
        raise self._contended(key)

    def shared_time(self, now: float) -> float:
        return self._clock.corrected(now)

    def _stamp(self) -> float:
        self.create(key := f"probes/{uuid.uuid4().hex}", b"time")
        try:
            return self._written_at(key)
        finally:
            self.delete(key)

    def names(self, folder: str) -> list[str]:
        return sorted(name for name, _ in self._list(folder, recursive=False) if name and name[0] != ".")

    def sizes(self, folder: str) -> dict[str, int]:
        return dict(self._list(folder, recursive=True))

    def delete_folder(self, folder: str) -> None:
        for name in self.sizes(folder):
            self.delete(f"{folder}/{name}")

    def _connect(self) -> Any:
        with self._connecting:
            if self._client is None:
                self._client = self._new_client()
            elif self._should_reconnect:
                self._should_reconnect = False
                with suppress(MissingConnection):  # Its backend may be down as well.
                    self._client = self._new_client()
            return self._client

    def _connection(self) -> Any:
        """None if the store names none. One that is missing must not fall back to the machine's credentials."""
        connection = find_connection(self._conn_id) if self._conn_id else None
        if self._conn_id and connection is None:
            raise MissingConnection(f"[tao] store cannot be opened. {missing_connection(self._conn_id)}")
        return connection

    def _missing_library(self, library: str) -> InvalidInput:
        return InvalidInput(
            f"[tao] store is on {self._cloud.name}, but {library} is missing. "
            f"Install this package with its [{self._cloud.extra}] extra."
        )

    def _unavailable(self, evidence: str) -> StoreUnavailable:
        self._should_reconnect = True  # The Connection may have newer credentials.
        source = (
            f"Connection {self._conn_id!r}" if self._conn_id else "this machine, since the store names no Connection"
        )
        return StoreUnavailable(
            f"The store at {self._cloud.scheme}://{self._bucket}/{self._prefix} cannot be used: {evidence}. "
            f"Check the bucket, and the endpoint and credentials of {source}."
        )

    def _contended(self, key: str) -> StoreUnavailable:
        place = f"{self._cloud.scheme}://{self._bucket}"
        return StoreUnavailable(f"{key} in {place} lost {_MAX_RACES} write races in a row. Try again.")
