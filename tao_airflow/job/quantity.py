"""Kubernetes resource quantities, such as `500m`, `16Gi` and `1e3`."""

import math
import re
from fractions import Fraction

from tao_airflow.errors import InvalidInput

_BINARY = {"Ei": 2**60, "Pi": 2**50, "Ti": 2**40, "Gi": 2**30, "Mi": 2**20, "Ki": 2**10}
_DECIMAL = {"E": 18, "P": 15, "T": 12, "G": 9, "M": 6, "k": 3, "": 0, "m": -3, "u": -6, "n": -9}
_QUANTITY = re.compile(
    r"([+-]?(?:\d{1,40}(?:\.\d{0,40})?|\.\d{1,40}))(?:[eE]([+-]?\d{1,3})|([KMGTPE]i|[numkMGTPE]?))", re.ASCII
)


def parse_quantity(text: str | int | float) -> Fraction:
    """The exact value of a quantity, in cores, bytes or devices."""
    match = _QUANTITY.fullmatch(str(text).strip())
    if not match:
        raise InvalidInput(f"{str(text)!r} is not a Kubernetes quantity. Write it like 8, 500m or 16Gi.")
    number, exponent, suffix = match.groups()
    if suffix in _BINARY:
        return Fraction(number) * _BINARY[suffix]
    return Fraction(number) * Fraction(10) ** (int(exponent) if exponent else _DECIMAL[suffix])


def format_bytes(n: int | Fraction) -> str:
    """A quantity of exactly `n` bytes (rounded up to a whole one), in the largest unit that divides it."""
    size = math.ceil(n)
    units = {**_BINARY, **{suffix: 10**power for suffix, power in _DECIMAL.items() if power > 0}}
    dividing = [(unit, suffix) for suffix, unit in units.items() if size and size % unit == 0]
    unit, suffix = max(dividing, default=(1, ""))
    return f"{size // unit}{suffix}"
