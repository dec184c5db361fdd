"""Merges `pod_overlay` into a pod template, much as `kubectl patch` would."""

from typing import Any

_MERGE_KEYS = {
    "containers": "name",
    "initContainers": "name",
    "env": "name",
    "volumes": "name",
    "imagePullSecrets": "name",
    "volumeMounts": "mountPath",
}
_APPENDED = ("tolerations", "envFrom")
# An entry of these has one source, so two entries cannot be blended.
_REPLACED_WHOLE = ("env", "volumes")


def merge_overlay(base: dict[str, Any], overlay: dict[str, Any], *, keep_nulls: bool = False) -> dict[str, Any]:
    """Mappings merge, named entries merge by name, and null removes. With `keep_nulls`, the result is an overlay."""
    merged = dict(base)
    for key, value in overlay.items():
        old = merged.get(key)
        if value is None and not keep_nulls:
            merged.pop(key, None)
        elif isinstance(value, dict):
            merged[key] = merge_overlay(old if isinstance(old, dict) else {}, value, keep_nulls=keep_nulls)
        elif isinstance(value, list) and isinstance(old, list):
            merged[key] = _merge_list(key, old, value, keep_nulls)
        else:
            merged[key] = value
    return merged


def _merge_list(key: str, old: list[Any], new: list[Any], keep_nulls: bool) -> list[Any]:
    if key in _APPENDED:
        return old + new
    if key not in _MERGE_KEYS or not all(isinstance(entry, dict) for entry in new):
        return new
    entries = {entry[_MERGE_KEYS[key]]: entry for entry in old}
    for entry in new:
        name = entry.get(_MERGE_KEYS[key])
        is_whole = key in _REPLACED_WHOLE
        entries[name] = entry if is_whole else merge_overlay(entries.get(name, {}), entry, keep_nulls=keep_nulls)
    return list(entries.values())
