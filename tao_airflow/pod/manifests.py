"""An attempt's Kubernetes objects. Preview, the capacity gate and submission all use this one rendering."""

from dataclasses import dataclass
from typing import Any

from tao_airflow.job.containers import MAIN_CONTAINER
from tao_airflow.job.credential_lint import lint
from tao_airflow.job.documents.nested import Json
from tao_airflow.job.model import TaoJob
from tao_airflow.job.overlay_merge import merge_overlay
from tao_airflow.pod import code
from tao_airflow.pod.affinity import avoiding, packing
from tao_airflow.pod.data import with_copies
from tao_airflow.pod.platforms import SAFE_TO_EVICT
from tao_airflow.pod.setup import needs_fetching, set_up_pod
from tao_airflow.pod.templates import manifest
from tao_airflow.scheduling.capacity.node_versions import MinimumVersions
from tao_airflow.settings import Settings
from tao_airflow.state import labels
from tao_airflow.state.attempt import Attempt, Role
from tao_airflow.transfers.containers import with_fetch
from tao_airflow.transfers.instructions import WORK, check_inputs, fetch_command, scratch_inputs

_NO_SCALE_DOWN = {SAFE_TO_EVICT: "false", "karpenter.sh/do-not-disrupt": "true"}
# A service mesh's proxy breaks the ranks' rendezvous.
_NO_MESH = {"labels": {"sidecar.istio.io/inject": "false"}, "annotations": {"linkerd.io/inject": "disabled"}}
# A helper that nobody watches must go away by itself. Staging can take days, and ends on its own.
# The NCCL probe may wait long for GPUs, so its deadline is its pods'.
_HELPER_DEADLINE_SECONDS = {
    Role.PATH_PROBE: 300,
    Role.LOG_READER: 3600,
    Role.RESULTS_REMOVER: 86400,
    Role.DATA_LISTER: 86400,
}
_HELPER_TTL_SECONDS = 3600
# An elastic job has no reason to wait Kubernetes' usual five minutes for a node to come back.
_SILENT_NODE_TAINTS, _SILENT_NODE_SECONDS = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"), 30
# A job gets its own once its logs are saved. An idle pod that has ended has lost its user.
_TTL_SECONDS = {Role.JOB: None, Role.CODE_WRITER: 0, Role.RESULTS_READER: 0, Role.SHELL: 0}


@dataclass(frozen=True)
class Manifests:
    job: Json
    owned_objects: list[Json]  # The ConfigMap and, for several nodes, the Service.

    @property
    def all(self) -> list[Json]:
        return [*self.owned_objects, self.job]


def labels_of(attempt: Attempt, store: str) -> dict[str, str]:
    return {
        "app.kubernetes.io/managed-by": "tao-airflow",
        labels.STORE: store,
        labels.JOB_ID: attempt.id,
        labels.FIRST_ATTEMPT: attempt.first_attempt or attempt.id,
        labels.ROLE: str(attempt.role),
    }


def render_manifests(
    job: TaoJob, attempt: Attempt, settings: Settings, *, store: str, minimums: MinimumVersions | None
) -> Manifests:
    check_inputs(job)
    setup = set_up_pod(job, attempt, settings, minimums)
    (volumes, mounts), (code_volumes, code_mounts) = _volumes(job), code.volumes_and_mounts(attempt)
    values = {
        "job": job,
        "name": attempt.id,
        "namespace": attempt.namespace,
        "labels": labels_of(attempt, store),
        **_queue_values(job),
        "helper_ttl": _TTL_SECONDS.get(attempt.role, _HELPER_TTL_SECONDS),
        "helper_deadline": _HELPER_DEADLINE_SECONDS.get(attempt.role),
        "parallelism": (job.is_elastic and attempt.admission.size) or job.num_nodes,
        "runtime_class": settings.runtime_class,
        "tolerations": _tolerations(job, attempt),
        "args": [kubelet_literal(word) for word in setup.args],
        "env": {name: kubelet_literal(value) for name, value in setup.env.items()},
        "secret": attempt.secret.name,
        "resources": _resources(job),
        "volumes": volumes + code_volumes,
        "mounts": with_copies(mounts, job, attempt) + code_mounts,
    }
    rendered = manifest("indexed-job" if job.num_nodes > 1 else "job", values)
    template = merge_overlay(rendered["spec"]["template"], {"metadata": _NO_MESH} if job.num_nodes > 1 else {})
    template = merge_overlay(template, job.pod_overlay)
    template = merge_overlay(template, {"metadata": {"labels": values["labels"]}})  # The watches select by these.
    if needs_fetching(job, attempt):
        words = fetch_command(job, attempt.results_dir, attempt.preparation.input_states)
        command = [kubelet_literal(word) for word in words]
        template["spec"] = with_fetch(template["spec"], settings.transfer_image, command)
    _hold_early_stop(template["spec"])
    _hide_gpus(template["spec"], job.gpu_resource)
    for nodes, must in (
        (attempt.avoidance.own_nodes, attempt.avoidance.must_avoid_own),
        (attempt.avoidance.blamed_nodes, attempt.avoidance.must_avoid_blamed),
    ):
        template = merge_overlay(template, {"spec": avoiding(template["spec"], nodes, must=must)})
    if job.gpu_count:
        template = merge_overlay(template, {"spec": packing(template["spec"], attempt.admission.preferred_nodes)})
    rendered["spec"]["template"] = template
    # Not through the template, as the scripts would take nearly half of the time.
    files = {"data": setup.files} | ({"binaryData": setup.binary_files} if setup.binary_files else {})
    services = [manifest("service", values)] if job.num_nodes > 1 else []
    return Manifests(rendered, [manifest("configmap", values) | files, *services])


