"""What it means for a job that its training has diverged."""

from msgspec.structs import replace

from tao_airflow.errors import Refused
from tao_airflow.job.command import find_tao_call
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.outcome import Outcome
from tao_airflow.state.reasons import Reason
from tao_airflow.training.checkpoints.saves import is_from_before, last_before, saves_in
from tao_airflow.training.metrics.divergence import Divergence, divergence_in
from tao_airflow.training.metrics.points import Point

_FIX = (
    "Lower the learning rate, clip the gradients, use bf16 in place of fp16, or check the data. "
    "If such values are expected, set on_divergence: ignore."
)


def diverged(divergence: Divergence) -> Outcome:
    return Outcome("ERROR", Reason.DIVERGED, f"The training has diverged: {divergence.evidence}.", _FIX, "ERR_PROGRAM")


def with_divergence(attempt: Attempt, outcome: Outcome, history: list[Point]) -> Outcome:
    """For an attempt that has ended, watched or not. A retry would only go on from weights that are lost."""
    if attempt.job.get("on_divergence") == "ignore" or not (divergence := divergence_in(history)):
        return outcome
    if outcome.reason != Reason.DIVERGED:
        if outcome.state != "COMPLETE" and not (outcome.state == "ERROR" and divergence.has_lasted):
            return outcome
        ending = "" if outcome.state == "COMPLETE" else f" It ended as {outcome.headline}"
        outcome = replace(found := diverged(divergence), message=found.message + ending, log_lines=outcome.log_lines)
    if path := last_before(history, divergence):
        return replace(outcome, message=f"{outcome.message} The last checkpoint from before is {path}.")
    return replace(outcome, message=f"{outcome.message} No checkpoint is known to be from before.")


def spoiled_checkpoints(old: Attempt, history: list[Point]) -> list[str]:
    """As STAMP|PATH, those that a job which resumes `old` must pass over."""
    divergence, saves = divergence_in(history), saves_in(history)
    if not divergence or not (divergence.has_lasted or (old.outcome and old.outcome.reason == Reason.DIVERGED)):
        return old.earlier.diverged_checkpoints
    may_have_saved = any(pod.checkpoint or (not pod.rank and pod.lines is None) for pod in old.pods.values())
    if may_have_saved and (find_tao_call(old.job["command"]) or not saves):
        path = last_before(history, divergence)
        raise Refused(
            f"Job {old.id} cannot be resumed, since it would load its last checkpoint, and {divergence.evidence}. "
            f"Run it without --resume{f', and have it load {old.results_dir}/{path}' if path else ''}."
        )
    spoiled = [f"{save.stamp}|{save.path}" for save in saves if save.stamp and not is_from_before(save, divergence)]
    return [*old.earlier.diverged_checkpoints, *spoiled]
