"""From what a user gives (an object, a mapping or a file) to one complete job that needs no file again."""

import logging
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from tao_airflow.errors import InvalidInput
from tao_airflow.job.bundle import bundle_to_fields, is_bundle
from tao_airflow.job.credential_lint import lint, scrub
from tao_airflow.job.documents.formats import (
    MAX_BYTES,
    KeepText,
    parse_document,
    parse_literal,
    parse_value,
    without_aids,
)
from tao_airflow.job.documents.nested import Location, deep_merge, holds_unresolved, is_unresolved, pointer_of, to_plain
from tao_airflow.job.documents.pointers import get_at, steps, with_value
from tao_airflow.job.documents.validation import raise_if_errors
from tao_airflow.job.kubeflow import FindRuntime, is_manifest, without_cluster
from tao_airflow.job.model import TaoJob, parse_draft, parse_job, tidy_fields
from tao_airflow.loading.requirements import read_requirements
from tao_airflow.training.tao.spec.check import check_spec, dotted_keys

if TYPE_CHECKING:
    from tao_airflow.job.kubeflow.draft import Draft

_log = logging.getLogger(__name__)
_NOTHING: Mapping[str, Any] = MappingProxyType({})
_NUMBER_OR_TRUTH = re.compile(r"\s*+(?:-?(?:0|[1-9][0-9]{0,30})(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?|[Tt]rue|[Ff]alse)\s*")
_RESULTS_KEYS = {"results_root", "results_dir"}
_TEXT_IN_A_POD = {"labels", "annotations", "nodeSelector", "matchLabels", "values", "command", "args"}


def load_job(
    source: Any,
    *,
    base: Path,
    folders: Sequence[Path] | None = None,
    defaults: Mapping[str, Any] = _NOTHING,
    overrides: Any = _NOTHING,
    changes: Mapping[str, Any] = _NOTHING,
    environ: Mapping[str, str] = _NOTHING,
    runs: bool = True,
    find_runtime: FindRuntime = without_cluster,
    note: Callable[[str], object] = _log.warning,
) -> TaoJob:
    """The job in `source`, over `defaults` and under `overrides` and then `changes`, validated and linted.

    Relative paths start at `base`. With `folders`, no file outside them is read. Unless the job `runs` as it is, its
    spec is left to be checked with the jobs that are made from it. `note` is told what works differently than a
    Kubeflow manifest says.
    """
    files = Files(base, folders)
    fields, home = _open(source, files, draft=False)
    without_image = ""
    if is_manifest(fields):
        converted = _converted(fields, defaults, find_runtime, {**_read_overrides(overrides, draft=False), **changes})
        fields, without_image = converted.fields, converted.without_image
        for text in converted.notes:
            note(text)
    elif is_bundle(fields):
        fields = bundle_to_fields(_with_spec_file(fields, home), read_file=home.read)
    fields = _layer(files.anchored(tidy_fields(defaults)), home.anchored(fields))
    fields = _overridden(fields, _read_overrides(overrides, draft=False), files)
    fields = _with_changes(fields, changes, files)
    if without_image and "image" not in fields:
        raise InvalidInput(without_image)
    if not _RESULTS_KEYS & fields.keys() and (bucket := environ.get("S3_BUCKET_NAME", "").strip()):
        fields["results_root"] = f"s3://{bucket.removeprefix('s3://').strip('/')}/results"
    job = parse_job(fields)
    for path in job.code:
        files.allowed(path)
    if runs:
        check_spec(job)
    lint(job, job.allow_literals)
    return job


def load_draft(
    source: Any, *, base: Path, folders: Sequence[Path] | None = None, overrides: Any = _NOTHING, runs: bool = True
) -> dict[str, Any] | None:
    """Check what can be known while a DAG is parsed.

    Returns the job's fields with the overrides that are known, or None if Airflow has yet to resolve the source.
    """
    known = {} if is_unresolved(overrides) else _read_overrides(overrides, draft=True)
    if is_unresolved(source):
        lint(known, known.get("allow_literals"))
        return None
    files = Files(base, folders)
    fields, home = _open(source, files, draft=True)
    if is_manifest(fields):
        if holds_unresolved(fields):
            lint(known, known.get("allow_literals"))
            return None
        has_command = "command" in known or is_unresolved(overrides)
        fields = _converted(fields, {}, None, {"command": "given"} if has_command else {}).fields
        fields.pop("volumes", None)  # The site's are added to them, and may hold the results.
    allowed = known.get("allow_literals", fields.get("allow_literals"))
    lint(known, allowed)
    lint(fields, allowed)
    raise_if_errors("The spec", dotted_keys(fields.get("spec")))
    if is_bundle(fields):
        bundle = _with_spec_file(fields, home, draft=True)
        fields = bundle_to_fields(bundle, read_file=home.read, draft=True)
        if holds_unresolved(bundle):
            parse_draft(fields)
            return bundle
    fields = _overridden(home.anchored(fields, draft=True), known, files, draft=True)
    job = parse_draft(fields)
    lint(fields, allowed)
    if runs and not is_unresolved(overrides) and not holds_unresolved([known.get("spec"), known.get("spec_values")]):
        check_spec(job, draft=True)
    return job.to_dict()


