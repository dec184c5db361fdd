"""What a job read and wrote, under OpenLineage's names: the bucket or claim is the namespace, and the rest the name."""

from typing import NamedTuple

from tao_airflow.state.attempt import Attempt
from tao_airflow.state.stored_job import job_of


class NamedData(NamedTuple):
    namespace: str
    name: str
    version: str | None


def inputs_of(attempt: Attempt) -> list[NamedData]:
    job = job_of(attempt)
    return [_named(job.location_of(each.source), each.fingerprint) for each in attempt.preparation.data]


def output_of(attempt: Attempt) -> NamedData:
    return _named(job_of(attempt).location_of(attempt.results_dir), None)


def _named(address: str, version: str | None) -> NamedData:
    scheme, _, rest = address.partition("://")
    place, _, name = rest.partition("/")
    return NamedData(f"{scheme}://{place}", name.rstrip("/") or "/", version)
