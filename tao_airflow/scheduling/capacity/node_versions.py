"""Whether GPU nodes are new enough for a job, as far as GPU Feature Discovery's labels tell."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import takewhile

from tao_airflow.errors import InvalidInput
from tao_airflow.job.documents.nested import Json
from tao_airflow.kube.versions import leading_version
from tao_airflow.scheduling.capacity.report import count, some_of
from tao_airflow.state.checks import Check

_DEFAULTS = {"driver": "580", "cuda": "13.0", "container_toolkit": "1.19.0"}
_VERSION = re.compile(r"\d{1,9}(\.\d{1,9}){0,3}", re.ASCII)
_FIRST_STRICT_TAO = 7


@dataclass(frozen=True)
class MinimumVersions:
    driver: str
    cuda: str
    container_toolkit: str
    enforced: frozenset[str]  # Those of the three for which too old a version stops the job.


def minimums_for(
    image: str, driver: str | None, cuda: str | None, container_toolkit: str | None, environ: Mapping[str, str]
) -> MinimumVersions:
    """The job's own minimums come first, then `TAO_MIN_*_VERSION`, then the defaults."""
    stated = {}
    for part, own in zip(_DEFAULTS, (driver, cuda, container_toolkit), strict=True):
        variable = f"TAO_MIN_{part.upper()}_VERSION"
        if version := (own or environ.get(variable) or "").strip():
            if not _VERSION.fullmatch(version):
                source = f"The job's minimum {part} version" if own else variable
                raise InvalidInput(f"{source} is {version!r}, which is no version. Write it like {_DEFAULTS[part]}.")
            stated[part] = version
    # A job that asks for driver 535 must not fail on the default CUDA 13.0, which only driver 580 has.
    enforced = frozenset(_DEFAULTS if _is_new_tao(image) else stated)
    return MinimumVersions(**_DEFAULTS | stated, enforced=enforced)


def _is_new_tao(image: str) -> bool:
    """Mirrors change the registry and the path, but keep the repository's name and the tag."""
    repository, _, tag = image.partition("@")[0].rpartition("/")[2].partition(":")
    version = leading_version(tag)
    return repository.startswith("tao-toolkit") and len(version) >= 2 and version[0] >= _FIRST_STRICT_TAO


@dataclass(frozen=True)
class _Part:
    field: str
    title: str
    label: str
    deprecated_label: str
    remedy: str


_LABELLED = (
    _Part(
        "driver",
        "GPU driver",
        "nvidia.com/cuda.driver-version",
        "nvidia.com/cuda.driver",
        "On self-managed nodes install NVIDIA driver {minimum} or newer; "
        "otherwise raise the GPU Operator's `driver.version` or the node pool's driver.",
    ),
    _Part(
        "cuda",
        "CUDA",
        "nvidia.com/cuda.runtime-version",
        "nvidia.com/cuda.runtime",
        "On self-managed nodes install an NVIDIA driver that supports CUDA {minimum}, and CUDA Toolkit {minimum} "
        "or newer; otherwise raise the GPU Operator's `driver.version` or the node pool's driver.",
    ),
)


def check_nodes(minimums: MinimumVersions, nodes: Iterable[Json]) -> list[Check]:
    """One check each for the driver, CUDA and the Container Toolkit of the nodes that the job could use."""
    labels = {node["metadata"]["name"]: node["metadata"].get("labels") or {} for node in nodes}
    toolkit = Check(
        "Container Toolkit",
        "unchecked",
        f"Nodes do not publish their NVIDIA Container Toolkit version; {minimums.container_toolkit} is the minimum.",
        "Run `nvidia-ctk --version` on a GPU node. "
        f"On self-managed nodes install nvidia-container-toolkit {minimums.container_toolkit} or newer.",
    )
    return [*(_check_part(part, minimums, labels) for part in _LABELLED), toolkit]


def _check_part(part: _Part, minimums: MinimumVersions, labels: dict[str, dict[str, str]]) -> Check:
    minimum = getattr(minimums, part.field)
    old: dict[str, list[str]] = defaultdict(list)
    good, untold = [], []
    for name, own in labels.items():
        version = _published(part, own)
        match _is_older(leading_version(version), leading_version(minimum)):
            case True:
                old[version].append(name)
            case False:
                good.append(name)
            case None:
                untold.append(name)
    if old:
        found = some_of(f"{version} on {some_of(names)}" for version, names in old.items())
        remedy = part.remedy.format(minimum=minimum)
        if good:
            spoilt = [labels[name] for names in old.values() for name in names]
            remedy += f" Or keep the job on newer nodes with {_selector(part, [labels[n] for n in good], spoilt)}."
        message = f"Older than the minimum {minimum}: {found}."
        return Check(part.title, "failed" if part.field in minimums.enforced else "warning", message, remedy)
    if untold or not good:
        where = f"No label tells whether {some_of(untold)} meets" if untold else "No node is known that could meet"
        return Check(
            part.title,
            "unchecked",
            f"{where} the minimum {minimum}. The job's pod checks it before its command starts.",
            "GPU Feature Discovery, a part of the NVIDIA GPU Operator, publishes the version." if untold else "",
        )
    return Check(part.title, "passed", f"{minimum} or newer on {count(len(good), 'node')}.")


def _published(part: _Part, labels: dict[str, str]) -> str:
    if leading_version(full := labels.get(f"{part.label}.full", "")):
        return full
    for label, revision in (part.label, "revision"), (part.deprecated_label, "rev"):
        numbers = (labels.get(f"{label}.{key}", "") for key in ("major", "minor", revision))
        if version := ".".join(takewhile(str.isdecimal, numbers)):
            return version
    return ""


def _is_older(found: tuple[int, ...], minimum: tuple[int, ...]) -> bool | None:
    """None where too few digits are published to tell, as with 580 against 580.65."""
    if not found:
        return None
    if found[: len(minimum)] != minimum[: len(found)]:
        return found < minimum
    return None if any(minimum[len(found) :]) else False


def _selector(part: _Part, good: list[dict[str, str]], old: list[dict[str, str]]) -> str:
    for key in f"{part.label}.major", f"{part.label}.full", f"{part.deprecated_label}.major":
        spoilt = {labels.get(key) for labels in old}
        if values := [labels[key] for labels in good if key in labels and labels[key] not in spoilt]:
            return f'`node_selector: {{{key}: "{max(sorted(set(values)), key=values.count)}"}}`'
    return "a `node_selector`"
