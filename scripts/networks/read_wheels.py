"""Prints, as JSON, what the networks in one unpacked TAO wheel take: `read_wheels.py PACKAGE_FOLDER [FOLDER...]`.

It runs on TAO's own Python, with OmegaConf. The scripts are only parsed, since importing them needs a GPU stack; the
config classes are imported, from the package or from the further folders.
"""

import ast
import dataclasses
import importlib
import importlib.machinery
import importlib.util
import json
import math
import re
import sys
import types
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

SCALARS = {int: "int", float: "float", bool: "bool", str: "str", Any: "any"}


def scripts_of(package: Path) -> Iterator[tuple[str, Path]]:
    """Each network's name and its scripts. One without a command still runs as `python -m`."""
    listed = next(package.parent.glob("*.dist-info/entry_points.txt")).read_text()
    commands = {
        package.parent.joinpath(*module.split(".")[:-2]): name
        for name, module in re.findall(r"(?m)^(\w+) = ([\w.]+):main", listed)
    }
    for folder in sorted(package.glob("*/*/entrypoint")):
        entry = next(path.stem for path in folder.glob("*.py") if path.stem != "__init__")
        name = commands.get(folder.parent) or (entry if entry == folder.parent.name else None)
        for script in sorted(folder.parent.glob("scripts/[a-z]*.py")) if name else ():
            yield name, script


def config_class(script: Path, roots: list[Path]) -> type | None:
    """The class that the script hands to Hydra as its schema."""
    nodes = list(ast.walk(ast.parse(script.read_text())))
    named = [node.value for node in nodes if isinstance(node, ast.keyword) and node.arg == "schema"]
    for node in nodes:
        for alias in node.names if named and isinstance(node, ast.ImportFrom) else ():
            if (alias.asname or alias.name) == ast.unparse(named[0]):
                skip_package_imports(node.module, roots)
                return getattr(importlib.import_module(node.module), alias.name)
    return None


def skip_package_imports(module: str, roots: list[Path]) -> None:
    """The packages above a config folder import PyTorch or TensorRT, which the classes do not need."""
    parts = module.split(".")
    for depth in range(1, parts.index("config") + 1):
        name = ".".join(parts[:depth])
        if name not in sys.modules:
            spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = [str(root.joinpath(*parts[:depth])) for root in roots]
            sys.modules[name] = importlib.util.module_from_spec(spec)


def type_of(hint: Any, node: Any = None) -> Any:
    """As the provider's `networks/schema.py` reads it. `node` is the field's default, which may be of a subclass."""
    members = typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)
    optional = "?" * (type(None) in members)
    hint, *others = [member for member in members if member is not type(None)]
    if others:
        return ["union" + optional, *map(type_of, (hint, *others))]
    if isinstance(node, DictConfig) and dataclasses.is_dataclass(node._metadata.object_type):
        return ["section" + optional, fields_of(node)]
    if dataclasses.is_dataclass(hint):
        return ["section" + optional, fields_of(OmegaConf.structured(hint))]
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin in (list, tuple):
        return ["list" + optional, type_of(arguments[0] if arguments else Any)]
    if origin is dict:
        return ["dict" + optional, *map(type_of, arguments or (Any, Any))]
    return SCALARS[hint] + optional


def fields_of(section: DictConfig) -> dict[str, Any]:
    """Each key's `[type, default, limits]`. A section that is there by default needs only its type."""
    fields = {}
    defaults = OmegaConf.to_container(section, resolve=False)
    for field in dataclasses.fields(section._metadata.object_type):
        node = section._get_node(field.name)
        kind = type_of(typing.get_type_hints(section._metadata.object_type)[field.name], node)
        default = defaults[field.name]
        if kind[0].startswith("section") and isinstance(default, dict):
            fields[field.name] = [kind]
        else:
            fields[field.name] = [kind, default, *filter(None, [limits_of(field, default)])]
    return fields


def limits_of(field: dataclasses.Field, default: Any) -> dict[str, Any]:
    """The least value that NVIDIA's own forms allow. Their greatest ones are only ranges for AutoML to search."""
    least = field.metadata.get("valid_min")
    numbers = all(type(value) in (int, float) and math.isfinite(value) for value in (least, default))
    return {"min": least} if numbers and least <= default else {}


def action_of(network: str, script: Path, roots: list[Path], under_torchrun: set[str]) -> dict[str, Any]:
    text, schema = script.read_text(), config_class(script, roots)
    traits = {
        "multi_node": "num_nodes" in text or network in under_torchrun,
        "asserts_intervals": "initialize_train_experiment" in text,
        "reports_end": "@monitor_status" in text or "finished successfully" in text,
        "loads_quantized": f"{script.stem}.is_quantized" in text,
    }
    spec = {"spec": fields_of(OmegaConf.structured(schema))} if schema else {}
    return spec | {name: True for name, holds in traits.items() if holds}


def main(package: Path, *others: Path) -> None:
    roots = [package.parent, *others]
    launcher = package / "core/entrypoint.py"
    listed = re.search(r"LIGHTNING_EXCLUDED_NETWORKS = (\[[^]]*])", launcher.read_text() if launcher.exists() else "")
    under_torchrun = set(ast.literal_eval(listed[1]) if listed else ())
    networks: dict[str, dict[str, Any]] = {}
    for network, script in scripts_of(package):
        try:
            networks.setdefault(network, {})[script.stem] = action_of(network, script, roots, under_torchrun)
        except Exception as error:  # The action is then listed, and its spec is not checked.
            print(f"{package.parent.name}: {network} {script.stem}: {error!r}"[:200], file=sys.stderr)
            networks.setdefault(network, {})[script.stem] = {}
    json.dump(networks, sys.stdout)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
