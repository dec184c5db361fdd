"""The file of the blamed nodes. A damaged one reads as empty."""

from collections.abc import Callable

from tao_airflow.state.blame import Blames
from tao_airflow.store.decoding import decode_or_empty, indented
from tao_airflow.store.store import Store

_KEY = "nodes.json"


def read_blames(store: Store, now: float) -> Blames:
    return _in_force(store, store.backend.read(_KEY), now)


def update_blames(store: Store, change: Callable[[Blames], object], now: float) -> Blames:
    def rewrite(data: bytes | None) -> bytes:
        change(blames := _in_force(store, data, now))
        return indented(blames)

    return decode_or_empty(store.path_of(_KEY), store.backend.update(_KEY, rewrite), Blames)


def _in_force(store: Store, data: bytes | None, now: float) -> Blames:
    blames = decode_or_empty(store.path_of(_KEY), data, Blames)
    blames.drop_expired(now)
    return blames
