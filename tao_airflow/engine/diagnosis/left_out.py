"""Traces a missing module or file to what was left out of the job's code."""

import posixpath
import re
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from tao_airflow.state.left_out import EXPLANATIONS, Why, kind_of
from tao_airflow.state.outcome import Outcome
from tao_airflow.state.reasons import Reason

_WORKING_DIRECTORY = "/tao/work/code/"
# Those whose lines are the error itself, and not just the last that were printed.
_TRACEABLE = ("MissingLibrary", "MissingFile", "CommandNotFound", "SpecError", "Traceback")
_MODULE = re.compile(r"No module named '?([\w.]+)|cannot import name '(\w+)' from (?:[a-z ]+ )?'([\w.]+)'")
_MISSING = re.compile(r"(?i)no such file|not ?found|(?:not|n't) (?:exist|find|open|load)|cannot access")
_PATH = re.compile(r"""(?<!\w)'([^']+)'|"([^"]+)"|([^\s'":,()]*[./][^\s'":,()]*[\w/])|([^\s:]+): (?:No such|not f)""")


def with_left_out(outcome: Outcome, left_out: Mapping[str, str]) -> Outcome:
    lines = outcome.log_lines if outcome.reason in _TRACEABLE else outcome.log_lines[-1:]
    if outcome.reason not in (*_TRACEABLE, Reason.EXIT_CODE):
        return outcome
    for line in lines:
        for name in (*_modules(line, left_out), *_files(line, left_out)):
            if explanation := EXPLANATIONS.get(Why(left_out[name])):
                shown = name.removesuffix("*.py")
                message = f"The job needs {shown}, which is among the files that were not shipped, as {explanation[0]}"
                return replace(
                    outcome, reason=Reason.NOT_SHIPPED, message=f"{message}: {line.strip()}", suggestion=explanation[1]
                )
    return outcome


def _modules(line: str, left_out: Mapping[str, str]) -> Iterator[str]:
    """Any folder may be on Python's path, such as src/ or that of the script."""
    for found in _MODULE.finditer(line):
        path = (found[1] or f"{found[3]}.{found[2]}").replace(".", "/")
        itself = re.compile(rf"(?:^|/){re.escape(path)}(?:\.py|(?:\.[\w-]+)?\.so|/(?:[^/]+/)*[^/]+\.py)$")
        packages = tuple(f"/{path[: slash.start()]}/*.py" for slash in re.finditer("/", path))
        for name, why in left_out.items():
            is_submodule = why == Why.SUBMODULE and name.lower().split("/")[-2] in path.lower().split("/")
            if itself.search(name) or f"/{name}".endswith(packages) or is_submodule:
                yield name


def _files(line: str, left_out: Mapping[str, str]) -> Iterator[str]:
    for found in _PATH.finditer(line) if _MISSING.search(line) and not _MODULE.search(line) else ():
        path = posixpath.normpath(found[found.lastindex or 0]).removeprefix(_WORKING_DIRECTORY)
        is_just_a_word = path.isidentifier() and not re.search("(?i)file|folder|directory|path|config", line)
        if path.startswith(("/", "../")) or is_just_a_word:
            continue
        above = [path[: slash.start()] for slash in re.finditer("/|$", path)]
        yield from (name for name in (*above, *(f"{each}/" for each in above), kind_of(path)) if name in left_out)
        # The program may have changed its folder, and Hydra names a config without its folder and suffix.
        yield from (name for name in left_out if f"/{name}".endswith((f"/{path}", f"/{path}.yaml")))
