"""Keeps what a newer release, or another tool, has added to a file that this one rewrites."""

from typing import Any

# These are replaced as a whole, so the rest of the old value would not be true of the new one.
_REPLACED = ("wait", "obstacle", "outcome")


def with_unknown_fields(stored: Any, before: Any, after: Any) -> Any:
    """`before` is what this release could read of `stored`, and `after` is that with its change."""
    if before == after:
        return stored
    if all(isinstance(value, list) for value in (stored, before, after)) and after[: len(before)] == before:
        return [*stored, *after[len(before) :]]
    if not all(isinstance(value, dict) for value in (stored, before, after)):
        return after
    merged = {key: value for key, value in stored.items() if key in after or key not in before}
    for key, value in after.items():
        is_kept = key in stored and key in before and (key not in _REPLACED or before[key] == value)
        merged[key] = with_unknown_fields(stored[key], before[key], value) if is_kept else value
    return merged
