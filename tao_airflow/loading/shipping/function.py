"""A call of a Python function as source and JSON, with what the function uses from the rest of its file."""

import ast
import base64
import builtins
import inspect
import json
import linecache
import os
import symtable
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from types import ModuleType
from typing import Any

from tao_airflow.errors import InvalidInput
from tao_airflow.job.credential_lint import lint, lint_source
from tao_airflow.job.fields import MAX_SUPPORTING_BYTES

FOLDER = "tao-function"  # In the results.
CALL_FILE = f"{FOLDER}/call.json"
_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


def job_fields(
    function: Callable[..., Any], arguments: Mapping[str, Any], runner: str, python: str, allowed: Sequence[str]
) -> dict[str, Any]:
    """`arguments` has `args` and `kwargs`, and `runner` is the program that makes the call in the pod."""
    call = _Source(function).describe()
    try:
        plain = json.loads(json.dumps(arguments, default=_as_json))
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"The arguments of {call['name']} must be JSON: {error}. Pass a path or a name.") from None
    lint(plain, allowed)
    for piece in call["pieces"]:
        lint_source("function", "\n" * (piece["first"] - 1) + "".join(piece["lines"]), allowed)
    lint({"function": call.pop("constants")}, allowed)
    files = {"run.py": runner, "call.json": json.dumps(call | plain, indent=1)}
    if sum(map(len, files.values())) > MAX_SUPPORTING_BYTES:
        raise InvalidInput(
            f"The source and the arguments of {call['name']} have over {MAX_SUPPORTING_BYTES >> 10} KiB. "
            "Pass large data as a file on a volume, or in `inputs`."
        )
    encoded = {f"{FOLDER}/{name}": base64.b64encode(text.encode()).decode() for name, text in files.items()}
    return {"command": [python, f"{{results_dir}}/{FOLDER}/run.py"], "supporting_files": encoded}


def _as_json(value: object) -> object:
    """The XComs of a mapped task come as a lazy sequence."""
    if isinstance(value, Mapping | Sequence) and not isinstance(value, bytes):
        return dict(value) if isinstance(value, Mapping) else list(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TypeError(f"one holds a {type(value).__name__}")


class _Source:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = inspect.unwrap(function)
        self._file = self._function.__code__.co_filename
        linecache.checkcache(self._file)
        self._lines = linecache.getlines(self._file, self._function.__globals__)
        self._tree = ast.parse("".join(self._lines))
        self._pieces: dict[int, list[str]] = {}
        self._preamble: dict[str, str] = {}
        self._constants: dict[str, Any] = {}

    def describe(self) -> dict[str, Any]:
        if not (node := self._definition_of(self._function)):
            raise InvalidInput(
                f"The source of {self._function.__name__} cannot be found. Define it with `def`, in a file."
            )
        self._preamble[node.name] = ""
        self._add(node.lineno, node, self._function)  # Without its decorators, which are Airflow's.
        pieces = [{"first": first, "lines": lines} for first, lines in sorted(self._pieces.items())]
        preamble = "\n".join(filter(None, self._preamble.values()))
        return {
            "file": self._file,
            "name": node.name,
            "preamble": preamble,
            "pieces": pieces,
            "constants": self._constants,
        }

    def _definition_of(self, value: Any) -> _Definition | None:
        if not (inspect.isfunction(value) or inspect.isclass(value)) or value.__module__ != self._function.__module__:
            return None
        nodes = [node for node in ast.walk(self._tree) if isinstance(node, _Definition) and node.name == value.__name__]
        if inspect.isfunction(value):
            nodes = [node for node in nodes if _first_line(node) == value.__code__.co_firstlineno]
        return nodes[-1] if nodes else None

    def _add(self, first: int, node: _Definition, value: Any) -> None:
        self._pieces[first] = lines = self._lines[first - 1 : node.end_lineno]
        scope = dict(self._function.__globals__)
        if inspect.isfunction(value):
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                with suppress(ValueError):  # It has no value yet.
                    scope[name] = cell.cell_contents
        text = "from __future__ import annotations\n" + "if 1:\n" * lines[0][0].isspace() + "".join(lines)
        for name in _outside_names(symtable.symtable(text, self._file, "exec")):
            if name not in self._preamble and name in scope and scope[name] is not getattr(builtins, name, self):
                self._preamble[name] = ""
                self._preamble[name] = self._provide(name, scope[name], node.name)

    def _provide(self, name: str, value: Any, user: str) -> str:
        """The statement that binds the name, unless a piece of the file does."""
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            if ast.literal_eval(repr(value)) == value:
                self._constants[name] = value
                return f"{name} = {value!r}"
        if (node := self._definition_of(inner := inspect.unwrap(value))) and node.name == name:
            self._add(_first_line(node), node, inner)
            return ""
        if imports := list(_imports_of(name, self._tree.body)):
            return "\n".join(imports)
        if isinstance(value, ModuleType):
            return f"import {value.__name__} as {name}"
        raise InvalidInput(
            f"{user} uses {name}, a {type(value).__name__} of {self._file}, which cannot be shipped as source. "
            f"Make it inside {user}, or pass what is needed as an argument."
        )


def _first_line(node: _Definition) -> int:
    return min(each.lineno for each in (node, *node.decorator_list))


def _outside_names(table: symtable.SymbolTable) -> Iterator[str]:
    yield from (symbol.get_name() for symbol in table.get_symbols() if symbol.is_global() and symbol.is_referenced())
    for child in table.get_children():
        yield from _outside_names(child)


def _imports_of(name: str, nodes: Sequence[ast.AST]) -> Iterator[str]:
    """At the top of the file, also inside `with` and `try`."""
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                if (alias.asname or alias.name.partition(".")[0]) == name:
                    source = f"from {'.' * node.level}{node.module or ''} " if isinstance(node, ast.ImportFrom) else ""
                    yield f"{source}import {ast.unparse(alias)}"
        elif not isinstance(node, _Definition):
            yield from _imports_of(name, list(ast.iter_child_nodes(node)))
