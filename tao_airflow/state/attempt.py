"""What is known about one attempt of a job beyond NVIDIA's record. Times are seconds since the epoch."""

import hashlib
from enum import IntEnum
from typing import Any, NamedTuple

from msgspec import Struct

from tao_airflow.job.containers import MAIN_CONTAINER
from tao_airflow.state.outcome import Outcome, Wait
from tao_airflow.state.reasons import OpenEnum, Reason

FORMAT_VERSION = 1
# Release 0.1.0 stored only the job's fields that were given, and these were its defaults. They never change.
FORMAT_1_DEFAULTS: dict[str, Any] = {
    "config_format": "yaml",
    "gpu_count": 1,
    "num_nodes": 1,
    "shm_size": "16Gi",
    "gpu_resource": "nvidia.com/gpu",
    "master_port": 29500,
    "ttl_seconds_after_finished": 3600,
    "start_timeout": 600,
    "grace_period": 120,
    "post_scope": "leader",
}


class Role(OpenEnum):
    """All but JOB are helpers, which are watched and diagnosed like a job, but have no record."""

    JOB = "job"
    PATH_PROBE = "path-probe"
    NCCL_PROBE = "nccl-probe"
    STAGING = "staging"
    LOG_READER = "log-reader"
    RESULTS_REMOVER = "results-remover"
    CODE_WRITER = "code-writer"
    RESULTS_READER = "results-reader"
    SHELL = "shell"


class Phase(IntEnum):
    """In order. An attempt that is stopped early skips from OPEN to ENDING."""

    OPEN = 0  # It has an id, and perhaps a Secret and a Job.
    SUBMITTED = 1  # All its objects exist.
    ENDING = 2  # Its outcome is decided, and its pods may still run.
    FINALIZED = 3  # Its logs and the cause are saved.
    CLEANED_UP = 4  # Nothing is left to do in the cluster.


class ClusterRef(Struct, frozen=True, omit_defaults=True):
    """How to reach a cluster. Names only: the credentials stay in the Connection or the kubeconfig."""

    conn_id: str = "kubernetes_default"
    context: str = ""


class TaskRef(Struct, frozen=True):
    airflow: str  # The deployment's base URL, since two of them can have the same DAG and run ids.
    dag_id: str
    run_id: str
    task_id: str
    map_index: int = -1


class Code(Struct, frozen=True, omit_defaults=True):
    """A job's code as it was at submission. The hash and the size are those of its archive in the store."""

    sha256: str
    size: int
    git_commit: str | None = None
    git_dirty: bool = False  # The files differed from that commit.

    def matches(self, archive: bytes) -> bool:
        return hashlib.sha256(archive).hexdigest() == self.sha256

    def __str__(self) -> str:
        commit = f", git commit {self.git_commit}{' with changes' * self.git_dirty}" if self.git_commit else ""
        return f"sha256 {self.sha256}{commit}"


class PodFacts(Struct, frozen=True, omit_defaults=True):
    """What was last seen of a pod. It is saved because Kubernetes deletes the pods of a failed Job."""

    name: str
    rank: int
    node: str | None = None
    created_at: float = 0.0
    placed_at: float | None = None
    started_at: float | None = None
    ended_at: float | None = None
    deleted_at: float | None = None
    container: str = MAIN_CONTAINER  # An init container, if one failed.
    exit_code: int | None = None
    reason: str = ""
    message: str = ""
    disruption: str = ""
    left: bool = False  # An elastic job went on without it.
    # The rest is what the wrapper in the pod reported as it exited.
    stopped: bool = False
    lines: int | None = None
    note: str = ""
    detail: str = ""  # Of a failure that the job's script passed over.
    checkpoint: str = ""  # Relative to the results folder.
    saved: bool = False  # That checkpoint is newer than the command's start.
    last_status: str = ""
    relayed: int = 0  # The number of the last status line that it sent, where that is not `last_status`.
    sent_metrics: bool = False  # Its log ends with a mark that follows its own metrics and its return value.


def ended_ranks(ranks: list[PodFacts]) -> str:
    """A sentence, if some ranks have finished while others run on."""
    done, running = ([pod.rank for pod in ranks if pod.exit_code == code] for code in (0, None))
    if not done or not running:
        return ""
    first, second = (", ".join(map(str, group[:8])) + ", …" * (len(group) > 8) for group in (done, running))
    ended = f"Ranks {first} have" if len(done) > 1 else f"Rank {first} has"
    others = f"ranks {second} still run" if len(running) > 1 else f"rank {second} still runs"
    return f"{ended} ended with exit code 0, and {others}."


class LogStream(Struct, frozen=True, omit_defaults=True):
    """The output of one container. `whole` is None until the archive is finalized."""

    pod: str
    container: str
    rank: int
    whole: bool | None = None
    from_copy: bool = False

    @property
    def name(self) -> str:
        return f"{self.pod}.{self.container}"


