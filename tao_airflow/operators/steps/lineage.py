"""A job's data, results and image, for Airflow's OpenLineage provider. Only that provider's call imports this."""

import attrs
from airflow.providers.openlineage.extractors import ExtractorManager, OperatorLineage
from airflow.sdk import BaseOperator
from openlineage.client.event_v2 import Dataset
from openlineage.client.facet_v2 import RunFacet, dataset_version_dataset

from tao_airflow.reporting.lineage import NamedData, inputs_of, output_of
from tao_airflow.state.attempt import Attempt


@attrs.define
class TaoJobRunFacet(RunFacet):  # type: ignore[misc]
    job_id: str
    image: str
    image_digest: str | None
    code_sha256: str | None
    resumed_from: str | None
    cached_from: str | None


def lineage_of(task: BaseOperator, attempt: Attempt) -> OperatorLineage:
    code = attempt.code.sha256 if attempt.code else None
    earlier = attempt.resumed_from or attempt.resumes or None, attempt.cached_from or None
    lineage = OperatorLineage(
        inputs=[_dataset(each) for each in inputs_of(attempt)],
        outputs=[_dataset(output_of(attempt))] if attempt.outcome and attempt.outcome.state == "COMPLETE" else [],
        run_facets={
            "tao_job": TaoJobRunFacet(
                attempt.id, attempt.job["image"], attempt.preparation.image_digest, code, *earlier
            )
        },
    )
    # The provider adds the task's own only where the task names no data.
    ExtractorManager().extract_inlets_and_outlets(lineage, task)
    return lineage


def _dataset(data: NamedData) -> Dataset:
    facets = {"version": dataset_version_dataset.DatasetVersionDatasetFacet(data.version)} if data.version else {}
    return Dataset(data.namespace, data.name, facets=facets)
