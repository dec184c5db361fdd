"""What a new job has to do with the earlier jobs that had the same `results_dir`."""

import re

from msgspec.structs import replace

from tao_airflow.context import Context
from tao_airflow.engine.diverging import spoiled_checkpoints
from tao_airflow.errors import Refused
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.retry import needs_no_more_care
from tao_airflow.state.stored_job import job_of
from tao_airflow.store.recent import recall, remember
from tao_airflow.training.checkpoints.resuming import has_saved, may_have_saved
from tao_airflow.training.tao.in_pod import names_resume_checkpoint, training_folder
from tao_airflow.transfers.ownership import Footprint


def folder_subject(place: str) -> list[str]:
    return ["folder", place]


async def remember_folder(ctx: Context, attempt: Attempt) -> None:
    if attempt.job.get("results_dir"):
        await ctx.store.query(remember, folder_subject(Footprint(attempt).place), attempt.id)


async def after_earlier_jobs(ctx: Context, new: Attempt) -> Attempt:
    """With the job that it goes on from, or whose checkpoints it must not meet. Its pod sees what is left of them."""
    job = job_of(new)
    if not job.results_dir or new.resumes:
        return new
    known = await ctx.store.query(recall, folder_subject(Footprint(new).place))
    if any(each.key == "retry/" * (each.number - 1) + new.key for each in known):
        return new  # It has been opened before.
    others = [each for each in known if not each.results_deleted and _may_be_same_folder(each, new)]
    trainers = [each for each in others if _is_trainer(each, new)]
    live = (each for each in others if not needs_no_more_care(each))
    if rival := next((each for each in live if _saves_alike(each, new) or (job.resume and each in trainers)), None):
        raise Refused(
            f"Job {rival.id} has not ended, and saves its checkpoints in {new.results_dir} too. Use `results_root`, "
            f"which gives each job a folder of its own, or wait for it with `tao-airflow status {rival.id} --wait`."
        )
    if not trainers:
        return new
    last = trainers[0]
    if job.resume:
        spoiled = spoiled_checkpoints(last, await ctx.store.progress(last.id)) if job.on_divergence == "fail" else []
        earlier = replace(new.earlier, diverged_checkpoints=spoiled)
        return replace(new, resumes=last.training_id, resumed_from=last.id, earlier=earlier)
    if names_resume_checkpoint(job):
        return replace(new, resumed_from=last.id)
    return replace(new, repeats_a_trainer=any(_is_same_program(each, new) for each in trainers))


def _may_be_same_folder(one: Attempt, other: Attempt) -> bool:
    """Claims of one name in two clusters are two volumes."""
    return "://" in one.results_dir or one.cluster == other.cluster


def _is_trainer(old: Attempt, new: Attempt) -> bool:
    return has_saved(old) or (may_have_saved(old) and (_saves_alike(old, new) or _is_same_program(old, new)))


def _saves_alike(one: Attempt, other: Attempt) -> bool:
    def where(attempt: Attempt) -> object:
        job = job_of(attempt)
        return training_folder(job, attempt.results_dir) or job.checkpoint

    return bool(where(one)) and where(one) == where(other)


def _is_same_program(one: Attempt, other: Attempt) -> bool:
    """It is the same task's, or its command differs only in numbers, such as dates and epochs."""
    tasks = {each.origin and (each.origin.dag_id, each.origin.task_id, each.origin.map_index) for each in (one, other)}
    if one.origin and other.origin:
        is_same_run = (one.origin.dag_id, one.origin.run_id) == (other.origin.dag_id, other.origin.run_id)
        if len(tasks) == 1 or is_same_run:
            return len(tasks) == 1
    return len({re.sub(r"\d+", "0", repr((each.job.get("name"), each.job["command"]))) for each in (one, other)}) == 1