class ArchiveState(NamedTuple):
    streams: dict[str, LogStream]
    unseen_pods: bool
    copies_unread: bool = False


# The names that these fields have in run.json.
_STORED_AS = {
    "number": "attempt",
    "cluster_fingerprint": "cluster_marks",
    "finalized": "sealed",
    "cleaned_up": "settled",
    "retries_blocked": "closed",
}


class Attempt(Struct, kw_only=True, rename=_STORED_AS):
    """Change it only through its methods, in `update_attempt`. They are safe to repeat, and in a race."""

    format_version: int = FORMAT_VERSION
    id: str
    key: str  # The request that the id was derived from.
    role: Role = Role.JOB
    job: dict[str, Any]  # See `stored_job`.
    results_dir: str
    namespace: str
    cluster: ClusterRef
    cluster_fingerprint: list[str] = []  # The API server's URL and the namespace's UID.
    origin: TaskRef | None = None
    owner: TaskRef | None = None  # The task whose end ends the job.

    number: int = 1
    retries_used: int = 0
    retry_of: str | None = None
    retried_by: str | None = None
    first_attempt: str = ""  # Its id tells this job's files from an earlier job's in the same folder.
    avoid_nodes: list[str] = []
    must_avoid: bool = True  # False where the job fits nowhere else.
    blamed_nodes: list[str] = []  # Those that all jobs avoided when it was submitted.
    must_avoid_blamed: bool = True
    earlier_gpu_seconds: float = 0.0
    earlier_seconds: dict[str, float] = {}  # The parts of the earlier attempts' goodput.
    reached: dict[str, list[int]] = {}  # Their furthest step and epoch.
    nccl_env: dict[str, str] | None = None  # None until the probe has passed.
    probed_at: float | None = None
    inputs_ready: bool = False
    code: Code | None = None
    code_in_results: bool = False  # Code too large for ConfigMaps has been put there.
    resumes: str = ""  # The first attempt of an earlier job, whose checkpoints and metrics it takes for its own.
    helpers: list[str] = []
    log_readers: list[str] = []  # Whoever cleans up removes those whose starter died.
    secret: str = ""  # The Secret's name, once it exists. A helper may use its job's.
    masked: list[str] = []  # Which of its variables are credentials.
    secret_made_at: float | None = None
    secrets_checked: bool = False  # Its references have had values, so one without is an outage and no mistake.
    access_key_digest: str = ""  # Tells the key that it was given for its results from any other.
    job_uid: str | None = None

    plan_digest: str = ""  # Of the job as it was asked for, before staging changed it.
    first_requested_at: float | None = None  # A retry has its first attempt's place at the gate.
    admitted_at: float | None = None
    lapsed_reservations: int = 0
    preferred_nodes: list[str] = []  # Where the gate reserved its GPUs.
    size: int | None = None  # For how many pods. It is None where the gate cannot see the nodes.
    detached: bool = False  # The command line has left it at the gate.

    requested_at: float  # Before the wait at the gate.
    opened_at: float = 0.0
    waiting_since: float | None = None  # None while it runs.
    submitted_at: float | None = None
    ended_at: float | None = None
    wait: Wait | None = None
    wait_changed_at: float = 0.0
    obstacle: Wait | None = None  # What last kept its pods from starting, which a suspension would hide.
    pods: dict[str, PodFacts] = {}
    streams: dict[str, LogStream] = {}
    unseen_pods: bool = False  # Some pod came and went unwatched, and its output is not in the archive.
    job_condition: str = ""
    job_generation: int = 0  # With `job_suspended`, it tells of a run that began and ended unwatched.
    job_suspended: bool = False
    unseen_seconds: float = 0.0  # How long such runs held their GPUs, by Kueue's count.
    pods_made: int = 0  # By the Job's own count, which includes pods that nobody saw.

    outcome: Outcome | None = None
    finalized: bool = False
    progressed: bool = False  # It got further than any attempt before it.
    loss_told_by: list[str] = []  # The tasks that have run their callback for its loss.
    copies_unread: bool = False  # The pods' copies could not be read when the archive's gaps were to be filled.
    cleanup_error: str = ""  # Why the clean-up is left to the janitor.
    job_left: bool = False  # Its Job could not be deleted, and may never finish.
    cleaned_up: bool = False
    retries_blocked: bool = False
    results_deleted: bool = False

    @property
    def phase(self) -> Phase:
        reached = (True, self.submitted_at, self.outcome, self.finalized, self.cleaned_up)
        return max(phase for phase in Phase if reached[phase])

    @property
    def is_over(self) -> bool:
        """Nobody need wait for it any longer."""
        return self.cleaned_up or bool(self.cleanup_error)

    @property
    def is_at_gate(self) -> bool:
        """It has had to wait there, and has not been admitted since."""
        return bool(self.wait and self.wait.reason == Reason.CAPACITY_GATE and not self.outcome)

    @property
    def queue_key(self) -> str:
        return self.first_attempt or self.id

    @property
    def training_id(self) -> str:
        """The same for all the attempts that go on from each other's files."""
        return self.resumes or self.queue_key

    @property
    def backend_ref(self) -> str:
        return f"{self.namespace}/{self.id}"

    def job_field(self, name: str) -> Any:
        """One field, for callers that need not load the job's class."""
        return self.job.get(name, FORMAT_1_DEFAULTS.get(name))

    def set_owner(self, owner: TaskRef) -> None:
        self.owner = owner

    def set_origin(self, origin: TaskRef) -> None:
        self.origin = origin

    def set_secret(self, name: str, masked: list[str], access_key_digest: str = "", now: float | None = None) -> None:
        self.secret, self.masked, self.access_key_digest, self.secret_made_at = name, masked, access_key_digest, now

    def wait_at_gate(self, message: str, now: float) -> None:
        if not self.job_uid and not self.outcome:
            self.set_wait(Wait("queue", Reason.CAPACITY_GATE, message), now)

    def admit(self, nodes: list[str], at: float) -> None:
        if not self.job_uid and at != self.admitted_at:
            self.lapsed_reservations += self.admitted_at is not None
            self.admitted_at, self.preferred_nodes, self.wait = at, sorted(set(nodes)), None
            self.size = len(nodes) or None

    def avoid(self, blamed_nodes: list[str], must: bool) -> None:
        if not self.job_uid:
            self.blamed_nodes, self.must_avoid_blamed = blamed_nodes, must

    def detach(self) -> None:
        self.detached = True

    def set_kueue_queue(self, name: str) -> None:
        self.job = self.job | {"queue": {"kueue": name}}

    def add_helper(self, helper: "Attempt") -> None:
        ids = self.log_readers if helper.role == Role.LOG_READER else self.helpers
        if helper.id not in ids:
            ids.append(helper.id)

    def mark_staged(self, job_changes: dict[str, Any], now: float) -> None:
        """A helper's time was no wait for GPUs, so queue_timeout counts from `now`."""
        self.job, self.inputs_ready, self.waiting_since = self.job | job_changes, True, now

    def mark_code_in_results(self, _: None, now: float) -> None:
        self.code_in_results, self.waiting_since = True, now

    def mark_probed(self, nccl_env: dict[str, str], now: float) -> None:
        self.nccl_env, self.probed_at = nccl_env, now
        if self.helpers:
            self.waiting_since = now

    def adopt_job(self, uid: str, *, suspended: bool = False) -> None:
        """`suspended` is how the Job was created."""
        if not self.job_uid:
            self.job_uid, self.job_generation, self.job_suspended = uid, 1, suspended

    def mark_submitted(self, now: float) -> None:
        self.submitted_at = self.submitted_at or now

    def set_wait(self, wait: Wait | None, now: float) -> None:
        """None says that every rank runs."""
        if wait and not wait.continues(self.wait):
            self.wait_changed_at = now
        if not wait or wait.is_about_pods:
            self.obstacle = wait
        self.wait = wait
        self.waiting_since = (self.waiting_since or now) if wait else None

    def end(self, outcome: Outcome) -> None:
        """The first outcome stands, so a Job that a cancel has deleted is not taken for one that vanished."""
        self.outcome = self.outcome or outcome

    def stop(self, outcome: Outcome) -> None:
        self.end(outcome)
        self.retries_blocked = True

    def finalize(self, outcome: Outcome, archive: ArchiveState, ended_at: float, progressed: bool = False) -> None:
        if not self.finalized:
            self.progressed = progressed
            self.streams, self.unseen_pods, self.copies_unread = archive
            self.outcome, self.ended_at, self.wait, self.finalized = outcome, ended_at, None, True

    def mend_archive(self, archive: ArchiveState) -> None:
        if self.copies_unread:
            self.streams, self.unseen_pods, self.copies_unread = archive

    def leave_job(self) -> None:
        self.job_left = True

    def postpone_cleanup(self, error: str) -> None:
        self.cleanup_error = "" if self.cleaned_up else error

    def give_up_cleanup(self) -> None:
        self.leave_job()
        self.mark_cleaned_up()

    def mark_cleaned_up(self) -> None:
        self.cleaned_up, self.cleanup_error = True, ""

    def link_retry(self, retry_id: str) -> None:
        if not self.retries_blocked:
            self.retried_by = self.retried_by or retry_id

    def mark_loss_told(self, by: str) -> None:
        self.loss_told_by = sorted({*self.loss_told_by, by})

    def mark_results_deleted(self) -> None:
        self.results_deleted = True
