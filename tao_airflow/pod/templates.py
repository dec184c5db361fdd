"""The files under `templates/`: Jinja manifests, and the scripts that run in pods."""

import base64
import io
import re
import zipfile
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import yaml

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the folder inside the package; a checkout has it at the top.
_FOLDER = _PACKAGE / "_templates" if (_PACKAGE / "_templates").is_dir() else _PACKAGE.parent / "templates"
_Dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def _serialise(value: object) -> str:
    return yaml.dump(value, Dumper=_Dumper, default_flow_style=True, default_style='"', width=2**30).rstrip("\n")


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FOLDER),
        undefined=jinja2.StrictUndefined,
        finalize=_serialise,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters["merged"] = lambda first, second: first | second
    return environment


def manifest(template: str, values: dict[str, Any]) -> dict[str, Any]:
    rendered: dict[str, Any] = yaml.load(_environment().get_template(f"k8s/{template}.yaml.j2").render(values), _Loader)
    return rendered


@cache
def script(name: str) -> str:
    return (_FOLDER / "pod" / name).read_text(encoding="utf-8")


@cache
def zipped_scripts(*names: str) -> str:
    """In base64, for a ConfigMap's `binaryData`. The same scripts give the same text."""
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(zipfile.ZipInfo(name), script(name), zipfile.ZIP_DEFLATED)
    return base64.b64encode(packed.getvalue()).decode()


class _Readable(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        # Kubernetes' YAML reader takes more for a number or a boolean than PyYAML does, such as 1e3 and y.
        ambiguous = re.fullmatch(r"[-+.\d].*|[yYnN]", data)
        return self.represent_scalar("tag:yaml.org,2002:str", data, "|" if "\n" in data else '"' if ambiguous else None)


_Readable.add_representer(str, _Readable.represent_str)


def as_yaml(manifests: list[dict[str, Any]]) -> str:
    return yaml.dump_all(manifests, Dumper=_Readable, sort_keys=False, width=120).removesuffix("\n")
