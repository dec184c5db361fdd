"""Reads what the pods report of a job's data."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tao_airflow.state.data import DataSet, InputState

_DATA = re.compile(r"tao: Data: (\d+) ([0-9a-f]{32}|-) (\d+|-) (\d+|-) (-?\d+|-|unknown) ([0-9a-f]{32}|path|-)")
_READER = re.compile(r" ([-\w.]+)=(-?\d+)")


class Report(NamedTuple):
    """The line that `report_data` in fingerprint.sh prints. What it has no value for is empty."""

    fingerprint: str = ""
    files: str = ""
    size: str = ""
    newest: str = ""
    copy: str = ""

    @property
    def _known_fingerprint(self) -> str:
        return "" if self.newest == "unknown" else self.fingerprint

    def data_set(self, source: str) -> DataSet:
        files, size = (int(each) if each else None for each in (self.files, self.size))
        return DataSet(source, self._known_fingerprint or None, files, size)

    def state(self, reader: str) -> InputState:
        copy = "" if self.copy == "path" else self.copy
        return InputState(self._known_fingerprint, self.newest, reader if self.copy else "", copy)


def reports_in(lines: Iterable[str]) -> dict[int, Report]:
    """By the number of the input or path."""
    found = filter(None, map(_DATA.fullmatch, lines))
    return {int(each[1]): Report(*("" if word == "-" else word for word in each.groups()[1:])) for each in found}


def texts_of(word: str, lines: Iterable[str]) -> Iterator[str]:
    return (line.removeprefix(f"tao: {word}:") for line in lines if line.startswith(f"tao: {word}:"))


def readers_in(lines: Iterable[str]) -> dict[str, int]:
    """The jobs that hold an input on a volume, with the seconds since each last renewed a hold."""
    found = [(name, int(age)) for text in texts_of("Readers", lines) for name, age in _READER.findall(text)]
    return dict(sorted(found, key=lambda reader: -reader[1]))
