"""What the main container is started with: its arguments, its variables and the files of its ConfigMap."""

import posixpath
import shlex
from dataclasses import dataclass, field

from tao_airflow.job.checkpoint_patterns import is_pattern
from tao_airflow.job.clouds import in_bucket
from tao_airflow.job.documents.formats import dump_document
from tao_airflow.job.model import TaoJob
from tao_airflow.job.requirements import asks_for_packages
from tao_airflow.pod.code import path_in_results, travels_in_config_maps
from tao_airflow.pod.command import full_command, may_hide_a_crash, on_term
from tao_airflow.pod.data import holds
from tao_airflow.pod.launchers import RENDEZVOUS_CONF, mpi_port, torchrun_variables
from tao_airflow.pod.requirements import requirements_variables
from tao_airflow.pod.resuming import (
    FRAMEWORK_HOOK_FILES,
    HOOK_FILES,
    RULE_FILES,
    earlier_variables,
    hook_variables,
    owner_variables,
    rule_variables,
)
from tao_airflow.pod.templates import script, zipped_scripts
from tao_airflow.scheduling.capacity.node_versions import MinimumVersions
from tao_airflow.settings import Settings
from tao_airflow.state.attempt import Attempt, Role
from tao_airflow.state.reasons import STILL_SECONDS
from tao_airflow.training.gpus.samples import SAMPLE_SECONDS
from tao_airflow.training.tao.in_pod import action_variables, listed_patterns, resuming, superseded_pattern
from tao_airflow.training.tao.spec.prepare import prepare_spec, status_path, substitute
from tao_airflow.transfers.instructions import CONFIG, WORK, exclusions, scratch_inputs

_FETCH_FILES = ("rclone.sh", "hubs.sh", "fingerprint.sh", "sources.sh", "copies.sh", "edits.sh", "fetch.sh")
_HELPER_FILES = {
    Role.NCCL_PROBE: ("nccl_probe.py",),
    Role.PATH_PROBE: ("path_probe.sh",),
    Role.STAGING: _FETCH_FILES,
    Role.DATA_LISTER: ("fingerprint.sh", "list-data.sh"),
    Role.LOG_READER: ("rclone.sh", "idle.sh"),
    Role.RESULTS_REMOVER: ("rclone.sh", "remove.sh"),
    Role.CODE_WRITER: ("rclone.sh", "idle.sh"),
    Role.RESULTS_READER: ("rclone.sh", "idle.sh"),
    Role.SHELL: ("idle.sh",),
    Role.RESULTS_CHECKER: ("rclone.sh", "contents.sh"),
}
_WITH_RESULTS = (Role.JOB, Role.SHELL)
# Ranks that share no folder cannot leave word of their end, so they stay in DNS until its cache has seen them.
_LINGER_SECONDS = 35
_METRICS_FILE = "TAO_METRICS_FILE"
_TICK_SECONDS = 60


@dataclass
class PodSetup:
    args: list[str]
    env: dict[str, str]
    files: dict[str, str]
    binary_files: dict[str, str] = field(default_factory=dict)

    def add_part(self, part: str, *scripts: str, **env: str) -> None:
        """Switch on one of the wrapper's parts, `templates/pod/part-<part>.sh`, with the scripts that it needs."""
        self.files |= {name: script(name) for name in (f"part-{part}.sh", *scripts)}
        self.env["TAO_RUN_PARTS"] = f"{self.env.get('TAO_RUN_PARTS', '')} {part}".strip()
        self.env |= env


def results_in_pod(attempt: Attempt) -> str:
    if attempt.role not in _WITH_RESULTS:
        return f"{WORK}/helper"
    return f"{WORK}/results" if in_bucket(attempt.results_dir) else attempt.results_dir


def logs_folder(attempt: Attempt) -> str:
    """Where the pods keep their own copies of their output, as users find it."""
    return f"{attempt.results_dir}/tao-logs/{attempt.id}"


def needs_fetching(job: TaoJob, attempt: Attempt) -> bool:
    return attempt.role in _WITH_RESULTS and (bool(scratch_inputs(job)) or in_bucket(attempt.results_dir))


