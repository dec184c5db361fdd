"""Tells from a pod's output that it is still installing the job's `requirements`, which is no hang."""

from collections.abc import Sequence

# Every line of part-requirements.sh starts so but its last, and the wait for the other ranks comes before.
_BEFORE_THE_COMMAND = ("tao: pip: ", "tao: waiting for ")


def is_installing(lines: Sequence[str]) -> bool:
    return next((line for line in reversed(lines) if line), _BEFORE_THE_COMMAND[0]).startswith(_BEFORE_THE_COMMAND)
