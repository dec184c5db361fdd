"""Finds the cause of a failed job: which rank failed first, and of what."""

import math
import re
import signal
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from tao_airflow.engine.diagnosis.log_causes import REPORTED_ERROR, Explanation, explain
from tao_airflow.engine.diagnosis.log_errors import was_launcher_terminated, without_footers
from tao_airflow.engine.diagnosis.log_rules import Rule, Rules
from tao_airflow.engine.diagnosis.pod_rules import (
    DELETED,
    GPU_FAULT,
    HIDDEN_CRASH,
    INTERRUPTED,
    POD_RULES,
    TERMINATED,
    UNSEEN_DISRUPTION,
)
from tao_airflow.engine.diagnosis.stacks import Stacks
from tao_airflow.job.containers import FETCH_CONTAINER, MAIN_CONTAINER
from tao_airflow.job.model import TaoJob
from tao_airflow.pod.launchers import has_mpi_peers
from tao_airflow.state.outcome import Outcome, as_sentences
from tao_airflow.state.pod_facts import PodFacts, ended_ranks
from tao_airflow.state.reasons import Reason

_SHOWN_LINES = 8
_WORDLESS_DEATHS = ("Crash", "Killed", "WorkerDied")  # Reasons of `log_rules.yaml`.


class Output(NamedTuple):
    """Each pod's last lines, and what is needed to judge them."""

    tails: Mapping[str, Sequence[str]]
    rules: Rules | None = None
    earlier_reason: Reason | None = None  # Why the attempt before failed.

    def explain(self, pod: PodFacts) -> Explanation | None:
        lines = _without_pips(self.tails.get(pod.name, ()))
        return explain(lines, None if pod.deleted_at else pod.exit_code, self.rules)

    def shows_passing_fault(self, pod: PodFacts) -> bool:
        """Of the pod's own, and not one that follows from losing a peer."""
        rule = found.rule if (found := self.explain(pod)) else None
        return bool(rule and not rule.follows_peer and (rule.retriable or rule.reason in _WORDLESS_DEATHS))

    def last_lines(self, pod: PodFacts) -> tuple[str, ...]:
        return tuple(without_footers(self.tails.get(pod.name, ()))[-_SHOWN_LINES:])


def _without_pips(lines: Sequence[str]) -> list[str]:
    """An error that pip got over, as it installed the `requirements`, is not why the command failed."""
    return [line for line in lines if not line.startswith("tao: pip: ")]


def diagnose(job: TaoJob, ranks: list[PodFacts], failure: str, output: Output | None = None) -> Outcome:
    """`failure` is the Job's own word. Without the output it is provisional."""
    if has_mpi_peers(job):
        ranks, failure = _without_mpiruns_echo(ranks, failure)
    suspects = [_suspect(job, pod, failure, output or Output({})) for pod in with_named(ranks, failure)]
    ranked = sorted(filter(None, suspects), key=lambda suspect: suspect[0])
    outcome = ranked[0][1] if ranked else _without_pod_evidence(job, failure)
    return replace(outcome, provisional=output is None)


def diagnose_hang(
    job: TaoJob,
    reason: Reason,
    ranks: list[PodFacts],
    output: Output,
    stacks: Stacks | None,
    has_steps: bool,
    still_for: int = 0,
) -> Outcome:
    """A program can hang after an error, as when a thread outlives the one that raised it. That error then decides."""
    if still_for:
        what = f"The job showed no sign of life for {still_for} s: no output, step or growing file, and no work."
        remedy = "If it is meant to wait that long, set `stall_timeout` to a longer time, or to never."
    elif reason == Reason.STALL_TIMEOUT:
        what = f"The job printed nothing for stall_timeout ({job.stall_timeout:g} s)."
        remedy = "If long silences are normal, raise `stall_timeout`."
    else:
        what = (
            f"The job reported no {'new ' * has_steps}step or epoch for progress_timeout ({job.progress_timeout:g} s)."
        )
        remedy = "If a start, a step or a validation may take that long, raise `progress_timeout`."
        remedy += " Steps are read from TAO's status file, TAO_METRICS_FILE or `log_metrics`." * (not has_steps)
    running = [pod for pod in ranks if pod.exit_code is None] or ranks
    found = [(pod, cause) for pod in running if (cause := output.explain(pod)) and cause.is_certain]
    if found:
        pod, cause = min(found, key=lambda pair: pair[1].rule.follows_peer)
        outcome = _on_any_rank(job, _by_log(cause, pod, output))
        return replace(outcome, reason=reason, message=f"{what} Before that: {outcome.message}")
    odd = next((pod for pod in running if stacks and pod.rank == stacks.odd_rank), None)
    has_stacks = bool(stacks and any(process.frames for process in stacks.processes))
    is_retried = job.infra_retries > 0
    return Outcome(
        "ERROR",
        reason,
        " ".join(filter(None, (what, ended_ranks(ranks), stacks.summary if stacks and (has_stacks or odd) else ""))),
        f"{'The stacks at the end of its log' if has_stacks else 'Its last lines'} show where it hung. {remedy}",
        err_class="ERR_INFRA" if is_retried else "ERR_PROGRAM",
        retriable=is_retried,
        rank=odd.rank if odd else None,
        node=odd.node if odd else None,
        log_lines=output.last_lines(odd or running[0]) if running else (),
    )