def set_up_pod(job: TaoJob, attempt: Attempt, settings: Settings, minimums: MinimumVersions | None) -> PodSetup:
    job = resuming(job) if attempt.number > 1 or attempt.resumes or job.resume else job
    results = results_in_pod(attempt)
    values = {"config_path": f"{WORK}/spec.{job.config_format}", "job_id": attempt.id, "results_dir": results}
    command = full_command(job, values if attempt.role == Role.JOB else {})
    setup = PodSetup(
        args=[command] if isinstance(command, str) else command,
        env=_variables(job, attempt, values),
        files={"run.sh": script("run.sh")},
    )
    if isinstance(command, str):
        setup.env |= {"TAO_RUN_SCRIPT": "1", "TAO_RUN_ON_TERM": on_term(command)}
    if attempt.role == Role.JOB and may_hide_a_crash(command):
        setup.add_part("script", "bash-env.sh", "hook_crashes.py")
    _add_files(setup, job, values)
    _add_code(setup, attempt)
    if asks_for_packages(job.requirements):
        setup.add_part("requirements", "requirements.py", **requirements_variables(job, attempt))
        setup.files["requirements.txt"] = "\n".join(job.requirements)
    for name in (*_FETCH_FILES * needs_fetching(job, attempt), *_HELPER_FILES.get(attempt.role, ())):
        setup.files[name] = script(name)
    if attempt.role == Role.JOB and in_bucket(attempt.results_dir):
        _add_upload(setup, job, attempt, settings)
    if held := holds(job, attempt):
        setup.add_part("data", TAO_RUN_HOLDS="\n".join(held))
    if attempt.secret.masked:
        setup.add_part("mask", "mask.py", TAO_RUN_MASK=" ".join(attempt.secret.masked))
    if minimums and job.gpu_count:
        required = [word for word in ("driver", "CUDA") if word.lower() in minimums.enforced]
        versions = {"TAO_RUN_MIN_DRIVER": minimums.driver, "TAO_RUN_MIN_CUDA": minimums.cuda}
        setup.add_part("host", **versions, TAO_RUN_REQUIRED=" ".join(required))
    if job.num_nodes > 1:
        setup.add_part("ranks", TAO_RUN_PEER_TIMEOUT=str(round(job.start_timeout)))
    if attempt.role == Role.JOB:
        _add_reporting(setup, job, attempt, values)
        _add_signs_of_life(setup, job)
        _add_gpus(setup, job)
    _add_launcher(setup, job)
    if job.exit_code_file:
        setup.env["TAO_RUN_EXIT_CODE_FILE"] = posixpath.join(results, substitute(job.exit_code_file, values))
    return setup


def _add_signs_of_life(setup: PodSetup, job: TaoJob) -> None:
    stall_timeout = job.hang_timeouts.get("stall_timeout")
    if job.log_metrics:
        setup.add_part("heartbeat", TAO_RUN_HEARTBEAT="1" if (stall_timeout or 8) < 8 else "2", TAO_RUN_BARS="1")
    elif stall_timeout:
        setup.add_part("heartbeat", TAO_RUN_HEARTBEAT=str(max(int(stall_timeout / 4), 1)))
    if variables := life_variables(job):
        setup.add_part("life", **variables)


def life_variables(job: TaoJob) -> dict[str, str]:
    """For `part-life.sh`. It is empty for a job that no hang ends."""
    timeouts, is_waived = job.hang_timeouts.values(), "never" in (job.stall_timeout, job.progress_timeout)
    if is_waived and not timeouts:
        return {}
    variables = {
        "TAO_RUN_TICK": str(max(int(min([_TICK_SECONDS, *(each / 4 for each in timeouts)])), 1)),
        "TAO_RUN_STILL": "0" if is_waived else str(STILL_SECONDS),
        "TAO_RUN_HAS_TIMEOUT": "1" * bool(timeouts),
        "TAO_RUN_HAS_GPUS": "1" * bool(job.gpu_count),
    }
    return {name: value for name, value in variables.items() if value}


def _add_gpus(setup: PodSetup, job: TaoJob) -> None:
    if job.gpu_count:
        setup.add_part("gpus", TAO_RUN_GPUS=str(job.gpu_count), TAO_RUN_GPU_TICK=str(SAMPLE_SECONDS))
        if job.gpu_resource == "nvidia.com/gpu":
            setup.env["TAO_RUN_WHOLE_GPUS"] = "1"


def _add_launcher(setup: PodSetup, job: TaoJob) -> None:
    if job.is_elastic:
        setup.add_part("elastic", TAO_RUN_RDZV_CONF=RENDEZVOUS_CONF)
    if job.launcher == "mpi":
        setup.add_part("mpi", "mpi.py", TAO_RUN_MPI_PORT=str(mpi_port(job)))
    elif job.launcher:
        setup.add_part("cluster", f"hook_{job.launcher}.py", "hook_sigterm.py", TAO_RUN_FRAMEWORK=job.launcher)


def _add_code(setup: PodSetup, attempt: Attempt) -> None:
    if attempt.code:
        in_results = "" if travels_in_config_maps(attempt.code) else path_in_results(attempt.code)
        setup.add_part("code", TAO_RUN_CODE=in_results, TAO_RUN_CODE_SHA256=attempt.code.sha256)


