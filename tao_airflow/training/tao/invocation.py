"""A job's call of a TAO network that we know: which action of which version, and the arguments that Hydra gets."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from tao_airflow.job.command import SPEC_FLAGS, TaoCall, find_tao_call
from tao_airflow.job.model import TaoJob
from tao_airflow.training.tao.networks.catalog import TRAINING_ACTIONS, Action, Network, find_network
from tao_airflow.training.tao.networks.schema import Type
from tao_airflow.training.tao.networks.versions import Release, release_of

_BLANKS = r"(?:[ \t]|\\\n)+"
_WORD = re.compile(rf"""{_BLANKS}(?!#|\d[<>])((?:[^\s;&|<>()'"\\]|\\[^\n]|'[^']*'|"(?:\\.|[^"\\])*")+)""")


@dataclass(frozen=True)
class Invocation:
    call: TaoCall
    network: Network
    release: Release

    @property
    def action(self) -> Action | None:
        """None if the network has no such action."""
        return self.network.actions(self.release).get(self.call.action)

    @property
    def schema(self) -> Type | None:
        return self.action.schema if self.action else None

    @property
    def trains(self) -> bool:
        return self.call.action in TRAINING_ACTIONS

    def takes(self, pointer: str) -> bool:
        return self.schema is None or self.schema.has(pointer)


def invocation_of(job: TaoJob) -> Invocation | None:
    call = find_tao_call(job.command)
    network = find_network(call.network) if call else None
    return Invocation(call, network, release_of(job.image, job.tao_version, call.action)) if call and network else None


def network_of(fields: Mapping[str, Any]) -> Network | None:
    """For a stored job, which is not validated again."""
    call = find_tao_call(fields.get("command", ""))
    return find_network(call.network) if call else None


def ranked_by(fields: Mapping[str, Any]) -> tuple[str, ...]:
    """The main metrics of a stored job's network, if it has one."""
    return network.ranked_by if (network := network_of(fields)) else ()


def hydra_arguments(command: str | list[str], call: TaoCall) -> list[str]:
    """What follows the action, without the spec's path. Raises ValueError where TAO's launcher could not pass it on.

    Where the shell would put something else in a value's place, it has `${}`. Words that cannot be told are left out.
    """
    words = iter(_shell_words(command, call) if isinstance(command, str) else _listed_words(command, call))
    kept = []
    for word in words:
        if word in SPEC_FLAGS:
            next(words, None)
        elif word.partition("=")[0] not in SPEC_FLAGS:
            kept.append(word)
    return shlex.split(" ".join(kept))  # The launcher joins them, and splits them again.


def _listed_words(command: list[str], call: TaoCall) -> list[str]:
    pairs = list(pairwise(command))
    return command[pairs.index((call.program, call.action)) + 2 :] if (call.program, call.action) in pairs else []


def _shell_words(command: str, call: TaoCall) -> list[str]:
    start = re.search(rf"(?<!\S){re.escape(call.program)}{_BLANKS}{re.escape(call.action)}(?!\S)", command)
    before = command[: start.start()] if start else ""
    # Within quotes or a here-document, another shell reads them first; in a comment, none does.
    if not start or before.count('"') % 2 or before.count("'") % 2 or re.search(r"<<|#[^\n]*$", before):
        return []
    words, at = [], start.end()
    while found := _WORD.match(command, at):
        at, word = found.end(), shlex.split(found[1])[0]
        if not re.search(r"[$`]|\{[^}]*,", re.sub(r"'[^']*'", "", found[1])):
            words.append(word)
        elif key := re.match(r"[-~+\w.]+=", word):
            words.append(key[0] + "${}")
        elif words[-1:] and words[-1] in SPEC_FLAGS:
            words.append("")
        if re.search(r"`|\$\{[^}]*$", found[1]):
            break
    return words
