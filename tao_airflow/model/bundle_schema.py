"""The keys of NVIDIA's TAO spec-bundle."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from tao_airflow.model import job_values as kind
from tao_airflow.model.faults import Part

Shape = Annotated[Literal["file", "folder"], kind.Choice]


def _read_source(value: Any) -> str:
    return kind.read_pod_path(value) if kind.read_word(value).startswith("/") else kind.read_uri(value)


class DeclaredInput(Part):
    spec_key: kind.Pointer
    type: Shape
    uri: Annotated[str, BeforeValidator(_read_source)]
    optional: kind.Flag = False

    @model_validator(mode="after")
    def _type_fits_the_address(self) -> Self:
        if self.type == "file" and self.uri.endswith("/"):
            raise ValueError("has type file, but its uri ends in a slash. Name the file, or use type folder.")
        if self.type == "folder" and self.uri.startswith("/") and self.uri.endswith(kind.ARCHIVE_SUFFIXES):
            raise ValueError("is an archive on a volume, which is not unpacked. Give the unpacked folder, or s3://.")
        return self


class DeclaredOutput(Part):
    spec_key: kind.Pointer
    type: Shape


class ComputeShape(Part):
    gpus: Annotated[int, kind.whole(0, 1024)]
    nodes: Annotated[int, kind.whole(1, 100_000)]


class Distributed(Part):
    launcher: Annotated[Literal["direct", "torchrun"], kind.Choice]
    processes_per_node: Annotated[int, kind.whole(1)]
    tasks_per_node: Annotated[int, kind.whole(1, 1)] = 1


class SupportingFile(Part):
    source: kind.RelativePath
    destination: kind.RelativePath
    sha256: Annotated[str, kind.matching("[0-9a-fA-F]{64}", "the file's SHA-256, as 64 hexadecimal digits")]


class Completion(Part):
    child_exit_code_path: kind.Line
    structured_status_path: kind.Line | None = None
    success_states: list[kind.Line] | None = None


class Execution(Part):
    environment: dict[str, kind.Text] = Field(default_factory=dict)
    pre_commands: list[kind.Script] | None = None
    post_commands: list[kind.Script] | None = None
    post_scope: Annotated[Literal["leader", "all"], kind.Choice] | None = None
    distributed: Distributed | None = None
    supporting_files: list[SupportingFile] = Field(default_factory=list)
    completion: Completion | None = None


class Bundle(Part):
    network_arch: kind.Line
    action: kind.Line
    image: kind.Image
    mode: Annotated[Literal["config", "args"], kind.Choice]
    command: kind.Script
    config_format: Annotated[Literal["yaml", "json", "toml"], kind.Choice] | None = None
    spec: dict[Any, Any] | None = None
    args: list[kind.Text] | None = None
    declared_inputs: list[DeclaredInput]
    declared_outputs: Annotated[list[DeclaredOutput], Field(min_length=1)]
    compute_shape: ComputeShape
    workdir: kind.PodPath | None = None
    execution: Execution = Field(default_factory=Execution)
