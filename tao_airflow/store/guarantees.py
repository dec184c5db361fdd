"""Finds out whether a store keeps the promises on which the rest relies."""

import uuid

from tao_airflow.store.store import Store


def missing_guarantee(store: Store) -> str:
    """Tries each kind of request. Returns what the store does wrong without an error, if anything."""
    name = uuid.uuid4().hex
    key = f"probes/{name}"
    seen: list[bytes | None] = []

    def overtaken(content: bytes | None) -> bytes:
        if not seen:
            store.backend.update(key, lambda _: b"second")
        seen.append(content)
        return b"third"

    store.backend.create(key, b"first")
    try:
        if store.backend.create(key, b"again"):
            return "overwrites a file that it was told only to create"
        if not store.folder:  # A folder's lock lets no write overtake another.
            store.backend.update(key, overtaken)
            if seen[-1] != b"second":
                return "overwrites a file that has changed since it was read"
        return "" if name in store.backend.names("probes") else "does not list a file that was just written"
    finally:
        store.backend.delete(key)
