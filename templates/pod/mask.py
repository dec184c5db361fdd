"""Copies input to output with the credentials that TAO_RUN_MASK names masked. Runs on the image's own Python."""

import json
import os
import re
import sys
from urllib.parse import quote

SHORTEST = 4  # Masking "1" or "on" would wreck the log and hide nothing.


def spellings():
    for name in os.environ["TAO_RUN_MASK"].split():
        for line in os.environ.get(name, "").splitlines():
            if len(line.strip()) >= SHORTEST:
                yield from (line.strip(), json.dumps(line.strip())[1:-1], quote(os.fsencode(line.strip()), safe=""))


def undecided(data, secrets):
    """The length of the end of `data` that may be the start of a credential."""
    line = data[-len(secrets[0]) :].rpartition(b"\n")[2]
    for start in range(len(line)):
        if any(secret.startswith(line[start:]) and secret != line[start:] for secret in secrets):
            return len(line) - start
    return 0


def main():
    secrets = sorted({os.fsencode(text) for text in spellings()}, key=len, reverse=True) or [b"\0no secret\0"]
    pattern = re.compile(b"|".join(map(re.escape, secrets)))
    held = b""
    for chunk in iter(lambda: os.read(0, 1 << 16), b""):
        data = held + chunk
        cut = len(data) - undecided(data, secrets)
        for found in pattern.finditer(data):
            if found.start() < cut < found.end():
                cut = found.start()
        sys.stdout.buffer.write(pattern.sub(b"***", data[:cut]))
        sys.stdout.buffer.flush()
        held = data[cut:]
    sys.stdout.buffer.write(pattern.sub(b"***", held))


if __name__ == "__main__":
    main()
