"""What a pod prints while it installs the job's `requirements`, which is neither a hang nor the command's output."""

from collections.abc import Sequence

# Every line of part-requirements.sh starts so but its last, and the wait for the other ranks comes before.
_PIP = "tao: pip: "
_BEFORE_THE_COMMAND = (_PIP, "tao: waiting for ")


def is_installing(lines: Sequence[str]) -> bool:
    return next((line for line in reversed(lines) if line), _PIP).startswith(_BEFORE_THE_COMMAND)


def without_pips(lines: Sequence[str]) -> list[str]:
    """An error that pip got over is not why the command failed."""
    return [line for line in lines if not line.startswith(_PIP)]
