"""A TrainJob, laid over its runtime: the template of a JobSet, with a policy that names the framework."""

import math
import re

from tao_airflow.job.documents.nested import Json
from tao_airflow.job.documents.validation import validated
from tao_airflow.job.kubeflow import schema
from tao_airflow.job.kubeflow.draft import Draft
from tao_airflow.job.kubeflow.mpi import add_mpi, joined_pod
from tao_airflow.job.kubeflow.pods import add_pod, gpus_of, main_of, pod_of
from tao_airflow.job.kubeflow.policies import add_control, add_metadata, add_retries
from tao_airflow.job.kubeflow.replica_jobs import TORCHRUN_ALIASES
from tao_airflow.job.overlay_merge import merge_overlay
from tao_airflow.job.quantity import parse_quantity

_NODE, _LAUNCHER = "node", "launcher"
_USE_INPUTS = "Remove it, and fetch the data with the job's `inputs`, which take hf:// and s3:// addresses."
# What these ask for holds for every job.
_FULFILLED = ("replicatedJobs", "network", "successPolicy", "startupPolicy", "template")


def assumed_runtime(spec: schema.TrainSpec) -> tuple[str, schema.RuntimeSpec]:
    """The framework of a runtime that is not at hand, and one like those that Kubeflow ships for it."""
    name, trainer = spec.runtimeRef.name, spec.trainer
    is_mpi = re.search(r"\bmpi(?:run|exec)\b", " ".join(trainer.command + trainer.args if trainer else ()))
    framework = "mpi" if is_mpi else next((each for each in ("jax", "xgboost", "flux") if each in name), "torch")
    jobs = [{"name": job} for job in (_NODE, _LAUNCHER)[: 2 if is_mpi else 1]]
    fields = {"mlPolicy": {framework: {}}, "template": {"spec": {"replicatedJobs": jobs}}}
    return framework, validated(schema.RuntimeSpec, fields, "The runtime")


def add_train_job(draft: Draft, spec: schema.TrainSpec, runtime: schema.RuntimeSpec) -> None:
    policy, trainer = runtime.mlPolicy or schema.MlPolicy(), spec.trainer or schema.Trainer()
    draft.set(num_nodes=trainer.numNodes or policy.numNodes)
    add_metadata(draft, {"labels": spec.labels, "annotations": spec.annotations})
    if spec.initializer:
        draft.faults.append(f"spec.initializer runs jobs of its own before the training. {_USE_INPUTS}")
    of_torch = (policy.torch and policy.torch.model_extra) or ()
    for key in [*(policy.model_extra or ()), *(f"torch.{key}" for key in of_torch)]:
        draft.faults.append(f"The runtime's mlPolicy.{key} is not supported. Use a plain torch, jax or mpi runtime.")
    pods = _pods(draft, spec, runtime, (_NODE, _LAUNCHER) if policy.mpi else (_NODE,))
    own = schema.plain(trainer)
    common = {key: own[key] for key in ("image", "env") if key in own}
    resources = {"resources": own["resourcesPerNode"]} if "resourcesPerNode" in own else {}
    command = {key: own[key] for key in ("command", "args") if own.get(key)}
    if policy.mpi:
        worker, launcher = _with(pods[_NODE], common | resources), _with(pods[_LAUNCHER], common | command)
        pod = joined_pod(draft, launcher, worker, launcher_works=False)
        asked = trainer.numProcPerNode or ""
        # Where a TrainJob gives resources, Kubeflow counts only the GPUs among those.
        usual = (
            policy.mpi.numProcPerNode if policy.mpi.numProcPerNode > 1 else gpus_of(resources or main_of(pod))[1] or 1
        )
        add_mpi(draft, pod, policy.mpi, int(asked) if asked.isdecimal() else usual)
    else:
        pod = _with(pods[_NODE], common | resources | command)
        if policy.torch:
            _add_torch(draft, main_of(pod), trainer.numProcPerNode or policy.torch.numProcPerNode or "auto")
        elif trainer.numProcPerNode:
            draft.notes.append("trainer.numProcPerNode is not used, as the runtime starts one process in each pod.")
        if policy.jax is not None:
            draft.set(launcher="jax")
            draft.operator_variables |= {"JAX_COORDINATOR_ADDRESS", "JAX_NUM_PROCESSES", "JAX_PROCESS_ID"}
    add_pod(draft, pod, "spec.trainer")
    add_control(draft, spec, "spec")
    for scheduler, settings in runtime.podGroupPolicy.items():
        if scheduler == "volcano":
            draft.fields.setdefault("queue", {"volcano": "default"})
        if scheduler != "volcano" or settings:
            draft.notes.append(f"The settings of podGroupPolicy.{scheduler} are not used. All pods start together.")


