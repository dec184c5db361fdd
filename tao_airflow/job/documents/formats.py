"""Job, bundle and spec files in YAML, JSON and TOML, as people and their editors save them."""

import ast
import datetime
import io
import json
import re
import tomllib
from collections.abc import Callable, Mapping
from typing import Any

import jsonc  # type: ignore[import-untyped]
import tomli_w

from tao_airflow.errors import InvalidInput
from tao_airflow.job.documents.nested import MAX_DEPTH, MAX_VALUES, Location, pointer_of, walk
from tao_airflow.job.documents.yaml_format import (
    TOO_DEEP,
    TOO_MANY,
    Malformed,
    Scalar,
    dump_yaml,
    duplicate,
    read_scalar,
    read_yaml,
)

MAX_BYTES = 2 * 1024 * 1024
_TOO_LARGE = f"it is larger than {MAX_BYTES // 2**20} MiB. Put bulk data on a volume."

KeepText = Callable[[Location], bool]

_LONG_TOML_KEY = re.compile(rf"""(?:\.[ \t]*+(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+){{{MAX_DEPTH}}}""")
_TWICE = object()  # The value of a key that JSON gives twice, until its place is known.


def decode_text(data: bytes) -> str:
    """UTF-8, -16 or -32, with any line ends. What is none of these becomes U+FFFD."""
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), "replace").read()


def parse_document(data: bytes, name: str, *, keep_text: KeepText = lambda at: False) -> dict[Any, Any]:
    """The mapping in a file, whose format follows from the suffix of `name`, or else from its first line.

    Where `keep_text` says so, numbers and booleans stay as typed, so that `1.10` is not read as 1.1.
    """

    def read() -> dict[Any, Any]:
        if len(data) > MAX_BYTES:
            raise Malformed(_TOO_LARGE)
        text = decode_text(data)
        document = _read_text(text, name, keep_text)
        # A Windows code page does no harm in a comment.
        if "\ufffd" in text and "\ufffd" in str(document):
            line = text.count("\n", 0, text.index("\ufffd")) + 1
            raise Malformed("a character is neither UTF-8 nor UTF-16. Save it as UTF-8.", line)
        return document

    result: dict[Any, Any] = _reading(name, read)
    return result


def without_aids(document: dict[Any, Any]) -> dict[Any, Any]:
    """Editors find a schema by `$schema`, and keys that begin with `x-` are a place for YAML anchors."""
    return {key: value for key, value in document.items() if not str(key).startswith(("$schema", "x-"))}


def parse_literal(text: str, name: str) -> Any:
    """A mapping or a list that arrives as text: JSON, or Python's notation, which is how Jinja renders one."""

    def read() -> Any:
        if len(text) > MAX_BYTES:
            raise Malformed(_TOO_LARGE)
        try:
            value = _read_json(text, json.loads)
        except _NotJson:
            value = _read_python(text)
        return _resolve_scalars(value, lambda at: False)

    return _reading(name, read)


def parse_value(text: str, name: str) -> Any:
    """One typed value: a number, a boolean, null, a [list], "quoted text", or else the text itself."""
    read = read_yaml if text.startswith(("[", '"', "'")) else read_scalar
    return _reading(name, lambda: _resolve_scalars(read(text), lambda at: False))


def dump_document(data: Mapping[Any, Any], format: str) -> str:  # noqa: A002
    """A spec as `yaml`, `json` or `toml`, from which its reader gets the same types and values."""
    if format == "yaml":
        return dump_yaml(data)
    for at, value in walk(data, ("spec",)):
        if isinstance(value, Mapping) and not all(isinstance(key, str) for key in value):
            raise InvalidInput(
                f"{pointer_of(at)} has a key that is not text, which {format.upper()} cannot hold. Quote it."
            )
        if value is None and format == "toml":
            raise InvalidInput(f"{pointer_of(at)} is null, which TOML cannot hold. Give it a value, or remove it.")
    if format == "json":
        return json.dumps(data, indent=2, ensure_ascii=False) + "\n"
    return tomli_w.dumps(data)


def _reading(name: str, read: Callable[[], Any]) -> Any:
    try:
        return read()
    except Malformed as error:
        place = "".join(f", {unit} {n}" for unit, n in (("line", error.line), ("column", error.column)) if n)
        message = f"Cannot read {name}{place}: {error.what}"
    except RecursionError:
        message = f"Cannot read {name}: {TOO_DEEP}"
    except ValueError:  # Python's limit on the digits of an integer.
        message = f"Cannot read {name}: a number is too long. Put it in quotes if it is text."
    # Raised out here, it has no context: a parser's own error carries the text that it failed on.
    raise InvalidInput(message)


def _read_text(text: str, name: str, keep_text: KeepText) -> dict[Any, Any]:
    try:
        document = _resolve_scalars(_reader(name, text)(text), keep_text)
        if not isinstance(document, dict):
            found = "is empty" if document is None else "holds no mapping at its top"
            raise Malformed(f"it {found}. Write keys with their values, as in `key: value`.")
        return document
    except Malformed as error:
        line = "".join(text.split("\n")[(error.line or 1) - 1 :][:1])
        if "\xa0" in line and "no-break" not in error.what:
            error.what += " That line holds a no-break space, which looks like a plain one."
        if line.startswith("```"):
            error.what = "that line is a Markdown fence. Remove it, and the one at the end."
        raise


