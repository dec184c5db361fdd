"""The kinds that list replicas by role: PyTorchJob, TFJob, JAXJob and MPIJob."""

from collections.abc import Mapping

from tao_airflow.job.documents.nested import Json
from tao_airflow.job.kubeflow import schema
from tao_airflow.job.kubeflow.draft import Draft
from tao_airflow.job.kubeflow.mpi import add_mpi, joined_pod
from tao_airflow.job.kubeflow.pods import add_pod, differences, gpus_of, main_of, pod_of, take_port
from tao_airflow.job.kubeflow.policies import add_run_policy, note_clean_up

TORCHRUN_ALIASES = {
    "PET_NNODES": "NNODES",
    "PET_NODE_RANK": "NODE_RANK",
    "PET_MASTER_ADDR": "MASTER_ADDR",
    "PET_MASTER_PORT": "MASTER_PORT",
}
_UNSUPPORTED_ROLES = {
    "PS": "asks for parameter servers, which never end and differ from the workers. Remove PS, and train with "
    "MultiWorkerMirroredStrategy.",
    "Evaluator": "runs beside the training in a role of its own. Remove it, and evaluate in a job that follows.",
}


def _check_roles(draft: Draft, replicas: Mapping[str, schema.Replica], key: str, roles: tuple[str, ...]) -> None:
    """All of `roles` but Worker lead the job."""
    for role in [role for role in replicas if role not in roles]:
        why = _UNSUPPORTED_ROLES.get(role, f"is no role of this kind. Use {' or '.join(roles)}.")
        draft.faults.append(f"{key}.{role} {why}")
    if sum(each.replicas for role, each in replicas.items() if role in roles and role != "Worker") > 1:
        draft.faults.append(f"{key} has more than one {' or '.join(roles[:-1])}. Keep one, and add workers.")


def _common_pod(
    draft: Draft, replicas: Mapping[str, schema.Replica], key: str, roles: tuple[str, ...], main: str, port: str
) -> tuple[Json, str]:
    """The pod that all replicas share, and where it stands."""
    _check_roles(draft, replicas, key, roles)
    pods = {role: pod_of(replicas[role].template, main) for role in [r for r in roles if r in replicas] or replicas}
    ports = [take_port(pod, port) for pod in pods.values()]
    draft.set(num_nodes=sum(replicas[role].replicas for role in pods), master_port=next(filter(None, ports), None))
    (first, pod), *others = pods.items()
    for role, other in others:
        if found := list(differences(pod, other)):
            draft.faults.append(
                f"{key}.{first} and {role} differ in {', '.join(found[:5])}, but all pods of a job are alike. "
                "Give both the same template, and let the program tell them apart by $NODE_RANK."
            )
    return pod, f"{key}.{first}"


def add_pytorch_job(draft: Draft, spec: schema.PyTorchSpec) -> None:
    replicas, elastic = spec.pytorchReplicaSpecs, spec.elasticPolicy
    draft.set(master_port=23456)
    pod, where = _common_pod(draft, replicas, "pytorchReplicaSpecs", ("Master", "Worker"), "pytorch", "pytorchjob-port")
    processes = (elastic and elastic.nProcPerNode) or spec.nprocPerNode or "auto"
    if processes != "auto" or not gpus_of(main_of(pod))[1]:  # With GPUs, every job gets a process for each.
        draft.env_vars["PET_NPROC_PER_NODE"] = processes
    draft.operator_variables |= {"PET_NPROC_PER_NODE", "PET_NNODES"}
    if "Master" in replicas:
        draft.operator_variables |= {"MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE"}
        draft.aliases["RANK"] = "NODE_RANK"
    if elastic:
        _add_elastic_policy(draft, elastic)
    elif "Master" in replicas:
        draft.operator_variables |= TORCHRUN_ALIASES.keys()
        draft.aliases["WORLD_SIZE"] = "NNODES"
        if draft.fields["num_nodes"] == 1:
            draft.aliases |= TORCHRUN_ALIASES
        if processes.isdecimal() and int(processes) > 1:
            draft.set(pre_commands=["export WORLD_SIZE=$((NNODES * PET_NPROC_PER_NODE))"])
    elif draft.fields["num_nodes"] == 1:
        draft.aliases["PET_NNODES"] = "NNODES"
    add_pod(draft, pod, where)
    add_run_policy(draft, spec.runPolicy, replicas.values())


