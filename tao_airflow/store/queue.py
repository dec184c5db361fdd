"""The file of the gate's queue."""

from collections.abc import Callable

from tao_airflow.state.queue import GateQueue
from tao_airflow.store.batching import BatchWriter
from tao_airflow.store.decoding import compact_encoder, decode_or_empty
from tao_airflow.store.store import QUEUE_KEY, Store

Change = Callable[[GateQueue, float], object]
# A growing queue is written the more rarely the longer it is, so a stream of arrivals costs the same at any length.
_ENTRIES_WRITTEN_PER_SECOND = 2000


def read_queue(store: Store, now: float) -> GateQueue:
    """A damaged one reads as empty, and its jobs join again."""
    queue = decode_or_empty(store.path_of(QUEUE_KEY), store.backend.read(QUEUE_KEY), GateQueue)
    if queue.entries or queue.accounts:
        queue.drop_expired(store.backend.shared_time(now))
    return queue


def update_queue(store: Store, changes: list[Change], clock: Callable[[], float]) -> GateQueue:
    """Each change gets the store's time at each try, since a write may lose many races."""
    path = store.path_of(QUEUE_KEY)

    def rewrite(data: bytes | None) -> bytes:
        queue, now = decode_or_empty(path, data, GateQueue), store.backend.shared_time(clock())
        encode = compact_encoder(data if queue.entries else None, queue)
        queue.drop_expired(now)
        for change in changes:
            change(queue, now)
        queue.drop_expired(now)
        return encode()

    return decode_or_empty(path, store.backend.update(QUEUE_KEY, rewrite), GateQueue)


def queue_writer() -> BatchWriter[Change, GateQueue]:
    length = 0

    def rest_after(queue: GateQueue) -> float:
        nonlocal length
        before, length = length, len(queue.entries)
        return length / _ENTRIES_WRITTEN_PER_SECOND if length > before else 0

    return BatchWriter(rest_after)
