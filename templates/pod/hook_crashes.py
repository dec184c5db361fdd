"""Notes that Python has died of an exception or a signal, where the job's script does not look at that.

Bash reports exit codes only outside functions and subshells, and other shells not at all. So this reads the scripts.
"""

import atexit
import contextlib
import functools
import os
import re
import sys
from pathlib import Path

_CRASHED = Path("/tao/work/crashed")
_SHELLS = ("sh", "bash", "dash", "ash")
_GO_BETWEENS = ("timeout", "time", "env", "nice", "nohup", "stdbuf", "setsid")
_READS_CODES = re.compile(r"(?<!tao_code=)\$\{?\?|PIPESTATUS")
_TESTED_BEFORE = re.compile(r"(?:^|[;&|({\s])(?:if|elif|while|until|!)\s[^;]*$|\$\([^)]*$|^[^`]*`[^`]*$")
# Before a pipe, && looks only at what follows the pipe. A job in the background may be a mere monitor.
_TESTED_AFTER = re.compile(r"^[^;]*\|\|(?!\s*exit)|^[^;|]*&&|^[^;]*(?<![&>|])&(?![&>])")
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
        if any(_TESTED_AFTER.search(script[end:].partition("\n")[0]) for end in ends):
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
                error = getattr(sys, "last_value", None)
                if isinstance(error, Exception) and not isinstance(error, BrokenPipeError):
                    _note(_CRASHED, f"exited 1, and the script went on, after {type(error).__name__}: {error}")

    def ending_with(call):
        return functools.wraps(call)(lambda *arguments, **options: (end(), call(*arguments, **options))[1])

    atexit.register(end)
    if not re.search("kill|timeout", " ".join(scripts)):  # Only a signal or a crash in C leaves this file behind.
        os._exit, os.execv, os.execve = map(ending_with, (os._exit, os.execv, os.execve))
        _note(unended, "was killed or crashed, and the script went on")
