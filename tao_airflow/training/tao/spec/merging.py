"""Merges a spec and its command-line overrides into a network's defaults, and notes where TAO's own merge would fail.

TAO leaves that to Hydra and OmegaConf, which stop at the first mistake and are too slow to import in a DAG file. This
follows their rules, odd ones included, and a test compares the two for every network.
"""

import re
from typing import Any

from tao_airflow.job.documents.nested import Location, is_unresolved, pointer_of, walk
from tao_airflow.job.documents.pointers import MISSING, get_at
from tao_airflow.job.documents.validation import nearest_key
from tao_airflow.training.tao.networks.schema import ANY, Type
from tao_airflow.training.tao.spec.interpolation import references
from tao_airflow.training.tao.spec.overrides import UNKNOWN, Override

_TRUTHS = dict.fromkeys(("yes", "y", "on", "true"), True) | dict.fromkeys(("no", "n", "off", "false"), False)
_OPEN_INTERPOLATION = re.compile(r"(?<!\\)\$\{(?:[^}]*$|\s*\})")
_HYDRAS_OWN = ("hydra", "defaults")
_ANY_MAPPING, _ANY_LIST = Type(["dict?", "any", "any"]), Type(["list?", "any"])
_SCALARS = ("int", "float", "bool", "str")
_MAX_KEYS_SHOWN = 12


def is_deferred(value: Any) -> bool:
    """Its value is not known here: TAO resolves it when it is read, or Airflow or the shell has yet to."""
    return value is UNKNOWN or is_unresolved(value) or (isinstance(value, str) and "${" in value)


def converted(kind: Type, value: Any) -> Any:
    """A scalar as OmegaConf stores it in a field of that type. Raises ValueError where it refuses."""
    if kind.name == "union":
        if type(value).__name__ in (member.name for member in kind.arguments):
            return value
    elif kind.name == "any":
        return value
    elif kind.name == "str" and not isinstance(value, dict | list):
        return str(value)
    elif kind.name == "bool" and isinstance(value, str | int):
        return _TRUTHS[value.lower()] if isinstance(value, str) and value.lower() in _TRUTHS else int(value) != 0
    elif kind.name == "int" and type(value) in (str, int):
        return int(value)
    elif kind.name == "float" and type(value) in (str, int, float):
        return float(value)
    raise ValueError(kind.in_words())


