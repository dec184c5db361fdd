"""The ledger of use, which outlives the jobs. A file for each day has the attempts that ended on it."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import TypeVar

import msgspec

from tao_airflow.errors import DamagedFile, NewerFormat
from tao_airflow.state.usage import DAY_SECONDS, TeamHours, Use, day_of, hours_of_teams
from tao_airflow.store.backend import Backend
from tao_airflow.store.decoding import require_readable

T = TypeVar("T")
_VERSION = 1
_DAYS, _TEAMS_KEY, _CHECKED_KEY = "usage/days", "usage/teams.json", "usage/checked.json"
_TEAM_DAYS = 63
_LINE_START = re.compile(r'\[\s*"')


class _File(msgspec.Struct, kw_only=True):
    format_version: int


class _Day(_File):
    uses: list[Use]


class _RawDay(_File):
    """Lines are written back as they were read, with whatever a newer release has added."""

    uses: list[msgspec.Raw]


class _Teams(_File):
    by_file: dict[str, TeamHours]  # Each part is replaced whole, so a repeated write adds nothing.


class _Checked(_File):
    ids: list[str]


class Ledger:
    def __init__(self, backend: Backend, location: str) -> None:
        self._backend, self._location = backend, location

    def add(self, uses: Iterable[Use], now: float) -> None:
        """The first line of an attempt stands. Without `uses` it only mends the teams' hours."""
        by_day: dict[str, list[Use]] = defaultdict(list)
        for use in uses:
            by_day[day_of(use.ended_at)].append(use)
        for day, new in by_day.items():
            self._extend(day, new)
        if by_day or self.days():
            self._sum_up(set(by_day), day_of(now - _TEAM_DAYS * DAY_SECONDS))

    def days(self) -> list[str]:
        return [name.removesuffix(".json") for name in self._backend.names(_DAYS) if name.endswith(".json")]

    def uses(self, day: str) -> list[Use]:
        data = self._backend.read(_day_key(day))
        return [] if data is None else self._decode(_day_key(day), data, _Day).uses

    def set_aside_if_damaged(self, day: str) -> None:
        self._extend(day, [])

    def team_hours(self) -> TeamHours:
        hours: TeamHours = {}
        with suppress(DamagedFile, NewerFormat):
            for part in self._decode(_TEAMS_KEY, self._backend.read(_TEAMS_KEY), _Teams).by_file.values():
                for team, days in part.items():
                    own = hours.setdefault(team, {})
                    for day, held in days.items():
                        own[day] = own.get(day, 0.0) + held
        return hours

    def checked_ids(self) -> set[str]:
        """The ended jobs that are known to be in the ledger, or to have no place in it. It only saves reads."""
        with suppress(DamagedFile, NewerFormat):
            return set(self._decode(_CHECKED_KEY, self._backend.read(_CHECKED_KEY), _Checked).ids)
        return set()

    def set_checked_ids(self, ids: Iterable[str]) -> None:
        data = msgspec.json.encode(_Checked(list(ids), format_version=_VERSION))
        self._backend.update(_CHECKED_KEY, lambda _: data)

    def _extend(self, day: str, uses: list[Use]) -> None:
        key = _day_key(day)

        def rewrite(data: bytes | None) -> bytes:
            known: set[tuple[str, float]] = set()
            lines: list[msgspec.Raw] = []
            if data is not None:
                try:
                    known = {use.key for use in self._decode(key, data, _Day).uses}
                    lines = self._decode(key, data, _RawDay).uses
                except DamagedFile:  # The jobs that are still in the store are then entered again.
                    self._backend.create(f"{key}.damaged", data)
                    self._backend.delete(_CHECKED_KEY)
                    intact = _intact_lines(data)
                    known, lines = set(intact), list(intact.values())
            new = {use.key: msgspec.Raw(msgspec.json.encode(use)) for use in uses if use.key not in known}
            return msgspec.json.encode(_RawDay([*lines, *new.values()], format_version=_VERSION))

        self._backend.update(key, rewrite)

    def _sum_up(self, changed: set[str], oldest: str) -> None:
        """The days are read within the update, so of racing writers the last has seen the lines of all."""

        def rewrite(data: bytes | None) -> bytes:
            try:
                parts, due = self._decode(_TEAMS_KEY, data, _Teams).by_file, changed
            except DamagedFile:
                parts, due = {}, set(self.days())
            for day in sorted(due):
                if day >= oldest:
                    with suppress(DamagedFile):
                        parts[day] = hours_of_teams(self.uses(day))
            kept = {day: part for day, part in parts.items() if day >= oldest}
            return msgspec.json.encode(_Teams(kept, format_version=_VERSION))

        self._backend.update(_TEAMS_KEY, rewrite)

    def _decode(self, key: str, data: bytes | None, kind: type[T]) -> T:
        path = f"{self._location}/{key}"
        try:
            require_readable(path, msgspec.json.decode(data or b"", type=_File).format_version, _VERSION)
            return msgspec.json.decode(data or b"", type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise DamagedFile(f"{path} is damaged: {error}.") from None


def _intact_lines(damaged: bytes) -> dict[tuple[str, float], msgspec.Raw]:
    """A day is the only place that knows of its deleted jobs."""
    text, found = damaged.decode(errors="surrogateescape"), {}
    for start in _LINE_START.finditer(text):
        with suppress(ValueError, msgspec.DecodeError, RecursionError):
            _, end = json.JSONDecoder().raw_decode(text, start.start())
            line = text[start.start() : end].encode()
            found[msgspec.json.decode(line, type=Use).key] = msgspec.Raw(line)
    return found


def _day_key(day: str) -> str:
    return f"{_DAYS}/{day}.json"
