"""Finds the errors in the tail of a log, each with the lines that continue it, under launchers' footers and noise.

Distance is counted in lines of ordinary output: a program that printed many of them after a message survived it.
"""

import re
import signal
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from tao_airflow.engine.diagnosis.log_rules import LogRule, Rules
from tao_airflow.engine.logs.lines import MAX_LINE_CHARS, visible_lines

_MAX_LINES_READ = 5000
_MAX_DETAILS = 12


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns))


# torchrun's, mpirun's, Ray's and pdsh's ways to say which process speaks.
_PROCESS = re.compile(
    r"(?:\[[a-z_]+ ?\d+\]: ?|\[\d+,\d+\]<std(?:out|err)>: ?|\(\w+ pid=\d+[^)]{0,40}\) |[a-z][\w.-]*-\d+: )+"
)
_FRAME = re.compile(r'\s+(?:\| +)?File ".*", line \d+|[│ ]+/\S+\.py:\d+ in ')
_RAISED = re.compile(r"(?:\s+\| )?(?:[A-Za-z_][\w<>]*\.)*(?P<name>\w+)(?::(?: |$)|$)")
# Hydra prints these without a traceback or a class.
_HYDRA_EXCEPTION = re.compile(r"Error (?:locating target|in call to target|instantiating) '")
_CHAINED = _any_of(r"^During handling of the above exception", r"^The above exception was the direct cause")
_WARNING = _any_of(
    r"Warning\b",
    r"\bWARNING\b",
    r"(?<!NCCL )\bWARN\b",
    r"(?i:\bwarning:)",
    r"(?:^|\[)W\d{0,4} |: W \S+:\d+\]",
    r"\b[Rr]etrying (?:in|\(|after|\[)",
)
_FOOTER = _any_of(
    # TAO, Hydra and CUDA.
    r"^\S+ \S+ (?:- )?\[TAO Toolkit\].{0,60}(?:Command completed|Execution status|[Tt]elemetry|\[Error\]: )",
    r"^Execution status: (?:PASS|FAIL)$|^Telemetry data couldn|^\[Error\]: |^Sending telemetry",
    r"^Set the environment variable HYDRA_FULL_ERROR",
    r"^(?:CUDA kernel errors might|For debugging consider|Compile with `TORCH_USE|Search for `cudaError)",
    # DeepSpeed, wandb and the wrapper.
    r"sigkill_handler\] Killing subprocess|^wandb: (?!ERROR)|^tao: warning: .*, and the script went on$",
)
_MPI_FOOTER = r"^(?:Primary job |a non-zero exit code|mpirun (?:detected|noticed)|the job to be terminated)"
# What goes on with the message before it. TAO's launcher may have stripped the indentation.
_CONTINUATION = re.compile(r"\s*(?:full_key: |size mismatch for |(?:Missing|Unexpected) key\(s\) in )")
_CHATTER = _any_of(r"NCCL INFO", r"^frame #\d+", r"Unable to register cu\w+ factory|computation placer already")
# What a program prints while it dies says nothing about whether it went on.
_DYING = _any_of(
    r"^\s|^$|^[=*-]{4,}$|^[│╭╰]",
    r"Traceback \(most recent call last\)",
    r"^(?:\[?[EWF]\d{0,4} |Exception (?:raised from|ignored|in thread)|terminate called|Last error:)",
    r"^(?:Failures:|Root Cause|\[\d+\]:$|Error executing job|\S+ FAILED$|-- Process \d+ terminated)",
    r"NCCL WARN|torch.distributed.elastic|sigkill_handler",
    _MPI_FOOTER,
)
_ENDS_DETAILS = _any_of(
    r"Traceback \(most recent call last\)|^[=*-]{4,}$|^[╭+]|^\[?[EWFI]\d{0,4} |^\[?\d{4}-\d\d-\d\d[ T]\d\d:",
    r"^(?:Exception (?:raised from|ignored|in thread)|terminate called|Error executing job)|\d%\||\bit/s|s/it\b",
    r"(?i:\b(?:epoch|step|iter\w*)[ :=\[]+\d+.{0,80}\bloss)",
)
# A native library's or a tool's own report, which no rule need know.
_ERROR_LINE = _any_of(
    r"(?i:(?:^|[\s\[])(?:fatal(?: error)?|error|panic|critical)(?:[:\]!]| -))",
    r"^\s*what\(\):|\bERROR\b|^terminate called",
    r"^\[?F\d{4} |: [EF] \S+:\d+\]|Check failed: |Assertion .{0,400} failed|panicked at|NCCL WARN",
)
_SIGNAL = _any_of(
    r"failed \(exitcode: -(\d+)\)|^\s+exitcode\s*: -(\d+)|Signal (\d+) \(SIG\w+\) received by PID",
    r"exits with return code = -(\d+)|died with <Signals\.\w+: (\d+)>|terminated with (?:code -(\d+)|signal (SIG\w+))",
    r"exited on signal (\d+)|Command completed with return code -(\d+)|returned non-zero exit status (13[2-9])",
    r"(?:^|\d +)(Killed|Bus error|Aborted)(?: +\(core dumped\)|$|  )",
)
_SIGNAL_NAMES = {"Killed": "SIGKILL", "Bus error": "SIGBUS", "Aborted": "SIGABRT"}
_TOLD_TO_STOP = _any_of(r"SignalException|SIGTERM|^KeyboardInterrupt|^SystemExit|killed by signal: Terminated")
_LAUNCHER = _any_of(r"ChildFailedError")
# These report that something else died, so they are the cause only where nothing else is.
_SECOND_HAND = _any_of(
    r"^[\w.]*(?:CalledProcessError|Process(?:Raised|Exited)Exception|BrokenPipeError|ActorDiedError|_queue\.Empty)",
    r"^EOFError$",
)


