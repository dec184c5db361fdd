"""The keys of NVIDIA's TAO spec-bundle."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from tao_airflow.job import values as field_types
from tao_airflow.job.documents.validation import StrictModel

_FileOrFolder = Annotated[Literal["file", "folder"], field_types.Choice]


def _read_source(value: Any) -> str:
    return (
        field_types.read_pod_path(value)
        if field_types.read_word(value).startswith("/")
        else field_types.read_uri(value)
    )


class DeclaredInput(StrictModel):
    spec_key: field_types.Pointer
    type: _FileOrFolder
    uri: Annotated[str, BeforeValidator(_read_source)]
    optional: field_types.Flag = False

    @model_validator(mode="after")
    def _type_fits_the_address(self) -> Self:
        if self.type == "file" and self.uri.endswith("/"):
            raise ValueError("has type file, but its uri ends in a slash. Name the file, or use type folder.")
        if self.type == "folder" and self.uri.startswith("/") and self.uri.endswith(field_types.ARCHIVE_SUFFIXES):
            raise ValueError("is an archive on a volume, which is not unpacked. Give the unpacked folder, or a bucket.")
        return self


class DeclaredOutput(StrictModel):
    spec_key: field_types.Pointer
    type: _FileOrFolder


class ComputeShape(StrictModel):
    gpus: Annotated[int, field_types.whole(0, 1024)]
    nodes: Annotated[int, field_types.whole(1, 100_000)]


class Distributed(StrictModel):
    launcher: Annotated[Literal["direct", "torchrun"], field_types.Choice]
    processes_per_node: Annotated[int, field_types.whole(1)]
    tasks_per_node: Annotated[int, field_types.whole(1, 1)] = 1


class SupportingFile(StrictModel):
    source: field_types.RelativePath
    destination: field_types.RelativePath
    sha256: Annotated[str, field_types.matching("[0-9a-fA-F]{64}", "the file's SHA-256, as 64 hexadecimal digits")]


class Completion(StrictModel):
    child_exit_code_path: field_types.Line
    structured_status_path: field_types.Line | None = None
    success_states: list[field_types.Line] | None = None


class Execution(StrictModel):
    environment: dict[str, field_types.Text] = Field(default_factory=dict)
    pre_commands: list[field_types.Script] | None = None
    post_commands: list[field_types.Script] | None = None
    post_scope: Annotated[Literal["leader", "all"], field_types.Choice] | None = None
    distributed: Distributed | None = None
    supporting_files: list[SupportingFile] = Field(default_factory=list)
    completion: Completion | None = None


class Bundle(StrictModel):
    network_arch: field_types.Line
    action: field_types.Line
    image: field_types.Image
    mode: Annotated[Literal["config", "args"], field_types.Choice]
    command: field_types.Script
    config_format: Annotated[Literal["yaml", "json", "toml"], field_types.Choice] | None = None
    spec: dict[Any, Any] | None = None
    args: list[field_types.Text] | None = None
    declared_inputs: list[DeclaredInput]
    declared_outputs: Annotated[list[DeclaredOutput], Field(min_length=1)]
    compute_shape: ComputeShape
    workdir: field_types.PodPath | None = None
    execution: Execution = Field(default_factory=Execution)