class Merge:
    """`config` is what TAO would run with, and `mistakes` are sentences. No value is quoted: it may be a credential."""

    def __init__(self, schema: Type, spec: dict[Any, Any] | None) -> None:
        """`spec` is None where it lies in a file that only the pod can read."""
        self.mistakes: list[str] = []
        self._schema, self._spec = schema, spec
        self._override: Override | None = None  # The one being applied.
        own = {key: value for key, value in (spec or {}).items() if key not in _HYDRAS_OWN}
        for at, value in walk(own):
            if isinstance(value, str) and not is_unresolved(value) and _OPEN_INTERPOLATION.search(value):
                self._note(at, "has a ${ that is empty or never closed. Close it, or write \\${ for the text.")
        self.config: dict[Any, Any] = self._merged(schema, schema.defaults, own, ())

    def override(self, override: Override) -> None:
        self._override, path = override, override.path
        is_set = get_at(self.config, path) not in (None, MISSING)
        if path[0] == "hydra":
            return
        if override.prefix == "~":
            parent = self._schema.field_at(path[:-1])
            is_plain = isinstance(get_at(self.config, path[:-1]), dict) and not (parent and parent.type.fields)
            if self._spec is not None and not (is_set and (is_plain or len(path) == 1)):
                self._note(path, "cannot be deleted. Give it another value, or remove the argument.")
        elif override.prefix == "+" and is_set and not _may_be_container(override.value):
            self._note(path, "has a value already. Remove the + before it.")
        else:
            self.config = self._updated(self._schema, self.config, override, ())

    def _note(self, at: Location, what: str) -> None:
        self.mistakes.append(f"{'the argument ' if self._override else 'spec.'}{pointer_of(at)} {what}")

    def _updated(self, kind: Type, current: Any, override: Override, at: Location) -> Any:
        if len(at) == len(override.path):
            if override.prefix and isinstance(override.value, dict) and kind.is_mapping and current is None:
                self._note(at, "is null, and Hydra cannot add a mapping to that. Put it in the spec.")
            return self._merged(kind, current, override.value, at)
        step: Any = override.path[len(at)]
        kind = _as_held(kind, current)
        if is_deferred(current) or (self._spec is None and not (kind.fields and current)):
            return current
        if isinstance(current, list):
            if not (re.fullmatch(r"-?\d{1,9}", step) and -len(current) <= (step := int(step)) < len(current)):
                self._note((*at, step), f"is no entry of that list, which has {len(current)}. They count from 0.")
                return current
            item = self._updated(kind.arguments[0], current[step], override, (*at, step))
            return [item if index == step % len(current) else each for index, each in enumerate(current)]
        if not isinstance(current, dict):
            if kind.name != "any":
                found = "not set in the spec" if current in (None, MISSING) else _in_words(current)
                self._note(override.path, f"cannot be set, because {pointer_of(at)} is {found}. Set that as a whole.")
                return current
            kind, current = _ANY_MAPPING, {}
        if step not in current and not override.prefix:
            self._unknown(kind, current, (*at, step))
            return current
        field = kind.field_at((step,))
        return current | {step: self._updated(field.type if field else ANY, current.get(step), override, (*at, step))}

    def _merged(self, kind: Type, current: Any, value: Any, at: Location) -> Any:
        if isinstance(value, str) and value == MISSING:
            return current
        if is_deferred(value):
            if value is not UNKNOWN and not is_unresolved(value):
                self._check_interpolation(kind, current, value, at)
            return value
        if value is None:
            return value if kind.optional else self._wrong_type(kind, current, value, at)
        if isinstance(value, dict | list):
            kind = _as_held(kind, current)
        if isinstance(value, dict) and kind.is_mapping:
            return self._merged_mapping(kind, current, value, at)
        if isinstance(value, list) and kind.name == "list":
            return [self._new_entry(kind.arguments[0], item, (*at, index)) for index, item in enumerate(value)]
        try:
            return converted(kind, value)
        except (ValueError, OverflowError):
            return self._wrong_type(kind, current, value, at)

    def _check_interpolation(self, kind: Type, current: Any, text: str, at: Location) -> None:
        if kind.name == "section":
            self._note(at, "must be written out as a mapping: TAO takes no ${...} for a whole section.")
        elif current is None and kind.name in ("list", "dict"):
            # Only here does the merge itself resolve it, and within the spec alone.
            for target in references(text, at):
                parent = get_at(self._spec, target[:-1])
                if isinstance(parent, dict | None) and target[-1] not in (parent or {}):
                    self._note(at, f"refers to {pointer_of(target)}, which the spec does not have. Add it there.")

    def _merged_mapping(self, kind: Type, current: Any, value: dict[Any, Any], at: Location) -> Any:
        merged = dict(current if isinstance(current, dict) else kind.defaults)
        # An argument without + adds no key, even to a plain mapping.
        is_closed = self._override and not self._override.prefix
        for key, item in value.items():
            field = kind.field_at((key,))
            if key in merged:
                merged[key] = self._merged(field.type if field else ANY, merged[key], item, (*at, key))
            elif not field or (is_closed and current != MISSING):
                self._unknown(kind, merged, (*at, key))
            elif kind.arguments[0].name not in ("any", type(key).__name__):
                self._note((*at, key), f"has a key that is not {kind.arguments[0].in_words()}. Put it in quotes.")
            else:
                merged[key] = self._new_entry(field.type, item, (*at, key))
        return merged

    def _new_entry(self, kind: Type, value: Any, at: Location) -> Any:
        """An entry of a list or a plain mapping has no default to be merged into."""
        if isinstance(value, dict | list) and kind.name in _SCALARS:
            return value  # OmegaConf lets it pass, and NVIDIA's own specs rely on that.
        if isinstance(value, dict | list) and kind.name in ("list", "dict"):
            self._check_exactly(kind, value, at)
            return value
        return self._merged(kind, MISSING, value, at)

    def _check_exactly(self, kind: Type, value: Any, at: Location) -> None:
        """Within a list or mapping that is itself an entry, OmegaConf converts nothing."""
        if value is None or kind.name in ("any", "section") or is_deferred(value) or value == MISSING:
            self._merged(kind, MISSING, value, at)
        elif type(value).__name__ != kind.name:
            self._wrong_type(kind, None, value, at)
        elif isinstance(value, dict | list):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                if isinstance(value, dict) and kind.arguments[0].name not in ("any", type(key).__name__):
                    self._note((*at, key), f"has a key that is not {kind.arguments[0].in_words()}. Put it in quotes.")
                self._check_exactly(kind.arguments[-1], item, (*at, key))

    def _wrong_type(self, kind: Type, current: Any, value: Any, at: Location) -> Any:
        hint = " To keep TAO's default, leave the key out." if value is None else ""
        wanted = "a number with a decimal point" if (kind.name, type(value)) == ("float", int) else kind.in_words()
        self._note(at, f"must be {wanted}, but is {_in_words(value)}.{hint}")
        return current if isinstance(current, dict | list) else UNKNOWN

    def _unknown(self, kind: Type, siblings: dict[Any, Any], at: Location) -> None:
        key, names = str(at[-1]), list(map(str, siblings))
        elsewhere = [place for place, _ in self._schema.leaves() if place[-1] == key]
        elsewhere.sort(key=lambda place: (place[0] != at[0], len(place)))
        if nearest := nearest_key(key, names, cutoff=0.8 if elsewhere else 0.6):
            advice = f"Did you mean {pointer_of((*at[:-1], nearest))}?"
        elif kind.name == "dict":
            advice = "To add it, put a + before the argument."
        elif elsewhere:
            advice = f"Did you mean {pointer_of(elsewhere[0])}?"
        elif len(names) <= _MAX_KEYS_SHOWN:
            advice = f"Use one of: {', '.join(names)}."
        else:
            advice = "Remove it; `tao-airflow networks NAME` lists the keys."
        self._note(at, f"is not a known key. {advice}")


def _as_held(kind: Type, value: Any) -> Type:
    """Whatever its declared type, what holds a mapping or a list is treated as one."""
    if kind.name in ("any", *_SCALARS) and isinstance(value, dict | list):
        return _ANY_MAPPING if isinstance(value, dict) else _ANY_LIST
    return kind


def _may_be_container(value: Any) -> bool:
    return value is UNKNOWN or isinstance(value, dict | list)


def _in_words(value: Any) -> str:
    words = {dict: "a mapping", list: "a list", str: "text", bool: "true or false", int: "a whole number"}
    return "null" if value is None else words.get(type(value), "a number with a decimal point")