@dataclass
class LogError:
    """An exception, a line that a rule knows, a line that calls itself an error, or a launcher's word of a signal."""

    kind: Literal["exception", "known", "unknown", "signal"]
    text: str
    age: int  # The count of ordinary lines after it.
    rule: LogRule | None = None
    fatal: bool = False
    warning: bool = False
    details: list[str] = field(default_factory=list)
    chain: object = field(default_factory=object)  # The same for exceptions that are chained to each other.

    @property
    def second_hand(self) -> bool:
        return self.rule.second_hand if self.rule else bool(_SECOND_HAND.match(self.text))

    @property
    def follows_peer(self) -> bool:
        return bool(self.rule and self.rule.follows_peer)


def without_footers(lines: Iterable[str]) -> list[str]:
    return [line for line in lines if not _FOOTER.search(line)]


def was_launcher_terminated(lines: Sequence[str]) -> bool:
    """torchrun exits 1 on SIGTERM, so only its last words tell."""
    return any(re.search(r"SignalException: Process \d+ got signal: 15$", line.rstrip()) for line in lines)


def signal_rule(name: str, rules: Rules) -> LogRule | None:
    return next((rule for rule in rules if rule.signal == name), None)


def find_errors(lines: Sequence[str], rules: Rules) -> list[LogError]:
    """In the order in which they were printed."""
    reader = _Reader(rules)
    for process, text in _by_process(lines):
        reader.read(process, text)
    errors = [each for chain in reader.chains for each in _meaningful(chain)]
    for each in errors:
        each.age = reader.ordinary - each.age
    return sorted(errors, key=lambda each: -each.age)


@dataclass
class _Process:
    chain: list[LogError] = field(default_factory=list)  # Its last exception, with those that that is chained to.
    open_error: LogError | None = None  # The one that the next line may continue.
    source: str = ""  # The line of code that its last frame quotes.
    in_traceback: bool = False
    is_chained: bool = False
    is_ignored: bool = False


