"""The parts of a job that have keys of their own."""

import re
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from tao_airflow.errors import InvalidInput
from tao_airflow.job.documents.validation import StrictModel
from tao_airflow.job.values import (
    Flag,
    LabelKey,
    LabelValue,
    Line,
    ObjectName,
    PodPath,
    RelativePath,
    ShortLine,
    matching,
    overlap,
    whole,
)

OWN_FOLDERS = ("/tao", "/dev/shm")

_REFERENCE_FORMS = (
    "must be a reference, never the credential itself: variable:KEY, env:NAME or connection:CONN_ID.FIELD, "
    "where FIELD is password, login, host, schema, port or extra.KEY."
)
_REFERENCES = {
    "variable": r"(?P<name>\S(?:.*\S)?)(?P<field>)",
    "env": r"(?P<name>[A-Za-z_]\w*)(?P<field>)",
    "connection": r"(?P<name>\S+?)\.(?P<field>password|login|host|schema|port|extra\.\S+)",
}


class SecretRef(NamedTuple):
    kind: Literal["variable", "connection", "env"]
    name: str
    field: str | None = None


def parse_secret_ref(text: str) -> SecretRef:
    """Read `variable:KEY`, `env:NAME` or `connection:CONN_ID.FIELD`."""
    if reference := find_secret_ref(text):
        return reference
    raise InvalidInput(f"A value in secrets {_REFERENCE_FORMS}")


def find_secret_ref(text: Any) -> SecretRef | None:
    if not isinstance(text, str) or len(text) > 500:
        return None
    kind: Any
    kind, _, rest = text.strip().partition(":")
    found = re.fullmatch(_REFERENCES[kind], rest.strip(), re.ASCII) if kind in _REFERENCES else None
    return SecretRef(kind, found["name"], found["field"] or None) if found else None


def _read_reference(value: Any) -> str:
    if not find_secret_ref(value):
        raise ValueError(_REFERENCE_FORMS)
    return str(value).strip()


def _free_to_mount(path: str) -> str:
    for folder in (*OWN_FOLDERS, "/proc", "/sys"):
        if overlap(path, folder):
            raise ValueError(f"overlaps {folder}, which every pod needs for itself. Use a folder such as /data.")
    return path


Reference = Annotated[str, BeforeValidator(_read_reference)]


class Nfs(StrictModel):
    server: Annotated[str, matching(r"[-\w.:\[\]]+", "a host name or address, without the exported path")]
    path: PodPath


class Volume(StrictModel):
    claim: ObjectName | None = None
    nfs: Nfs | None = None
    mount_path: Annotated[PodPath, AfterValidator(_free_to_mount)]
    sub_path: RelativePath | None = None
    read_only: Flag = False

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.claim is None) == (self.nfs is None):
            raise ValueError("needs exactly one of claim and nfs.")
        return self


class Queue(StrictModel):
    kueue: ObjectName | None = None
    volcano: ObjectName | None = None

    @model_validator(mode="after")
    def _has_one_scheduler(self) -> Self:
        if (self.kueue is None) == (self.volcano is None):
            raise ValueError("needs exactly one of kueue and volcano, as in {kueue: team-a}.")
        return self

    @property
    def title(self) -> str:
        return f"Kueue queue {self.kueue}" if self.kueue else f"Volcano queue {self.volcano}"


class Tracking(StrictModel):
    mlflow: Line = "mlflow_default"
    experiment: ShortLine = "Default"


class Toleration(StrictModel):
    key: Annotated[LabelKey | None, BeforeValidator(lambda key: key or None)] = None
    operator: Literal["Equal", "Exists", "Gt", "Lt"] | None = None
    value: LabelValue | None = None
    effect: Literal["", "NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    tolerationSeconds: Annotated[int, whole(0)] | None = None

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.operator == "Exists" and self.value:
            raise ValueError("has operator Exists, which takes no value. Remove the value, or use Equal.")
        if self.operator != "Exists" and not self.key:
            raise ValueError("has no key. Name the taint's key, or use operator Exists to tolerate every taint.")
        return self

    def as_manifest(self) -> dict[str, Any]:
        return {key: value for key, value in self.given().items() if value is not None}
