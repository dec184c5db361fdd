"""What .gitignore files list."""

import json
import re
from pathlib import Path

from pathspec import GitIgnoreSpec

from tao_airflow.errors import InvalidInput
from tao_airflow.loading.shipping.git import exclude_file, top_of

Ignores = list[tuple[Path, GitIgnoreSpec]]


def ignores_above(root: Path) -> Ignores:
    """Those of its repository. One that hides the folder itself does not count, since the job asks for that."""
    if (top := top_of(root)) in (None, root):
        return []
    above = [folder for folder in reversed(root.parents) if folder.is_relative_to(str(top))]
    return [each for folder in above for each in ignores_of(folder) if not is_ignored(root, True, [each])]


def ignores_of(folder: Path) -> Ignores:
    files = [exclude_file(folder)] if (folder / ".git").exists() else []
    return [(folder, _read(file)) for file in (*files, folder / ".gitignore") if file.is_file()]


def _read(file: Path) -> GitIgnoreSpec:
    data = file.read_bytes()
    try:
        return GitIgnoreSpec.from_lines(data.decode(json.detect_encoding(data), "surrogateescape").splitlines())
    except (ValueError, re.error) as error:
        raise InvalidInput(f"{file} has a pattern that cannot be read: {error}. Correct that line.") from None


def is_ignored(path: Path, is_folder: bool, ignores: Ignores) -> bool:
    """The innermost file with a pattern that matches decides."""
    for folder, spec in reversed(ignores):
        if (verdict := spec.check_file(path.relative_to(folder).as_posix() + "/" * is_folder).include) is not None:
            return verdict
    return False
