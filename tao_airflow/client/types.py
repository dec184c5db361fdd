"""The types of what `TaoClient` returns. They are the documents that the command line prints with `--json`."""

from typing import Any, Literal, TypedDict

from tao_airflow.state.record import ErrClass, State


class CodeInfo(TypedDict):
    sha256: str
    size: int
    git_commit: str | None
    git_dirty: bool
    left_out: dict[str, str]


class GpuFinding(TypedDict):
    kind: str
    rank: int | None
    gpu: int | None
    node: str | None
    message: str
    suggestion: str


class GpuStatus(TypedDict):
    utilization: float | None
    memory: float | None
    idle_gpu_hours: float | None
    findings: list[GpuFinding]


class DataSet(TypedDict):
    source: str
    fingerprint: str | None
    files: int | None
    size: int | None


class JobStatus(TypedDict):
    id: str
    name: str | None
    tags: dict[str, str]
    owner: str | None
    team: str | None
    cluster: str | None
    passed_over: dict[str, str]
    state: State
    err_class: ErrClass | None
    reason: str | None
    message: str
    suggestion: str | None
    position: int | None
    likely_start: str | None
    rank: int | None
    node: str | None
    exit_code: int | None
    log_lines: list[str]
    warnings: list[str]
    results_dir: str
    backend_ref: str | None
    image: str
    image_digest: str | None
    data: list[DataSet]
    code: CodeInfo | None
    storage_tier: str
    submitted_at: str
    attempt: int | None
    retry_of: str | None
    parent_job: str | None
    resumed_from: str | None
    cached_from: str | None
    cache_miss: str | None
    task: dict[str, Any] | None
    watched_by: str | None
    num_nodes: int | None
    gpu_count: int | None
    progress: dict[str, Any] | None
    metrics: dict[str, float]
    checkpoint: str | None
    checkpoint_epoch: int | None
    saved_on_stop: bool | None
    gpu_hours: float | None
    attempt_gpu_hours: float | None
    cost: float | None
    attempt_cost: float | None
    gpus: GpuStatus | None
    seconds: dict[str, float] | None
    goodput: float | None
    goodput_seconds: dict[str, float] | None


class QueuePlace(TypedDict):
    id: str
    position: int
    priority: int
    since: str
    owner: str | None
    team: str
    cluster: str
    reason: str
    likely_start: str | None


class Curves(TypedDict):
    axis: str
    x: list[float]
    series: dict[str, list[float | None]]


class Differences(TypedDict):
    ids: list[str]
    job: dict[str, list[Any]]
    data: dict[str, list[str | None]]
    spec: dict[str, list[Any]]
    code: dict[str, str]
    metrics: dict[str, list[float | None]]


class CommandResult(TypedDict):
    exit_code: int
    stdout: str
    stderr: str


class JobStacks(TypedDict):
    id: str
    live: bool
    at: str
    summary: str
    odd_rank: int | None
    groups: list[dict[str, Any]]
    processes: list[dict[str, Any]]
    problems: list[str]
    text: str


class BlamedNode(TypedDict):
    node: str
    cluster: str
    avoided: bool
    until: str
    evidence: list[dict[str, str]]


class TrialResult(TypedDict):
    number: int
    job_id: str | None
    state: Literal["PENDING", "RUNNING", "UNKNOWN", "COMPLETE", "PRUNED", "CANCELED", "ERROR"]
    params: dict[str, Any]
    value: float | None
    checkpoint: str | None
    gpu_hours: float
    reason: str | None
    message: str | None


class SweepResult(TypedDict):
    id: str
    state: Literal["RUNNING", "COMPLETE", "ERROR", "CANCELED"]
    reason: str | None
    message: str
    suggestion: str | None
    metric: str
    direction: Literal["maximize", "minimize"]
    seed: int
    task: dict[str, Any] | None
    watched_by: str | None
    warnings: list[str]
    gpu_hours: float
    best: TrialResult | None
    trials: list[TrialResult]


class ModelVersion(TypedDict):
    """The last four are empty for a version that TaoPromoteOperator did not register."""

    name: str
    version: str
    source: str
    job_id: str | None
    checkpoint: str | None
    metrics: dict[str, float]
    overrides: dict[str, Any]