def _without_mpiruns_echo(ranks: list[PodFacts], failure: str) -> tuple[list[PodFacts], str]:
    """mpirun fails when another pod's ranks are killed, while that pod itself exits 0 or is only stopped."""
    ranks = [replace(pod, exit_code=137) if pod.reason == Reason.OOM_KILLED else pod for pod in ranks]
    first = next((pod for pod in ranks if not pod.rank), None)
    if not first or not first.ended_at or first.disruption or first.reason != "Error":
        return ranks, failure
    others, ended = [pod for pod in ranks if pod.rank], min(first.deleted_at or math.inf, first.ended_at)
    if any(pod.reason == Reason.OOM_KILLED or (pod.deleted_at or math.inf) <= ended for pod in others):
        return others, failure if "DisruptionTarget" in failure else ""
    return ranks, failure


def after_progress(job: TaoJob, ranks: list[PodFacts], outcome: Outcome) -> Outcome:
    """A process that dies without a word may have met a passing fault. An attempt that gets no further tells."""
    can_resume = job.infra_retries and any(pod.checkpoint for pod in ranks)
    if outcome.reason not in _WORDLESS_DEATHS or not can_resume:
        return outcome
    message = as_sentences(outcome.message, "It had been making progress, so it is tried again from its checkpoint.")
    return replace(outcome, message=message, err_class="ERR_INFRA", retriable=True)


def _on_any_rank(job: TaoJob, outcome: Outcome) -> Outcome:
    """mpirun prints every rank's errors on the first pod, and exits with any rank's code."""
    return replace(outcome, rank=None, node=None, blames_node=False) if has_mpi_peers(job) else outcome


def with_named(ranks: list[PodFacts], failure: str) -> list[PodFacts]:
    """Adds what the Job's status tells of a pod whose end nobody saw."""
    named = re.search(r"[Pp]od \S+/(\S+) (?:failed with exit code (\d+)|has condition DisruptionTarget)", failure)
    if not named:
        return ranks
    pod = next((pod for pod in ranks if pod.name == named[1]), PodFacts(named[1], rank_in_name(named[1])))
    if named[2] and pod.exit_code is None:
        pod = replace(pod, exit_code=int(named[2]))
    elif not named[2] and not pod.disruption:
        pod = replace(pod, disruption=UNSEEN_DISRUPTION)
    return [pod, *(other for other in ranks if other.name != pod.name)]


def rank_in_name(pod: str) -> int:
    """An Indexed Job's pods are named <id>-<rank>-<5 characters>."""
    indexed = re.search(r"-[0-9a-f]{6}-(\d{1,5})-\w{5}$", pod)
    return int(indexed[1]) if indexed else 0


