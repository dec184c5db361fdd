"""The jobs at the gate, in one file that all processes change by compare-and-swap.

It holds nothing that cannot be made again: a job whose entry is lost joins anew, at its old place.
"""

import hashlib
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import Struct

from tao_airflow.state.attempt import FORMAT_VERSION
from tao_airflow.state.lease import LEASE_SECONDS

_RENEW_AFTER_SECONDS = 15.0


class QueueEntry(Struct, kw_only=True, omit_defaults=True):
    """A place in line and, from `admitted_at` on, a reservation. Either is void once `expires_at` has passed."""

    job_id: str
    cluster: list[str]  # Its fingerprint.
    demand: str  # A key of `GateQueue.demands`.
    since: float
    priority: int = 0
    class_priority: int = 0  # The value of its PriorityClass.
    max_seconds: float | None = None
    reservation_seconds: float = LEASE_SECONDS
    kept_seconds: float = 0.0  # How much longer than a lease it lasts unrenewed, as its job's pods end.
    expires_at: float = 0.0  # By the store's clock.
    reason: str = ""  # What it waits for, or what the gate said as it was admitted.
    admitted_at: float | None = None
    nodes: list[str] = []
    is_guess: bool = False  # It was admitted without a view of the free GPUs.
    submitted: bool = False
    grows: bool = False  # Its job runs already, and takes only what no waiting job can use.

    @property
    def order(self) -> tuple[bool, int, int, float, str]:
        """A job of a higher class would only evict one that was admitted before it."""
        return self.grows, -self.class_priority, -self.priority, self.since, self.job_id

    @property
    def why(self) -> str:
        return self.reason or "It has just joined the queue."

    @property
    def lease_seconds(self) -> float:
        return self.reservation_seconds if self.admitted_at else LEASE_SECONDS

    def limit_expiry(self, now: float) -> None:
        """One that is further off than any that is given comes from a clock that was wrong."""
        if self.expires_at > (latest := now + self.lease_seconds + self.kept_seconds) + _RENEW_AFTER_SECONDS:
            self.expires_at = latest

    def admit(self, nodes: list[str], reason: str, now: float, *, is_guess: bool = False) -> None:
        self.admitted_at, self.nodes, self.reason, self.is_guess = now, nodes, reason, is_guess
        self.expires_at = now + self.reservation_seconds


Waiting = dict[str, tuple[int, QueueEntry]]


def demand_key(demand: dict[str, Any]) -> str:
    return hashlib.sha256(msgspec.json.encode(demand, order="sorted")).hexdigest()[:12]


class GateQueue(Struct, kw_only=True):
    """Entries are filed under the id of their job's first attempt, so that a retry takes the same one."""

    format_version: int = FORMAT_VERSION
    entries: dict[str, QueueEntry] = {}
    demands: dict[str, dict[str, Any]] = {}  # Many jobs have the same.

    def join(self, key: str, entry: QueueEntry, demand: dict[str, Any], now: float) -> None:
        """Safe to repeat. A waiting entry is left for its gate to renew, with all its others in one write."""
        known = self.entries.get(key)
        if not known or known.submitted or (known.job_id, known.demand) != (entry.job_id, entry.demand):
            self.entries[key] = msgspec.structs.replace(entry, expires_at=now + LEASE_SECONDS + entry.kept_seconds)
            self.demands[entry.demand] = demand
        elif known.admitted_at:
            self.renew([key], now)

    def renew(self, keys: Iterable[str], now: float) -> None:
        """All as soon as one is due, so that many waiters cost as few writes as one."""
        entries = [entry for key in self.entries.keys() & keys if not (entry := self.entries[key]).submitted]
        if any(entry.expires_at < now + entry.lease_seconds - _RENEW_AFTER_SECONDS for entry in entries):
            for entry in entries:
                entry.expires_at = max(entry.expires_at, now + entry.lease_seconds)

    def mark_submitted(self, key: str, until: float) -> None:
        """The reservation lasts until its pods show in every process's view of the cluster."""
        if (entry := self.entries.get(key)) and entry.admitted_at and not entry.submitted:
            entry.submitted, entry.expires_at = True, until

    def leave(self, key: str, job_id: str) -> None:
        if key in self.entries and self.entries[key].job_id == job_id:
            del self.entries[key]

    def drop_damaged(self, fingerprint: Iterable[str]) -> None:
        """A demand's key is its checksum. The jobs of one that does not match it join again."""
        if damaged := {key for key, demand in self.demands.items() if demand_key(demand) != key}:
            for key, entry in self.on_cluster(fingerprint).items():
                if entry.demand in damaged:
                    del self.entries[key]

    def drop_expired(self, now: float) -> None:
        self.entries = {
            key: entry for key, entry in self.entries.items() if entry.expires_at > now and entry.demand in self.demands
        }
        used = {entry.demand for entry in self.entries.values()}
        self.demands = {key: demand for key, demand in self.demands.items() if key in used}

    def on_cluster(self, fingerprint: Iterable[str]) -> dict[str, QueueEntry]:
        """In their order. One cluster can have several addresses, which a namespace's UID ties together."""
        marks, others = set(filter(None, fingerprint)), {tuple(entry.cluster) for entry in self.entries.values()}
        while same := {other for other in others if marks.intersection(other)}:
            marks.update(mark for other in same for mark in other if mark)
            others -= same
        entries = sorted(self.entries.items(), key=lambda item: item[1].order)
        return {key: entry for key, entry in entries if tuple(entry.cluster) not in others}

    def waiting(self) -> Waiting:
        """By job id: the position among those that wait on the same cluster, counted from 1, and the entry."""
        found: Waiting = {}
        for cluster in sorted({tuple(entry.cluster) for entry in self.entries.values()}):
            line = [entry for entry in self.on_cluster(cluster).values() if not entry.admitted_at and not entry.grows]
            found |= {entry.job_id: (position, entry) for position, entry in enumerate(line, 1)}
        return found
