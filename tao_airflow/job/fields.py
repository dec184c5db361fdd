"""The fields of a job, and what follows from them."""

import base64
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from tao_airflow.job import values as field_types
from tao_airflow.job.clouds import Cloud, cloud_of, in_bucket, is_whole_bucket
from tao_airflow.job.documents.nested import pointer_of
from tao_airflow.job.documents.validation import StrictModel
from tao_airflow.job.overlay import Mount, overlay_mounts
from tao_airflow.job.parts import Queue, Reference, Toleration, Tracking, Volume

# With the spec, they must fit the 1 MiB of a ConfigMap.
MAX_SUPPORTING_BYTES = 512 * 1024

if TYPE_CHECKING:
    _Toleration = dict[str, Any]
else:
    _Toleration = Annotated[Toleration, AfterValidator(Toleration.as_manifest)]


def _check_inputs(inputs: Any) -> Any:
    """Faults that normalising the paths would hide."""
    seen = set()
    for path, uri in inputs.items() if isinstance(inputs, dict) else ():
        if not (isinstance(path, str) and path.startswith("/") and isinstance(uri, str)):
            continue
        if field_types.normal_path(path) in seen:
            raise ValueError(
                f"names {pointer_of([field_types.normal_path(path)])} twice. Give each input a path of its own."
            )
        seen.add(field_types.normal_path(path))
        is_object = in_bucket(uri) and not is_whole_bucket(uri)
        if path.endswith("/") and is_object and not uri.endswith(("/", *field_types.ARCHIVE_SUFFIXES)):
            raise ValueError(
                f"fetches one file to the folder {pointer_of([path])}. "
                "Name the file in the path, or end the address with a slash to fetch a folder."
            )
    return inputs


def _check_supporting_files(files: dict[str, str]) -> dict[str, str]:
    try:
        size = sum(len(base64.b64decode(content, validate=True)) for content in files.values())
    except ValueError:
        raise ValueError("must map each destination to the file's content in base64.") from None
    if size > MAX_SUPPORTING_BYTES:
        raise ValueError(f"hold more than {MAX_SUPPORTING_BYTES // 1024} KiB. Put large files in the image or inputs.")
    return files


def _read_names(names: Any) -> Any:
    return [name.strip() for name in names.split(",")] if isinstance(names, str) else names


def _check_clusters(conn_ids: list[str]) -> list[str]:
    if not all(conn_ids) or len(set(conn_ids)) < len(conn_ids):
        raise ValueError("must name Kubernetes Connections, each once, as in [on_prem, burst].")
    return conn_ids


