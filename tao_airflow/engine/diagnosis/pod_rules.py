"""The causes that Kubernetes or the pod's wrapper reports. Those in the output are in `log_rules.yaml`."""

import re
from collections.abc import Callable

from msgspec.structs import replace

from tao_airflow.engine.diagnosis.log_rules import Rule
from tao_airflow.job.containers import FETCH_CONTAINER
from tao_airflow.state.pod_facts import PodFacts
from tao_airflow.state.reasons import Reason

_NVIDIA_RUNTIME = re.compile(r"nvidia-(?:container-(?:cli|runtime|toolkit)|ctk|cdi-hook)[: ]|CDI device")
UNSEEN_DISRUPTION = "Unknown"  # Only the Job tells of it.
_RESUMES = "Save checkpoints often; a new attempt (`infra_retries`) resumes from the last one."


class PodRule(Rule, frozen=True, kw_only=True):
    applies: Callable[[PodFacts], bool]


def _failed_fetch(pod: PodFacts, exit_code: int) -> bool:
    """Only our own container of that name reports its lines."""
    return (pod.container, pod.exit_code) == (FETCH_CONTAINER, exit_code) and pod.lines is not None and not pod.stopped


GPU_FAULT = PodRule(
    Reason.GPU_FAULT,
    "A GPU of the pod is faulty.",
    "Run on another node. Have this one checked (`nvidia-smi -q`, Xid lines in `dmesg`) and its GPU reset.",
    retry="elsewhere",
    applies=lambda pod: pod.note == "GpuFault",
)
POD_RULES = (
    PodRule(
        Reason.RUN_TIMEOUT,
        "The job ran for longer than run_timeout.",
        "Raise `run_timeout`, or train for fewer epochs.",
        applies=lambda pod: pod.reason == "DeadlineExceeded",
    ),
    GPU_FAULT,
    PodRule(
        Reason.GPU_FAULT,
        "The pod was evicted because one of its devices was tainted.",
        f"Have the device checked that the taint names. {_RESUMES}",
        retry=True,  # The taint itself keeps the next pod off it.
        applies=lambda pod: pod.disruption == "DeletionByDeviceTaintManager",
    ),
    PodRule(
        Reason.PREEMPTED,
        "The pod was preempted for one of higher priority.",
        f"Give the job a higher `priority_class`. {_RESUMES}",
        retry=True,
        applies=lambda pod: pod.disruption.startswith("Preemption") or pod.reason == "Preempting",
    ),
    PodRule(
        Reason.NODE_LOST,
        "The pod's node went away or stopped answering.",
        f"Check the node. {_RESUMES}",
        retry="elsewhere",
        applies=lambda pod: (
            pod.disruption in ("DeletionByTaintManager", "DeletionByPodGC")
            or pod.reason in ("NodeLost", "NodeShutdown", "Shutdown", "Terminated")
            # How the runtime reports a container that it finds dead after a reboot.
            or (pod.reason == "Unknown" and pod.lines is None)
        ),
    ),
    PodRule(
        Reason.STORAGE_LIMIT,
        "The pod wrote more to local storage than its limit.",
        "Write to a volume instead, or raise that limit (`shm_size`, or ephemeral-storage in `pod_overlay`).",
        applies=lambda pod: (
            pod.reason == "Evicted" and re.search("exceed(s|ed) (the|its local)", pod.message) is not None
        ),
    ),
    PodRule(
        Reason.EVICTED,
        "The kubelet evicted the pod because its node ran short.",
        f"Set `memory` to what the job really uses. {_RESUMES}",
        retry="elsewhere",
        applies=lambda pod: pod.reason == "Evicted",
    ),
    PodRule(
        Reason.EVICTED,
        "The pod was evicted, preempted or lost with its node. It was gone before anyone saw which.",
        _RESUMES,
        retry=True,
        applies=lambda pod: pod.disruption == UNSEEN_DISRUPTION,
    ),
    PodRule(Reason.EVICTED, "The pod was evicted.", _RESUMES, retry=True, applies=lambda pod: bool(pod.disruption)),
    PodRule(
        Reason.ADMISSION_ERROR,
        "The kubelet could not give the pod what it was scheduled for.",
        "Check the node's GPUs with nvidia-smi, and its device plugin.",
        retry="elsewhere",
        applies=lambda pod: (
            pod.reason.endswith(("AdmissionError", "AffinityError", "NodeAffinity")) or "OutOf" in pod.reason
        ),
    ),
    PodRule(
        Reason.OOM_KILLED,
        "The job ran out of host memory.",
        "Raise `memory`, or set `max_memory` to have it retried with more. Data-loader workers and /dev/shm count.",
        stated_class="ERR_INFRA",
        applies=lambda pod: pod.reason == "OOMKilled" and pod.exit_code != 0,
    ),
    PodRule(
        Reason.GPU_RUNTIME_ERROR,
        "The NVIDIA runtime could not start the container.",
        "Check the node's driver and Container Toolkit against what the image needs.",
        retry="elsewhere",
        applies=lambda pod: (
            pod.reason in ("StartError", "ContainerCannotRun") and bool(_NVIDIA_RUNTIME.search(pod.message))
        ),
    ),
    PodRule(
        Reason.START_ERROR,
        "The container could not be started.",
        "The image needs /bin/sh and the usual small tools (coreutils or busybox), and the node's architecture.",
        applies=lambda pod: pod.reason in ("StartError", "ContainerCannotRun"),
    ),
    PodRule(
        Reason.PEER_NOT_FOUND,
        "A rank's host name never resolved.",
        "Check the cluster's DNS, and that no NetworkPolicy blocks it. If ranks start slowly, raise `start_timeout`.",
        retry=True,
        applies=lambda pod: pod.note == "PeerNotFound",
    ),
    PodRule(
        Reason.RESULTS_NOT_WRITABLE,
        "The results folder cannot be written.",
        "Make it writable for the image's user, or set securityContext.fsGroup in `pod_overlay`.",
        applies=lambda pod: pod.note == "ResultsNotWritable",
    ),
    PodRule(
        Reason.START_ERROR,
        "mpirun cannot reach the other pods.",
        "Use an image that has python3 on its PATH.",
        applies=lambda pod: pod.note == "NoPython",
    ),
    PodRule(
        Reason.BAD_CODE,
        "The job's code could not be put in place.",
        "Use an image with tar or python3, and leave the folder .tao in the results alone.",
        applies=lambda pod: pod.note == "BadCode",
    ),
    PodRule(
        Reason.BAD_REQUIREMENTS,
        "The job's `requirements` could not be installed.",
        "Correct what pip names in `requirements`, or the index's address and credentials. A version must exist for "
        "the image's Python, and what needs a compiler is better put in the image.",
        applies=lambda pod: pod.note == "BadRequirements",
    ),
    PodRule(
        Reason.BAD_REQUIREMENTS,
        "The image cannot install the job's `requirements`.",
        "Use an image whose Python has pip 22.2 or newer, or put the packages in the image and remove the key.",
        applies=lambda pod: pod.note == "NoPip",
    ),
    PodRule(
        Reason.BAD_REQUIREMENTS,
        "A rank never learnt which versions of the `requirements` rank 0 had chosen.",
        "Keep the results in a bucket or on a volume that all nodes share, and leave the folder .tao there alone.",
        applies=lambda pod: pod.note == "NoPins",
    ),
    PodRule(
        "ServiceFault",
        "A service did not answer while the job's `requirements` were installed.",
        "Check that pods reach the package index. To use a mirror, put --index-url in `requirements`, or "
        "PIP_INDEX_URL in `env_vars` or `secrets`.",
        retry=True,
        applies=lambda pod: pod.note == "IndexUnreachable",
    ),
    PodRule(
        Reason.DATA_CHANGED,
        "An input is no longer as the job first saw it, and all its ranks and attempts must read one state.",
        "Run the job again, or go on with the new data by `rerun --resume`. An input on a volume keeps its state "
        "for the job, whatever happens in the bucket.",
        applies=lambda pod: pod.note == "DataChanged" or _failed_fetch(pod, 66),
    ),
    PodRule(
        Reason.BAD_INPUT,
        "An input or the results prefix cannot be used.",
        "Correct what the line names, in `inputs` or in the bucket.",
        applies=lambda pod: _failed_fetch(pod, 65),
    ),
    PodRule(
        Reason.FETCH_FAILED,
        "The job's data could not be fetched.",
        "Check that the node reaches the endpoint, and has disk space for the inputs and the earlier results.",
        retry=True,
        applies=lambda pod: _failed_fetch(pod, 69),
    ),
    PodRule(
        "Replaced",
        "A later attempt, or a job that resumes this one, has taken over its results.",
        "Only one of them can write there. Follow the later one, or rerun this one without --resume.",
        applies=lambda pod: pod.note == "Replaced",
    ),
    PodRule(
        Reason.UPLOAD_FAILED,
        "The command succeeded, but its last results were lost with the pod.",
        "Check the bucket, its quota and the credentials. A new attempt resumes from what was uploaded before.",
        retry=True,
        applies=lambda pod: pod.note == "UploadFailed",
    ),
    PodRule(
        Reason.STATUS_FAILURE,
        "The command exited 0, but its status file reports a failure.",
        "Read the end of the log, and status.json in the results folder.",
        applies=lambda pod: pod.note == "StatusFailure",
    ),
    PodRule(
        Reason.ALREADY_TRAINED,
        "The job found a finished training in the results folder, and made no new model.",
        "To train that model on, raise its number of epochs or steps. For a new model, use `results_root` without "
        "`resume`. To use the earlier one as it is, give it to a pipeline as `from_checkpoint`.",
        applies=lambda pod: pod.note == "AlreadyTrained",
    ),
    PodRule(
        Reason.EARLIER_CHECKPOINT,
        "The results folder already holds a checkpoint, so the command was not started. The checkpoint is untouched.",
        "For a new model, use `results_root`, which gives each job a folder of its own. To go on from that checkpoint, "
        "set `resume: true`.",
        applies=lambda pod: pod.note == "EarlierCheckpoint",
    ),
)
# Only where the output shows no crash that the command went on to hide.
INTERRUPTED = PodRule(
    Reason.INTERRUPTED,
    "TAO was interrupted before it had finished, as by a signal to its trainer.",
    f"Look for what ends processes on that node, such as earlyoom or an administrator. {_RESUMES}",
    retry=True,
    applies=lambda pod: pod.note == "Interrupted",
)
TERMINATED = replace(INTERRUPTED, summary="torchrun was sent SIGTERM, although its pod was not being stopped.")
DELETED = Rule(
    Reason.POD_DELETED,
    "The pod was deleted while the job ran.",
    f"To stop a job, use `tao-airflow cancel` or mark its task failed. {_RESUMES}",
    retry=True,
)
HIDDEN_CRASH = PodRule(
    Reason.HIDDEN_CRASH,
    "The script exited 0, but a program in it crashed.",
    "Fix the crash. If the script is meant to go on after it, write `|| true` behind that program.",
    applies=lambda pod: pod.note == "HiddenCrash",
)
