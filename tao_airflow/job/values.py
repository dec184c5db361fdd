"""The kinds of value in a job, read as people, forms and Jinja write them.

A reader raises ValueError with the words that follow the field's name, and leaves the value itself out.
"""

import math
import posixpath
import re
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from tao_airflow.job.clouds import AZURE, cloud_of, in_bucket
from tao_airflow.job.documents.pointers import POINTER

ARCHIVE_SUFFIXES = (".tar", ".tar.gz", ".tgz")
EARLIER_FILES = "/pipeline-inputs"  # Where a pipeline's stage finds what earlier ones left in a bucket.
NOT_PLAIN_IN_SHELL = re.compile(r"[^\w@%+=:,./-]")

_INT32 = 2**31 - 1
# Linux passes no single argument or variable of 128 KiB or more to a process.
_MAX_TEXT_BYTES = 120 * 1024
_NUMBER = re.compile(r"[-+]?(?:[0-9]+(?:_[0-9]+)*(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]{1,3})?")
_MEMORY = re.compile(r"([0-9]{1,20}(?:\.[0-9]{1,9})?)\s*([A-Za-z]*)")
_UNITS = ("", "k", "M", "G", "T", "P", "Ki", "Mi", "Gi", "Ti", "Pi")
# Below this, a number without a unit was surely not meant as bytes.
_MIN_UNITLESS_BYTES = 2**26
_DNS_LABEL = r"[a-z0-9](?:[-a-z0-9]{0,61}[a-z0-9])?"
_DNS_NAME = r"(?=[^/]{1,253}(?:/|$))[a-z0-9](?:[-a-z0-9]*[a-z0-9])?(?:\.[a-z0-9](?:[-a-z0-9]*[a-z0-9])?)*"
_LABEL = r"[A-Za-z0-9](?:[-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_IMAGE = (
    r"(?=.{1,500}$)(?:[A-Za-z0-9][-A-Za-z0-9.]*(?::[0-9]+)?/)?[a-z0-9][-a-z0-9._]*(?:/[a-z0-9][-a-z0-9._]*)*"
    r"(?::\w[-\w.]{0,127})?(?:@[a-z0-9]+:[0-9a-f]{32,})?"
)


def read_text(value: Any) -> str:
    if isinstance(value, bool):
        raise ValueError('is a boolean, where text is needed. Quote the exact text, such as "true" or "1".')
    if value is None:
        raise ValueError('has no value. Give one, or "" for empty text.')
    if not isinstance(value, str | int | float):
        raise ValueError(f"must be text, not a {type(value).__name__}.")
    if len(str(value).encode()) > _MAX_TEXT_BYTES:
        raise ValueError(f"is longer than {_MAX_TEXT_BYTES // 1024} KiB. Put it in a file on a volume.")
    return str(value)


def read_word(value: Any) -> str:
    if text := read_text(value).strip():
        return text
    raise ValueError("is empty. Give a value.")


def read_number(value: Any, kind: str = "a number") -> float:
    if isinstance(value, str) and _NUMBER.fullmatch(value.strip()):
        value = float(value)
    if isinstance(value, bool) or not isinstance(value, int | float) or not -1e30 < value < 1e30:
        raise ValueError(f"must be {kind}.")
    return float(value)


def read_whole(value: Any, least: int, most: int = _INT32) -> int:
    kind = f"a whole number from {least} to {most}"
    number = read_number(value, kind)
    if not number.is_integer() or not least <= number <= most:
        raise ValueError(f"must be {kind}.")
    return int(number)


def whole(least: int, most: int = _INT32) -> BeforeValidator:
    return BeforeValidator(lambda value: read_whole(value, least, most))


def seconds(*, zero: bool = False, rounded: bool = False) -> BeforeValidator:
    def read(value: Any) -> float:
        kind = f"a number of seconds, {'0 or more' if zero else 'above 0'} (an hour is 3600), or a timedelta"
        number = value.total_seconds() if isinstance(value, timedelta) else read_number(value, kind)
        if not 0 <= number <= _INT32 or not (number or zero):
            raise ValueError(f"must be {kind}.")
        return math.ceil(number) if rounded else number

    return BeforeValidator(read)


def _read_hang_timeout(value: Any) -> Any:
    if isinstance(value, str) and value.strip().lower() == "never":
        return "never"
    try:
        return float(seconds().func(value))  # type: ignore[call-arg]
    except ValueError as error:
        raise ValueError(f"{error} Or write never.") from None


def matching(pattern: str, kind: str) -> BeforeValidator:
    def read(value: Any) -> str:
        text = read_text(value).strip()
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(f"must be {kind}.")
        return text

    return BeforeValidator(read)


