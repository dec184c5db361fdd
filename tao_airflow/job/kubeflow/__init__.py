"""Kubeflow's manifests as jobs. `conversion.py` is the way in, and is imported only once a manifest turns up."""

from collections.abc import Callable, Mapping
from typing import Any

from tao_airflow.job.documents.nested import Json

# Takes a runtime's kind, namespace and name, and the job's `clusters`. Returns the runtime, or else why it has none.
FindRuntime = Callable[[str, str | None, str, list[str]], Json | str]


def is_manifest(fields: Any) -> bool:
    """A job has neither of these keys."""
    return isinstance(fields, Mapping) and ("apiVersion" in fields or {"kind", "metadata"} <= fields.keys())


def without_cluster(kind: str, namespace: str | None, name: str, clusters: list[str]) -> str:
    return "no cluster was asked"
