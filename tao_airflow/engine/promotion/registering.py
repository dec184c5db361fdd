"""Makes a candidate a version. That is the last step, so no version has only some of its files."""

import json
from typing import Any

from tao_airflow.context import Context
from tao_airflow.engine.promotion.candidates import Candidate
from tao_airflow.engine.promotion.reading import reader_of
from tao_airflow.engine.promotion.uploading import upload
from tao_airflow.errors import Refused, Unavailable
from tao_airflow.job.credential_lint import scrub
from tao_airflow.job.values import is_within
from tao_airflow.reporting.mlflow.api import Mlflow, pairs
from tao_airflow.reporting.mlflow.artifacts import Artifacts
from tao_airflow.reporting.mlflow.registry import METRIC_TAG, Version, find_version, save_score
from tao_airflow.reporting.mlflow.runs import track_in
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.stored_job import job_of
from tao_airflow.state.updates import LogFn
from tao_airflow.store.promoted import PromotedModel, update_promoted


async def register(ctx: Context, mlflow: Mlflow, candidate: Candidate, log: LogFn) -> Version:
    """With today's score, also where the version is an earlier one."""
    name = candidate.goal.name
    await mlflow.create_if_absent("registered-models/create", name=name)
    version = await find_version(mlflow, name, candidate.key) or await _create(ctx, mlflow, candidate, log)
    if not version.has_copy:
        await protect(ctx, mlflow, candidate, version)
    for basis in candidate.bases:
        if version.score(basis) != candidate.value:
            await save_score(mlflow, name, version.number, basis, candidate.score(candidate.value, candidate.scorer))
    return version


async def _create(ctx: Context, mlflow: Mlflow, candidate: Candidate, log: LogFn) -> Version:
    goal, training, source = candidate.goal, candidate.training, candidate.source
    _require_results(training, source)
    run = await track_in(ctx, mlflow, training.id, goal.name)
    tags = _tags(candidate)
    if evaluation := candidate.evaluation:
        tags["tao.evaluation.run_id"] = (await track_in(ctx, mlflow, evaluation.id, goal.name))["run_id"]
    if goal.upload:
        target = Artifacts(mlflow, run["run_id"], run["artifact_uri"], f"models/{candidate.key}")
        async with reader_of(ctx, training, path := candidate.model.paths["source"], log) as reader:
            await upload(reader, path, target, log)
        _require_results(await ctx.store.attempt(training.id), source)
        source = target.uri
    if version := await find_version(mlflow, goal.name, candidate.key):  # Another task was quicker.
        return version
    made = await mlflow.post(
        "model-versions/create", name=goal.name, source=source, tags=pairs(tags), run_id=run["run_id"]
    )
    return await find_version(mlflow, goal.name, candidate.key) or Version.of(made["model_version"])


def _tags(candidate: Candidate) -> dict[str, Any]:
    training, evaluation, model = candidate.training, candidate.evaluation, candidate.model
    own = {"key": candidate.key, "job_id": training.id, "source": candidate.source}
    tags: dict[str, Any] = {f"tao.{name}": value for name, value in own.items()}
    tags |= {"tao.checkpoint": model.paths.get("checkpoint"), "tao.paths": json.dumps(model.paths)}
    tags |= {"tao.overrides": json.dumps(model.overrides), "tao.evaluation.job_id": evaluation and evaluation.id}
    tags["tao.image_digest"] = training.preparation.image_digest
    for number, each in enumerate(training.preparation.data):
        tags[f"tao.data.{number}"] = json.dumps({"source": scrub(each.source), "fingerprint": each.fingerprint})
    return tags | {f"{METRIC_TAG}{name}": repr(value) for name, value in candidate.metrics.items()}


async def mark(ctx: Context, mlflow: Mlflow, version: Version) -> None:
    """Keeps its job and its files. A cached job has its checkpoint in the results of another."""
    if not version.job_id:
        return
    attempt, checkpoint = await ctx.store.find_attempt(version.job_id), version.tags.get("tao.checkpoint")
    places = {version.source, *([job_of(attempt).location_of(checkpoint)] if attempt and checkpoint else [])}
    about = mlflow.conn_id, mlflow.registry, version.name, version.number, version.job_id
    await ctx.store.query(update_promoted, [PromotedModel(*about, place) for place in sorted(places)])


async def protect(ctx: Context, mlflow: Mlflow, candidate: Candidate, version: Version) -> None:
    """A deletion leaves its note and then looks for the mark, so one of the two sees the other."""
    job_id = candidate.training.id
    await mark(ctx, mlflow, version)
    if await ctx.store.call(ctx.store.blocking.removals.is_under_way, job_id):
        raise Unavailable(f"Job {job_id} is being deleted for its age. The next try shows whether it stays.")
    if not version.has_copy:
        _require_results(await ctx.store.attempt(job_id), candidate.source)


def _require_results(attempt: Attempt, source: str) -> None:
    if attempt.results_deleted and is_within(source, job_of(attempt).location_of(attempt.results_dir)):
        raise Refused(f"The results of job {attempt.id} were deleted, and with them {source}. Run the job again.")
