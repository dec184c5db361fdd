"""What a job's folders held that was not shipped, so that a failure can be traced to it."""

import posixpath
from collections import Counter
from collections.abc import Mapping

from tao_airflow.state.reasons import OpenEnum

_MAX_NAMES, _MAX_ALIKE = 100, 3
_SOURCES = (".py", ".pyx", ".so", ".sh", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h")


class Why(OpenEnum):
    IGNORED = "ignored"
    PRIVATE = "private"
    DELETED = "deleted"
    SUBMODULE = "submodule"
    OUTSIDE = "outside"
    TOO_LARGE = "too_large"


# The cause, and the fix.
EXPLANATIONS = {
    Why.PRIVATE: ("they may hold credentials", "Pass credentials in `secrets`, or name such a file itself in `code`."),
    Why.IGNORED: (
        ".gitignore lists them, and git is not known to track them",
        "Name what the job needs in `code`, after its folder, or `git add --force` it. "
        "Bring large data in with `volumes` or `inputs`.",
    ),
    Why.DELETED: ("git tracks them, but the folder lacks them", "If the job needs them, run `git restore` on them."),
    Why.SUBMODULE: (
        "they are submodules that are not checked out",
        "If the job needs them, run `git submodule update --init --recursive`.",
    ),
    Why.OUTSIDE: (
        "they are links that .gitignore lists",
        "Put a copy in the link's place, or bring data in with `volumes` or `inputs`.",
    ),
    Why.TOO_LARGE: (
        ".gitignore lists them, and the code would be too large with them",
        "Bring data in with `volumes` or `inputs`.",
    ),
}


def is_source(name: str) -> bool:
    return name.endswith(_SOURCES)


def summarised(left_out: Mapping[str, Why]) -> dict[str, str]:
    """Few enough to store with each attempt. Many files of a kind in one folder become `folder/*.suffix`."""
    alike = Counter((kind_of(name), why) for name, why in left_out.items())
    few = {
        kind_of(name) if alike[kind_of(name), why] > _MAX_ALIKE and not is_source(name) else name: str(why)
        for name, why in left_out.items()
    }
    names = sorted(few, key=lambda name: (few[name] == Why.DELETED, not is_source(name), name.count("/"), name))
    return {name.encode(errors="replace").decode(): few[name] for name in names[:_MAX_NAMES]}


def kind_of(name: str) -> str:
    suffix = posixpath.splitext(name)[1]
    return posixpath.join(posixpath.dirname(name), f"*{suffix}") if suffix else name
