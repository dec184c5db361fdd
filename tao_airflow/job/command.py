"""What a command line tells about a job. The command itself is never changed."""

import posixpath
import re
from typing import NamedTuple

TAO_ACTIONS = (
    "train",
    "evaluate",
    "inference",
    "export",
    "gen_trt_engine",
    "distill",
    "prune",
    "quantize",
    "retrain",
    "dataset_convert",
)

TRAINING_STAGES = ("train", "distill", "retrain")
SCRIPT_KEYS = ("command", "pre_commands", "post_commands")
SPEC_FLAGS = ("-e", "--experiment_spec", "--experiment_spec_file")
_NAME = re.compile(r"[A-Za-z][-\w]*", re.ASCII)
_ASSIGNMENT = re.compile(r"\+{0,2}([A-Za-z_][\w.]*)=(.*)")
_ENTRYPOINT = re.compile(r"(\w+)[./]entrypoint[./]\w+(?:\.py)?$")
_PREAMBLE = ("cd", "set", "export", "source", ".", "mkdir", "ulimit", "umask", "trap")


class TaoCall(NamedTuple):
    """`<network> <action> -e <spec> [key=value ...]`."""

    network: str
    action: str
    spec_path: str
    overrides: dict[str, str]
    runs_first: bool
    program: str  # The word before the action, as it was written.


def as_line(command: str | list[str]) -> str:
    return command if isinstance(command, str) else " ".join(command)


def _statements(command: str | list[str]) -> list[list[str]]:
    """Roughly split, because a shell's grammar is more than naming a job needs."""
    text = re.sub(r"(?m)^[ \t]*#.*|[\"']", "", as_line(command).replace("\\\n", " "))
    return [words for statement in re.split(r"[;&|\n]+", text) if (words := statement.split())]


def find_tao_call(command: str | list[str]) -> TaoCall | None:
    runs_first = True
    for words in _statements(command):
        for index in range(len(words) - 2):
            network, action = _network_of(words[index]), words[index + 1]
            known = action in TAO_ACTIONS
            if not (_NAME.fullmatch(network) and _NAME.fullmatch(action) and (known or words[index + 2] == "-e")):
                continue
            rest = words[index + 2 : index + 500]
            spec_path = _spec_argument(rest)
            if spec_path and (known or spec_path == "{config_path}"):
                overrides = {found[1]: found[2] for found in map(_ASSIGNMENT.fullmatch, rest) if found}
                return TaoCall(network, action, spec_path, overrides, runs_first, words[index])
        runs_first = runs_first and words[0] in ("cd", "set", "export")
    return None


def _network_of(program: str) -> str:
    """Some networks have no command, and are run as `python -m <package>.<network>.entrypoint.<module>`."""
    module = _ENTRYPOINT.search(program)
    return module[1] if module else posixpath.basename(program).removesuffix(".py")


def _spec_argument(words: list[str]) -> str | None:
    for word, following in zip(words, [*words[1:], ""], strict=True):
        flag, _, attached = word.partition("=")
        if flag in SPEC_FLAGS:
            return attached or following
    return None


def uses_torchrun(command: str | list[str]) -> bool:
    words = {posixpath.basename(word) for statement in _statements(command) for word in statement}
    return bool({"torchrun", "torch.distributed.run", "torch.distributed.launch"} & words)


def infer_names(command: str | list[str]) -> tuple[str, str]:
    """The network and the action, for a job that states neither."""
    if call := find_tao_call(command):
        return call.network, call.action
    if uses_torchrun(command):
        return "torchrun", "train"
    for statement in _statements(command):
        program, action, *_ = [word for word in statement if word != "exec" and "=" not in word] + ["", ""]
        program = posixpath.splitext(posixpath.basename(program))[0]
        if _NAME.fullmatch(program) and program not in _PREAMBLE:
            return program, action if action in TAO_ACTIONS else "run"
    return "job", "run"