def _add_reporting(setup: PodSetup, job: TaoJob, attempt: Attempt, values: dict[str, str]) -> None:
    if status_file := status_path(job, values):
        setup.add_part("status", "records.sh", TAO_RUN_STATUS_FILE=status_file)
        if job.success_states:
            setup.env["TAO_RUN_SUCCESS_STATES"] = "\n".join(job.success_states)
    if variables := action_variables(job, values, attempt.first_id if job.resume else attempt.training_id):
        setup.add_part("action", *RULE_FILES, **variables, **rule_variables(attempt, superseded_pattern(job, values)))
        if patterns := listed_patterns(job, values):
            setup.add_part("files", TAO_RUN_LISTED="\n".join(patterns))
    else:
        pattern = str(job.checkpoint) if is_pattern(job.checkpoint) else ""
        setup.add_part("checkpoints", *RULE_FILES, **rule_variables(attempt, pattern))
    setup.add_part("owner", "owner.sh", **owner_variables(attempt))
    if variables := earlier_variables(job, attempt, values["results_dir"]):
        setup.add_part("earlier", **variables)
    if job.cache:
        setup.add_part("cache", "contents.sh")
    setup.add_part("metrics")
    setup.add_part("hooks", *HOOK_FILES, **hook_variables(job, attempt))
    if job.framework_hooks:  # Zipped, since etcd holds a copy for each job.
        setup.binary_files["hooks.zip"] = zipped_scripts(*FRAMEWORK_HOOK_FILES)
    if _METRICS_FILE not in job.secrets:
        setup.env.setdefault(_METRICS_FILE, f"{values['results_dir']}/metrics-{attempt.training_id}.jsonl")


def _add_upload(setup: PodSetup, job: TaoJob, attempt: Attempt, settings: Settings) -> None:
    setup.add_part(
        "upload",
        "upload.sh",
        "upload-peers.sh",
        "upload-links.sh",
        "restore.sh",
        TAO_RUN_UPLOAD_TO=attempt.results_dir,
        TAO_RUN_UPLOAD_PATIENCE=str(round(settings.outage_timeout)),
        TAO_RUN_EXCLUDES="\n".join(exclusions(job.upload_excludes)),
    )
    if job.num_nodes > 1:
        setup.env["TAO_RUN_LINGER"] = str(_LINGER_SECONDS)


def _variables(job: TaoJob, attempt: Attempt, values: dict[str, str]) -> dict[str, str]:
    shape = {
        "NNODES": str(job.num_nodes),
        "NPROC_PER_NODE": str(max(job.gpu_count, 1)),
        "MASTER_PORT": str(job.master_port),
    }
    if job.num_nodes > 1:
        # TAO reads WORLD_SIZE as the number of nodes, and takes its presence for a multi-node run.
        shape |= {"WORLD_SIZE": str(job.num_nodes), "NUM_GPU_PER_NODE": str(job.gpu_count)}
        shape |= {"MASTER_ADDR": f"{attempt.id}-0.{attempt.id}"}
    else:
        shape |= {"NODE_RANK": "0", "MASTER_ADDR": "127.0.0.1"}
    if attempt.role in _WITH_RESULTS:
        shape |= torchrun_variables(job, attempt.id)
    if attempt.role == Role.SHELL:  # It leaves nothing among the results.
        shape |= {"TAO_RUN_LOGS_IN": f"{WORK}/helper", _METRICS_FILE: f"{WORK}/metrics.jsonl"}
    defaults = {"PYTHONUNBUFFERED": "1"} | shape | (attempt.preparation.nccl_env or {})
    own = {name: substitute(value, values) for name, value in job.env_vars.items()}
    # A plain variable would hide the Secret's.
    usual = {name: value for name, value in defaults.items() if name not in job.secrets}
    return {"TAO_JOB_ID": attempt.id, "TAO_RESULTS_ROOT": values["results_dir"]} | usual | own


def _add_files(setup: PodSetup, job: TaoJob, values: dict[str, str]) -> None:
    def in_results(path: str) -> str:
        return shlex.quote(posixpath.join(values["results_dir"], path))

    steps = [f"mkdir -p {in_results(folder)}" for folder in job.output_folders]
    if job.spec is not None:
        name = posixpath.basename(values["config_path"])
        setup.files[name] = dump_document(prepare_spec(job, values), job.config_format)
        steps.append(f"cat {CONFIG}/{name} >{WORK}/{name}")  # TAO rewrites its spec in place.
    for number, (destination, content) in enumerate(job.supporting_files.items()):
        setup.binary_files[f"file-{number}"] = content
        # Every rank writes it, so each moves a finished copy into place.
        target = in_results(destination)
        draft = f'{target}."$TAO_RUN_POD"'
        steps.append(f"mkdir -p {in_results(posixpath.dirname(destination))}")
        steps += [f"cat {CONFIG}/file-{number} >{draft}", f"chmod +x {draft}", f"mv {draft} {target}"]
    if steps:
        setup.files["prepare.sh"] = "\n".join(steps) + "\n"
        setup.env["TAO_RUN_PREPARE"] = "1"
