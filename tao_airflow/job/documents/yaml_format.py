"""YAML as TAO's OmegaConf reads it, built from the parser's events so that limits hold before anything grows."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import yaml
from yaml.constructor import SafeConstructor

from tao_airflow.job.documents.nested import MAX_DEPTH, MAX_VALUES, pointer_of

TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep. Flatten it."
TOO_MANY = f"it holds more than {MAX_VALUES:,} values, counting every use of an alias. Put bulk data on a volume."

_TAG = "tag:yaml.org,2002:"
_TYPED = ("int", "float", "bool", "null")
_MAX_NUMBER_CHARS = 400


class Malformed(Exception):
    """A fault in a document, at a place counted from 1 where one is known."""

    def __init__(self, what: str, line: int | None = None, column: int | None = None) -> None:
        super().__init__(what)
        self.what, self.line, self.column = what, line, column


@dataclass(frozen=True)
class Scalar:
    """A number or a boolean, with the text that it was read from."""

    value: Any
    text: str = field(compare=False)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


class _Resolver(yaml.resolver.Resolver):
    pass


# To OmegaConf, 2e-4 and 1.0e4 are numbers; YAML 1.1 wants both a dot and a signed exponent.
for _class in (_Dumper, _Resolver):
    _class.add_implicit_resolver(
        _TAG + "float", re.compile(r"[-+]?[0-9]+(?:_[0-9]+)*(?:\.[0-9_]*)?[eE][-+]?[0-9]+$"), list("-+0123456789")
    )

_MERGE = object()


def duplicate(key: Any, first_line: int) -> str:
    return f"the key {pointer_of([str(key)])} is given twice, first on line {first_line}. Keep one."


def dump_yaml(data: Any) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, width=2**30)


def read_scalar(text: str, tag: str | None = None) -> Any:
    """Unquoted text: a `Scalar` if it is a number or a boolean, None for null, else the text itself."""
    resolver: Any = _Resolver()
    name = (tag or resolver.resolve(yaml.ScalarNode, text, (True, False))).removeprefix(_TAG)
    if name not in _TYPED:
        return text
    if len(text) > _MAX_NUMBER_CHARS:
        raise Malformed("a number is too long. Put it in quotes if it is text.")
    try:
        value = getattr(SafeConstructor(), f"construct_yaml_{name}")(yaml.ScalarNode(_TAG + name, text))
    except (ValueError, LookupError, OverflowError):
        raise Malformed(f"a value is no valid {name}. Put it in quotes if it is text.") from None
    return None if value is None else Scalar(value, text)


def read_yaml(text: str) -> Any:
    try:
        return _Builder(yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))).document()
    except yaml.MarkedYAMLError as error:
        raise _syntax_fault(error, text) from None
    except (yaml.YAMLError, ValueError):
        found = re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x84\x86-\x9f\ufffe\uffff]", text)
        line = text.count("\n", 0, found.start()) + 1 if found else None
        raise Malformed("it holds a control character. Remove it.", line) from None


def _syntax_fault(error: yaml.MarkedYAMLError, text: str) -> Malformed:
    mark = error.problem_mark or error.context_mark
    number, column = (mark.line, mark.column) if mark else (0, 0)
    line = [*text.split("\n")[number : number + 1], ""][0]
    if "nesting depth" in str(error.problem):
        return Malformed(TOO_DEEP, number + 1, column + 1)
    advice = "Check the indentation, and quote text that holds `: ` or starts with a symbol."
    if "\t" in line[: column + 1]:
        advice = "Indent with spaces, not tabs."
    started = error.context_mark
    context = f" ({error.context} from line {started.line + 1})" if started and started.line != number else ""
    return Malformed(f"{error.problem}{context}. {advice}", number + 1, column + 1)


class _Builder:
    def __init__(self, events: Iterator[Any]) -> None:
        self._events = events
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._count = 0

    def document(self) -> Any:
        """Several of Kubernetes' objects make a List, as they do for kubectl."""
        found: list[Any] = []
        for event in self._events:
            if isinstance(event, yaml.NodeEvent) and (value := self._value(event, 0)) is not None:
                if found and not all(isinstance(each, dict) and "kind" in each for each in (found[-1], value)):
                    raise _at(event, "a second document starts after `---`. Keep one document in a file.")
                found.append(value)
        return {"apiVersion": "v1", "kind": "List", "items": found} if len(found) > 1 else next(iter(found), None)

    def _value(self, event: Any, depth: int) -> Any:
        before = self._count
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise _at(event, "an alias has no finished anchor above it. Quote text that starts with `*`.")
            value, size = self._anchors[event.anchor]
            self._count += size
        else:
            self._count += 1
            value = self._node(event, depth)
            if event.anchor:
                self._anchors[event.anchor] = (value, self._count - before)
        if self._count > MAX_VALUES:
            raise _at(event, TOO_MANY)
        return value

    def _node(self, event: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise _at(event, TOO_DEEP)
        if event.tag not in (None, *(_TAG + name for name in (*_TYPED, "str", "map", "seq"))):
            raise _at(event, "a tag is not supported. Write the plain value, and quote text that starts with `!`.")
        if isinstance(event, yaml.MappingStartEvent):
            return self._mapping(depth)
        if isinstance(event, yaml.SequenceStartEvent):
            return [self._value(item, depth + 1) for item in self._until(yaml.SequenceEndEvent)]
        if event.style and not event.tag:
            return event.value
        if re.fullmatch("[\u201c\u201e\u2018].*[\u201d\u201c\u2019]", event.value):
            raise _at(event, "a value is in curly quotes, which YAML keeps as part of it. Use straight ones.")
        if re.search(r"^\xa0|\xa0$|^[\w.-]*[:-]\xa0", event.value):
            raise _at(event, "a no-break space stands where YAML needs a plain one. Type the line again.")
        try:
            return read_scalar(event.value, event.tag)
        except Malformed as error:
            raise _at(event, error.what) from None

    def _until(self, end: type) -> Iterator[Any]:
        while not isinstance(event := next(self._events), end):
            yield event

    def _mapping(self, depth: int) -> dict[Any, Any]:
        own: dict[Any, Any] = {}
        inherited: dict[Any, Any] = {}
        lines: dict[Any, int] = {}
        for event in self._until(yaml.MappingEndEvent):
            key = self._key(event, depth)
            value = self._value(next(self._events), depth + 1)
            if key is _MERGE:
                for source in reversed(value if isinstance(value, list) else [value]):
                    if not isinstance(source, dict):
                        raise _at(event, "`<<` merges only mappings. Point it at a mapping's anchor.")
                    inherited.update(source)
                continue
            if key in own:
                raise _at(event, duplicate(key.text if isinstance(key, Scalar) else key, lines[key]))
            own[key], lines[key] = value, event.start_mark.line + 1
        return inherited | own

    def _key(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.ScalarEvent) and event.value == "<<" and not event.style:
            return _MERGE
        key = self._value(event, depth + 1)
        if not isinstance(key, str | Scalar):
            raise _at(event, 'a key is neither text nor a number. Quote text that starts with `{`, as in "{{ ds }}".')
        if isinstance(key, str) and re.search("[\u200b-\u200d\u2060\ufeff]", key):
            raise _at(event, "a key holds an invisible character. Type the line again.")
        return key


def _at(event: Any, what: str) -> Malformed:
    return Malformed(what, event.start_mark.line + 1, event.start_mark.column + 1)