def convert_manifest(source: Any, *, base: Path, defaults: Mapping[str, Any], find_runtime: FindRuntime) -> "Draft":
    """A Kubeflow manifest as the fields of a job file, which may still lack what `defaults` add to every job."""
    fields, home = _open(source, Files(base, None), draft=False)
    if not is_manifest(fields):
        raise InvalidInput("This is no Kubeflow manifest, as it has no apiVersion. A job file needs no conversion.")
    converted = _converted(fields, defaults, find_runtime)
    if converted.without_image and "image" not in converted.fields and not defaults.get("image"):
        converted.notes.append(converted.without_image)
    parse_draft(home.anchored(converted.fields))
    lint(converted.fields, converted.fields.get("allow_literals"))
    return converted


def _converted(
    manifest: dict[str, Any],
    defaults: Mapping[str, Any],
    find_runtime: FindRuntime | None,
    overrides: Mapping[str, Any] = _NOTHING,
) -> "Draft":
    from tao_airflow.job.kubeflow.conversion import convert  # noqa: PLC0415

    return convert(manifest, tidy_fields(defaults), find_runtime, dict(overrides))


@dataclass(frozen=True)
class Files:
    base: Path
    folders: Sequence[Path] | None

    def locate(self, name: str) -> Path:
        path = self.base / os.path.expanduser(name.strip())  # noqa: PTH111 (pathlib raises for an unknown user)
        if "\\" in name and not os.path.lexists(path):
            return self.base / name.strip().replace("\\", "/")
        return path

    def allowed(self, name: str) -> Path:
        path = self.locate(name)
        if self.folders is None:
            return path
        real = Path(os.path.realpath(path))
        if not any(real.is_relative_to(os.path.realpath(folder)) for folder in self.folders):
            raise InvalidInput(
                f"{_shown(path)} is outside the folders that DAGs may read ({', '.join(map(str, self.folders))}). "
                "Move it into the DAG bundle, or add its folder to [tao] job_folders."
            )
        return real

    def read(self, name: str) -> bytes:
        path, shown = self.allowed(name), _shown(self.locate(name))
        try:
            with path.open("rb") as file:
                return file.read(MAX_BYTES + 1)
        except OSError as error:
            problem = error.strerror
        raise InvalidInput(f"Cannot read {shown}: {problem}. Check the path; a relative one starts at {self.base}.")

    def document(self, name: str, keep_text: KeepText) -> dict[Any, Any]:
        """A job's or a sweep's file."""
        fields = parse_document(self.read(name), str(self.locate(name)), keep_text=keep_text)
        return without_aids(fields)

    def anchored(self, fields: dict[str, Any], *, draft: bool = False) -> dict[str, Any]:
        """With its paths absolute, so that they mean the same after a merge with fields from elsewhere."""

        def read(name: str, folder: Path) -> tuple[Path, bytes]:
            files = Files(folder, self.folders)
            return files.locate(name), files.read(name)

        def absolute(name: Any) -> Any:
            if isinstance(name, list):
                return [absolute(each) for each in name]
            is_path = isinstance(name, str) and name.strip() and not (draft and is_unresolved(name))
            return str(self.locate(name).absolute()) if is_path else name

        if "requirements" in fields:
            fields = fields | {"requirements": read_requirements(fields["requirements"], self.base, read, draft=draft)}
        return fields | {key: absolute(fields[key]) for key in ("spec_file", "code") if key in fields}


def _shown(path: Path) -> str:
    return pointer_of([scrub(str(path))])


def _open(source: Any, files: Files, *, draft: bool) -> tuple[dict[str, Any], Files]:
    """The source's fields, and where its own relative paths start."""
    if isinstance(source, str) and source.lstrip().startswith("{"):
        source = parse_literal(source, "the job")
    elif isinstance(source, str | os.PathLike):
        name = to_plain({"job": source})["job"].strip()
        if not name or "\n" in name:
            raise InvalidInput("The job is text, but neither a file's path nor a JSON object. Give one of these.")
        source = files.document(name, is_kept_as_typed)
        if is_manifest(source):
            source = files.document(name, is_kept_in_manifest)
        files = Files(files.locate(name).parent, files.folders)
    return tidy_fields(source, draft=draft), files


def is_kept_as_typed(at: Location) -> bool:
    """A job's fields know their own types, so YAML is not left to guess: `1.10`, `0600` and `on` stay as they are."""
    if at[:1] == ("pod_overlay",):
        return bool(_TEXT_IN_A_POD & set(at[-2:-1])) or (at[-3:-2] == ("env",) and at[-1] == "value")
    return at[:1] != ("spec",)


