"""Notes that Python has died of an exception or a signal, where the job's script does not look at that.

Bash reports exit codes only outside functions and subshells, and other shells not at all. So this reads the scripts.
"""

import atexit
import builtins
import contextlib
import dis
import functools
import os
import re
import signal
import sys
import time
import traceback
from pathlib import Path

_CRASHED, _COMMANDING = Path("/tao/work/crashed"), Path("/tao/work/commanding")
_CLEANUP_SECONDS = 60  # Between a traceback and the exit that it leads to.
_TRACED_EVENTS = 20_000  # Some milliseconds' worth.
_SHELLS = ("sh", "bash", "dash", "ash")
_GO_BETWEENS = ("timeout", "time", "env", "nice", "nohup", "stdbuf", "setsid")
_READS_CODES = re.compile(r"(?<!tao_code=)\$\{?\?|PIPESTATUS")
_TESTED_BEFORE = re.compile(r"(?:^|[;&|({\s])(?:if|elif|while|until|!)\s[^;]*$|\$\([^)]*$|^[^`]*`[^`]*$")
# Before a pipe, && looks only at what follows the pipe.
_TESTED_AFTER = re.compile(r"^[^;]*\|\|(?!\s*exit)|^[^;|]*&&")
_BACKGROUND = re.compile(r"^[^;]*(?<![&>|<])&(?![&>])")
_WAIT = re.compile(r"(?<![\w-])wait(?![\w(-])")
_GROUP_END = re.compile(r"[)}]|\b(?:done|fi|esac)\b")
_FUNCTION = re.compile(r"(?:function\s+([\w-]+)|([\w-]+)\s*\(\))")


def is_tested(script, name, callees=()):
    """Whether the script may look at the result of the program whose command has `name`. In doubt it does."""
    script = re.sub(r"(?m)\\\n|(?<=\|)\s*\n|(?<=&&)\s*\n|(?:^|\s)#.*|\$\{\w+\}", " ", script)
    mentions = list(re.finditer(rf"(?<![\w-]){re.escape(name)}(?![\w(-])", script))
    if not mentions or _READS_CODES.search(script):
        return True
    for found in mentions:
        if _TESTED_BEFORE.search(script[: found.start()].rpartition("\n")[2]):
            return True
        ends = [found.end(), *(end.end() for end in _GROUP_END.finditer(script, found.end()))]
        rests = [script[end:].partition("\n")[0] for end in ends]
        if any(map(_TESTED_AFTER.search, rests)):
            return True
        is_awaited = any(map(_BACKGROUND.search, rests)) and _WAIT.search(script) and "wait" not in (name, *callees)
        if is_awaited and is_tested(script, "wait", (name, *callees)):
            return True
    callers = {"".join(each) for each in _FUNCTION.findall(script[: mentions[-1].start()])} - {name, *callees}
    called = [each for each in callers if re.search(rf"\b{re.escape(each)}\b", _FUNCTION.sub("", script))]
    return any(is_tested(script, each, (name, *callees, *callers)) for each in called)


def _ancestors():
    """The name and the arguments of each, below the wrapper's own shell."""
    pid = os.getppid()
    while pid > 1:
        words = os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).split("\0")[:-1]
        if any("export TAO_RUN_PARENT=$$" in word for word in words[:3]):
            return
        yield pid, words
        pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()[1])


def _script_of(pid, words):
    """Its text, and what the script that calls it names it by."""
    at = next(at for at, word in enumerate(words) if at and not word.startswith(("-", "pipefail")))
    if any(re.fullmatch(r"-\w*c\w*", word) for word in words[1:at]):
        return words[at], Path(words[0]).name
    path = next(each for each in (f"/proc/{pid}/fd/255", f"/proc/{pid}/fd/10", words[at]) if Path(each).is_file())
    return Path(path).read_text(errors="replace"), Path(words[at]).name


def _scripts_that_pass_over(names):
    """With what stands between them and this process. It is empty if one of them looks at its result."""
    last, texts = None, []
    for pid, words in _ancestors():
        program = Path(words[0]).name
        if program in _SHELLS and words != last:  # A subshell has its parent's arguments.
            script, called = _script_of(pid, words)
            if is_tested(script, next((name for name in names if name in script), names[0])):
                return []
            names, last = [called], words
            texts.append(script)
        elif program not in (*_SHELLS, *_GO_BETWEENS):  # A launcher or a trainer looks after its own workers.
            return []
        texts.append(program)
    return texts if last else []


