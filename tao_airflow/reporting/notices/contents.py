"""Which notices the state of a job, a sweep or a budget calls for, and what they say."""

from tao_airflow.job.credential_lint import scrub
from tao_airflow.state.attempt import Attempt, Role
from tao_airflow.state.ids import is_sweep_id
from tao_airflow.state.notice import Notice
from tao_airflow.state.outcome import Outcome, as_sentences
from tao_airflow.state.queue import GateQueue
from tao_airflow.state.reasons import HANGS, Reason
from tao_airflow.state.record import timestamp
from tao_airflow.state.retry import plan_retry, why_no_retry
from tao_airflow.state.shares import Budget
from tao_airflow.state.sweep import Sweep
from tao_airflow.state.task_ref import TaskRef

_REFUSALS = (Reason.PREFLIGHT_FAILED, Reason.NOT_SUBMITTED)
_SEE_THE_QUEUE = "`tao-airflow queue` shows its place."


def end_notice(subject: Attempt | Sweep) -> Notice | None:
    """A trial that fails is its sweep's business, and an attempt that is retried needs nobody, unless they hung."""
    if not (outcome := subject.outcome) or outcome.state != "ERROR":
        return None
    if isinstance(subject, Sweep):
        return _of_outcome(subject, f"end/{subject.id}", "failed", outcome)
    if subject.role != Role.JOB or not subject.finalized:
        return None
    if outcome.reason not in HANGS and (_sweep_of(subject) or _is_retried(subject)):
        return None
    return attempt_notice(subject, outcome)


def attempt_notice(attempt: Attempt, outcome: Outcome) -> Notice:
    key, what = f"end/{attempt.id}", "failed"
    if outcome.reason in HANGS:
        key, what = f"end/{_sweep_of(attempt) or attempt.id}/hang", "hung"
    elif outcome.reason == Reason.DIVERGED:
        what = "diverged"
    elif outcome.reason in _REFUSALS:
        what = "was refused"
    return _of_outcome(attempt, key, what + ", and is tried again" * _is_retried(attempt), outcome)


def live_notices(attempt: Attempt, now: float, long_wait: float, queue: GateQueue | None = None) -> list[Notice]:
    """A sweep's trials count as one job, and so do the jobs of a mapped task while they wait."""
    if attempt.role != Role.JOB or attempt.outcome:
        return []
    sweep, task = _sweep_of(attempt), attempt.origin
    if wait := attempt.wait:
        if (seconds := now - (attempt.waiting_since or now)) < long_wait:
            return []
        siblings = task and task.map_index >= 0 and f"{task.dag_id}/{task.run_id}/{task.task_id}"
        key = f"waiting/{sweep or siblings or attempt.first_id}"
        what = "has waited for " + (f"{seconds / 3600:.1f} hours" if seconds >= 3600 else f"{seconds / 60:.0f} minutes")
        fix = wait.suggestion or _SEE_THE_QUEUE * attempt.is_at_gate
        # The attempt has only the first reason for its wait at the gate.
        entry = queue.entries.get(attempt.first_id) if queue and attempt.is_at_gate else None
        why = entry.why + attempt.avoidance.note if entry and entry.why else wait.message
        return [_about(attempt, key, what, f"{wait.reason}: {why}", fix)]
    return [
        _about(attempt, f"idle/{sweep or attempt.id}", "leaves its GPUs idle", each.message, each.suggestion)
        for each in (attempt.gpus.findings if attempt.gpus else ())
        if each.kind == "Idle"
    ]


def budget_notices(budget: Budget | None) -> list[Notice]:
    if not budget or not (budget.is_low or budget.is_spent):
        return []
    part = "all" if budget.is_spent else "four fifths"
    notice = Notice(
        key=f"budget/{budget.team}/{budget.month}/{budget.limit:f}/{part}",
        title=f"Team {budget.team} has used {part} of its budget",
        cause=str(budget),
        fix="A spent budget admits no new job until the month ends. Raise gpu_hours_per_month in the teams file, "
        "or cancel what is not needed. `tao-airflow usage --by owner` shows where the hours went.",
        whose=whose(None, budget.team, None),
        page="",
    )
    return [notice]


def refusal_notice(title: str, user: str | None, team: str, message: str, now: float) -> Notice:
    """Outside a DAG a refused job has no record. Whoever tries again and again is reported once a day."""
    key = f"refused/{timestamp(now)[:10]}/{user}/{title}"
    return Notice(key=key, title=f"Job {title} was refused", cause=scrub(message), whose=whose(user, team, None))


def whose(user: str | None, team: str | None, task: TaskRef | None) -> str:
    parts = {"Owner": user, "Team": team}
    if task:
        parts |= {"Task": f"{task.dag_id}.{task.task_id}", "Run": task.run_id}
    return " · ".join(f"{name}: {value}" for name, value in parts.items() if value)


def _of_outcome(subject: Attempt | Sweep, key: str, what: str, outcome: Outcome) -> Notice:
    no_retry = why_no_retry(subject) if isinstance(subject, Attempt) else ""
    return _about(subject, key, what, as_sentences(outcome.headline, no_retry), outcome.suggestion, outcome.log_lines)


def _about(subject: Attempt | Sweep, key: str, what: str, cause: str, fix: str, lines: tuple[str, ...] = ()) -> Notice:
    kind = "sweep" if isinstance(subject, Sweep) else "job"
    sweep = _sweep_of(subject) if isinstance(subject, Attempt) else ""
    return Notice(
        key=key,
        title=f"{kind.title()} {subject.id}{f' of {sweep}' * bool(sweep)} {what}",
        cause=cause,
        log_lines=lines,
        fix=fix or f"`tao-airflow status {subject.id}` says more.",
        whose=whose(subject.user, subject.team, subject.origin),
        page=f"{kind}s/{subject.id}",
        airflow=subject.origin.airflow if subject.origin else "",
    )


def _is_retried(attempt: Attempt) -> bool:
    return bool(attempt.retried_by or plan_retry(attempt))


def _sweep_of(attempt: Attempt) -> str:
    """By its key too, since a job that someone runs again keeps a trial's parent, and belongs to no sweep."""
    parent, number = attempt.job.get("parent_job"), (attempt.job.get("tags") or {}).get("trial")
    return str(parent) if is_sweep_id(parent) and attempt.key.endswith(f"/{number}") else ""
