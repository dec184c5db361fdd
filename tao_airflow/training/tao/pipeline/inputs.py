"""Which of a job's `inputs` a stage of its pipeline has to fetch."""

from typing import Any

from tao_airflow.job.command import TAO_ACTIONS
from tao_airflow.job.documents.nested import Location, walk
from tao_airflow.job.model import TaoJob
from tao_airflow.job.values import overlap
from tao_airflow.training.tao.invocation import invocation_of
from tao_airflow.training.tao.pipeline.order import TRAINING_STAGES, USUAL_STAGES
from tao_airflow.training.tao.spec.interpolation import resolved_text


def without_unread_inputs(job: TaoJob) -> dict[str, Any]:
    """A stage holds its GPU while it fetches, so it does not fetch the data that only other stages read."""
    spec, invocation = job.spec or {}, invocation_of(job)
    paths = [(at, resolved_text(spec, at, job.env_vars) or "") for at, value in walk(spec) if isinstance(value, str)]
    elsewhere = repr([job.command, job.env_vars])

    def is_read(at: Location) -> bool:
        return not _is_of_other_stages(job.action, at) or bool(invocation and invocation.network.reads(job.action, at))

    def is_needed(path: str) -> bool:
        users = [at for at, text in paths if text.startswith("/") and overlap(text, path)]
        return bool(job.pre_commands) or path in elsewhere or not users or any(map(is_read, users))

    inputs = {path: address for path, address in job.inputs.items() if is_needed(path)}
    return job.to_dict() | {"inputs": inputs, "optional_inputs": [at for at in job.optional_inputs if at in inputs]}


def _is_of_other_stages(stage: str, at: Location) -> bool:
    if at[0] == "dataset" and len(at) > 1:
        splits = ("train_",) if stage == "evaluate" else ("train_", "val_", "test_", "infer_")
        return stage in USUAL_STAGES and str(at[1]).startswith(splits)
    return at[0] in TAO_ACTIONS and at[0] != stage and not (at[0] == "train" and stage in TRAINING_STAGES)