def is_kept_in_manifest(at: Location) -> bool:
    """Its `spec` is no TAO spec, but holds pods."""
    at = at[2:] if at[:1] == ("items",) else at
    return is_kept_as_typed(("pod_overlay", *at) if at[:1] == ("spec",) else at)


def _read_overrides(overrides: Any, *, draft: bool) -> dict[str, Any]:
    if isinstance(overrides, str):
        overrides = None if overrides.strip() in ("", "None") else parse_literal(overrides, "overrides")
    if not isinstance(overrides, Mapping | TaoJob | None):
        raise InvalidInput(f"overrides must be a mapping of job keys to values, not a {type(overrides).__name__}.")
    fields = tidy_fields(overrides or {}, draft=draft)
    return {
        key: value if key in ("spec", "spec_values") else _without_none(value)
        for key, value in fields.items()
        if value is not None
    }


def joined_overrides(below: Any, above: dict[str, Any]) -> dict[str, Any]:
    """One set of overrides that does what the two do in turn."""
    lower = _read_overrides(below, draft=False)
    if isinstance(values := lower.get("spec_values"), str):
        lower["spec_values"] = parse_literal(values, "spec_values")
    return lower | {key: lower.get(key, {}) | values for key, values in above.items()}


def changed(fields: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A job's own fields read text as their type. The two free-form ones have it read as YAML does."""
    for path, value in changes.items():
        field, _, name = path.partition(".")
        at = (field, name) if name and field in ("tags", "node_selector", "log_metrics", "inputs") else steps(path)
        is_free_form = at[0] in ("spec", "pod_overlay") and isinstance(value, str)
        fields = with_value(fields, at, parse_value(value, path) if is_free_form else value)
    return fields


def _with_changes(fields: dict[str, Any], changes: Mapping[str, Any], files: Files) -> dict[str, Any]:
    if "spec_file" in changes:
        raise InvalidInput(
            "spec_file cannot be set, since the spec is read already. Set its values, as in spec.seed=1."
        )
    if not changes:
        return fields
    if _RESULTS_KEYS & changes.keys():
        fields = {key: value for key, value in fields.items() if key not in _RESULTS_KEYS}
    fields = tidy_fields(changed(fields, changes))
    return fields | files.anchored({key: fields[key] for key in changes.keys() & fields.keys()})


def _without_none(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_none(item) for key, item in value.items() if item is not None}


def _layer(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    """Where two keys are ways to say one thing, the upper layer's way replaces the lower one's."""
    replaced = (_RESULTS_KEYS if _RESULTS_KEYS & above.keys() else set()) | ({"queue"} & above.keys())
    below = {key: value for key, value in below.items() if key not in replaced}
    for one, other in (("env_vars", "secrets"), ("secrets", "env_vars")):
        if isinstance(below.get(one), dict) and isinstance(above.get(other), dict):
            below[one] = {name: value for name, value in below[one].items() if name not in above[other]}
    merged: dict[str, Any] = deep_merge(below, above)
    if "spec" in below and "spec" in above:
        merged["spec"] = deep_merge(below["spec"], above["spec"], typed_like)
    return merged


def typed_like(below: Any, above: Any) -> Any:
    """Jinja renders every value as text. A spec has no schema here, but the value being replaced tells the type."""
    if not isinstance(below, int | float) or not isinstance(above, str) or not _NUMBER_OR_TRUTH.fullmatch(above):
        return above
    value = parse_value(above.strip(), "spec")
    return value if isinstance(value, bool) == isinstance(below, bool) else above


def _overridden(
    fields: dict[str, Any], overrides: dict[str, Any], files: Files, *, draft: bool = False
) -> dict[str, Any]:
    """`spec_values` sets single values by their path, which reaches into lists where a merge cannot."""
    fields = _layer(fields, files.anchored(overrides, draft=draft))
    fields = _with_spec_file(fields, files, draft=draft)
    values = fields.pop("spec_values") if "spec_values" in overrides else {}
    if draft and (is_unresolved(values) or is_unresolved(fields.get("spec")) or "spec_file" in fields):
        return fields
    if isinstance(values, str):
        values = parse_literal(values, "spec_values")
    if not isinstance(values, dict):
        raise InvalidInput("spec_values must map paths in the spec to values, as in {'train.num_epochs': 12}.")
    for pointer, value in values.items():
        spec, at = fields.get("spec"), steps(pointer)
        fields["spec"] = with_value(spec, at, typed_like(get_at(spec, at), value))
    return fields


def _with_spec_file(fields: dict[str, Any], files: Files, *, draft: bool = False) -> dict[str, Any]:
    name, spec = fields.get("spec_file"), fields.get("spec", {})
    if not isinstance(name, str) or (draft and is_unresolved(name)):
        return fields
    from_file = parse_document(files.read(name), str(files.locate(name)))
    if draft and is_unresolved(spec):
        lint({"spec": from_file}, fields.get("allow_literals"))
        return fields
    return {key: value for key, value in fields.items() if key != "spec_file"} | {
        "spec": deep_merge(from_file, spec, typed_like)
    }