def _note(path, what):
    said = f"`python {' '.join(getattr(sys, 'orig_argv', sys.argv)[1:])[:200]}` {what}"
    with path.open("a", errors="replace") as file:
        file.write(f"1 {' '.join(said.split())[:500]}\n")


def _is_crash(error):
    """What a signal's handler raises is a stop that someone asked for."""
    if not isinstance(error, Exception) or isinstance(error, BrokenPipeError) or "Signal" in type(error).__name__:
        return False
    handlers = [getattr(signal.getsignal(each), "__code__", None) for each in (signal.SIGTERM, signal.SIGINT)]
    return not any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))


def _exit_code(value):
    return value if isinstance(value, int) else int(value is not None)


class _Ending:
    """Tells an exit that follows a traceback, as in `except: traceback.print_exc(); sys.exit(1)`."""

    def __init__(self):
        self.code, self._shown, self._shown_at = 0, "", 0.0
        self._events_left = self._raised = 0

    def crash(self):
        if _is_crash(error := getattr(sys, "last_value", None)):
            return f"{type(error).__name__}: {error}"
        return self._shown if self.code and time.monotonic() < self._shown_at + _CLEANUP_SECONDS else ""

    def noting_tracebacks(self, begin):
        @functools.wraps(begin)
        def noting(*arguments, **options):
            begin(*arguments, **options)
            with contextlib.suppress(Exception):  # Only its text is kept, since its frames hold memory.
                if _is_crash(error := arguments[2]):
                    self._shown, self._shown_at = f"{type(error).__name__}: {error}", time.monotonic()
                    self._trace_briefly()

        return noting

    def _trace_briefly(self):
        """Only a tracer sees `raise SystemExit`. It would slow the program, so it soon leaves."""
        self._events_left = _TRACED_EVENTS
        *_, (outermost, _) = traceback.walk_stack(sys._getframe())
        if sys.gettrace() is None and outermost.f_globals.get("__name__") in ("__main__", "runpy"):
            outermost.f_trace = self._trace
            sys.settrace(self._trace)

    def _trace(self, frame, event, argument):
        self._events_left -= 1
        if event == "exception" and isinstance(argument[1], SystemExit):
            self._raised = _exit_code(argument[1].code)
        elif event == "return" and not dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN"):
            self.code = self._raised
        if self._events_left < 0:
            sys.settrace(None)

    def noting_exit(self, leave):
        @functools.wraps(leave)
        def noting(*arguments, **options):
            try:
                leave(*arguments, **options)
            except SystemExit as error:
                if not error.code or not self._shown:
                    raise
                code = error.code
            raise _Exit(code)

        return noting


class _Exit(SystemExit):
    """One that the program catches does not count. Only Python itself reads the code with no frame beneath."""

    def __getattribute__(self, name):
        value = super().__getattribute__(name)
        if name == "code" and sys._getframe().f_back is None:
            _ending.code = _exit_code(value)
        return value

    def __reduce__(self):
        return SystemExit, self.args


_ending = _Ending()


def watch():
    words = getattr(sys, "orig_argv", sys.argv)[1:]
    names = [Path(word).name for word in words if not word.startswith("-") and "\n" not in word][:2]
    names = [" ".join(names), *names[:1]] if names else []  # A script may run one file for several ends.
    if not (scripts := _scripts_that_pass_over([*names, "python3", "python"])):
        return
    pid, unended = os.getpid(), Path(f"/tao/work/hook/unended-{os.getpid()}")

    def end():
        with contextlib.suppress(OSError):
            if os.getpid() == pid:
                unended.unlink(missing_ok=True)
                if (crash := _ending.crash()) and _COMMANDING.exists():
                    _note(_CRASHED, f"exited {_ending.code or 1}, and the script went on, after {crash}")

    def ending_with(call):
        def last_call(*arguments, **options):
            _ending.code = arguments[0] if arguments and isinstance(arguments[0], int) else 0
            end()
            call(*arguments, **options)

        return functools.wraps(call)(last_call)

    atexit.register(end)
    os._exit, os.execv, os.execve = map(ending_with, (os._exit, os.execv, os.execve))
    traceback.TracebackException.__init__ = _ending.noting_tracebacks(traceback.TracebackException.__init__)
    sys.exit, builtins.exit, builtins.quit = map(_ending.noting_exit, (sys.exit, builtins.exit, builtins.quit))
    if not re.search("kill|timeout", " ".join(scripts)):  # Only a signal or a crash in C leaves this file behind.
        _note(unended, "was killed or crashed, and the script went on")
