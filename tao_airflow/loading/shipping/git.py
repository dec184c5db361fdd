"""What git knows of a folder. Workers often lack the program, or it refuses a checkout that another user owns."""

import os
import re
import subprocess
from pathlib import Path

_SUBMODULE_MODE = 0o160000


def ask_git(folder: Path, *arguments: str) -> str | None:
    """None outside a repository, and without git."""
    command = ["git", "--no-optional-locks", "--literal-pathspecs", "-C", str(folder), *arguments]
    try:
        return os.fsdecode(subprocess.run(command, capture_output=True, timeout=20, check=True).stdout)
    except (OSError, subprocess.SubprocessError):
        return None


def top_of(folder: Path) -> Path | None:
    """Of the innermost repository, worktree or submodule that holds it."""
    return next((each for each in (folder, *folder.parents) if (each / ".git").exists()), None)


def exclude_file(top: Path) -> Path:
    """The worktrees of a repository share it."""
    own = _git_folder(top)
    common = own / "commondir"
    return (own / os.fsdecode(common.read_bytes().strip()) if common.is_file() else own) / "info/exclude"


def is_in_pruned_checkout(folder: Path) -> bool:
    """Airflow's git bundle checks a commit out to versions/<commit>, and deletes its .git. All of that is tracked."""
    return any(
        re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", each.name)
        and each.parent.name == "versions"
        and (each.parent.with_name("bare") / "HEAD").is_file()
        and not (each / ".git").exists()
        for each in (folder, *folder.parents)
    )


def tracked_in(folder: Path) -> dict[Path, bool]:
    """The paths below it that its repository tracks, and whether each is a submodule."""
    if not (top := top_of(folder)):
        return {}
    if (listing := ask_git(folder, "ls-files", "--stage", "-z")) is None:
        return {path: is_submodule for path, is_submodule in _read_index(top).items() if path.is_relative_to(folder)}
    entries = (entry.partition("\t") for entry in listing.split("\0") if entry)
    return {folder / name: int(facts.split()[0], 8) == _SUBMODULE_MODE for facts, _, name in entries}


def _read_index(top: Path) -> dict[Path, bool]:
    from dulwich.index import Index  # noqa: PLC0415 (it is slow to load, and seldom needed)

    try:
        entries = list(Index(_git_folder(top) / "index").items())
    except Exception:  # A damaged index, or a form that only git reads. Sources that are then left out get a warning.
        return {}
    return {top / os.fsdecode(name): getattr(entry, "mode", 0) == _SUBMODULE_MODE for name, entry in entries if name}


def _git_folder(top: Path) -> Path:
    """In a worktree or a submodule, .git is a file that says where that is."""
    if (marker := top / ".git").is_file():
        return top / os.fsdecode(marker.read_bytes().removeprefix(b"gitdir:").strip())
    return marker
