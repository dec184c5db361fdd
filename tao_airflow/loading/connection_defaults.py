"""What a Kubernetes Connection says of the jobs on its cluster: their defaults, and the prices of its GPUs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tao_airflow.errors import InvalidInput, about
from tao_airflow.job.documents.formats import parse_literal
from tao_airflow.job.documents.validation import validated
from tao_airflow.job.model import TaoJob, parse_draft
from tao_airflow.job.teams import Teams
from tao_airflow.loading.jobs import load_job
from tao_airflow.state.sites import ClusterRef

# They say what the job is, or were read from files before any cluster was asked.
_NOT_FOR_A_CLUSTER = ("clusters", "code", "command", "inputs", "name", "parent_job", "requirements", "spec_file")
_ONE_OF = (("results_root", "results_dir"), ("queue",))


def clusters_in_force(clusters: list[str], conn_id: str, general: Mapping[str, Any]) -> list[str]:
    """A Connection that was named for the job prevails over the clusters that it has from the `general` defaults."""
    if clusters and conn_id != ClusterRef().conn_id and clusters == parse_draft(general).clusters:
        return []
    return clusters


def with_connection_defaults(job: TaoJob, conn_id: str, given: object, general: Mapping[str, Any]) -> TaoJob:
    """`given` replaces the `general` defaults, which `job` has already. What the job sets otherwise prevails."""
    if not given:
        return job
    with about(f"The job_defaults of Connection {conn_id!r}"):
        defaults = _mapping(given, "job_defaults")
        if wrong := [key for key in _NOT_FOR_A_CLUSTER if key in defaults]:
            raise InvalidInput(f"{wrong[0]} cannot differ by cluster. Put it in the job, or in [tao] job_defaults.")
        fields = job.to_dict()
        own = _apart_from(fields, parse_draft(general).to_dict())
        replaced = {key for keys in _ONE_OF if defaults.keys() & keys for key in keys}
        below = {key: value for key, value in fields.items() if key not in replaced or key in own}
        # The job's own spec is in `below` already, and need not be a mapping here.
        overrides = {key: value for key, value in own.items() if key != "spec" or key in defaults}
        return load_job(defaults, base=Path.cwd(), defaults=below, overrides=overrides, runs=False)


def with_connection_prices(general: dict[str, float], conn_id: str, given: object) -> dict[str, float]:
    """A `default` of its own stands for all the GPUs that it does not name."""
    if not given:
        return general
    with about(f"Connection {conn_id!r}"):
        prices = validated(Teams, {"prices": _mapping(given, "prices")}, "Its extra").prices
    return prices if "default" in prices else general | prices


def _mapping(given: object, name: str) -> dict[str, Any]:
    value = parse_literal(given, name) if isinstance(given, str) else given
    if not isinstance(value, dict):
        raise InvalidInput(f"{name} must be a JSON object, not a {type(value).__name__}.")
    return value


def _apart_from(fields: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _apart_from(value, defaults[key])
        if isinstance(value, dict) and isinstance(defaults.get(key), dict)
        else value
        for key, value in fields.items()
        if key not in defaults or value != defaults[key]
    }
