"""A launcher and its workers as one kind of pod: the first worker also runs the launcher's command."""

import re

from tao_airflow.job.documents.nested import Json, walk
from tao_airflow.job.kubeflow.draft import Draft
from tao_airflow.job.kubeflow.pods import differences, gpus_of, main_of
from tao_airflow.job.kubeflow.schema import MpiOptions
from tao_airflow.job.overlay_merge import merge_overlay

_PLACEMENT = ("nodeSelector", "affinity", "tolerations", "topologySpreadConstraints")
_ONLY_WAITS = re.compile(r"(?:(?:\S*/)?(?:ba)?sh -c )?(?:exec )?(?:\S*/)?(?:sshd|sleep)\b[^;&|\n]*")
_NEEDS_SSH = re.compile(r"/etc/mpi/\w+|\bhorovodrun\b|\bplm_(?:rsh|ssh)_agent\b|^(?:\S*/)?deepspeed$")
_HOST_FILE = re.compile(
    r"(\bmpi(?:run|exec)\b(?:[^;&|\n]|\\\n)*?)[ \0]--?(?:hostfile|machinefile)[ \0=]/etc/mpi/hostfile(?![^\s\0])"
)
_HIDES_GPUS = ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES", "NVIDIA_DRIVER_CAPABILITIES")


def joined_pod(draft: Draft, launcher: Json, worker: Json | None, *, launcher_works: bool) -> Json:
    if worker is None:
        return launcher
    serving = " ".join(main_of(worker).pop("command", []) + main_of(worker).pop("args", []))
    if serving and not _ONLY_WAITS.fullmatch(serving.strip()):
        draft.faults.append(
            "The workers have a command that does more than start sshd, which is not needed here. "
            "Remove it, and put what it prepares in the job's pre_commands, which run on every pod."
        )
    for probe in ("readinessProbe", "livenessProbe", "startupProbe"):
        if main_of(worker).pop(probe, None):
            draft.notes.append(f"The workers' {probe} is left out, as they run no sshd.")
    if not launcher_works:
        _drop_what_only_a_launcher_needs(draft, launcher)
    elif any(differences(main_of(launcher).get("resources"), main_of(worker).get("resources"), ("resources",))):
        draft.faults.append("The launcher is a worker too, but has other resources. Give both the same.")
    volumes = [{each["name"]: each for each in pod["spec"].get("volumes", ())} for pod in (launcher, worker)]
    clashes = [f"the volume {name}" for name, each in volumes[0].items() if volumes[1].get(name, each) != each]
    without_volumes = launcher | {"spec": {key: value for key, value in launcher["spec"].items() if key != "volumes"}}
    if clashes := [*clashes, *differences(without_volumes, worker, shared_only=True)]:
        draft.faults.append(
            f"The launcher and the workers differ in {', '.join(clashes[:5])}, but the launcher's command runs in "
            "the first worker. Give both the same."
        )
    for part, other in ((launcher["spec"], worker["spec"]), (main_of(launcher), main_of(worker))):
        for key in {"tolerations", "envFrom"} & other.keys():
            part.pop(key, None)  # They are alike, and a merge would repeat them.
    return merge_overlay(worker, launcher)


def _drop_what_only_a_launcher_needs(draft: Draft, launcher: Json) -> None:
    main = main_of(launcher)
    dropped = [key for key in _PLACEMENT if launcher["spec"].pop(key, None)]
    dropped += ["resources"] if main.pop("resources", None) else []
    dropped += [each["name"] for each in main.get("env", ()) if each["name"] in _HIDES_GPUS]
    main["env"] = [each for each in main.get("env", ()) if each["name"] not in _HIDES_GPUS]
    if dropped:
        draft.notes.append(f"The launcher runs in the first worker, and so without its own {', '.join(dropped)}.")


def _drop_host_file(main: Json) -> None:
    """Kubeflow's SDK names it in every command. Ours lists the same hosts and slots, and is mpirun's default."""
    if main.get("command"):
        main["command"] = _HOST_FILE.sub(r"\1", "\0".join(main["command"] + main.pop("args", []))).split("\0")


def add_mpi(draft: Draft, pod: Json, options: MpiOptions, slots: int) -> None:
    draft.set(launcher="mpi")
    if slots != max(gpus_of(main_of(pod))[1], 1):
        draft.env_vars["TAO_MPI_SLOTS"] = str(slots)
    if options.mpiImplementation == "Intel":
        draft.faults.append("mpiImplementation Intel is not supported. Use an image with Open MPI or MPICH.")
    if options.sshAuthMountPath:
        draft.notes.append("sshAuthMountPath is not used, as mpirun reaches the pods without ssh.")
    _drop_host_file(main_of(pod))
    for at, text in walk(pod):
        if isinstance(text, str) and (found := _NEEDS_SSH.search(text)) and (text != "deepspeed" or at[-1] == 0):
            draft.faults.append(
                f"The launcher uses {found[0]}, which depends on the operator's ssh and host file. "
                "Start the program with plain mpirun, which is told the hosts."
            )
