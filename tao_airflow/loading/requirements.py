"""From a list or a requirements file, with all that it includes, to plain lines that need no file again."""

import getopt
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement

from tao_airflow.errors import InvalidInput
from tao_airflow.job.credential_lint import scrub
from tao_airflow.job.documents.formats import decode_text
from tao_airflow.job.documents.nested import holds_unresolved
from tao_airflow.job.requirements import CONSTRAINT

# Gets a file's name and the folder at which that starts. Gives its path and content.
Read = Callable[[str, Path], tuple[Path, bytes]]

_MAX_BYTES = 384 << 10  # They share a ConfigMap with the spec and the supporting files.
_MAX_FILES = 100
_SHORT = {"-r": "--requirement", "-c": "--constraint", "-e": "--editable", "-i": "--index-url", "-f": "--find-links"}
_FOR_ALL = (
    *("requirement=", "constraint=", "editable=", "index-url=", "extra-index-url=", "find-links=", "trusted-host="),
    *("no-binary=", "only-binary=", "use-feature=", "no-index", "pre", "prefer-binary", "require-hashes"),
)
_FOR_ONE = ("hash=", "config-settings=", "global-option=")
_COMMENT = re.compile(r"(?:^|\s)#.*")
_PLACE = re.compile(r"[a-z][a-z+]*://|file:|[./]|[-\w.]+/|[-\w.+]+\.(?:whl|zip|tgz|tar\.gz)\b|.*\$\{\w+\}")
_OTHER_FORMATS = {
    **dict.fromkeys((".toml", ".py"), 'To install a project, ship it with `code` and write requirements: ["."].'),
    **dict.fromkeys(("uv.lock", "poetry.lock", "Pipfile", "Pipfile.lock"), "Export it as one, as with `uv export`."),
    **dict.fromkeys((".yml", ".yaml"), "A conda environment cannot be installed. List its packages for pip."),
}


def read_requirements(given: Any, base: Path, read: Read, *, draft: bool) -> Any:
    """`given` is a list of lines, a file's text or its path. Anything else is left for the job's check to refuse."""
    if draft and holds_unresolved(given):
        return given
    reader = _Reader(read)
    if isinstance(given, list) and all(isinstance(item, str) for item in given):
        lines = [line for at, item in enumerate(given) for line in reader.text(item, f"requirements[{at}]", base)]
    elif isinstance(given, str) and "\n" in given:
        lines = list(reader.text(given, "requirements", base))
    elif isinstance(given, str):
        try:
            path, data = read(given, base)
        except InvalidInput as error:
            hint = "As text, `requirements` is a file's path. Packages go in a list, as in [peft, accelerate]."
            raise InvalidInput(f"{error} {hint}") from None
        lines = list(reader.file(path, data))
    else:
        return given
    if sum(map(len, lines)) > _MAX_BYTES:
        raise InvalidInput(f"requirements has over {_MAX_BYTES >> 10} KiB. List fewer, or leave out their hashes.")
    return lines


class _Reader:
    def __init__(self, read: Read) -> None:
        self._read = read
        self._seen: set[tuple[Path, bool]] = set()

    def file(self, path: Path, data: bytes, *, constrains: bool = False) -> Iterator[str]:
        if hint := _OTHER_FORMATS.get(path.name) or _OTHER_FORMATS.get(path.suffix):
            raise InvalidInput(f"{path} is no requirements file. {hint}")
        if (key := (path.resolve(), constrains)) in self._seen:
            return
        self._seen.add(key)
        if len(self._seen) > _MAX_FILES or len(data) > 4 * _MAX_BYTES:
            raise InvalidInput(f"{path} is too large, or one of too many files that are included. List fewer packages.")
        yield from self.text(decode_text(data), str(path), path.parent, constrains=constrains)

    def text(self, text: str, name: str, folder: Path, *, constrains: bool = False) -> Iterator[str]:
        for number, line in _logical_lines(text):
            try:
                yield from self._line(line, folder, constrains)
            except (ValueError, getopt.GetoptError) as error:
                if isinstance(error, InvalidInput):
                    raise
                place = f"{name}, line {number}" if "\n" in text.strip() else name
                shown = re.sub(r"(?<=://)[^/\s]*@", "", scrub(line))[:100]
                raise InvalidInput(f"Cannot read {place}, {shown!r}: {_explained(error)}") from None

    def _line(self, line: str, folder: Path, constrains: bool) -> Iterator[str]:
        if "\0" in line or "\ufffd" in line:
            raise ValueError("a character is neither UTF-8 nor UTF-16, or the two are mixed. Save it as UTF-8.")
        if line.startswith(f"{CONSTRAINT} "):
            line, constrains = line.removeprefix(CONSTRAINT).strip(), True
        if not line.startswith("-"):
            yield f"{CONSTRAINT} " * constrains + _package(line)
            return
        for option, value in _options(line, "r:c:e:i:f:", _FOR_ALL):
            if option == "--editable":  # Nobody edits in a pod, and pip cannot put an editable into a folder of ours.
                yield _package(value)
            elif option == "--requirement" and "://" in value:
                raise ValueError("a file at an address may change between attempts. Save it beside this one.")
            elif option in ("--requirement", "--constraint") and "://" not in value:
                yield from self.file(*self._read(value, folder), constrains=option == "--constraint")
            else:
                yield " ".join(filter(None, (option, shlex.quote(value) if " " in value else value)))


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Each with the number of its first line. A mark of the encoding is left where files were joined."""
    pending, first = "", 1
    for number, line in enumerate([*text.replace("\ufeff", "").splitlines(), ""], 1):
        first, line = first if pending else number, _COMMENT.sub("", line).rstrip()
        pending += line.removesuffix("\\")
        if not line.endswith("\\"):
            if whole := " ".join(pending.split()):
                yield first, whole
            pending = ""


def _options(text: str, short: str, long: Sequence[str]) -> list[tuple[str, str]]:
    words = shlex.shlex(text, posix=True)
    words.whitespace_split, words.escape, words.commenters = True, "", ""  # A backslash is part of a Windows path.
    options, rest = getopt.gnu_getopt(list(words), short, list(long))
    if rest:
        raise ValueError("it has more than an option and its value. Give each package a line of its own.")
    return [(_SHORT.get(option, option), value) for option, value in options]


def _package(line: str) -> str:
    package, *own = re.split(r" (?=--)", line, maxsplit=1)
    options = [f"{name}={shlex.quote(value)}" for text in own for name, value in _options(text, "", _FOR_ONE)]
    if re.match(r"(?:[A-Za-z]:|\.{1,2})\\", package):
        raise ValueError("it is a path on Windows. Write it with slashes, from the folder that `code` ships.")
    if not _PLACE.match(package):
        Requirement(package)
    return " ".join((package, *options))


def _explained(error: Exception) -> str:
    if isinstance(error, getopt.GetoptError):
        return (
            f"{error.msg} there. One that only pip's command line takes is a variable, such as PIP_NO_DEPS=1 in "
            "`env_vars`."
        )
    if isinstance(error, InvalidRequirement):
        return (
            f"{str(error).splitlines()[0]}. Write one package a line, as in peft==0.18.0. "
            'In a list in brackets, put one with a comma in quotes: "numpy>=1.26,<3".'
        )
    return f"{str(error).rstrip('.')}."