class _Reader:
    def __init__(self, rules: Rules) -> None:
        self.chains: list[list[LogError]] = []
        self.ordinary = 0
        self._rules = rules
        self._processes: dict[str, _Process] = {}
        self._has_root_cause = False

    def read(self, name: str, text: str) -> None:
        process = self._processes.setdefault(name, _Process())
        if _FRAME.match(text):
            process.in_traceback, process.open_error, process.source = True, None, ""
        elif _CHAINED.match(text):
            process.is_chained, process.open_error = True, None
        elif text.startswith("Exception ignored"):
            process.is_ignored, process.open_error = True, None
        elif _CHATTER.search(text):
            return
        elif _is_exception(text, process.in_traceback):
            self._add_exception(process, text.removeprefix("  ").lstrip(" |"))
        elif process.in_traceback and (text[:1].isspace() or text[:1] in "│╰"):
            process.source = process.source or text.strip()  # Source lines quote messages that were never printed.
        elif not self._add_signal(text):
            self._add_line(process, text)

    def _add_exception(self, process: _Process, text: str) -> None:
        if not process.is_chained or not process.chain:
            process.chain = []
            self.chains.append(process.chain)
        # Without a message, only the code says what was wrong.
        said = f"{text}, at `{process.source}`" if text == "AssertionError" and "assert" in process.source else text
        error = LogError("exception", said.strip(), self.ordinary, self._classify(said)[0], True, process.is_ignored)
        error.chain = process.chain[0].chain if process.chain else error.chain
        process.chain.append(error)
        process.open_error = None if _LAUNCHER.search(text) else error
        process.in_traceback = process.is_chained = process.is_ignored = False
        if _SECOND_HAND.match(text):
            self._add_signal(text)

    def _add_signal(self, text: str) -> bool:
        if not (found := _SIGNAL.search(text)):
            return False
        word = next(filter(None, found.groups()))
        names = {str(each.value): each.name for each in signal.Signals} | _SIGNAL_NAMES
        name = names.get(str(int(word) % 128) if word.isdigit() else word, word)
        # torchrun first names the process that failed, and then also lists those that it has killed.
        if name not in ("SIGTERM", "SIGINT") and not (self._has_root_cause and text[:1].isspace()):
            rule = signal_rule(name, self._rules)
            self.chains.append([LogError("signal", f"{text.strip()} [{name}]", self.ordinary, rule)])
        self._has_root_cause |= "failed (exitcode: " in text
        return True

    def _add_line(self, process: _Process, text: str) -> None:
        self._has_root_cause |= "failed (exitcode: " in text
        rule, fatal = self._classify(text)
        warning, dying = bool(_WARNING.search(text)), bool(_DYING.search(text))
        earlier = process.open_error
        if earlier and (warning or _ENDS_DETAILS.search(text) or len(earlier.details) >= _MAX_DETAILS):
            earlier = process.open_error = None
        if earlier and text.strip():
            earlier.details.append(text.strip())
        if rule:
            # As part of an exception's message, a common phrase counts as it does in the first line.
            continues = bool(earlier and earlier.kind == "exception" and self.ordinary - earlier.age < 3)
            self.chains.append([LogError("known", text.strip(), self.ordinary, rule, fatal or continues, warning)])
            self.ordinary += warning or not (fatal or continues)
            return
        if not earlier and not warning and _ERROR_LINE.search(text) and not re.search("elastic|error_file", text):
            process.open_error = LogError("unknown", text.strip(), self.ordinary)
            self.chains.append([process.open_error])
        if not dying:
            self.ordinary += 1
            process.in_traceback = False

    def _classify(self, text: str) -> tuple[LogRule | None, bool]:
        """The rule, and whether by one of its fatal patterns."""
        text = re.sub(r"(?<=['\"])/(?!dev/)[^'\"]*(?=['\"])", "/", text)  # A user's path may hold any words.
        for rule in self._rules:
            if (fatal := rule.matches("fatal", text)) or rule.matches("common", text):
                return rule, fatal or any(each.matches("fatal", text) for each in self._rules)
        return None, False


def _by_process(lines: Sequence[str]) -> list[tuple[str, str]]:
    """Each line with those that continue it, split from a prefix such as `[rank1]:`."""
    joined: list[tuple[str, str]] = []
    last_of: dict[str, int] = {}
    for line in (shown for raw in lines[-_MAX_LINES_READ:] for shown in visible_lines(raw.rstrip())):
        prefix = _PROCESS.match(line)
        process, text = (prefix[0].strip(), line[prefix.end() :]) if prefix else ("", line)
        if _FOOTER.search(text) and not _SIGNAL.search(text):
            continue
        if process in last_of and _CONTINUATION.match(text):
            joined[last_of[process]] = process, f"{joined[last_of[process]][1][:MAX_LINE_CHARS]} {text.strip()}"
        else:
            last_of[process] = len(joined)
            joined.append((process, text))
    return joined


def _is_exception(text: str, after_frames: bool) -> bool:
    if not (match := _RAISED.match(text)):
        return bool(_HYDRA_EXCEPTION.match(text))
    name = match["name"]
    if after_frames and (name == "Exception" or "." in match[0] or re.search(r"[a-z][A-Z]", name)):
        return True
    if re.fullmatch(r"nccl\w+", name):
        return False  # It continues PyTorch's exception.
    return name != "Error" and name.endswith("Error") and (after_frames or ":" in match[0])


def _meaningful(chain: list[LogError]) -> list[LogError]:
    """Of chained exceptions, all but the launcher's own; none if they only report a stop."""
    if any(each.kind == "exception" and _TOLD_TO_STOP.search(each.text) for each in chain):
        return []
    return [each for each in chain if each.rule or not _LAUNCHER.search(each.text)]
