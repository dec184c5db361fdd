"""Reads the rules that classify a job's output: ours in `log_rules.yaml`, and a site's own."""

import re
import signal
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, TypeVar

import msgspec
import yaml

from tao_airflow.errors import InvalidInput
from tao_airflow.job.documents.formats import parse_document
from tao_airflow.job.patterns import BoundedPattern
from tao_airflow.state.record import ErrClass

_UNITS = {"bytes": 2**-30, "KiB": 2**-20, "MiB": 2**-10, "GiB": 1}
_SIZE = r"(\d+(?:\.\d+)?) (bytes|[KMG]iB)"


class Rule(msgspec.Struct, frozen=True, forbid_unknown_fields=True, rename={"stated_class": "class"}):
    """A cause of failure, and what follows from it. `docs/failures.md` explains the fields."""

    reason: Annotated[str, msgspec.Meta(pattern=r"^[A-Z][A-Za-z0-9]{1,60}$")]
    summary: str
    remedy: str
    retry: Any = False
    stated_class: ErrClass | None = None

    @property
    def retriable(self) -> bool:
        return self.retry not in (False, "no")

    @property
    def blames_node(self) -> bool:
        return bool(self.retry == "elsewhere")

    @property
    def err_class(self) -> ErrClass:
        return self.stated_class or ("ERR_INFRA" if self.retriable else "ERR_PROGRAM")


class LogRule(Rule, frozen=True, dict=True):
    once: bool = False
    fatal: tuple[str, ...] = ()
    common: tuple[str, ...] = ()
    signal: str = ""
    explains: tuple[str, ...] = ()
    follows_peer: bool = False
    second_hand: bool = False
    only_if: Literal["gpu_held_by_others"] | None = None

    def __post_init__(self) -> None:
        if self.retry not in (True, False, "yes", "no", "elsewhere"):
            raise ValueError("`retry` must be yes, no or elsewhere")
        if self.signal and self.signal not in signal.Signals.__members__:
            raise ValueError("`signal` must be a name such as SIGKILL")
        if self.retriable and self.stated_class == "ERR_PROGRAM":
            raise ValueError("an ERR_PROGRAM is never retried")

    @cached_property
    def patterns(self) -> dict[str, list[re.Pattern[str] | BoundedPattern]]:
        return {"fatal": list(map(self._compile, self.fatal)), "common": list(map(self._compile, self.common))}

    def _compile(self, pattern: str) -> re.Pattern[str] | BoundedPattern:
        return re.compile(pattern)

    def matches(self, kind: Literal["fatal", "common"], text: str) -> bool:
        found = any(pattern.search(text) for pattern in self.patterns[kind])
        return found and (not self.only_if or _gpu_held_by_others(text))


class _SiteRule(LogRule, frozen=True, dict=True):
    def _compile(self, pattern: str) -> BoundedPattern:
        return BoundedPattern(pattern)


Rules = Sequence[LogRule]
R = TypeVar("R", bound=LogRule)


class _RuleFile(msgspec.Struct, Generic[R], forbid_unknown_fields=True):
    rules: tuple[R, ...]
    format_version: Literal[1] = 1


@cache
def built_in_rules() -> Rules:
    text = Path(__file__).with_suffix(".yaml").read_bytes()
    return msgspec.convert(yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)), _RuleFile[LogRule]).rules


def load_rules(site_file: str) -> Rules:
    """A site's rules come first, and so outrank ours."""
    if not site_file:
        return built_in_rules()
    name = f"[tao] failure_rules ({site_file})"
    try:
        document = parse_document(Path(site_file).expanduser().read_bytes(), site_file)
        for rule in document["rules"] if isinstance(document.get("rules"), list) else ():
            for kind in ("fatal", "common", "explains"):
                if isinstance(rule, dict) and isinstance(rule.get(kind), str):
                    rule[kind] = [rule[kind]]
        rules = msgspec.convert(document, _RuleFile[_SiteRule], strict=False).rules
    except OSError as error:
        raise InvalidInput(f"{name} cannot be read: {error.strerror}. Put it on every worker and triggerer.") from None
    except msgspec.ValidationError as error:
        raise InvalidInput(f"{name} has a mistake: {error}. docs/failures.md lists the keys.") from None
    for rule in rules:
        try:
            if (
                not (rule.fatal or rule.common or rule.signal)
                or rule.matches("fatal", "")
                or rule.matches("common", "")
            ):
                raise re.error("it would match nothing, or every line")
        except re.error as error:
            raise InvalidInput(f"{name}: correct the patterns of the rule {rule.reason}, as {error}.") from None
    return (*rules, *built_in_rules())


def _gpu_held_by_others(text: str) -> bool:
    """From the figures in PyTorch's message: others hold much of the GPU, and without them the request would fit."""

    def gib(*patterns: str) -> float:
        found = next(filter(None, (re.search(each.format(_SIZE), text) for each in patterns)), None)
        return float(found[1]) * _UNITS[found[2]] if found else 0.0

    total, free = gib(r"total capac\w+ of {}", "{} total capacity"), gib("{} (?:is )?free")
    reserved = gib("{} is allocated by PyTorch") + gib("{} is reserved by PyTorch")
    own = gib("this process has {}", "{} reserved in total") or reserved
    has_figures = bool(re.search("this process has|reserved in total|allocated by PyTorch", text))
    return has_figures and total - free - own > max(0.4 * total, 3) and own + gib("Tried to allocate {}") < 0.9 * total
