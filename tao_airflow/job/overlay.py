"""What `pod_overlay` may say, and the mounts that it adds. Any part of it may still be unresolved."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from tao_airflow.job.containers import MAIN_CONTAINER
from tao_airflow.job.documents.nested import is_unresolved, pointer_of, walk
from tao_airflow.job.documents.validation import unknown_key
from tao_airflow.job.parts import OWN_FOLDERS, Volume
from tao_airflow.job.values import normal_path, overlap

_FIXED_IN_POD = {
    "restartPolicy": "A failed pod must stay, to be diagnosed. Use infra_retries for new attempts.",
    "subdomain": "The ranks find each other by it. Remove it.",
}
_FIXED_IN_CONTAINER = {"command": "command", "args": "command", "image": "image"}
_NAMED_LISTS = ("containers", "initContainers", "volumes")
# Maps whose keys the user chooses; everywhere else, Kubernetes spells keys in camelCase.
_FREE_MAPS = {"labels", "annotations", "nodeSelector", "matchLabels", "limits", "requests", "overhead"} | {
    "volumeAttributes",
    "options",
}
_LOST_WITH_THE_POD = {"emptyDir", "ephemeral", "configMap", "secret", "projected", "downwardAPI", "image"}


class Mount(NamedTuple):
    path: str
    durable: bool
    read_only: bool
    volume: Volume | None = None


def _entries(parent: Any, key: str) -> list[dict[str, Any]]:
    value = parent.get(key) if isinstance(parent, dict) else None
    return [entry for entry in value if isinstance(entry, dict)] if isinstance(value, list) else []


def main_container_entries(overlay: dict[str, Any], key: str) -> list[dict[str, Any]]:
    containers = _entries(overlay.get("spec"), "containers")
    return [entry for one in containers if one.get("name") == MAIN_CONTAINER for entry in _entries(one, key)]


def overlay_mounts(overlay: dict[str, Any]) -> Iterator[Mount]:
    volumes = _entries(overlay.get("spec"), "volumes")
    for mount in main_container_entries(overlay, "volumeMounts"):
        if not isinstance(mount.get("mountPath"), str):
            continue
        volume = next((one for one in volumes if one.get("name") == mount.get("name")), {})
        sources = {kind: source for kind, source in volume.items() if isinstance(source, dict)}
        yield Mount(
            normal_path(mount["mountPath"]),
            durable=bool(sources) and not _LOST_WITH_THE_POD & sources.keys(),
            read_only=any(part.get("readOnly") for part in (mount, *sources.values())),
        )


def overlay_errors(overlay: dict[Any, Any]) -> Iterator[str]:
    for key, value in overlay.items():
        if key not in ("metadata", "spec"):
            advice = unknown_key(key, ["metadata", "spec"])
            yield f"{pointer_of(('pod_overlay', key))} {advice} Pod fields go under spec."
        elif not isinstance(value, dict) and not is_unresolved(value):
            yield f"pod_overlay.{key} must be a mapping of keys to values."
    for at, _ in walk(overlay, ("pod_overlay",)):
        if len(at) > 2 and at[-2] not in _FREE_MAPS and re.fullmatch(r"[a-z]+(_[a-z]+)+", str(at[-1])):
            spelt = re.sub(r"_(.)", lambda found: found[1].upper(), at[-1])
            yield f"{pointer_of(at)} is not how Kubernetes spells it. Did you mean {spelt}?"
    if isinstance(overlay.get("spec"), dict):
        yield from _pod_faults(overlay["spec"])
    for mount in overlay_mounts(overlay):
        for folder in OWN_FOLDERS:
            if overlap(mount.path, folder):
                yield f"pod_overlay mounts a volume over {folder}, which every pod needs for itself. Use another path."


def _pod_faults(spec: dict[str, Any]) -> Iterator[str]:
    for key, why in _FIXED_IN_POD.items():
        if key in spec and (key, spec[key]) != ("restartPolicy", "Never"):
            yield f"pod_overlay.spec.{key} cannot be changed. {why}"
    for key in _NAMED_LISTS:
        entries = spec.get(key, [])
        named = isinstance(entries, list) and all(
            is_unresolved(entry) or (isinstance(entry, dict) and "name" in entry) for entry in entries
        )
        if not named and not is_unresolved(entries):
            yield f"pod_overlay.spec.{key} must be a list in which each entry has a name. The main container is tao."
    for container in _entries(spec, "containers"):
        for key, field in _FIXED_IN_CONTAINER.items():
            if container.get("name") == MAIN_CONTAINER and key in container:
                yield f"pod_overlay cannot change the {key} of container tao. Set the job's {field} instead."
