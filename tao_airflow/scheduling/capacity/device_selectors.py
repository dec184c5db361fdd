"""The part of CEL in which devices are usually selected. For all the rest the answer is "not known".

That part reads as Python once its operators are renamed, so Python's parser reads it. Nothing is executed.
"""

import ast
import operator
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import re2

from tao_airflow.job.documents.nested import Json
from tao_airflow.job.quantity import parse_quantity

_STRING_OR_OPERATOR = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|&&|\|\||!(?!=)|//[^\n]*""")
_OPERATORS = {"&&": " and ", "||": " or ", "!": "~"}  # `not` would bind less tightly than `==`.
_COMPARISONS: dict[type, Callable[[Any, Any], bool]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_OF_TEXT: dict[str, Callable[..., object]] = {
    "startsWith": str.startswith,
    "endsWith": str.endswith,
    "contains": operator.contains,
    "matches": lambda text, pattern: bool(re2.search(pattern, text)),
    "lowerAscii": lambda text: text.encode().lower().decode(),
    "upperAscii": lambda text: text.encode().upper().decode(),
}
_OF_QUANTITIES_AND_VERSIONS: dict[str, Callable[[Any, Any], object]] = {
    "isGreaterThan": operator.gt,
    "isLessThan": operator.lt,
    "compareTo": lambda one, other: (one > other) - (one < other),
}


class _Domains(dict[str, Json]):
    def __missing__(self, domain: str) -> Json:
        return {}


def _version(text: str) -> tuple[int, int, int]:
    major, minor, patch = map(int, text.split("."))
    return major, minor, patch


def selector_input(driver: str, device: Json) -> Json:
    """What a selector calls `device`. A value that is not understood is None, with which nothing compares."""
    readers: Json = {"string": str, "int": int, "bool": bool, "version": _version, "value": parse_quantity}
    found: Json = {"driver": driver, "allowMultipleAllocations": bool(device.get("allowMultipleAllocations"))}
    for part in ("attributes", "capacity"):
        found[part] = _Domains()
        for key, typed in (device.get(part) or {}).items():
            domain, _, name = key.rpartition("/")
            try:
                value = next((read(typed[kind]) for kind, read in readers.items() if kind in typed), None)
            except ValueError:
                value = None
            found[part].setdefault(domain or driver, {})[name] = value
    return found


def selects(expression: str, device: Json) -> bool | None:
    tree = _parsed(expression)
    return None if tree is None else _truth(tree, device)


@lru_cache(maxsize=1024)
def _parsed(expression: str) -> ast.expr | None:
    def renamed(token: re.Match[str]) -> str:
        return "" if token[0].startswith("//") else _OPERATORS.get(token[0], token[0])

    try:
        return ast.parse(f"({_STRING_OR_OPERATOR.sub(renamed, expression)})", mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _truth(node: ast.expr, device: Json) -> bool | None:
    try:
        value = _value(node, device)
    except (LookupError, TypeError, ValueError, RecursionError, re2.error):
        return None
    return value if isinstance(value, bool) else None


def _value(node: ast.expr, device: Json) -> Any:
    match node:
        case ast.Constant(str() | int() as value):
            return value
        case ast.Name(name):
            return {"device": device, "true": True, "false": False}[name]
        case ast.List(items):
            return [_value(item, device) for item in items]
        case ast.Attribute(holder, name):
            return _value(holder, device)[name]
        case ast.Subscript(holder, key):
            return _value(holder, device)[_value(key, device)]
    return _result(node, device)


def _result(node: ast.expr, device: Json) -> Any:
    match node:
        case ast.UnaryOp(ast.Invert(), operand) if (truth := _truth(operand, device)) is not None:
            return not truth
        case ast.BoolOp(joint, operands):  # One side can decide, even if the other is an error.
            decisive, truths = isinstance(joint, ast.Or), {_truth(each, device) for each in operands}
            return decisive if decisive in truths else None if None in truths else not decisive
        case ast.Compare(left, [ast.In()], [right]) if (member := _value(left, device)) is not None:
            return member in _value(right, device)
        case ast.Compare(left, [comparison], [right]):
            one, other = _value(left, device), _value(right, device)
            if one is not None and type(one) is type(other):
                return _COMPARISONS[type(comparison)](one, other)
        case ast.Call(ast.Name("has"), [ast.Attribute(holder, name)]):
            return name in _value(holder, device)
        case ast.Call(ast.Name(name), [ast.Constant(str() as text)]):
            readers: Json = {"quantity": parse_quantity, "semver": _version}
            return readers[name](text)
        case ast.Call(ast.Attribute(holder, name), arguments):
            subject, given = _value(holder, device), [_value(each, device) for each in arguments]
            if all(type(each) is type(subject) for each in given):
                methods: Json = _OF_TEXT if isinstance(subject, str) else _OF_QUANTITIES_AND_VERSIONS
                return methods[name](subject, *given)
    raise ValueError("not modelled")
