"""The lines of a job's `requirements`, in the plain form that loading gives them: one package or option each."""

import re
from collections.abc import Iterator, Sequence

# A line of a constraints file. It limits a package's version, and does not ask for the package.
CONSTRAINT = "--only-if-needed"

# Some hosts take a token in place of the user's name, where the lint looks only at passwords.
_TOKEN_AS_USER = re.compile(r"https?://(?=[\w%.~=+-]{0,200}[0-9])[\w%.~=+-]{16,}+(?::[^\s/@]*+)?@")
_RELATIVE_PATH = re.compile(
    r"--find-links (?!'?[/$]|\w+:)"
    r"|(?:[\w.\[\], -]+@ *)?(?:file:(?!/)|\.|\w[-\w.+]*(?:/|\.(?:whl|zip|tgz|tar\.gz)(?!\S)))"
)


def asks_for_packages(lines: Sequence[str]) -> bool:
    return any(not line.startswith("-") for line in lines)


def is_in_code(line: str) -> bool:
    """Whether it names a path that starts at the pod's working directory."""
    return _RELATIVE_PATH.match(line) is not None


def token_errors(lines: Sequence[str]) -> Iterator[str]:
    for index, line in enumerate(lines):
        if _TOKEN_AS_USER.search(line):
            yield (
                f"requirements[{index}] has an address with what looks like a token. List the token in `secrets`, and "
                "write ${NAME} in its place. If it is none, add allow_literals: [requirements] to the job."
            )


def path_errors(lines: Sequence[str]) -> Iterator[str]:
    """For a job without `code`."""
    for index, line in enumerate(lines):
        if is_in_code(line):
            yield (
                f"requirements[{index}] is a relative path, which starts at the pod's working directory, but the job "
                "has no `code`. Ship it with `code`, or give its absolute path on a volume."
            )
