"""What a pod is told so that it can find, save and resume checkpoints."""

from tao_airflow.job.checkpoint_patterns import as_regex, fixed_start
from tao_airflow.job.command import find_tao_call
from tao_airflow.job.model import TaoJob
from tao_airflow.job.values import is_within
from tao_airflow.state.attempt import Attempt
from tao_airflow.training.checkpoints.resuming import is_first_to_run
from tao_airflow.training.tao.in_pod import names_resume_checkpoint, training_folder

RULE_FILES = ("checkpoints.sh", "checkpoints.awk")
HOOK_FILES = ("sitecustomize.py", "hook_path.py", "hook_reports.py", "hook_launchers.py")
FRAMEWORK_HOOK_FILES = tuple(
    f"hook_{name}.py" for name in ("interval", "saves", "likeness", "training", "batches", "lightning", "trainer")
)


def rule_variables(attempt: Attempt, pattern: str) -> dict[str, str]:
    """For `checkpoints.sh`."""
    who = f"Attempt {attempt.number}" if attempt.number > 1 else "This job" if attempt.resumes else ""
    variables = {
        "TAO_RUN_TRAINING": attempt.training_id,
        "TAO_RUN_RETRY": who,
        "TAO_RUN_REFUSED": "\n".join([*attempt.earlier.refused_checkpoints, *attempt.earlier.diverged_checkpoints]),
        "TAO_RUN_DIVERGED": "\n".join(attempt.earlier.diverged_checkpoints),
        "TAO_RUN_CHECKPOINTS": pattern and as_regex(pattern),
        "TAO_RUN_CHECKPOINTS_IN": fixed_start(pattern),
        "TAO_RUN_CHECKPOINTS_DEEP": "1" * (fixed_start(pattern) != pattern),
    }
    return {name: value for name, value in variables.items() if value}


def owner_variables(attempt: Attempt) -> dict[str, str]:
    """For `owner.sh`. A job that resumes another was asked for later, and cannot know how that one's pods ended."""
    turn = {"TAO_RUN_TURN": f"{(attempt.first_requested_at or attempt.requested_at):.0f} {attempt.number}"}
    return turn | ({"TAO_RUN_UNENDED": "1"} if attempt.earlier.has_unended_pods or attempt.resumes else {})


def earlier_variables(job: TaoJob, attempt: Attempt, results: str) -> dict[str, str]:
    """For `part-earlier.sh`. Empty where the job has its folder to itself."""
    folder = training_folder(job, results).replace("{job_id}", attempt.id)
    if not job.results_dir and (not folder or is_within(folder, results)):
        return {}
    mode = "continue" if job.resume or names_resume_checkpoint(job) else "" if attempt.resumes else "refuse"
    return {
        "TAO_RUN_EARLIER": mode * is_first_to_run(attempt),
        "TAO_RUN_TRAINS_IN": folder,
        "TAO_RUN_REPEATS": "1" * attempt.repeats_a_trainer,
    }


def hook_variables(job: TaoJob, attempt: Attempt) -> dict[str, str]:
    variables = {"TAO_RUN_GRACE": str(job.grace_period)}
    if not job.framework_hooks:
        return variables
    seconds = sum(attempt.earlier.seconds.get(part, 0) for part in ("training", "repeated"))
    return variables | {
        # TAO saves on SIGTERM and resumes by itself.
        "TAO_RUN_HOOKS": "steps" if find_tao_call(job.command) else "all",
        "TAO_RUN_FAULTS": f"{job.num_nodes} {attempt.earlier.unsaved_ends} {seconds:.0f}",
        **({"TAO_RUN_CONTINUES": "1"} if attempt.resumes else {}),
    }
