"""The keys of Kubeflow's kinds. Of a pod only those are named that conversion reads; the API server checks the rest."""

from typing import Annotated, Any, Generic, Literal, TypeVar

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field

from tao_airflow.job.documents.nested import Json
from tao_airflow.job.documents.validation import StrictModel
from tao_airflow.job.quantity import parse_quantity
from tao_airflow.job.values import Flag, Line, Text, read_text, whole

Spec = TypeVar("Spec", bound=StrictModel)
Count = Annotated[int, whole(0)]
Positive = Annotated[int, whole(1)]


def _read_quantity(value: Any) -> str:
    try:
        parse_quantity(text := read_text(value).strip())
    except ValueError:
        raise ValueError("must be a quantity such as 8, 500m or 16Gi.") from None
    return text


def _read_processes(value: Any) -> str:
    text = read_text(value).strip()
    if text not in ("auto", "cpu", "gpu") and not (text.isdecimal() and len(text) < 6 and int(text)):
        raise ValueError("must be a number above 0, auto, cpu or gpu.")
    return text


_Quantities = dict[str, Annotated[str, BeforeValidator(_read_quantity)]]
_Processes = Annotated[str, BeforeValidator(_read_processes)]


class _Open(StrictModel):
    model_config = ConfigDict(extra="allow")


def plain(part: StrictModel) -> Json:
    return part.model_dump(exclude_unset=True)


class Metadata(_Open):
    name: Line | None = None
    generateName: Line | None = None
    namespace: Line | None = None
    labels: dict[str, Text] = Field(default_factory=dict)
    annotations: dict[str, Text] = Field(default_factory=dict)


class _Variable(StrictModel):
    name: Line
    value: Text = ""
    valueFrom: dict[str, Json] | None = None


class _Resources(StrictModel):
    requests: _Quantities = Field(default_factory=dict)
    limits: _Quantities = Field(default_factory=dict)
    claims: list[Json] = Field(default_factory=list)


class _Mount(_Open):
    name: Line
    mountPath: Line


class _Port(_Open):
    containerPort: Positive


class _Process(StrictModel):
    image: Line | None = None
    command: list[Text] = Field(default_factory=list)
    args: list[Text] = Field(default_factory=list)
    env: list[_Variable] = Field(default_factory=list)


class _Container(_Process, _Open):
    name: Line
    resources: _Resources | None = None
    volumeMounts: list[_Mount] = Field(default_factory=list)
    ports: list[_Port] = Field(default_factory=list)


class _Volume(_Open):
    name: Line
    persistentVolumeClaim: Json | None = None
    nfs: Json | None = None
    emptyDir: Json | None = None


class _Named(StrictModel):
    name: Line


class _PodSpec(_Open):
    containers: list[_Container] = Field(default_factory=list)
    initContainers: list[_Container] = Field(default_factory=list)
    volumes: list[_Volume] = Field(default_factory=list)
    imagePullSecrets: list[_Named] = Field(default_factory=list)


class PodTemplate(StrictModel):
    metadata: Metadata | None = None
    spec: _PodSpec | None = None


class Replica(StrictModel):
    replicas: Count = 1
    restartPolicy: Literal["Always", "OnFailure", "Never", "ExitCode"] | None = None
    template: PodTemplate


def _by_role(replicas: dict[str, Replica]) -> dict[str, Replica]:
    """The operators take a role in any case."""
    roles = {"PS" if role.lower() == "ps" else role.capitalize(): each for role, each in replicas.items()}
    if len(roles) < len(replicas):
        raise ValueError("names a role twice. Keep one.")
    if not any(each.replicas for each in roles.values()):
        raise ValueError("has no replicas. Give at least one.")
    return {role: each for role, each in roles.items() if each.replicas}


_Replicas = Annotated[dict[str, Replica], AfterValidator(_by_role)]


class SchedulingPolicy(StrictModel):
    minAvailable: Count | None = None
    queue: Line | None = None
    minResources: Json | None = None
    priorityClass: Line | None = None
    scheduleTimeoutSeconds: Count | None = None


class Control(StrictModel):
    activeDeadlineSeconds: Count | None = None
    suspend: Flag = False
    managedBy: Line | None = None


class RunPolicy(Control):
    cleanPodPolicy: Literal["All", "Running", "None"] | None = None
    ttlSecondsAfterFinished: Count | None = None
    backoffLimit: Count | None = None
    schedulingPolicy: SchedulingPolicy | None = None


