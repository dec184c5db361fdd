"""What is known about one attempt of a job beyond NVIDIA's record. Times are seconds since the epoch."""

from enum import IntEnum
from typing import Any, Self

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from tao_airflow.job.clouds import in_bucket
from tao_airflow.job.requester import DEFAULT_TEAM
from tao_airflow.state.attempt_parts import (
    Admission,
    ArchiveState,
    Avoidance,
    Cleanup,
    EarlierAttempts,
    JobFacts,
    SecretFacts,
)
from tao_airflow.state.code import Code
from tao_airflow.state.data import DataSet, Listing
from tao_airflow.state.gpus import GpuUse
from tao_airflow.state.migrations import FORMAT_1_DEFAULTS, with_retry_rules
from tao_airflow.state.outcome import Outcome, Wait
from tao_airflow.state.pod_facts import PodFacts
from tao_airflow.state.preparation import Preparation
from tao_airflow.state.reasons import OpenEnum, Reason
from tao_airflow.state.sites import ClusterRef, Site
from tao_airflow.state.task_ref import TaskRef
from tao_airflow.state.usage import Rate

FORMAT_VERSION = 1
_PARTS = ("preparation", "secret_facts", "earlier", "avoidance", "admission", "seen", "archive", "cleanup")


class Role(OpenEnum):
    """All but JOB are helpers, which are watched and diagnosed like a job, but have no record."""

    JOB = "job"
    PATH_PROBE = "path-probe"
    NCCL_PROBE = "nccl-probe"
    STAGING = "staging"
    DATA_LISTER = "data-lister"
    LOG_READER = "log-reader"
    RESULTS_REMOVER = "results-remover"
    CODE_WRITER = "code-writer"
    RESULTS_READER = "results-reader"
    SHELL = "shell"
    IMAGE_PROBE = "image-probe"
    RESULTS_CHECKER = "results-checker"


class Phase(IntEnum):
    """In order. An attempt that is stopped early skips from OPEN to ENDING."""

    OPEN = 0  # It has an id, and perhaps a Secret and a Job.
    SUBMITTED = 1  # All its objects exist.
    ENDING = 2  # Its outcome is decided, and its pods may still run.
    FINALIZED = 3  # Its logs and the cause are saved.
    CLEANED_UP = 4  # Nothing is left to do in the cluster.


class JobState(Struct, kw_only=True):
    """What a job's attempts have in common. A retry begins with all of it."""

    format_version: int = FORMAT_VERSION
    job: dict[str, Any]  # See `stored_job`.
    results_dir: str
    namespace: str
    cluster: ClusterRef
    cluster_fingerprint: list[str] = field(default_factory=list, name="cluster_marks")  # See `fingerprints`.
    sites: list[Site] = []  # In order of preference. Empty for a job with one cluster.
    origin: TaskRef | None = None
    owner: TaskRef | None = None  # The task whose end ends the job.
    user: str | None = None  # Who asked for it. Users know this as its owner.
    team: str = DEFAULT_TEAM
    first_attempt: str = ""  # Its id tells this job's files from an earlier job's in the same folder.
    first_requested_at: float | None = None  # A retry has its first attempt's place at the gate.
    resumes: str = ""  # The first attempt of an earlier job, whose checkpoints and metrics it takes for its own.
    resumed_from: str = ""  # The job that it goes on from. `resumes` names the first of such a chain.
    repeats_a_trainer: bool = False  # The same program has saved checkpoints in its folder before.
    runs_once: bool = True  # Not even a preemption starts it again.
    code: Code | None = None
    preparation: Preparation = Preparation()
    secret: SecretFacts = field(default=SecretFacts(), name="secret_facts")


