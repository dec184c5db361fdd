"""Picks, among the errors in a log, the one that ended the program, and classifies it."""

import signal
from collections.abc import Sequence
from typing import NamedTuple

from tao_airflow.engine.diagnosis.log_errors import LogError, find_errors, signal_rule
from tao_airflow.engine.diagnosis.log_rules import LogRule, Rules, built_in_rules

_MAX_LINES_QUOTED = 5
_MAX_CHARS_QUOTED = 400
_MAX_LINES_IN_MESSAGE = 3

_SURVIVAL_LINES = 50  # Lines after a message that show the program went on.
_ECHO_DELAY_LINES = 15  # Lines that other processes may print before they notice a crash.
_SAME_FAILURE_LINES = 5  # Lines between messages of one failure.
_EXPLAINING_LINES = 200  # How long before a failure a line can still explain it.

_TRACEBACK = LogRule(
    "Traceback", "The program raised an exception.", "Fix the code, spec or data that the exception points to."
)
REPORTED_ERROR = LogRule("ExitCode", "The program reported an error.", "Read its output with `tao-airflow logs`.")
_SIGNALLED = LogRule(
    "Crash",
    "A process was ended by a signal.",
    "Read the lines before it with `tao-airflow logs`. PYTHONFAULTHANDLER=1 in `env_vars` shows where it was.",
)


class Explanation(NamedTuple):
    rule: LogRule
    lines: list[str]  # The most telling first.

    @property
    def message(self) -> str:
        return f"{self.rule.summary.rstrip('.')}: {' | '.join(self.lines[:_MAX_LINES_IN_MESSAGE])}"

    @property
    def is_certain(self) -> bool:
        """That the program failed. A line that only calls itself an error may be noise."""
        return self.rule is not REPORTED_ERROR


def explain(lines: Sequence[str], exit_code: int | None = None, rules: Rules | None = None) -> Explanation | None:
    """None where the log does not say."""
    rules = rules or built_in_rules()
    errors = find_errors(lines, rules)
    if (number := (exit_code or 0) - 128) in (signal.SIGILL, signal.SIGBUS, signal.SIGKILL, signal.SIGSEGV):
        name = signal.Signals(number).name
        errors.append(LogError("signal", f"The command exited {exit_code} [{name}]", 0, signal_rule(name, rules)))
    failure = _failure([each for each in errors if each.age < _SURVIVAL_LINES and not each.warning])
    if not failure:
        return None
    reasons = {each.rule.reason for each in failure if each.rule}
    earlier = [each for each in errors if each.rule and each.age - failure[0].age < _EXPLAINING_LINES]
    failure = [each for each in earlier if each.rule and reasons & set(each.rule.explains)] + failure
    rule = next((rule for rule in rules if any(each.rule is rule for each in failure)), None)
    # Of plain exceptions the last one ended the program; of others the first one began the failure.
    telling = [each for each in failure if each.rule is rule] if rule else failure[::-1]
    first = min(telling, key=lambda each: each.kind != "exception")
    # A native library prints why it failed, and Python then raises something vaguer.
    before = [each for each in errors if each.kind == "unknown" and 0 <= each.age - failure[0].age <= 2][-2:]
    is_followed_by_output = first.age > len(first.details) + _SAME_FAILURE_LINES
    details = [] if is_followed_by_output else [line for line in first.details if line != "Last error:"]
    if "Last error:" in first.details[:-1]:  # NCCL's own, which says the most.
        details.insert(0, first.details[first.details.index("Last error:") + 1])
    rest = [each.text for each in (*telling, *failure, *before) if each.kind != "signal" or first.kind != "signal"]
    texts = dict.fromkeys(map(_shorten, (first.text, *details[:2], *rest, *details[2:])))
    fallback = {"exception": _TRACEBACK, "signal": _SIGNALLED}.get(first.kind, REPORTED_ERROR)
    return Explanation(rule or fallback, list(texts)[:_MAX_LINES_QUOTED])


def _failure(recent: list[LogError]) -> list[LogError]:
    """The errors that belong to the program's end, by the best kind of evidence that there is."""
    echoes = [each for each in recent if each.follows_peer]
    own = [each for each in recent if not each.follows_peer]
    signals = [each for each in own if each.kind == "signal"]
    killed = [each for each in signals if each.rule][:1]
    first_hand = [each for each in own if each.fatal and not each.second_hand]
    if echoes:
        first_hand = [each for each in first_hand if each.age - echoes[0].age <= _ECHO_DELAY_LINES]
    if killed:  # An exception ends a program with exit code 1, so one that is followed by output was survived.
        first_hand = [each for each in first_hand if each.age - killed[0].age < _SAME_FAILURE_LINES]
    first_hand = _last_failure(first_hand)
    # An echo that an exception was chained to is that exception's cause.
    if first_hand and not any(each.rule for each in first_hand):
        first_hand = [each for each in echoes if each.chain is first_hand[-1].chain] or first_hand
    last_words = [each for each in own if each.kind == "known" and each.age < _SAME_FAILURE_LINES]
    second_hand = [each for each in own if each.kind == "exception"]
    unknown = [each for each in own if each.kind == "unknown" and each.age < 2 * _SAME_FAILURE_LINES]
    workers = [each for each in second_hand if each.rule]
    return first_hand or killed or echoes or last_words or workers or unknown[-1:] or signals[:1] or second_hand


def _last_failure(errors: list[LogError]) -> list[LogError]:
    start = len(errors) - 1
    while start > 0 and errors[start - 1].age - errors[start].age <= _SAME_FAILURE_LINES + len(
        errors[start - 1].details
    ):
        start -= 1
    return errors[start:]


def _shorten(text: str) -> str:
    """The end of a long message, such as one from requests, often holds its cause."""
    half = _MAX_CHARS_QUOTED // 2
    return text if len(text) <= _MAX_CHARS_QUOTED else f"{text[: half + 50]} … {text[53 - half :]}"
