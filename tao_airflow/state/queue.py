"""The jobs at the gate, in one file that all processes change by compare-and-swap.

It holds nothing that cannot be made again: a job whose entry is lost joins anew, at its old place.
"""

import hashlib
import math
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import Struct

from tao_airflow.job.requester import DEFAULT_TEAM
from tao_airflow.state.attempt import FORMAT_VERSION
from tao_airflow.state.fingerprints import is_same_cluster
from tao_airflow.state.lease import LEASE_SECONDS
from tao_airflow.state.shares import Account, Holding
from tao_airflow.state.usage import DAY_SECONDS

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
    owner: str | None = None
    team: str = DEFAULT_TEAM
    gpus: int = 0  # The fewest that it starts with, and from its admission on those that it was given.
    has_run: bool = False
    leads_since: float | None = None  # When GPUs were first kept idle for it, where there are teams.
    likely_start: float | None = None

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

    def expect_start(self, at: float | None, now: float) -> None:
        """To the minute, and only where that says something new, since each change is a write of the queue."""
        if at is None or at <= now:
            self.likely_start = None
        elif abs(at - (self.likely_start or 0)) > max(60, (at - now) / 20):
            self.likely_start = math.ceil(at / 60) * 60.0

    def admit(self, nodes: list[str], reason: str, now: float, *, is_guess: bool = False) -> None:
        self.admitted_at, self.nodes, self.reason, self.is_guess = now, nodes, reason, is_guess
        self.expires_at = now + self.reservation_seconds


def demand_key(demand: dict[str, Any]) -> str:
    return hashlib.sha256(msgspec.json.encode(demand, order="sorted")).hexdigest()[:12]


class GateQueue(Struct, kw_only=True):
    """Entries are filed under the id of their job's first attempt, so that a retry takes the same one."""

    format_version: int = FORMAT_VERSION
    entries: dict[str, QueueEntry] = {}
    demands: dict[str, dict[str, Any]] = {}  # Many jobs have the same.
    accounts: dict[str, Account] = {}  # Of the teams that wait or run. Empty where there are no teams.
    holdings: dict[str, Holding] = {}  # By attempt, and only beside accounts.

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

    def mark_submitted(self, key: str, now: float, until: float) -> None:
        """The reservation lasts until its pods show in every process's view of the cluster."""
        if (entry := self.entries.get(key)) and entry.admitted_at and not entry.submitted:
            entry.submitted, entry.expires_at = True, until
            if self.accounts:
                self.holdings[entry.job_id] = Holding(team=entry.team, gpus=entry.gpus, since=now)

    def prioritize(self, keys: Iterable[str], priority: int) -> None:
        for key in self.entries.keys() & keys:
            self.entries[key].priority = priority

    def spare(self, job_id: str) -> None:
        if job_id in self.holdings:
            self.holdings[job_id].yields_to = ""

    def resize(self, job_id: str, gpus: int, now: float) -> None:
        """Its start moves so that the hours that it has used stay the same."""
        if (held := self.holdings.get(job_id)) and gpus:
            held.gpus, held.since = gpus, now - (now - held.since) * held.gpus / gpus

    def gpu_holders(self) -> dict[str, Holding | QueueEntry]:
        """The jobs that keep their GPUs, or have been promised them. One that waits again is about to lose its own."""
        waiting = {entry.job_id for entry in self.entries.values() if not entry.admitted_at and not entry.grows}
        kept = {key: each for key, each in self.holdings.items() if key not in waiting and not each.yields_to}
        promised = {  # Two clusters may have admitted one job, which takes only one of them.
            f"{key.partition('@')[0]}/reserved": each
            for key, each in self.entries.items()
            if each.admitted_at and not each.submitted
        }
        return {**kept, **promised}

    def teams(self) -> set[str]:
        return {each.team for each in self.entries.values()} | {each.team for each in self.holdings.values()}

    def leave(self, key: str, job_id: str) -> None:
        if key in self.entries and self.entries[key].job_id == job_id:
            del self.entries[key]

    def move(self, key: str, to: str) -> None:
        """With its place or reservation, unless its attempt has an entry there already."""
        if (entry := self.entries.pop(key, None)) and (
            to not in self.entries or self.entries[to].job_id != entry.job_id
        ):
            self.entries[to] = entry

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
        if self.accounts:  # They are renewed daily by any gate that has [tao] teams.
            teams = self.teams()
            self.accounts = {
                team: each for team, each in self.accounts.items() if team in teams and now < each.day + 2 * DAY_SECONDS
            }
        if not self.accounts:
            self.holdings = {}

    def on_cluster(self, fingerprint: Iterable[str]) -> dict[str, QueueEntry]:
        """An entry can tie two fingerprints together that have nothing in common themselves."""
        same, others = {tuple(fingerprint)}, {tuple(entry.cluster) for entry in self.entries.values()}
        while same := {other for other in others if any(is_same_cluster(other, known) for known in same)}:
            others -= same
        return {key: entry for key, entry in self.entries.items() if tuple(entry.cluster) not in others}
