"""The parts of an attempt, each about one concern. In run.json their fields stand side by side, under `name`."""

from msgspec import Struct, field


class SecretFacts(Struct, frozen=True):
    """A retry takes over the Secret of the attempt before it. A trial may borrow its sweep's, a helper its job's."""

    name: str = field(default="", name="secret")  # Empty until it exists, and where the job needs none.
    masked: list[str] = []  # Which of its variables are credentials.
    made_at: float | None = field(default=None, name="secret_made_at")
    # Its references have had values, so one without is an outage and no mistake.
    was_checked: bool = field(default=False, name="secrets_checked")
    access_key_digest: str = ""  # Tells the key that it was given for its results from any other.

    @property
    def is_looked_up(self) -> bool:
        return bool(self.name or self.made_at)


class EarlierAttempts(Struct, frozen=True):
    retries_used: int = 0
    gpu_seconds: float = field(default=0.0, name="earlier_gpu_seconds")
    seconds: dict[str, float] = field(default_factory=dict, name="earlier_seconds")  # The parts of their goodput.
    reached: dict[str, list[int]] = {}  # Their furthest step and epoch.
    refused_checkpoints: list[str] = []  # One resumed from each and failed at once. See `PodFacts.resumed`.
    diverged_checkpoints: list[str] = []  # The job that this one resumes saved them after it had diverged.
    has_unended_pods: bool = False  # One was never seen to end, and may still run on a node that is cut off.
    have_never_run: bool = False  # It is certain that none started its command.
    preemptions: int = 0
    unsaved_ends: int = 0  # How many ran, and ended without a last save.
    checkpoint: str = field(default="", name="earlier_checkpoint")  # The last that they left, within the results.
    cost: float | None = field(default=None, name="earlier_cost")


class Avoidance(Struct, frozen=True):
    """The nodes that it keeps off. It only prefers others where it fits nowhere else."""

    own_nodes: list[str] = field(default_factory=list, name="avoid_nodes")  # Those that its earlier attempts blamed.
    must_avoid_own: bool = field(default=True, name="must_avoid")
    blamed_nodes: list[str] = []  # Those that all jobs avoided when it was submitted.
    must_avoid_blamed: bool = True

    @property
    def note(self) -> str:
        """To follow the reason for a wait, since these nodes may well be free."""
        nodes = sorted({*self.own_nodes * self.must_avoid_own, *self.blamed_nodes * self.must_avoid_blamed})
        return f" It avoids {', '.join(nodes)}, as `tao-airflow nodes` explains." if nodes else ""


class Admission(Struct, frozen=True):
    not_before: float = 0.0  # The end of its back-off.
    at: float | None = field(default=None, name="admitted_at")
    lapsed_reservations: int = 0
    preferred_nodes: list[str] = []  # Where the gate reserved its GPUs.
    size: int | None = None  # For how many pods. It is None where the gate cannot see the nodes.


class JobFacts(Struct, frozen=True):
    """What was last seen of its Job."""

    condition: str = field(default="", name="job_condition")
    # These two tell of a run that began and ended unwatched.
    generation: int = field(default=0, name="job_generation")
    suspended: bool = field(default=False, name="job_suspended")
    unseen_seconds: float = 0.0  # How long such runs held their GPUs, by Kueue's count.
    pods_made: int = 0  # By the Job's own count, which includes pods that nobody saw.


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


class ArchiveState(Struct, frozen=True):
    streams: dict[str, LogStream] = {}
    unseen_pods: bool = False  # Some pod came and went unwatched, and its output is not in the archive.
    copies_unread: bool = False  # The pods' copies were not read when the archive's gaps were to be filled.


class Cleanup(Struct, frozen=True):
    is_done: bool = field(default=False, name="settled")
    error: str = field(default="", name="cleanup_error")  # Why it is left to the janitor.
    job_left: bool = False  # Its Job could not be deleted, and may never finish.