def _read_memory(value: Any) -> str:
    found = _MEMORY.fullmatch(read_text(value).strip())
    if not found or not Decimal(found[1]):
        raise ValueError("must be a size above 0 with a unit, such as 512Mi or 16Gi.")
    number, unit = found.groups()
    if not unit and Decimal(number) < _MIN_UNITLESS_BYTES:
        raise ValueError(f"is ambiguous: Kubernetes reads {number} as bytes. Add a unit: {number}Gi or {number}Mi.")
    if unit == "m":
        raise ValueError(f"is ambiguous: Kubernetes reads {number}m as thousandths of a byte. Write {number}Mi.")
    if unit not in _UNITS:
        meant = unit[0].upper() + "i"
        advice = f"Did you mean {number}{meant}?" if meant in _UNITS else "Use Ki, Mi, Gi or Ti."
        raise ValueError(f"has a unit that Kubernetes does not know. {advice}")
    return number + unit


def _read_cpu(value: Any) -> str:
    kind = "a number of cores above 0, such as 8, 0.5 or 500m"
    text = read_text(value).strip()
    thousandths = round(read_number(text.removesuffix("m"), kind) * (1 if text.endswith("m") else 1000))
    if thousandths <= 0:
        raise ValueError(f"must be {kind}.")
    return f"{thousandths}m" if text.endswith("m") else f"{thousandths / 1000:.3f}".rstrip("0").rstrip(".")


def _read_version(value: Any) -> str:
    if isinstance(value, float) and not value.is_integer():
        raise ValueError('is a fraction, so 1.10 and 1.1 are the same. Quote it, as in "1.10".')
    text = read_word(value)
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,9}){0,3}", text):
        raise ValueError('must be a version made of numbers and dots, such as "13.0".')
    return text


def _read_tao_version(value: Any) -> str:
    if isinstance(value, str) and re.fullmatch(r"custom|\d{1,4}(\.\d{1,4}){1,2}", value.strip(), re.ASCII):
        return value.strip()
    raise ValueError('must be a version in quotes, such as "7.3.0", or custom for a TAO that was changed.')


def _read_checkpoint_choice(value: Any) -> int | str:
    choices = "latest, best, an epoch counted from 0, or a pattern in the results such as train/model_best_*.pth"
    if isinstance(value, int | float) or (isinstance(value, str) and _NUMBER.fullmatch(value.strip())):
        with suppress(ValueError):
            return read_whole(value, 0)
    elif isinstance(value, str) and value.strip().lower() in ("latest", "best"):
        return value.strip().lower()
    elif isinstance(value, str) and re.search(r"[./*?\[]", value) and "://" not in value:
        with suppress(ValueError):
            path = read_relative_path(value)
            # Without its slash, `best/` would be the word best, and `1000/` an epoch. A bracket keeps it a pattern.
            return path if re.search(r"[./*?\[]", path) else re.sub(r"([A-Za-z0-9])", r"[\1]", path, count=1)
    raise ValueError(f"must be {choices}. End a folder's name with a slash, as in model/.")


def _read_script(value: Any) -> str:
    """Text that is not blank, with its white space kept."""
    read_word(value)
    return str(value)


def _read_command(value: Any) -> str | list[str]:
    if isinstance(value, str):
        return _read_script(value)
    if not isinstance(value, list) or not value:
        raise ValueError("must be a shell command as text, or a list of a program and its arguments.")
    for index, argument in enumerate(value):
        try:
            (read_text if index else read_word)(argument)
        except ValueError as error:
            raise ValueError(f"has an item [{index}] that {error}") from None
    return list(map(str, value))


def is_within(path: str, folder: str) -> bool:
    """Whether the normalised `path` is `folder` or lies below it."""
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def overlap(one: str, other: str) -> bool:
    return is_within(one, other) or is_within(other, one)


def normal_path(path: str) -> str:
    """An absolute path without `.`, `..`, doubled or trailing slashes."""
    return posixpath.normpath("/" + path.lstrip("/"))


def _read_line(value: Any) -> str:
    text = read_word(value)
    if re.search(r"[\x00-\x1f\x7f]", text):
        raise ValueError("holds a line break or another control character. Remove it.")
    return text


def read_pod_path(value: Any) -> str:
    text = _read_line(value)
    if not text.startswith("/"):
        raise ValueError("must be an absolute path in the pod, such as /data/coco.")
    return normal_path(text)


def read_relative_path(value: Any) -> str:
    text = _read_line(value)
    if text.startswith("/") or ".." in text.split("/") or posixpath.normpath(text) == ".":
        raise ValueError("must be a relative path without `..`, such as tools/check.py.")
    return posixpath.normpath(text)


def read_uri(value: Any) -> str:
    text = _read_line(value)
    scheme, _, rest = text.partition("://")
    cloud = cloud_of(text)
    if not (cloud or scheme in ("hf", "ngc")) or not rest:
        named = f" {scheme}:// is not supported." if rest and re.fullmatch("[A-Za-z0-9]{1,12}", scheme) else ""
        raise ValueError(
            f"must be an s3://, gs://, az://, hf:// or ngc:// address.{named} Mount other storage with `volumes`."
        )
    first, _, path = rest.partition("/")
    if cloud and not re.fullmatch(r"[A-Za-z0-9][-\w.]{0,254}", first, re.ASCII):
        raise ValueError(
            f"must look like {scheme}://bucket/prefix. Credentials come from {cloud.conn_key}, not from the address."
        )
    if cloud is AZURE and "." in first:
        raise ValueError("must look like az://container/prefix. The storage account comes from wasb_conn_id.")
    if not cloud and not (re.fullmatch(r"\w[-\w.]*", first, re.ASCII) and path):
        raise ValueError(f"must look like {scheme}://organisation/name.")
    if {".", ".."} & set(path.split("/")) or "//" in rest:
        raise ValueError("has an empty, `.` or `..` part, which an object store does not resolve. Write it in full.")
    return text