def _reader(name: str, text: str) -> Callable[[str], Any]:
    suffix = name.lower().removesuffix(".txt").rpartition(".")[2]  # Notepad adds .txt unasked.
    if suffix in ("yaml", "yml"):
        return read_yaml
    first = re.search(r"(?m)^[ \t]*+([^#\s].*)", text)
    start = first[1] if first else ""
    if suffix in ("json", "jsonc") or (suffix != "toml" and re.match(r'\{\s*("|$)|/[/*]', start)):
        return _read_json
    return _read_toml if suffix == "toml" or re.match(r"""\[|[\w."'-]+\s*=""", start) else read_yaml


def _resolve_scalars(document: Any, keep_text: KeepText) -> Any:
    """Plain data, in which no two places share an object."""
    count = 0

    def resolve(value: Any, at: Location) -> Any:
        nonlocal count
        count += 1
        if len(at) > MAX_DEPTH or count > MAX_VALUES:
            raise Malformed(TOO_MANY if count > MAX_VALUES else TOO_DEEP)
        if value is _TWICE:
            raise Malformed(f"the key {pointer_of(at)} is given twice. Keep one.")
        if isinstance(value, dict):
            keys = [resolve(key, (*at, None)) if isinstance(key, Scalar) else key for key in value]
            if len(set(keys)) < len(keys):
                raise Malformed(f"{pointer_of(at) or 'it'} has one key twice, with and without quotes. Keep one.")
            return {key: resolve(item, (*at, key)) for key, item in zip(keys, value.values(), strict=True)}
        if isinstance(value, list | tuple):
            return [resolve(item, (*at, index)) for index, item in enumerate(value)]
        if isinstance(value, Scalar):
            return value.text if keep_text(at) else value.value
        if isinstance(value, bool) and keep_text(at):
            return str(value).lower()
        return value.isoformat() if isinstance(value, datetime.date | datetime.time) else value

    return resolve(document, ())


class _NotJson(Malformed):
    pass


def _read_json(text: str, loads: Callable[..., Any] = jsonc.loads) -> Any:
    if not text.strip():
        return None
    try:
        return loads(
            text,
            object_pairs_hook=_json_object,
            parse_float=lambda typed: Scalar(float(typed), typed),
            parse_int=lambda typed: Scalar(int(typed), typed),
        )
    except json.JSONDecodeError as error:
        advice = "Check the commas, straight double quotes and backslashes there. A comment starts with //."
        if not text.startswith(error.doc[: error.pos].rstrip()):
            advice += " The fault may be further down: lines that end in a comment or a trailing comma are not counted."
        raise _NotJson(f"{error.msg.removesuffix(' at')}. {advice}", error.lineno, error.colno) from None


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        found[key] = _TWICE if key in found else value
    return found


def _read_toml(text: str) -> Any:
    if _LONG_TOML_KEY.search(text):
        raise Malformed(TOO_DEEP)
    try:
        return tomllib.loads(text, parse_float=lambda typed: Scalar(float(typed), typed)) or None
    except tomllib.TOMLDecodeError as error:
        raise _toml_fault(str(error), text) from None


def _toml_fault(message: str, text: str) -> Malformed:
    what, _, place = message.rpartition(" (at ")
    lines = text.rstrip("\n").split("\n")
    line, column = [int(number) for number in re.findall(r"\d+", place)] or (len(lines), len(lines[-1]) + 1)
    if what.startswith(("Cannot overwrite", "Cannot declare")):
        # The parser points at the end of the second value, which may span lines.
        for number in range(min(line, len(lines)), 0, -1):
            if key := re.match(r"""\s*(?:\[+([\w."' -]+)\]+\s*(?:#|$)|([\w."' -]+)=)""", lines[number - 1]):
                return Malformed(f"the key {(key[1] or key[2]).strip()} is given twice. Keep one.", number)
    return Malformed(f"{what}. Check the quotes and brackets there; text needs straight quotes.", line, column)


class _PythonData(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(float(node.id)) if node.id in ("inf", "nan") else node

    def visit_Dict(self, node: ast.Dict) -> ast.AST:
        lines: dict[Any, int] = {}
        for key in node.keys:
            if isinstance(key, ast.Constant):
                if key.value in lines:
                    raise Malformed(duplicate(key.value, lines[key.value]), key.lineno)
                lines[key.value] = key.lineno
        return self.generic_visit(node)


def _read_python(text: str) -> Any:
    try:
        return ast.literal_eval(_PythonData().visit(ast.parse(text.strip(), mode="eval")))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise Malformed(
            "it is text that starts like a mapping or a list, but is neither JSON nor a Python literal. "
            "In a template, render it with `| tojson`."
        ) from None