def _suspect(
    job: TaoJob, pod: PodFacts, failure: str, output: Output
) -> tuple[tuple[int, float, bool], Outcome] | None:
    """The outcome if this pod was the cause, behind a key that sorts the likeliest cause first."""
    if pod.exit_code == 0:
        return None
    when = min(filter(None, (pod.deleted_at, pod.ended_at)), default=0.0)
    order = (when, pod.name not in failure)
    last_lines, found = output.last_lines(pod), output.explain(pod)
    if rule := next((rule for rule in POD_RULES if rule.applies(pod)), None):
        outcome = _by_rule(rule, pod, last_lines)
        if found and found.is_certain and rule.reason in (Reason.RUN_TIMEOUT, Reason.STATUS_FAILURE):
            outcome = replace(outcome, message=as_sentences(outcome.message, f"Before that: {found.message}"))
        return (0, *order), outcome
    stopped = pod.stopped or (pod.deleted_at is not None and pod.exit_code in (None, 137, 143))
    if pod.gpu_fault and pod.exit_code and not stopped and not _names_other_cause(found):
        return (0, *order), _outcome(GPU_FAULT, pod, f"{GPU_FAULT.summary} {pod.gpu_fault}", last_lines)
    noted = next((rule for rule in (HIDDEN_CRASH, INTERRUPTED) if rule.applies(pod)), None)
    if found and (found.is_certain or not (stopped or noted)):
        outcome = _on_any_rank(job, _by_log(found, pod, output))
        if not stopped and pod.exit_code is not None:
            return (2 if found.rule.follows_peer else 0, *order), outcome
        # A rank that crashed can be slower to exit than the peer that it took along, and so be the one stopped.
        if not found.rule.follows_peer and not (pod.name in failure or _deleted_first(pod, failure)):
            return (1, *order), outcome
    if noted:
        return (0, *order), _by_rule(noted, pod, last_lines)
    if stopped or (pod.exit_code is None and pod.ended_at):
        return (2, *order), _by_rule(DELETED, pod, last_lines)
    if pod.exit_code == 1 and was_launcher_terminated(last_lines):  # With `timeout` it would be 124.
        return (1, *order), _by_rule(TERMINATED, pod, last_lines)
    return None if pod.exit_code is None else ((0, *order), _on_any_rank(job, _by_exit_code(pod, last_lines)))


def _names_other_cause(found: Explanation | None) -> bool:
    """Than one that a faulty GPU can bring about."""
    if not found or not found.is_certain or found.rule.follows_peer or found.rule.reason in _WORDLESS_DEATHS:
        return False
    return "out of memory" in found.message or not re.search("CUDA|NCCL|CUBLAS|CUDNN|cuDNN", " ".join(found.lines))


def _by_log(found: Explanation, pod: PodFacts, output: Output) -> Outcome:
    rule, message = found.rule, f"{_subject(pod)}{found.message}"
    if HIDDEN_CRASH.applies(pod):
        message = as_sentences(message, f"The script hid that: {pod.detail.partition(', after ')[0]}.")
    if rule.once and output.earlier_reason == rule.reason:
        message = as_sentences(message, "The attempt before failed alike, so it is not tried again.")
        rule = replace(rule, retry=False, stated_class=None)
    return _outcome(rule, pod, message, tuple(found.lines))


def _deleted_first(pod: PodFacts, failure: str) -> bool:
    """Under our failure policy a Job reaches its backoff limit only through a pod that was killed or deleted."""
    return pod.stopped and failure.startswith("BackoffLimitExceeded")


def _subject(pod: PodFacts) -> str:
    return "" if pod.container == MAIN_CONTAINER else f"Init container {pod.container} exited {pod.exit_code}. "


def _by_rule(rule: Rule, pod: PodFacts, lines: tuple[str, ...]) -> Outcome:
    has_word = pod.note or pod.container == FETCH_CONTAINER
    said = lines[-1] if has_word and lines and lines[-1].startswith("tao: ") else " ".join(pod.message.split())
    return _outcome(rule, pod, f"{_subject(pod)}{rule.summary} {pod.detail or said}".strip(), lines)


def _outcome(rule: Rule, pod: PodFacts, message: str, lines: tuple[str, ...]) -> Outcome:
    return Outcome(
        "ERROR",
        Reason(rule.reason),
        message,
        rule.remedy,
        err_class=rule.err_class,
        retriable=rule.retriable,
        blames_node=rule.blames_node,
        rank=pod.rank,
        node=pod.node,
        exit_code=pod.exit_code,
        log_lines=lines,
    )


def _by_exit_code(pod: PodFacts, lines: tuple[str, ...]) -> Outcome:
    names = {128 + number: f" ({number.name})" for number in signal.Signals}
    message = _subject(pod).strip() or f"The command exited {pod.exit_code}{names.get(pod.exit_code or 0, '')}."
    if last := next((line.strip() for line in reversed(lines) if line.strip()), ""):
        message += f" Its last line: {last[:400]}"
    return _outcome(REPORTED_ERROR, pod, message, lines)


def _without_pod_evidence(job: TaoJob, failure: str) -> Outcome:
    if failure.startswith("DeadlineExceeded"):
        return Outcome("ERROR", Reason.RUN_TIMEOUT, failure, POD_RULES[0].remedy, err_class="ERR_PROGRAM")
    return Outcome(
        "ERROR",
        Reason.POD_LOST,
        f"The Job failed, and its pod was gone before anyone saw why. {failure}".strip(),
        "Read the pod's own copy of the log, under tao-logs in the results folder.",
        err_class="ERR_INFRA",
        # Only without a queue does the Job's status rule out an ordinary exit code.
        retriable=not job.queue and not job.run_timeout,
    )