class _Setting(StrictModel):
    key: Line
    value: Text


class ElasticPolicy(StrictModel):
    minReplicas: Positive | None = None
    maxReplicas: Positive | None = None
    rdzvBackend: Line = "c10d"
    rdzvPort: Positive | None = None
    rdzvHost: Line | None = None
    rdzvId: Line | None = None
    rdzvConf: list[_Setting] = Field(default_factory=list)
    standalone: Flag = False
    nProcPerNode: _Processes | None = None
    maxRestarts: Count | None = None
    metrics: list[Json] = Field(default_factory=list)


class PyTorchSpec(StrictModel):
    runPolicy: RunPolicy | None = None
    pytorchReplicaSpecs: _Replicas
    elasticPolicy: ElasticPolicy | None = None
    nprocPerNode: _Processes | None = None


class TensorFlowSpec(StrictModel):
    runPolicy: RunPolicy | None = None
    tfReplicaSpecs: _Replicas
    successPolicy: Literal["", "AllWorkers"] = ""
    enableDynamicWorker: Flag = False


class JaxSpec(StrictModel):
    runPolicy: RunPolicy | None = None
    jaxReplicaSpecs: _Replicas


class MpiOptions(StrictModel):
    mpiImplementation: Literal["OpenMPI", "MPICH", "Intel"] = "OpenMPI"
    sshAuthMountPath: Line | None = None


class MpiSpec(MpiOptions):
    runPolicy: RunPolicy | None = None
    mpiReplicaSpecs: _Replicas
    slotsPerWorker: Positive = 1
    runLauncherAsWorker: Flag = False
    launcherCreationPolicy: Literal["AtStartup", "WaitForWorkersReady"] | None = None
    cleanPodPolicy: Literal["All", "Running", "None"] | None = None
    mainContainer: Line | None = None


class _RuntimeRef(StrictModel):
    name: Line
    apiGroup: Literal["trainer.kubeflow.org"] | None = None
    kind: Literal["ClusterTrainingRuntime", "TrainingRuntime"] = "ClusterTrainingRuntime"


class Trainer(_Process):
    numNodes: Positive | None = None
    resourcesPerNode: _Resources | None = None
    numProcPerNode: _Processes | None = None


class _JobSpec(_Open):
    template: PodTemplate | None = None


class _JobTemplate(StrictModel):
    metadata: Metadata | None = None
    spec: _JobSpec | None = None


class ReplicatedJob(StrictModel):
    name: Line
    groupName: Line | None = None
    replicas: Count = 1
    dependsOn: list[Json] = Field(default_factory=list)
    template: _JobTemplate | None = None


class _JobSetSpec(_Open):
    replicatedJobs: list[ReplicatedJob] = Field(default_factory=list)


class JobSet(StrictModel):
    metadata: Metadata | None = None
    spec: _JobSetSpec | None = None


class _RuntimeSpecPatch(StrictModel):
    template: JobSet | None = None


class _RuntimePatch(StrictModel):
    manager: Line | None = None
    time: Line | None = None
    trainingRuntimeSpec: _RuntimeSpecPatch | None = None


class _PodOverride(PodTemplate):
    targetJobs: list[_Named]


class TrainSpec(Control):
    runtimeRef: _RuntimeRef
    trainer: Trainer | None = None
    initializer: Json | None = None
    runtimePatches: list[_RuntimePatch] = Field(default_factory=list)
    podTemplateOverrides: list[_PodOverride] = Field(default_factory=list)
    labels: dict[str, Text] = Field(default_factory=dict)
    annotations: dict[str, Text] = Field(default_factory=dict)


class _TorchPolicy(_Open):
    numProcPerNode: _Processes | None = None


class _MpiPolicy(MpiOptions):
    numProcPerNode: Positive = 1
    runLauncherAsNode: Flag = False


class MlPolicy(_Open):
    numNodes: Positive = 1
    torch: _TorchPolicy | None = None
    mpi: _MpiPolicy | None = None
    jax: Json | None = None


class RuntimeSpec(StrictModel):
    mlPolicy: MlPolicy | None = None
    podGroupPolicy: dict[Literal["volcano", "coscheduling"], Json] = Field(default_factory=dict)
    template: JobSet


class Manifest(StrictModel, Generic[Spec]):
    apiVersion: Line
    kind: Line
    metadata: Metadata | None = None
    status: Any = None
    spec: Spec