def _add_elastic_policy(draft: Draft, policy: schema.ElasticPolicy) -> None:
    replicas = draft.fields["num_nodes"]
    least = policy.minReplicas or policy.maxReplicas or replicas
    most = policy.maxReplicas or least
    draft.set(min_nodes=least, num_nodes=most, master_port=policy.rdzvPort)
    variables = {
        "PET_MAX_RESTARTS": "" if policy.maxRestarts is None else str(policy.maxRestarts),
        "PET_RDZV_ID": policy.rdzvId,
        "PET_RDZV_CONF": ",".join(f"{each.key}={each.value}" for each in policy.rdzvConf),
    }
    draft.env_vars |= {name: value for name, value in variables.items() if value}
    if most == 1:  # One node needs no rendezvous, but a command may name it.
        draft.aliases["PET_NNODES"] = "NNODES"
        draft.env_vars["PET_RDZV_BACKEND"] = "c10d"
        draft.env_vars["PET_RDZV_ENDPOINT"] = f"localhost:{draft.fields['master_port']}"
    draft.operator_variables |= {*draft.env_vars, "PET_RDZV_BACKEND", "PET_RDZV_ENDPOINT"}
    if policy.metrics or replicas != most:
        unused = "replicas and elasticPolicy.metrics do" if policy.metrics else "replicas does"
        draft.notes.append(f"{unused} not size the job. It runs on as many nodes as are free, from {least} to {most}.")
    chosen = {"rdzvBackend": policy.rdzvBackend != "c10d", "rdzvHost": policy.rdzvHost, "standalone": policy.standalone}
    for key in filter(chosen.get, chosen):
        draft.faults.append(f"elasticPolicy.{key} cannot be chosen: the first pod holds a c10d rendezvous. Remove it.")


def add_tf_job(draft: Draft, spec: schema.TensorFlowSpec) -> None:
    replicas, roles = spec.tfReplicaSpecs, ("Chief", "Master", "Worker")
    draft.set(launcher="tensorflow", master_port=2222)
    pod, where = _common_pod(draft, replicas, "tfReplicaSpecs", roles, "tensorflow", "tfjob-port")
    for leader in replicas.keys() & roles[:2]:
        draft.env_vars["TAO_TF_FIRST_TASK"] = leader.lower()
    if draft.fields["num_nodes"] > 1:
        draft.operator_variables.add("TF_CONFIG")
    if spec.enableDynamicWorker:
        draft.faults.append("enableDynamicWorker needs parameter servers. Remove it, and give a fixed number.")
    add_pod(draft, pod, where)
    add_run_policy(draft, spec.runPolicy, replicas.values())


def add_jax_job(draft: Draft, spec: schema.JaxSpec) -> None:
    draft.set(launcher="jax", master_port=6666)
    pod, where = _common_pod(draft, spec.jaxReplicaSpecs, "jaxReplicaSpecs", ("Worker",), "jax", "jaxjob-port")
    draft.operator_variables |= {"COORDINATOR_ADDRESS", "COORDINATOR_PORT", "NUM_PROCESSES", "PROCESS_ID"}
    add_pod(draft, pod, where)
    add_run_policy(draft, spec.runPolicy, spec.jaxReplicaSpecs.values())


def add_mpi_job(draft: Draft, spec: schema.MpiSpec) -> None:
    replicas = spec.mpiReplicaSpecs
    _check_roles(draft, replicas, "mpiReplicaSpecs", ("Launcher", "Worker"))
    if "Launcher" not in replicas:
        draft.faults.append("mpiReplicaSpecs.Launcher is missing. Add it, with mpirun as its command.")
        return
    pods = {role: pod_of(each.template, spec.mainContainer) for role, each in replicas.items()}
    pod = joined_pod(draft, pods["Launcher"], pods.get("Worker"), launcher_works=spec.runLauncherAsWorker)
    draft.set(num_nodes=replicas["Worker"].replicas + spec.runLauncherAsWorker if "Worker" in replicas else 1)
    add_mpi(draft, pod, spec, spec.slotsPerWorker)
    draft.env_vars["K_MPI_JOB_ROLE"] = "launcher"
    draft.operator_variables.add("K_MPI_JOB_ROLE")
    add_pod(draft, pod, "mpiReplicaSpecs.Launcher")
    add_run_policy(draft, spec.runPolicy, replicas.values())
    note_clean_up(draft, spec.cleanPodPolicy)