def _with(pod: Json, main: Json) -> Json:
    return merge_overlay(pod, {"spec": {"containers": [{"name": main_of(pod)["name"], **main}]}})


def _pods(draft: Draft, spec: schema.TrainSpec, runtime: schema.RuntimeSpec, names: tuple[str, ...]) -> dict[str, Json]:
    """The pod of each replicated job, with the TrainJob's patches."""
    patches = [each.trainingRuntimeSpec.template for each in spec.runtimePatches if each.trainingRuntimeSpec]
    layers = [layer for each in (runtime.template, *patches) if each for layer in _layers(draft, schema.plain(each))]
    for override in map(schema.plain, spec.podTemplateOverrides):
        layers += [(target["name"], override) for target in override.pop("targetJobs")]
    pods: dict[str, Json] = {name: {} for name in names}
    for name, layer in layers:
        if name in pods:
            pods[name] = merge_overlay(pods[name], layer)
        else:
            fix = _USE_INPUTS if "initializer" in name else f"Keep only {' and '.join(names)}."
            draft.faults.append(f"The runtime's job {name} cannot run beside the training's pods. {fix}")
    return {name: pod_of(validated(schema.PodTemplate, pod, "The runtime"), _NODE) for name, pod in pods.items()}


def _layers(draft: Draft, job_set: Json) -> list[tuple[str, Json]]:
    add_metadata(draft, job_set.get("metadata", {}))
    spec, layers = job_set.get("spec", {}), []
    policy = spec.get("failurePolicy")
    if isinstance(policy, dict) and isinstance(policy.get("maxRestarts"), int):
        add_retries(draft, policy.pop("maxRestarts"), "failurePolicy.maxRestarts")
    unused = [key for key, value in spec.items() if value not in ({}, False)]
    for job in spec.get("replicatedJobs", ()):
        template = job.get("template", {})
        add_metadata(draft, template.get("metadata", {}))
        if job.get("replicas", 1) != 1:
            draft.faults.append(f"The runtime's job {job['name']} has replicas. Remove that, and set trainer.numNodes.")
        unused += template.get("spec", {})
        layers.append((job["name"], template.get("spec", {}).get("template", {})))
    draft.notes += [f"The runtime's {key} is not used." for key in unused if key not in _FULFILLED]
    return layers


def _add_torch(draft: Draft, main: Json, processes: str) -> None:
    draft.operator_variables |= {*TORCHRUN_ALIASES, "PET_NPROC_PER_NODE"}
    if draft.fields["num_nodes"] == 1:
        draft.aliases |= TORCHRUN_ALIASES
    if processes in ("auto", "cpu") and not gpus_of(main)[1]:
        resources = main.get("resources", {})
        cores = [parse_quantity(resources.get(key, {}).get("cpu", 0)) for key in ("requests", "limits")]
        count = math.ceil(cores[0] or cores[1])
        processes = str(count) if count > 1 else "auto"
    if processes != "auto":  # Every job gets a process for each GPU, and one without any.
        draft.env_vars["PET_NPROC_PER_NODE"] = processes