class JobFields(StrictModel):
    image: field_types.Image = ""
    command: field_types.Command = ""
    code: field_types.CodePaths = Field(default_factory=list)
    requirements: field_types.Requirements = Field(default_factory=list)
    name: field_types.ShortLine | None = None
    tags: dict[field_types.ShortLine, field_types.ShortLine] = Field(default_factory=dict)
    spec_file: field_types.Line | None = None
    spec: dict[Any, Any] | None = None
    config_format: Annotated[Literal["yaml", "json", "toml"], field_types.Choice] = "yaml"
    gpu_spec_key: field_types.Pointer | None = None
    network_arch: field_types.Line = ""
    action: field_types.Line = ""
    parent_job: field_types.Line | None = None
    tao_version: field_types.TaoVersion | None = None
    checkpoint: field_types.CheckpointChoice | None = None
    resume: field_types.Flag = False
    cache: field_types.Flag = False
    framework_hooks: field_types.Flag = True
    on_divergence: Annotated[Literal["fail", "ignore"], field_types.Choice] = "fail"
    log_metrics: dict[field_types.ShortLine, field_types.MetricPattern] = Field(default_factory=dict)
    tracking: Tracking | None = None

    gpu_count: Annotated[int, field_types.whole(0, 1024)] = 1
    num_nodes: Annotated[int, field_types.whole(1, 100_000)] = 1
    min_nodes: Annotated[int, field_types.whole(1, 100_000)] | None = None
    launcher: Annotated[Literal["mpi", "tensorflow", "jax"], field_types.Choice] | None = None
    cpu: field_types.Cpu | None = None
    memory: field_types.Memory | None = None
    max_memory: field_types.Memory | None = None
    shm_size: field_types.Memory = "16Gi"
    gpu_resource: field_types.ResourceName = "nvidia.com/gpu"
    master_port: Annotated[int, field_types.whole(1024, 65535)] = 29500
    nccl_probe: field_types.Flag | None = None
    min_driver_version: field_types.Version | None = None
    min_cuda_version: field_types.Version | None = None
    min_container_toolkit_version: field_types.Version | None = None

    volumes: list[Volume] = Field(default_factory=list)
    results_root: field_types.ResultsPlace | None = None
    results_dir: field_types.ResultsPlace | None = None
    inputs: Annotated[dict[field_types.PodPath, field_types.Uri], BeforeValidator(_check_inputs)] = Field(
        default_factory=dict
    )
    optional_inputs: list[field_types.PodPath] = Field(default_factory=list)
    data: list[field_types.PodPath] = Field(default_factory=list)
    output_folders: list[field_types.RelativePath] = Field(default_factory=list)
    upload_excludes: list[field_types.Line] = Field(default_factory=list)
    s3_conn_id: field_types.Line | None = None
    gcp_conn_id: field_types.Line | None = None
    wasb_conn_id: field_types.Line | None = None

    env_vars: dict[field_types.VariableName, field_types.Text] = Field(default_factory=dict)
    secrets: dict[field_types.VariableName, Reference] = Field(default_factory=dict)
    allow_literals: list[field_types.Line] = Field(default_factory=list)

    team: field_types.ShortLine | None = None
    clusters: Annotated[list[field_types.Line], BeforeValidator(_read_names), AfterValidator(_check_clusters)] = Field(
        default_factory=list
    )
    namespace: field_types.Namespace | None = None
    image_pull_secret: field_types.ObjectName | None = None
    node_selector: dict[field_types.LabelKey, field_types.LabelValue] = Field(default_factory=dict)
    tolerations: list[_Toleration] = Field(default_factory=list)
    service_account: field_types.ObjectName | None = None
    queue: Queue | None = None
    priority: Annotated[int, field_types.whole(-1_000_000_000, 1_000_000_000)] | None = None
    priority_class: field_types.ObjectName | None = None
    pod_overlay: dict[str, Any] = Field(default_factory=dict)

    ttl_seconds_after_finished: Annotated[int, field_types.seconds(zero=True, rounded=True)] = 3600
    queue_timeout: Annotated[float, field_types.seconds()] | None = None
    run_timeout: Annotated[int, field_types.seconds(rounded=True)] | None = None
    stall_timeout: field_types.HangTimeout | None = None
    progress_timeout: field_types.HangTimeout | None = None
    idle_timeout: Annotated[float, field_types.seconds()] | None = None
    start_timeout: Annotated[float, field_types.seconds()] = 600
    grace_period: Annotated[int, field_types.seconds(zero=True, rounded=True)] = 120
    infra_retries: Annotated[int, field_types.whole(0, 10)] = 3

    pre_commands: list[field_types.Script] = Field(default_factory=list)
    post_commands: list[field_types.Script] = Field(default_factory=list)
    post_scope: Annotated[Literal["leader", "all"], field_types.Choice] = "leader"
    supporting_files: Annotated[dict[field_types.RelativePath, str], AfterValidator(_check_supporting_files)] = Field(
        default_factory=dict
    )
    exit_code_file: field_types.Line | None = None
    status_file: field_types.Line | None = None
    success_states: list[field_types.Line] = Field(default_factory=list)

    @property
    def title(self) -> str:
        """What its ids begin with."""
        return self.name or f"{self.network_arch}-{self.action}"

    @property
    def hang_timeouts(self) -> dict[str, float]:
        """Those that are set to a number, by key."""
        given = {"stall_timeout": self.stall_timeout, "progress_timeout": self.progress_timeout}
        return {key: seconds for key, seconds in given.items() if seconds and seconds != "never"}

    @property
    def needs_nccl_probe(self) -> bool:
        return self.nccl_probe if self.nccl_probe is not None else self.num_nodes > 1 and self.gpu_count > 0

    @property
    def needs_staging(self) -> bool:
        return bool(self.inputs or self.clouds)

    @property
    def is_elastic(self) -> bool:
        """Kueue may give a job its default queue, and then admits all its nodes or none."""
        return bool(self.min_nodes) and self.num_nodes > 1 and not self.queue

    @property
    def least_nodes(self) -> int:
        return self.min_nodes if self.min_nodes and self.is_elastic else self.num_nodes

    @property
    def kueue_queue(self) -> str | None:
        return self.queue.kueue if self.queue else None

    @property
    def results_cloud(self) -> Cloud | None:
        return cloud_of(self.results_root or self.results_dir or "")

    @property
    def clouds(self) -> set[Cloud]:
        """Those that hold its inputs or results."""
        return {cloud for cloud in (self.results_cloud, *map(cloud_of, self.inputs.values())) if cloud}

    @property
    def storage_tier(self) -> Literal["A", "B", "C"]:
        """A: all data is mounted. B: inputs are kept on a volume. C: inputs or results pass through scratch space."""
        if self.inputs:
            return "B" if all(map(self.volume_of, self.inputs)) else "C"
        return "C" if self.results_cloud else "A"

    @property
    def mounts(self) -> list[Mount]:
        """What the main container mounts, by `volumes` and by `pod_overlay`."""
        declared = [Mount(volume.mount_path, True, volume.read_only, volume) for volume in self.volumes]
        return [*declared, *overlay_mounts(self.pod_overlay)]

    def mount_of(self, path: str) -> Mount | None:
        """The innermost mount that holds a path in the pod."""
        if not path.startswith("/"):
            return None
        holders = [mount for mount in self.mounts if field_types.is_within(field_types.normal_path(path), mount.path)]
        return max(reversed(holders), key=lambda mount: len(mount.path), default=None)

    def location_of(self, path: str) -> str:
        """A path in the pod as a URI that means the same outside it, such as pvc://claim/results/model.pth."""
        if "://" in path:
            return path
        if not (volume := self.volume_of(path)):
            return f"pod://{path}"
        place = f"nfs://{volume.nfs.server}{volume.nfs.path.rstrip('/')}" if volume.nfs else f"pvc://{volume.claim}"
        rest = field_types.normal_path(path).removeprefix(volume.mount_path).lstrip("/")
        return "/".join(filter(None, (place, volume.sub_path, rest)))

    def volume_of(self, path: str) -> Volume | None:
        """The entry of `volumes` that holds a path in the pod."""
        mount = self.mount_of(path)
        return mount.volume if mount else None
