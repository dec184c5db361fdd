"""CSV in which a spreadsheet takes text for text and numbers for numbers."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

_MONTH = r"(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|(sept?|nov|dec)(ember)?|oct(ober)?)"
# What would be run as a formula, or turned into a number, a date or a truth value. Quotes prevent neither.
_NOT_TEXT = re.compile(
    rf"[-=+@'#\s].*|true|false|(?=.*\d)([-+\d\s.,:/%$€£¥()]|(?<=\d)[et](?=[-+\d])|[ap]m$|{_MONTH})+", re.I | re.S
)


def to_csv(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> bytes:
    """With the byte order mark by which Excel tells UTF-8. None is an empty cell."""
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row[name]) for name in columns] for row in rows)
    return text.getvalue().encode("utf-8-sig", errors="replace")


def _cell(value: object) -> object:
    is_misread = isinstance(value, str) and _NOT_TEXT.fullmatch(unicodedata.normalize("NFKC", value))
    return f"'{value}" if is_misread else value
