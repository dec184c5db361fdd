"""The keys and types of a TAO spec, as its config classes declare them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from tao_airflow.job.documents.nested import Location, pointer_of

_IN_WORDS = {"int": "a whole number", "float": "a number", "bool": "true or false", "str": "text", "list": "a list"}


@dataclass(frozen=True, eq=False)
class Type:
    """A type from a network's data file.

    There it is a name such as `int`, or a list: `["list", item]`, `["dict", key, value]`, `["union", *members]` or
    `["section", number]`. A `?` after the name allows null. A section is a config class: a mapping with fixed keys.
    """

    written: Any
    sections: Sequence[dict[str, Any]] = ()

    @cached_property
    def name(self) -> str:
        return self._head.removesuffix("?")

    @property
    def optional(self) -> bool:
        return self._head.endswith("?") or self.name == "any"

    @property
    def _head(self) -> str:
        return str(self.written if isinstance(self.written, str) else self.written[0])

    @property
    def is_mapping(self) -> bool:
        return self.name in ("section", "dict")

    @cached_property
    def arguments(self) -> list["Type"]:
        return [Type(each, self.sections) for each in self.written[1:]]

    @cached_property
    def fields(self) -> dict[str, "Field"]:
        written = self.sections[self.written[1]] if self.name == "section" else {}
        return {key: self._field(*parts) for key, parts in written.items()}

    def _field(self, written: Any, *rest: Any) -> "Field":
        kind = Type(written, self.sections)
        return Field(kind, rest[0] if rest else kind.defaults, rest[1].get("min") if rest[1:] else None)

    @cached_property
    def defaults(self) -> dict[str, Any]:
        return {key: field.default for key, field in self.fields.items()}

    def field_at(self, at: Location) -> "Field | None":
        """What may stand at a location below this type; None where nothing may."""
        field = Field(self, None, None)
        for step in at:
            kind = field.type
            if kind.name == "section" and step in kind.fields:
                field = kind.fields[step]
            elif kind.name == "dict" or (kind.name == "list" and str(step).isdecimal()):
                field = Field(kind.arguments[-1], None, None)
            elif kind.name != "any":
                return None
        return field

    def has(self, pointer: str) -> bool:
        return self.field_at(tuple(pointer.split("."))) is not None

    def leaves(self, at: Location = ()) -> Iterator[tuple[Location, "Field"]]:
        """Every key that takes a value, through all sections."""
        for key, field in self.fields.items():
            yield from field.type.leaves((*at, key)) if field.type.name == "section" else [((*at, key), field)]

    def in_words(self) -> str:
        if self.name == "union":
            return " or ".join(member.in_words() for member in self.arguments)
        return "a mapping of keys to values" if self.is_mapping else _IN_WORDS.get(self.name, "any value")

    def __str__(self) -> str:
        """As Python would annotate it."""
        if self.name == "section":
            text = "{" + ", ".join(pointer_of(at) for at, _ in self.leaves()) + "}"
        elif self.name == "union":
            text = " | ".join(map(str, self.arguments))
        else:
            text = self.name + (f"[{', '.join(map(str, self.arguments))}]" if self.name in ("list", "dict") else "")
        return f"{text} | None" if self._head.endswith("?") else text


class Field(NamedTuple):
    type: Type
    default: Any
    minimum: float | None  # What NVIDIA's forms allow. TAO's merge does not look at it.


ANY = Type("any")
