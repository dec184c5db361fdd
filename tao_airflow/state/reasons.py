"""The words that say why a job waits or how it ended. They are stored, and users match on them."""

from enum import StrEnum
from typing import Self


class OpenEnum(StrEnum):
    """Also takes a value that it does not list, as a newer release may have stored."""

    @classmethod
    def _missing_(cls, value: object) -> Self:
        member = str.__new__(cls, value)
        member._name_ = member._value_ = str(value)
        return member


class Reason(OpenEnum):
    """`docs/troubleshooting.md` explains them. More, which only a log gives, are in `log_rules.yaml`."""

    # Waits
    BACKING_OFF = "BackingOff"
    CAPACITY_GATE = "CapacityGate"
    STARTING = "Starting"
    PULLING = "Pulling"
    INITIALIZING = "Initializing"
    QUEUED = "Queued"
    INADMISSIBLE = "Inadmissible"
    DEACTIVATED = "Deactivated"
    SUSPENDED = "Suspended"
    SCHEDULING_GATED = "SchedulingGated"
    WAITING_FOR_RESOURCES = "WaitingForResources"
    PARTLY_PLACED = "PartlyPlaced"
    SUSPENDED_FOR_GANG = "Yielded"
    UNSCHEDULABLE = "Unschedulable"
    QUOTA_EXCEEDED = "QuotaExceeded"
    FAILED_CREATE = "FailedCreate"
    MISSING_CLAIM = "MissingClaim"
    MISSING_SECRET = "MissingSecret"
    MISSING_SERVICE_ACCOUNT = "MissingServiceAccount"
    IMAGE_PULL = "ImagePull"
    IMAGE_PULL_DENIED = "ImagePullDenied"
    FAILED_MOUNT = "FailedMount"
    FAILED_ATTACH_VOLUME = "FailedAttachVolume"

    # Ends that are no failure
    COMPLETED = "Completed"
    CACHED = "Cached"
    CANCELED = "Canceled"
    TASK_CLEARED = "TaskCleared"
    TASK_STOPPED = "TaskStopped"
    EXECUTION_TIMEOUT = "ExecutionTimeout"
    ABANDONED = "Abandoned"
    DONE = "Done"
    PRUNED = "Pruned"
    BUDGET_SPENT = "BudgetSpent"
    CLUSTER_GONE = "ClusterGone"
    VANISHED = "Vanished"

    # Failures before the command ran
    PREFLIGHT_FAILED = "PreflightFailed"
    NOT_SUBMITTED = "NotSubmitted"
    QUEUE_TIMEOUT = "QueueTimeout"
    START_TIMEOUT = "StartTimeout"
    PODS_READY_TIMEOUT = "PodsReadyTimeout"
    POD_REFUSED = "PodRefused"
    IMAGE_NOT_FOUND = "ImageNotFound"
    START_ERROR = "StartError"
    GPU_RUNTIME_ERROR = "GpuRuntimeError"
    ADMISSION_ERROR = "AdmissionError"
    NCCL_PROBE_FAILED = "NcclProbeFailed"
    PEER_NOT_FOUND = "PeerNotFound"
    EARLIER_CHECKPOINT = "EarlierCheckpoint"
    BAD_CODE = "BadCode"
    BAD_REQUIREMENTS = "BadRequirements"
    BAD_INPUT = "BadInput"
    MISSING_INPUT = "MissingInput"
    DATA_CHANGED = "DataChanged"
    FETCH_FAILED = "FetchFailed"
    RESULTS_NOT_WRITABLE = "ResultsNotWritable"

    # Failures while it ran
    EVICTED = "Evicted"
    PREEMPTED = "Preempted"
    NODE_LOST = "NodeLost"
    POD_DELETED = "PodDeleted"
    POD_LOST = "PodLost"
    OOM_KILLED = "OOMKilled"
    STORAGE_LIMIT = "StorageLimit"
    RUN_TIMEOUT = "RunTimeout"
    STALL_TIMEOUT = "StallTimeout"
    PROGRESS_TIMEOUT = "ProgressTimeout"
    IDLE_GPUS = "IdleGpus"
    GPU_FAULT = "GpuFault"
    NCCL_TRANSPORT = "NcclTransport"
    NCCL_START_TIMEOUT = "NcclStartTimeout"
    NCCL_INTERFACE = "NcclInterface"
    NCCL_IMEX = "NcclImex"
    NCCL_PEER_ACCESS = "NcclPeerAccess"
    LOCKED_MEMORY = "LockedMemory"
    INTERRUPTED = "Interrupted"
    UPLOAD_FAILED = "UploadFailed"
    STATUS_FAILURE = "StatusFailure"
    ALREADY_TRAINED = "AlreadyTrained"
    NOT_SHIPPED = "NotShipped"
    HIDDEN_CRASH = "HiddenCrash"
    DIVERGED = "Diverged"
    EXIT_CODE = "ExitCode"

    # Failures of a trial or a sweep
    NO_METRIC = "NoMetric"
    TRIALS_FAILED = "TrialsFailed"


HANGS = (Reason.STALL_TIMEOUT, Reason.PROGRESS_TIMEOUT)
STILL_SECONDS = 3600  # Without a timeout, a job is hung after at least so long without any sign of life.
