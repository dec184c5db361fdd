"""The marks that keep the jobs of promoted models from being deleted."""

from collections.abc import Iterable
from typing import Any

import msgspec

from tao_airflow.errors import DamagedFile
from tao_airflow.store.decoding import with_unknown_fields
from tao_airflow.store.store import Store

_FILE = "promoted"


class PromotedModel(msgspec.Struct, frozen=True):
    """A version in MLflow's registry that has held an alias, or of whose files MLflow has no copy."""

    conn_id: str
    registry: str  # Its address, since the Connection's id may lead elsewhere on another machine.
    name: str
    version: str
    job_id: str
    source: str

    def __str__(self) -> str:
        return f"version {self.version} of the model {self.name}"


class Promoted(msgspec.Struct):
    models: list[PromotedModel] = []
    asked: list[str] = []  # The Connections whose registries have been searched for models without a mark.
    asked_for_all: list[str] = []  # Those where that was also for versions without an alias.

    def change(self, add: Iterable[PromotedModel], remove: Iterable[PromotedModel], asked: Iterable[str]) -> None:
        removed = set(remove)
        self.models = [each for each in dict.fromkeys([*self.models, *add]) if each not in removed]
        self.asked, self.asked_for_all = sorted({*self.asked, *asked}), sorted({*self.asked_for_all, *asked})


def read_promoted(store: Store) -> Promoted:
    return _decoded(store, store.read_json(_FILE))


def update_promoted(
    store: Store, add: Iterable[PromotedModel], remove: Iterable[PromotedModel] = (), asked: Iterable[str] = ()
) -> None:
    def changed(stored: Any) -> Any:
        before = msgspec.to_builtins(promoted := _decoded(store, stored))
        promoted.change(add, remove, asked)
        return with_unknown_fields(stored or before, before, msgspec.to_builtins(promoted))

    store.update_json(_FILE, changed)


def _decoded(store: Store, stored: Any) -> Promoted:
    try:
        return msgspec.convert(stored or {}, Promoted)
    except msgspec.ValidationError as error:
        raise DamagedFile(
            f"{store.location}/{_FILE}.json is damaged: {error}. Repair it or restore a backup."
        ) from None