class Attempt(JobState, kw_only=True):
    """Change it only in `update_attempt`, in ways that are safe to repeat and in a race, as its methods are."""

    id: str
    key: str  # The request that the id was derived from.
    role: Role = Role.JOB
    number: int = field(default=1, name="attempt")
    retry_of: str | None = None
    retried_by: str | None = None
    retries_blocked: bool = field(default=False, name="closed")
    submit_requested: bool = field(default=False, name="detached")  # No later task is going to submit it.
    is_unplaced: bool = False  # It waits at all its sites, and `cluster` is only the last or the first of them.
    is_given_up: bool = False  # Its cluster fell silent, and its pods may still run.
    helpers: list[str] = []
    log_readers: list[str] = []  # Whoever cleans up removes those whose starter died.
    job_uid: str | None = None
    overlay_gpus: int = 0  # What each pod asks for beyond the job's gpu_count.

    requested_at: float  # Before the wait at the gate.
    opened_at: float = 0.0
    submitted_at: float | None = None
    ended_at: float | None = None
    wait: Wait | None = None
    waiting_since: float | None = None  # None while it runs.
    wait_changed_at: float = 0.0
    obstacle: Wait | None = None  # What last kept its pods from starting, which a suspension would hide.
    pods: dict[str, PodFacts] = {}
    pods_seen_at: float = 0.0  # When they were last saved.
    gpus: GpuUse | None = None
    rates: dict[str, Rate] = {}  # By node.
    rates_are_final: bool = False

    outcome: Outcome | None = None
    late_stop: Outcome | None = None  # One that came after the outcome, and so only ruled out a retry.
    finalized: bool = field(default=False, name="sealed")
    progressed: bool = False  # It got further than any attempt before it.
    loss_told_by: list[str] = []  # The tasks that have run their callback for its loss.
    results_deleted: bool = False
    cached_from: str = ""  # The attempt whose results it hands on, having run nothing itself.
    wanted_by: list[str] = []  # The last jobs that were about to hand on its results.

    earlier: EarlierAttempts = EarlierAttempts()
    avoidance: Avoidance = Avoidance()
    admission: Admission = Admission()
    seen: JobFacts = JobFacts()
    archive: ArchiveState = ArchiveState()
    cleanup: Cleanup = Cleanup()

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        stored = with_retry_rules(stored)
        return msgspec.convert(stored | dict.fromkeys(_PARTS, stored), cls)

    def to_stored(self) -> dict[str, Any]:
        stored: dict[str, Any] = msgspec.to_builtins(self)
        for part in _PARTS:
            stored |= stored.pop(part)
        return stored

    @property
    def phase(self) -> Phase:
        reached = (True, self.submitted_at, self.outcome, self.finalized, self.cleanup.is_done)
        return max(phase for phase in Phase if reached[phase])

    @property
    def is_over(self) -> bool:
        """Nobody need wait for it any longer."""
        return self.cleanup.is_done or bool(self.cleanup.error)

    @property
    def is_due_for_submit(self) -> bool:
        """Whoever looks after the job is to submit it."""
        return self.phase == Phase.OPEN and (self.submit_requested or self.number > 1)

    @property
    def is_at_gate(self) -> bool:
        """It has had to wait there, and has not been admitted since."""
        return bool(self.wait and self.wait.reason == Reason.CAPACITY_GATE and not self.outcome)

    @property
    def waited_from(self) -> float:
        """When its wait for GPUs began."""
        return self.waiting_since or self.requested_at

    @property
    def first_id(self) -> str:
        """The job's name in the queue and in leases."""
        return self.first_attempt or self.id

    @property
    def training_id(self) -> str:
        """The same for all the attempts that go on from each other's files."""
        return self.resumes or self.first_id

    @property
    def backend_ref(self) -> str:
        return f"{self.namespace}/{self.id}"

    @property
    def may_move(self) -> bool:
        """Whether a retry can go on from its results on another cluster."""
        return bool(self.sites) and in_bucket(self.results_dir)

    @property
    def queue_keys(self) -> list[str]:
        return [self.first_id, *(self.key_at(site.name) for site in self.sites)]

    def key_at(self, name: str) -> str:
        """Its name in the queue of one of its sites, until it is placed."""
        return f"{self.first_id}@{name}"

    def site(self, name: str) -> Site:
        return next(site for site in self.sites if site.name == name)

    def at(self, site: Site) -> Self:
        """A copy, as it would be if it were placed there."""
        there = replace(self)
        there.go_to(site)
        return there

    def go_to(self, site: Site) -> None:
        job = site.fields_of(self.job)
        if site.cluster != self.cluster or self.number == 1:
            self.preparation = self.preparation.on_another_cluster(job)
            self.avoidance = Avoidance()
        self.cluster, self.namespace, self.cluster_fingerprint = site.cluster, site.namespace, site.fingerprint
        self.job, self.secret, self.is_unplaced = job, site.secret, False

    def change_site(self, name: str, /, **changes: Any) -> None:
        self.sites = [replace(site, **changes) if site.name == name else site for site in self.sites]

    def give_up(self, outcome: Outcome) -> None:
        if not self.outcome or self.outcome.provisional:
            self.outcome = outcome
        self.is_given_up = True
        self.leave_job()

    def job_field(self, name: str) -> Any:
        """One field, for callers that need not load the job's class."""
        return self.job.get(name, FORMAT_1_DEFAULTS.get(name))

    @property
    def gpus_per_pod(self) -> int:
        return int(self.job_field("gpu_count")) + self.overlay_gpus

    def set_owner(self, owner: TaskRef) -> None:
        self.owner = owner

    def set_secret(self, secret: SecretFacts) -> None:
        self.secret = secret

    def borrow_secret(self, secret: SecretFacts) -> None:
        if secret.is_looked_up and not self.secret.is_looked_up:
            self.secret = secret

    def request_submit(self) -> None:
        self.submit_requested = True

    def wait_at_gate(self, message: str, now: float) -> None:
        if not self.job_uid and not self.outcome:
            self.set_wait(Wait("queue", Reason.CAPACITY_GATE, message), now)

    def admit(self, nodes: list[str], at: float) -> None:
        if not self.job_uid and at != self.admission.at:
            lapsed = self.admission.lapsed_reservations + (self.admission.at is not None)
            self.admission = Admission(self.admission.not_before, at, lapsed, sorted(set(nodes)), len(nodes) or None)
            self.wait = None

    def avoid(self, avoidance: Avoidance) -> None:
        if not self.job_uid:
            self.avoidance = avoidance

    def set_kueue_queue(self, name: str) -> None:
        self.job = self.job | {"queue": {"kueue": name}}

    def prioritize(self, priority: int) -> None:
        self.job = self.job | {"priority": priority}

    def add_helper(self, helper: "Attempt") -> None:
        ids = self.log_readers if helper.role == Role.LOG_READER else self.helpers
        if helper.id not in ids:
            ids.append(helper.id)

    def mark_staged(self, job_changes: dict[str, Any], now: float) -> None:
        """A helper's time was no wait for GPUs, so queue_timeout counts from `now`."""
        self.job, self.waiting_since = self.job | job_changes, now
        self.preparation = replace(self.preparation, inputs_ready=True)

    def set_input_data(self, found: Listing) -> None:
        self.preparation = self.preparation.with_inputs(found)

    def mark_paths_listed(self, found: Listing, now: float) -> None:
        if not self.preparation.paths_listed:
            self.preparation = self.preparation.with_paths(found, self.number)
            self.waiting_since = max(now, self.admission.not_before)

    def mark_paths_listed_at_end(self, now: list[DataSet]) -> None:
        if not self.preparation.paths_listed_at_end:
            self.preparation = self.preparation.with_paths_at_end(now)

    def mark_wanted(self, by: str) -> None:
        self.wanted_by = list(dict.fromkeys([*self.wanted_by, by]))[-20:]

    def mark_code_in_results(self, _: None, now: float) -> None:
        self.preparation, self.waiting_since = replace(self.preparation, code_in_results=True), now

    def mark_probed(self, nccl_env: dict[str, str], now: float) -> None:
        self.preparation = replace(self.preparation, nccl_env=nccl_env, probed_at=now)
        if self.helpers:
            self.waiting_since = now

    def adopt_job(self, uid: str, *, suspended: bool = False) -> None:
        """`suspended` is how the Job was created."""
        if not self.job_uid:
            self.job_uid, self.seen = uid, JobFacts(generation=1, suspended=suspended)

    def count_gpus(self, asked_by_pod: int) -> None:
        self.overlay_gpus = max(asked_by_pod - self.job_field("gpu_count"), 0)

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

    def mark_pods_seen(self, now: float) -> None:
        self.pods_seen_at = max(self.pods_seen_at, now)

    def set_gpus(self, use: GpuUse) -> None:
        if not self.finalized:
            self.gpus = use

    def set_rates(self, rates: dict[str, Rate], *, are_final: bool = False) -> None:
        if not self.rates_are_final:
            self.rates, self.rates_are_final = rates, are_final

    def merge_seen(self, seen: JobFacts, archive: ArchiveState) -> None:
        """What one of several watchers has seen, which may be older than what is saved."""
        is_newer = seen.generation > self.seen.generation
        unseen_pods = self.archive.unseen_pods or (is_newer and archive.unseen_pods)
        self.archive = replace(self.archive, streams=archive.streams | self.archive.streams, unseen_pods=unseen_pods)
        self.seen = replace(
            seen if is_newer else self.seen,
            condition=seen.condition or self.seen.condition,
            pods_made=max(seen.pods_made, self.seen.pods_made),
            unseen_seconds=max(seen.unseen_seconds, self.seen.unseen_seconds) if unseen_pods else 0.0,
        )

    def end(self, outcome: Outcome) -> None:
        """The first outcome stands, so a Job that a cancel has deleted is not taken for one that vanished."""
        self.outcome = self.outcome or outcome

    def stop(self, outcome: Outcome) -> None:
        if self.outcome and not self.retries_blocked:
            self.late_stop = outcome
        self.end(outcome)
        self.retries_blocked = True

    def finalize(self, outcome: Outcome, archive: ArchiveState, ended_at: float, progressed: bool = False) -> None:
        if not self.finalized:
            self.archive, self.progressed = archive, progressed
            self.outcome, self.ended_at, self.wait, self.finalized = outcome, ended_at, None, True

    def note_report(self, pod: PodFacts) -> None:
        self.pods = self.pods | {pod.name: pod}

    def mend_archive(self, archive: ArchiveState) -> None:
        if self.archive.copies_unread:
            self.archive = archive

    def leave_job(self) -> None:
        self.cleanup = replace(self.cleanup, job_left=True)

    def postpone_cleanup(self, error: str) -> None:
        if not self.cleanup.is_done:
            self.cleanup = replace(self.cleanup, error=error)

    def give_up_cleanup(self) -> None:
        self.cleanup = Cleanup(is_done=True, job_left=True)

    def mark_cleaned_up(self) -> None:
        self.cleanup = replace(self.cleanup, is_done=True, error="")

    def link_retry(self, retry_id: str) -> None:
        if not self.retries_blocked:
            self.retried_by = self.retried_by or retry_id

    def mark_loss_told(self, by: str) -> None:
        self.loss_told_by = sorted({*self.loss_told_by, by})

    def mark_results_deleted(self) -> None:
        self.results_deleted = True
