"""What an attempt's end says about its checkpoints."""

from msgspec.structs import replace

from tao_airflow.job.command import find_tao_call
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.outcome import Outcome
from tao_airflow.state.reasons import Reason

_LOADING_SECONDS = 600  # For a job that reports no steps, a failure within so long counts as one before the first.
_OTHER_CAUSES = (Reason.RUN_TIMEOUT, "MissingLibrary")


def with_fallback(attempt: Attempt, outcome: Outcome, *, has_stepped: bool) -> Outcome:
    """No rule knows every format. So a checkpoint that an attempt could not get going from is taken for damaged."""
    pods = attempt.pods.values()
    first = next((pod for pod in pods if not pod.rank and pod.resumed and pod.has_spare), None)
    if not first or outcome.err_class != "ERR_PROGRAM" or outcome.reason in _OTHER_CAUSES:
        return outcome
    is_early = attempt.earlier.reached or (first.ended_at or 0) - (first.started_at or 0) < _LOADING_SECONDS
    has_retry = not attempt.runs_once and attempt.earlier.retries_used < attempt.job_field("infra_retries")
    # TAO repeats its last status line and saves again without a step, so there only the pod can tell.
    has_worked = not find_tao_call(attempt.job["command"]) and (has_stepped or any(pod.saved for pod in pods))
    if has_worked or not is_early or not has_retry:
        return outcome
    message = (
        f"{outcome.message} It had resumed from {first.resumed.partition('|')[2]} and made no step, "
        "so it is tried again from the checkpoint before."
    )
    return replace(outcome, message=message, err_class="ERR_INFRA", retriable=True, refused_checkpoint=first.resumed)


def reported_checkpoint(attempt: Attempt) -> str:
    """By its first rank, within the results."""
    if attempt.cached_from:
        return attempt.earlier.checkpoint
    first_rank_first = sorted(attempt.pods.values(), key=lambda pod: (pod.rank, -pod.created_at))
    return next((pod.checkpoint for pod in first_rank_first if pod.checkpoint), "")


def saved_on_stop(attempt: Attempt) -> bool | None:
    """None if it was not stopped, or if it has no checkpoints that are known of."""
    told = [pod.saved_on_stop for pod in attempt.pods.values() if pod.saved_on_stop is not None]
    return any(told) if told and attempt.finalized else None


def describe_last_save(attempt: Attempt) -> str:
    said = {True: "It saved a checkpoint after the stop.", False: "No checkpoint was saved after the stop.", None: ""}
    return said[saved_on_stop(attempt)]


def has_lost_work(attempt: Attempt) -> bool:
    is_refusal = attempt.outcome and attempt.outcome.refused_checkpoint
    return any(pod.started_at for pod in attempt.pods.values()) and not saved_on_stop(attempt) and not is_refusal


def is_first_to_run(attempt: Attempt) -> bool:
    return attempt.number == 1 or attempt.earlier.have_never_run


def has_never_run(attempt: Attempt) -> bool:
    """Whether it is certain that no attempt of the job has started its command."""
    if attempt.outcome and attempt.outcome.reason == Reason.EARLIER_CHECKPOINT:
        return True
    has_unseen = attempt.archive.unseen_pods or attempt.seen.pods_made > len(attempt.pods)
    is_accounted_for = not attempt.job_uid or (attempt.finalized and attempt.pods and not attempt.is_given_up)
    has_started = any(
        pod.started_at or (pod.node and pod.exit_code is None and (pod.reason == "NodeLost" or not pod.deleted_at))
        for pod in attempt.pods.values()
    )
    return is_first_to_run(attempt) and bool(is_accounted_for) and not has_unseen and not has_started


def has_saved(attempt: Attempt) -> bool:
    """A checkpoint, or in a shared folder anything that is named like one."""
    has_own = any(pod.saved or pod.saved_any for pod in attempt.pods.values())
    return not attempt.cached_from and (has_own or bool(attempt.earlier.checkpoint))


def may_have_saved(attempt: Attempt) -> bool:
    has_told_all = attempt.number == 1 and any(pod.lines is not None for pod in attempt.pods.values() if not pod.rank)
    return has_saved(attempt) or not (has_told_all or has_never_run(attempt))


def may_still_run(attempt: Attempt) -> bool:
    """Whether a pod of the job was never seen to end. An attempt whose wrapper ran has stopped those before it."""
    pods = attempt.pods.values()
    has_inherited = attempt.earlier.has_unended_pods and not any(pod.lines for pod in pods)
    return attempt.is_given_up or has_inherited or any(pod.exit_code is None and pod.node for pod in pods)
