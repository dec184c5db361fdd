"""Evaluates the holder as the candidate was evaluated."""

import posixpath

from tao_airflow.context import Context
from tao_airflow.engine.cache.likeness import named_folders
from tao_airflow.engine.planning import Plan
from tao_airflow.engine.promotion.candidates import Candidate, complete_job, finite_metrics
from tao_airflow.engine.promotion.evaluations import Model, changes_for, data_of, doubt_about_data
from tao_airflow.engine.rerunning import plan_rerun
from tao_airflow.errors import Refused
from tao_airflow.job.model import TaoJob
from tao_airflow.job.requester import Requester
from tao_airflow.job.values import is_within
from tao_airflow.reporting.mlflow.api import Mlflow
from tao_airflow.reporting.mlflow.registry import Version, get_version, save_score
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.ids import is_id
from tao_airflow.state.stored_job import job_of
from tao_airflow.state.updates import LogFn

_VERSION_TAG, _EVALUATION_TAG = "model_version", "compared_with"
_OTHER_WAYS = "Or evaluate the holder yourself and give this task `holder_metrics`, or move the alias in MLflow."


async def plan_rematch(ctx: Context, candidate: Candidate, holder: Version, requester: Requester | None) -> Plan:
    goal = candidate.goal
    problem = (
        f"@{goal.alias} stays with {holder}, which has no {goal.metric} that is known to come from the same data and "
        "the same evaluation as the new model's."
    )
    if candidate.holder_metrics:
        problem += " It took the alias during this DAG run, so `holder_metrics` may be another version's."
    if not (evaluation := candidate.evaluation):
        if candidate.scorer and (doubt := doubt_about_data(candidate.scorer, candidate.model)):
            problem += f" What job {candidate.scorer.id} has read is not known. {doubt}"
        raise Refused(
            f"{problem} Give this task `evaluation`, the id of the job that measured {goal.metric}, and it runs that "
            f"job for the holder too. Scores from training count if both jobs list the same `data`. {_OTHER_WAYS}"
        )
    job = job_of(evaluation)
    try:
        changes = changes_for(job, candidate.model, await _model_of(ctx, holder))
        await _refuse_leftovers(ctx, job.model_copy(update=changes), candidate.model)
    except Refused as error:
        raise Refused(f"{problem} Job {evaluation.id} cannot be run for it, since {error}. {_OTHER_WAYS}") from None
    changes["tags"] = job.tags | {_VERSION_TAG: holder.number, _EVALUATION_TAG: evaluation.id}
    return await plan_rerun(ctx, evaluation.id, changes, resume=False, requester=requester)


async def _refuse_leftovers(ctx: Context, job: TaoJob, new: Model) -> None:
    """The holder's score must owe nothing to what other jobs have made of the new model, such as an export."""
    for first in await _jobs_read_by(ctx, job):
        waiting, seen = [first], {first.id}
        while waiting:
            maker = job_of(waiting.pop())
            if any(is_within(path, new.paths["results"]) for path in (*named_folders(maker), *maker.inputs.values())):
                raise Refused(
                    f"it reads {first.results_dir}, which was made from the new model. Give the file that it evaluates "
                    "as `source`, or let it read only the checkpoint"
                )
            waiting += (more := [each for each in await _jobs_read_by(ctx, maker) if each.id not in seen])
            seen |= {each.id for each in more}


async def _jobs_read_by(ctx: Context, job: TaoJob) -> list[Attempt]:
    """Under a `results_root`, a folder has the name of its job."""
    names = {*map(posixpath.basename, named_folders(job)), *"/".join(job.inputs.values()).split("/")}
    return [found for name in sorted(names) if is_id(name) and (found := await ctx.store.find_attempt(name))]


async def _model_of(ctx: Context, version: Version) -> Model:
    training, evaluation = [
        await ctx.store.find_attempt(job_id) if job_id else None
        for job_id in (version.job_id, version.tags.get("tao.evaluation.job_id"))
    ]
    if training and training.results_deleted:
        raise Refused(f"the results of job {training.id} were deleted")
    paths = {"checkpoint": version.tags.get("tao.checkpoint"), "results": training and training.results_dir}
    paths = {role: path for role, path in (paths | version.mapping("tao.paths")).items() if isinstance(path, str)}
    known = evaluation or training
    return Model(paths, version.mapping("tao.overrides"), job_of(known) if known else None)  # type: ignore[arg-type]


async def record_rematch(ctx: Context, mlflow: Mlflow, candidate: Candidate, job_id: str, log: LogFn) -> None:
    """Saves what the complete job has measured on the version that it evaluated."""
    goal, evaluation, (rematch, status) = candidate.goal, candidate.evaluation, await complete_job(ctx, job_id)
    if not evaluation or status["tags"].get(_EVALUATION_TAG) != evaluation.id:
        return  # The task has been given another model since.
    holder = await get_version(mlflow, goal.name, status["tags"][_VERSION_TAG])
    _require_same_conditions(evaluation, candidate.model, rematch, await _model_of(ctx, holder), log)
    value = finite_metrics(goal.metric, status["metrics"], f"Job {rematch.id}, which evaluated {holder},")[goal.metric]
    await save_score(mlflow, goal.name, holder.number, candidate.bases[0], candidate.score(value, rematch))


def _require_same_conditions(first: Attempt, its_model: Model, second: Attempt, other: Model, log: LogFn) -> None:
    before = {each.source: each.fingerprint for each in data_of(first, its_model)}
    after = {each.source: each.fingerprint for each in data_of(second, other)}
    changed = [source for source, fingerprint in before.items() if fingerprint and after.get(source) != fingerprint]
    digests = {first.preparation.image_digest, second.preparation.image_digest} - {None}
    if changed := changed + [first.job["image"]] * (len(digests) > 1):
        raise Refused(
            f"{', '.join(changed)} changed between the new model's evaluation {first.id} and the holder's {second.id}, "
            "so the alias stays. Clear the task of the first with its downstream tasks."
        )
    if doubt := doubt_about_data(first, its_model):
        log(
            f"Warning: the data of job {first.id} is taken to be unchanged since then. {doubt} Once all of it has a "
            "fingerprint, the holder is also evaluated only when it has changed."
        )
