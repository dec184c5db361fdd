"""Copies input to output with the credentials that TAO_RUN_MASK names masked. Runs on the image's own Python."""

import base64
import bisect
import html
import json
import os
import re
import sys
from urllib.parse import quote, quote_plus

SHORTEST = 4  # Masking "1" or "on" would wreck the log and hide nothing.
SHORTEST_ENCODED = 8  # Less base64 than this turns up by chance.


def escaped(text):
    """As shells, JSON, Python, HTML and URLs write it. part-mask.sh does the same for images without Python."""
    data = os.fsencode(text)
    yield from (text, " ".join(text.split()), text.replace("'", "'\\''"), text.replace("'", "'\"'\"'"))
    for each in (json.dumps(text)[1:-1], json.dumps(text, ensure_ascii=False)[1:-1]):
        yield from (each, each.replace("/", "\\/"), json.dumps(each, ensure_ascii=False)[1:-1])
    for each in (repr(text)[1:-1], ascii(text)[1:-1], repr(data)[2:-1]):
        yield from (each, re.sub(r"(?<!\\)'", r"\\'", each))  # That depends on the quotes in the text around it.
    as_json = json.dumps(text, ensure_ascii=False)[1:-1]
    yield re.sub("[\x80-\xff]", lambda found: "\\x" + format(ord(found.group()), "X"), as_json)  # YAML
    for each in (as_json, json.dumps(text)[1:-1]):  # Go
        yield re.sub("[&<>]", lambda found: "\\u" + format(ord(found.group()), "04x"), each)
    yield "".join(
        "\\" + format(byte, "o") if byte > 127 else "\\" * (byte in b"'\\") + chr(byte) for byte in data
    )  # Bash
    yield from (text.replace("'", "''"), html.escape(text), html.escape(text, quote=False))
    for safe in ("", "/", "!*'()"):
        for each in (quote(data, safe), quote_plus(data, safe)):
            yield from (each, re.sub("%..", lambda found: found.group().lower(), each))


def encoded(data):
    """Alone, in lines as `base64` prints it, and at any place in a longer text, as in a Basic login."""
    for whole in (base64.b64encode(data), base64.b64encode(data + b"\n")):
        yield from (whole, *(whole[at : at + 76] for at in range(0, len(whole), 76)))
    for skipped in range(3):
        inner = data[skipped:]
        yield base64.b64encode(inner[: len(inner) // 3 * 3])


def spellings():
    for name in os.environ["TAO_RUN_MASK"].split():
        value = os.environ.get(name, "")
        lines = [line.strip() for line in value.splitlines() if len(line.strip()) >= SHORTEST]
        for line in lines:
            yield from map(os.fsencode, escaped(line))
        for text in (value, *lines):
            yield from (each for each in encoded(os.fsencode(text)) if len(each) >= SHORTEST_ENCODED)


def undecided(data, secrets, longest):
    """The length of the end of `data` that may be the start of a credential. `secrets` are sorted."""
    line = data[-longest:].rpartition(b"\n")[2]
    for start in range(len(line)):
        end = line[start:]
        following = bisect.bisect_right(secrets, end)
        if following < len(secrets) and secrets[following].startswith(end):
            return len(end)
    return 0


def pattern_for(data, secrets):
    """Of only those that occur, since a pattern of many is slow. The longest comes first, as it may hold another."""
    found = sorted((secret for secret in secrets if secret in data), key=len, reverse=True)
    return re.compile(b"|".join(map(re.escape, found))) if found else None


def main():
    secrets = sorted(set(spellings()))
    longest, held = max(map(len, secrets), default=1), b""
    for chunk in iter(lambda: os.read(0, 1 << 16), b""):
        data = held + chunk
        cut, pattern = len(data) - undecided(data, secrets, longest), pattern_for(data, secrets)
        for found in pattern.finditer(data) if pattern else ():
            if found.start() < cut < found.end():
                cut = found.start()
        sys.stdout.buffer.write(pattern.sub(b"***", data[:cut]) if pattern else data[:cut])
        sys.stdout.buffer.flush()
        held = data[cut:]
    pattern = pattern_for(held, secrets)
    sys.stdout.buffer.write(pattern.sub(b"***", held) if pattern else held)


if __name__ == "__main__":
    main()
