"""Reads a log archive whole."""

from collections.abc import Iterator

from tao_airflow.store.archive import Archive


def texts_of(archive: Archive) -> Iterator[bytes]:
    for number in range(1, archive.end()[0] + 1):
        yield archive.segment(number)[1]
