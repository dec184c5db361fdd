"""The causes that Kubernetes or the pod's wrapper reports. Those in the output are in `log_rules.yaml`."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from tao_airflow.job.containers import FETCH_CONTAINER
from tao_airflow.state.attempt import PodFacts
from tao_airflow.state.reasons import Reason
from tao_airflow.state.record import ErrClass

_NVIDIA_RUNTIME = re.compile(r"nvidia-(?:container-(?:cli|runtime|toolkit)|ctk|cdi-hook)[: ]|CDI device")
_RESUMES = "Save checkpoints often; a new attempt (`infra_retries`) resumes from the last one."


@dataclass(frozen=True)
class PodRule:
    applies: Callable[[PodFacts], bool]
    reason: Reason
    err_class: ErrClass
    message: str
    suggestion: str
    retriable: bool = False
    blames_node: bool = False


def _failed_fetch(pod: PodFacts, exit_code: int) -> bool:
    """Only our own container of that name reports its lines."""
    return (pod.container, pod.exit_code) == (FETCH_CONTAINER, exit_code) and pod.lines is not None and not pod.stopped


POD_RULES = (
    PodRule(
        lambda pod: pod.reason == "DeadlineExceeded",
        Reason.RUN_TIMEOUT,
        "ERR_PROGRAM",
        "The job ran for longer than run_timeout.",
        "Raise `run_timeout`, or train for fewer epochs.",
    ),
    PodRule(
        lambda pod: pod.disruption.startswith("Preemption") or pod.reason == "Preempting",
        Reason.PREEMPTED,
        "ERR_INFRA",
        "The pod was preempted for one of higher priority.",
        f"Give the job a higher `priority_class`. {_RESUMES}",
        retriable=True,
    ),
    PodRule(
        lambda pod: (
            pod.disruption in ("DeletionByTaintManager", "DeletionByPodGC")
            or pod.reason in ("NodeLost", "NodeShutdown", "Shutdown", "Terminated")
            # How the runtime reports a container that it finds dead after a reboot.
            or (pod.reason == "Unknown" and pod.lines is None)
        ),
        Reason.NODE_LOST,
        "ERR_INFRA",
        "The pod's node went away or stopped answering.",
        f"Check the node. {_RESUMES}",
        retriable=True,
        blames_node=True,
    ),
    PodRule(
        lambda pod: pod.reason == "Evicted" and re.search("exceed(s|ed) (the|its local)", pod.message) is not None,
        Reason.STORAGE_LIMIT,
        "ERR_PROGRAM",
        "The pod wrote more to local storage than its limit.",
        "Write to a volume instead, or raise that limit (`shm_size`, or ephemeral-storage in `pod_overlay`).",
    ),
    PodRule(
        lambda pod: pod.reason == "Evicted",
        Reason.EVICTED,
        "ERR_INFRA",
        "The kubelet evicted the pod because its node ran short.",
        f"Set `memory` to what the job really uses. {_RESUMES}",
        retriable=True,
        blames_node=True,
    ),
    PodRule(
        lambda pod: bool(pod.disruption), Reason.EVICTED, "ERR_INFRA", "The pod was evicted.", _RESUMES, retriable=True
    ),
    PodRule(
        lambda pod: pod.reason.endswith(("AdmissionError", "AffinityError", "NodeAffinity")) or "OutOf" in pod.reason,
        Reason.ADMISSION_ERROR,
        "ERR_INFRA",
        "The kubelet could not give the pod what it was scheduled for.",
        "Check the node's GPUs with nvidia-smi, and its device plugin.",
        retriable=True,
        blames_node=True,
    ),
    PodRule(
        lambda pod: pod.reason == "OOMKilled" and pod.exit_code != 0,
        Reason.OOM_KILLED,
        "ERR_INFRA",
        "The job ran out of host memory.",
        "Raise `memory`, or set `max_memory` to have it retried with more. Data-loader workers and /dev/shm count.",
    ),
    PodRule(
        lambda pod: pod.reason in ("StartError", "ContainerCannotRun") and bool(_NVIDIA_RUNTIME.search(pod.message)),
        Reason.GPU_RUNTIME_ERROR,
        "ERR_INFRA",
        "The NVIDIA runtime could not start the container.",
        "Check the node's driver and Container Toolkit against what the image needs.",
        retriable=True,
        blames_node=True,
    ),
    PodRule(
        lambda pod: pod.reason in ("StartError", "ContainerCannotRun"),
        Reason.START_ERROR,
        "ERR_PROGRAM",
        "The container could not be started.",
        "The image needs /bin/sh and the usual small tools (coreutils or busybox), and the node's architecture.",
    ),
    PodRule(
        lambda pod: pod.note == "PeerNotFound",
        Reason.PEER_NOT_FOUND,
        "ERR_INFRA",
        "A rank's host name never resolved.",
        "Check the cluster's DNS, and that no NetworkPolicy blocks it. If ranks start slowly, raise `start_timeout`.",
        retriable=True,
    ),
    PodRule(
        lambda pod: pod.note == "ResultsNotWritable",
        Reason.RESULTS_NOT_WRITABLE,
        "ERR_PROGRAM",
        "The results folder cannot be written.",
        "Make it writable for the image's user, or set securityContext.fsGroup in `pod_overlay`.",
    ),
    PodRule(
        lambda pod: pod.note == "NoPython",
        Reason.START_ERROR,
        "ERR_PROGRAM",
        "mpirun cannot reach the other pods.",
        "Use an image that has python3 on its PATH.",
    ),
    PodRule(
        lambda pod: pod.note == "BadCode",
        Reason.BAD_CODE,
        "ERR_PROGRAM",
        "The job's code could not be put in place.",
        "Use an image with tar or python3, and leave the folder .tao in the results alone.",
    ),
    PodRule(
        lambda pod: _failed_fetch(pod, 65),
        Reason.BAD_INPUT,
        "ERR_PROGRAM",
        "An input or the results prefix cannot be used.",
        "Correct what the line names, in `inputs` or in the bucket.",
    ),
    PodRule(
        lambda pod: _failed_fetch(pod, 69),
        Reason.FETCH_FAILED,
        "ERR_INFRA",
        "The job's data could not be fetched.",
        "Check that the node reaches the endpoint, and has disk space for the inputs and the earlier results.",
        retriable=True,
    ),
    PodRule(
        lambda pod: pod.note == "UploadFailed",
        Reason.UPLOAD_FAILED,
        "ERR_INFRA",
        "The command succeeded, but its last results were lost with the pod.",
        "Check the bucket, its quota and the credentials. A new attempt resumes from what was uploaded before.",
        retriable=True,
    ),
    PodRule(
        lambda pod: pod.note == "StatusFailure",
        Reason.STATUS_FAILURE,
        "ERR_PROGRAM",
        "The command exited 0, but its status file reports a failure.",
        "Read the end of the log, and status.json in the results folder.",
    ),
    PodRule(
        lambda pod: pod.note == "AlreadyTrained",
        Reason.ALREADY_TRAINED,
        "ERR_PROGRAM",
        "TAO found a finished training in the results folder, and made no new model.",
        "Use `results_root`, which gives each job a folder of its own. To train that model on, raise train.num_epochs; "
        "to use it as it is, give it to a pipeline as `from_checkpoint`.",
    ),
)
# Only where the output shows no crash that the command went on to hide.
INTERRUPTED = PodRule(
    lambda pod: pod.note == "Interrupted",
    Reason.INTERRUPTED,
    "ERR_INFRA",
    "TAO was interrupted before it had finished, as by a signal to its trainer.",
    f"Look for what ends processes on that node, such as earlyoom or an administrator. {_RESUMES}",
    retriable=True,
)
TERMINATED = replace(INTERRUPTED, message="torchrun was sent SIGTERM, although its pod was not being stopped.")
DELETED = PodRule(
    lambda pod: True,
    Reason.POD_DELETED,
    "ERR_INFRA",
    "The pod was deleted while the job ran.",
    f"To stop a job, use `tao-airflow cancel` or mark its task failed. {_RESUMES}",
    retriable=True,
)
HIDDEN_CRASH = PodRule(
    lambda pod: pod.note == "HiddenCrash",
    Reason.HIDDEN_CRASH,
    "ERR_PROGRAM",
    "The script exited 0, but a program in it crashed.",
    "Fix the crash. If the script is meant to go on after it, write `|| true` behind that program.",
)
