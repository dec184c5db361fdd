"""Ages as people write them, such as `30d`."""

import re
from datetime import timedelta

from tao_airflow.errors import InvalidInput

_SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86400, "w": 604800}
_AGE = re.compile(rf"([0-9]{{1,12}}(?:\.[0-9]{{1,12}})?) ?({'|'.join(_SECONDS)})|0")


def parse_age(age: str | timedelta, subject: str) -> float:
    """In seconds. An age decides what is deleted, so `30` and `6m`, which may mean days and months, are refused."""
    if isinstance(age, timedelta) and age >= timedelta(0):
        return age.total_seconds()
    if isinstance(age, str) and (found := _AGE.fullmatch(age.strip().lower())):
        return float(found[1]) * _SECONDS[found[2]] if found[1] else 0.0
    raise InvalidInput(
        f"{subject} is {str(age)[:40]!r}, which is no age. Give a number and one of {', '.join(_SECONDS)}, as in 30d."
    )