def _read_results_place(value: Any) -> str:
    text = _read_line(value)
    if re.search(r"(?<!\$)\{(job_id|results_dir|config_path)\}", text):
        raise ValueError("takes no placeholder. Give results_root, and each job gets the folder <root>/<id>.")
    if in_bucket(text):
        return read_uri(text).rstrip("/")
    if not text.startswith("/"):
        raise ValueError("must be an absolute path on a mounted volume, or s3://bucket/prefix (or gs://, az://).")
    return normal_path(text)


def _read_variable_name(value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", value):
        raise ValueError("is no name for a variable. Use letters, digits and underscores, and no digit first.")
    if value == "JOB_ID":
        raise ValueError("makes TAO log to a folder that does not exist, and fail. Read TAO_JOB_ID instead.")
    if value in ("TAO_JOB_ID", "TAO_RESULTS_ROOT") or value.startswith("TAO_RUN_"):
        raise ValueError("is set for every job. Remove it, or use another name.")
    if value in ("IFS", "OPTIND", "LINENO", "PPID", "PWD", "_") or value.startswith("tao_"):
        raise ValueError("belongs to the shell that starts the command, which would change it. Use another name.")
    return value


def _read_code(value: Any) -> list[str]:
    paths = value if isinstance(value, list) else [value]
    if not paths or not all(isinstance(path, str) for path in paths):
        raise ValueError("must be the path of a folder or a file, or a list of such paths.")
    return [_read_line(path) for path in paths]


def _read_requirements(value: Any) -> str | list[str]:
    """Text is a file's path or content, which loading turns into a list."""
    if not all(isinstance(line, str) for line in (value if isinstance(value, list) else [value])):
        raise ValueError("must be a list of packages such as [peft==0.18.0], or the path of a requirements file.")
    return value if isinstance(value, str) else list(value)


def _read_metric_pattern(value: Any) -> str:
    try:
        groups = re.compile(read_text(value)).groups
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"is no regular expression: {error}.") from None
    if not groups:
        raise ValueError("needs a group in parentheses around the number, as in 'loss=([0-9.eE+-]+)'.")
    return str(value)


def _read_label(value: Any) -> str:
    if len(text := _read_line(value)) > 200:
        raise ValueError("is longer than 200 characters. Shorten it.")
    return text


Choice = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
Text = Annotated[str, BeforeValidator(read_text)]
Script = Annotated[str, BeforeValidator(_read_script)]
Line = Annotated[str, BeforeValidator(_read_line)]
ShortLine = Annotated[str, BeforeValidator(_read_label)]
CodePaths = Annotated[list[str], BeforeValidator(_read_code)]
Requirements = Annotated[str | list[str], BeforeValidator(_read_requirements)]
MetricPattern = Annotated[str, BeforeValidator(_read_metric_pattern)]
Flag = Annotated[bool, Choice]
Command = Annotated[str | list[str], BeforeValidator(_read_command)]
Cpu = Annotated[str, BeforeValidator(_read_cpu)]
Memory = Annotated[str, BeforeValidator(_read_memory)]
Version = Annotated[str, BeforeValidator(_read_version)]
PodPath = Annotated[str, BeforeValidator(read_pod_path)]
TaoVersion = Annotated[str, BeforeValidator(_read_tao_version)]
HangTimeout = Annotated[float | Literal["never"], BeforeValidator(_read_hang_timeout)]
CheckpointChoice = Annotated[int | str, BeforeValidator(_read_checkpoint_choice)]
RelativePath = Annotated[str, BeforeValidator(read_relative_path)]
Uri = Annotated[str, BeforeValidator(read_uri)]
ResultsPlace = Annotated[str, BeforeValidator(_read_results_place)]
VariableName = Annotated[str, BeforeValidator(_read_variable_name)]
Image = Annotated[str, matching(_IMAGE, "an image reference such as registry.example/team/image:tag, without a scheme")]
Namespace = Annotated[str, matching(_DNS_LABEL, "a Kubernetes name: up to 63 lowercase letters, digits and dashes")]
ObjectName = Annotated[str, matching(_DNS_NAME, "a Kubernetes name: lowercase letters, digits, dashes and dots")]
LabelKey = Annotated[str, matching(f"(?:{_DNS_NAME}/)?{_LABEL}", "a label's name, such as nvidia.com/gpu.product")]
LabelValue = Annotated[str, matching(f"(?:{_LABEL})?", "a label's value: up to 63 letters, digits, -, _ and dots")]
ResourceName = Annotated[str, matching(f"{_DNS_NAME}/{_LABEL}", "a resource name such as nvidia.com/gpu")]
Pointer = Annotated[str, matching(POINTER, "a path into the spec, such as dataset.train_data_sources[0].image_dir")]