def lint_manifest(manifest: Json, job: TaoJob) -> None:
    """The job itself has been checked. What it allows has other paths here."""
    if not job.allow_literals:
        lint(manifest)


def kubelet_literal(text: str) -> str:
    """The kubelet expands `$(NAME)` and halves `$$` in arguments and variables."""
    return text.replace("$", "$$")


def _resources(job: TaoJob) -> dict[str, Any]:
    asked = {job.gpu_resource: job.gpu_count, "cpu": job.cpu, "memory": job.memory}
    return {name: amount for name, amount in asked.items() if amount}


def _tolerations(job: TaoJob, attempt: Attempt) -> list[Json]:
    # Most clusters taint their GPU nodes so. Helpers go there too, where the image and the volumes are.
    keys = dict.fromkeys(("nvidia.com/gpu", job.gpu_resource)) if job.gpu_count or attempt.role != Role.JOB else {}
    own = {each.get("key") for each in job.tolerations}
    impatient = [
        {"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": _SILENT_NODE_SECONDS}
        for key in _SILENT_NODE_TAINTS
        if job.is_elastic and not own & {key, None}
    ]
    return [*({"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in keys), *impatient, *job.tolerations]


def _volumes(job: TaoJob) -> tuple[list[Json], list[Json]]:
    # A claim named twice in one pod never mounts, so its mounts share one volume.
    sources: list[Json] = []
    mounts = []
    for volume in job.volumes:
        source: Json = {"persistentVolumeClaim": {"claimName": volume.claim}}
        if volume.nfs:
            source = {"nfs": {"server": volume.nfs.server, "path": volume.nfs.path}}
        if source not in sources:
            sources.append(source)
        optional = {"subPath": volume.sub_path, "readOnly": volume.read_only}
        mount = {"name": f"tao-volume-{sources.index(source)}", "mountPath": volume.mount_path}
        mounts.append(mount | {key: value for key, value in optional.items() if value})
    mounts += [{"name": "tao-work", "mountPath": path, "subPath": at} for path, at in scratch_inputs(job).items()]
    return [{"name": f"tao-volume-{number}", **source} for number, source in enumerate(sources)], mounts


def workload_priority_class(job: TaoJob) -> str | None:
    """Kueue reads its label from the Job, and `pod_overlay` reaches only the pod."""
    overlaid = ((job.pod_overlay.get("metadata") or {}).get("labels") or {}).get(labels.KUEUE_PRIORITY)
    return (job.priority_class or overlaid) if job.kueue_queue else None


def _queue_values(job: TaoJob) -> dict[str, Any]:
    kueue, volcano = (job.queue.kueue, job.queue.volcano) if job.queue else (None, None)
    of_kueue = {labels.KUEUE_QUEUE: kueue, labels.KUEUE_PRIORITY: workload_priority_class(job)}
    return {
        "suspend": bool(kueue),
        "job_labels": {key: value for key, value in of_kueue.items() if value},
        "job_annotations": {"scheduling.volcano.sh/group-min-member": str(job.num_nodes)} if volcano else {},
        "pod_annotations": _NO_SCALE_DOWN | ({"scheduling.volcano.sh/queue-name": volcano} if volcano else {}),
    }


def _hold_early_stop(pod: Json) -> None:
    """A pod deleted while it was being created gets SIGTERM as it starts, before the wrapper can hear it."""
    listening = ["/bin/sh", "-c", f"until [ -e {WORK}/out ]; do sleep 0.1; done"]
    main = next(container for container in pod["containers"] if container["name"] == MAIN_CONTAINER)
    main["lifecycle"] = {"preStop": {"exec": {"command": listening}}} | main.get("lifecycle", {})


def _hide_gpus(pod: Json, gpu_resource: str) -> None:
    """CUDA images ask for all of the node's GPUs, and get them unless the device plugin says otherwise."""
    for kind in ("initContainers", "containers"):
        if isinstance(pod.get(kind), list):
            pod[kind] = [
                each if _may_see_gpus(each, gpu_resource) else _without_visible_gpus(each) for each in pod[kind]
            ]


def _may_see_gpus(container: Json, gpu_resource: str) -> bool:
    resources = container.get("resources") or {}
    asks = resources.get("claims") or any(
        name == gpu_resource or name.startswith("nvidia.com/") for name in resources.get("limits") or ()
    )
    return bool(asks) or any(
        variable.get("name") == "NVIDIA_VISIBLE_DEVICES" for variable in container.get("env") or ()
    )


def _without_visible_gpus(container: Json) -> Json:
    return merge_overlay(container, {"env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}]})
