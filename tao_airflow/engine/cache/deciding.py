"""Ends a job with an earlier one's results, or notes why it must run. It comes after staging, and before the gate."""

import posixpath

from msgspec.structs import replace

from tao_airflow.context import Context
from tao_airflow.engine.cache.likeness import changes, definition_of, describe, doubts, image_of, named_folders
from tao_airflow.engine.cache.probes import what_is_lost, with_digests
from tao_airflow.engine.shared_folders import folder_subject
from tao_airflow.engine.watching import watch_attempt
from tao_airflow.errors import Refused
from tao_airflow.job.credential_lint import scrub
from tao_airflow.state.attempt import Attempt, Role
from tao_airflow.state.ids import is_id
from tao_airflow.state.outcome import Outcome
from tao_airflow.state.reasons import Reason
from tao_airflow.state.stored_job import job_of
from tao_airflow.state.updates import LogFn
from tao_airflow.store.recent import recall, remember
from tao_airflow.store.store import Store
from tao_airflow.training.checkpoints.resuming import has_never_run, may_have_saved, reported_checkpoint
from tao_airflow.transfers.ownership import Footprint

_MAX_CHECKED = 3


def is_undecided(attempt: Attempt) -> bool:
    return bool(attempt.job.get("cache")) and attempt.preparation.cache_note is None and attempt.number == 1


async def consult_cache(ctx: Context, attempt: Attempt, log: LogFn) -> Attempt:
    if makers := await ctx.store.query(_makers, attempt):
        attempt = await ctx.store.update_attempt(attempt.id, Attempt.note_makers, makers)
    found = await _original_of(ctx, attempt, log)
    await ctx.store.query(remember, _by_task(attempt), attempt.id)
    if isinstance(found, str):
        await ctx.store.query(remember, _by_work(attempt), attempt.id)
        attempt = await ctx.store.update_attempt(attempt.id, Attempt.miss_cache, scrub(found), ctx.now())
    else:
        message = f"Nothing has changed since job {found.id}, so its results are handed on, and no GPU was used."
        outcome = Outcome("COMPLETE", Reason.CACHED, message)
        attempt = await ctx.store.update_attempt(
            attempt.id, Attempt.hand_on, found, reported_checkpoint(found), outcome
        )
    if attempt.preparation.cache_note:
        log(f"Job {attempt.id} is not cached. {attempt.preparation.cache_note}")
    return await watch_attempt(ctx, attempt, log) if attempt.outcome else attempt


async def _original_of(ctx: Context, attempt: Attempt, log: LogFn) -> Attempt | str:
    """The job whose results it can hand on, or why there is none."""
    if doubt := " ".join(dict.fromkeys(doubts(attempt))):
        return doubt
    alike, of_task = [
        [each for each in await ctx.store.query(recall, subject) if each.outcome and each.outcome.state == "COMPLETE"]
        for subject in (_by_work(attempt), _by_task(attempt))
    ]
    if not (last := next(iter(of_task or alike), None)):
        return "No such job has completed before."
    # A pod is worth its time only if nothing else has changed.
    if all(changes(each, _with_digests_of(each, attempt)) for each in alike):
        return _since(last, changes(last, _with_digests_of(last, attempt)))
    try:
        probed = await with_digests(ctx, attempt, log)
    except Refused as error:
        return f"It is not known which image and packages it would get. {error}"
    faults = []
    for original in [each for each in alike if not changes(each, probed) and not any(doubts(each))][:_MAX_CHECKED]:
        if not (fault := await _why_unusable(ctx, attempt, original, log)):
            return original
        faults.append(f"It is the same as job {original.id}, but {fault.rstrip('.')}.")
    return faults[0] if faults else _since(last, changes(last, probed))


def _with_digests_of(other: Attempt, attempt: Attempt) -> Attempt:
    known = replace(attempt.preparation, image_digest=image_of(other), pins_digest=other.preparation.pins_digest)
    return replace(attempt, preparation=known)


def _since(last: Attempt, names: list[str]) -> str:
    if not names:
        return f"It is the same as job {last.id}, whose results cannot be used."
    return f"Since job {last.id}, this has changed or is not known to be the same: {describe(names)}."


async def _why_unusable(ctx: Context, attempt: Attempt, original: Attempt, log: LogFn) -> str:
    """The mark comes first, and keeps housekeeping from beginning a deletion."""
    if original.results_deleted:
        return "its results were deleted"
    if not await ctx.store.query(_reserve, original, attempt.id):
        return "it or its results are being deleted"
    try:
        lost = await what_is_lost(ctx, attempt, original, log)
    except Refused as error:
        return f"its results could not be checked. {error}"
    if not await ctx.store.query(_reserve, original, attempt.id):
        return "it or its results are being deleted"
    return lost and f"its results are not whole: {lost}"


def _reserve(store: Store, original: Attempt, job_id: str) -> bool:
    if not store.has_attempt(original.id):
        return False
    marked = store.update_attempt(original.id, lambda saved: saved.mark_wanted(job_id))
    removers = [store.find_attempt(each) for each in store.active_ids() if Role.RESULTS_REMOVER in each]
    is_erased = marked.results_deleted or any(each and each.results_dir == original.results_dir for each in removers)
    return not is_erased and not store.removals.is_under_way(original.id) and store.has_attempt(original.id)


def _makers(store: Store, attempt: Attempt) -> dict[str, str]:
    """The last job to run in each results folder that it names. A fixed path stays the same when the files do not."""
    places = {Footprint(replace(attempt, results_dir=path)).place: path for path in named_folders(job_of(attempt))}
    jobs = [each for each in recall(store, *map(folder_subject, places)) if not has_never_run(each)]
    makers = {places[place]: each.id for each in reversed(jobs) if (place := Footprint(each).place) in places}
    for place, path in places.items():  # Under a `results_root`, a folder has the name of its job.
        if is_id(name := posixpath.basename(path)) and (maker := store.find_attempt(name)):
            makers |= {path: maker.id} if Footprint(maker).place == place and path not in makers else {}
    # It may read what another kind of job has saved in its own folder.
    sharers = recall(store, folder_subject(Footprint(attempt).place)) if attempt.job.get("results_dir") else []
    others = [each for each in sharers if may_have_saved(each) and definition_of(each) != definition_of(attempt)]
    return makers | ({"its results_dir": others[0].id} if others else {})


def _by_work(attempt: Attempt) -> object:
    return ["work", scrub(definition_of(attempt))]


def _by_task(attempt: Attempt) -> object:
    task = attempt.origin
    return ["task", [task.dag_id, task.task_id, task.map_index] if task else job_of(attempt).title]
