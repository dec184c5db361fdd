"""From a pod template to a job's keys. What has no key of its own goes into `pod_overlay`."""

import re
from collections.abc import Iterator
from typing import Any

from tao_airflow.job.checks import RANK_VARIABLES
from tao_airflow.job.containers import MAIN_CONTAINER
from tao_airflow.job.documents.nested import Json, Location, pointer_of, walk
from tao_airflow.job.kubeflow.draft import Draft
from tao_airflow.job.kubeflow.references import as_command, as_value
from tao_airflow.job.kubeflow.schema import PodTemplate, plain
from tao_airflow.job.quantity import parse_quantity
from tao_airflow.job.values import normal_path

_POD_KEYS = {
    "nodeSelector": "node_selector",
    "tolerations": "tolerations",
    "serviceAccount": "service_account",
    "serviceAccountName": "service_account",
    "priorityClassName": "priority_class",
    "terminationGracePeriodSeconds": "grace_period",
    "activeDeadlineSeconds": "run_timeout",
}
_GPU = re.compile(r".+/(?:gpu(?:\.shared)?|mig-.+)")
_OPERATORS_LABEL = re.compile(r"(?:training\.kubeflow\.org|jobset\.sigs\.k8s\.io)/[\w.-]+")
_OF_EVERY_JOB = ("TAO_JOB_ID", "TAO_RESULTS_ROOT")


def pod_of(template: PodTemplate | None, main: str | None) -> Json:
    """A plain copy in which the main container stands first under our name, and `metadata` and `spec` exist."""
    pod: Json = {"metadata": {}, "spec": {}} | (plain(template) if template else {})
    containers = sorted(pod["spec"].get("containers", []), key=lambda each: each["name"] != main) or [{"name": main}]
    for _, value in walk(pod):
        if isinstance(value, dict) and "resource" in value and value.get("containerName") == containers[0]["name"]:
            value["containerName"] = MAIN_CONTAINER
    pod["spec"]["containers"] = [containers[0] | {"name": MAIN_CONTAINER}, *containers[1:]]
    pod["spec"].pop("restartPolicy", None)  # The operators put the replica's in its place.
    pod["metadata"] = {key: pod["metadata"][key] for key in ("labels", "annotations") if pod["metadata"].get(key)}
    return pod


def main_of(pod: Json) -> Json:
    container: Json = pod["spec"]["containers"][0]
    return container


def take_port(pod: Json, name: str) -> int | None:
    ports = main_of(pod).pop("ports", [])
    if others := [port for port in ports if port.get("name") != name]:
        main_of(pod)["ports"] = others
    return next((port["containerPort"] for port in ports if port.get("name") == name), None)


def differences(one: Any, other: Any, at: Location = (), *, shared_only: bool = False) -> Iterator[str]:
    """Where two pods differ. With `shared_only`, what just one of them has is no difference."""
    if at[-1:] == ("resources",):
        one, other = (_in_effect(each) if each else each for each in (one, other))
    if isinstance(one, dict) and isinstance(other, dict):
        for key in one | other:
            if not shared_only or (key in one and key in other):
                yield from differences(one.get(key), other.get(key), (*at, key), shared_only=shared_only)
    elif (left := _by_name(one, at)) is not None and (right := _by_name(other, at)) is not None:
        yield from differences(left, right, at, shared_only=shared_only and at[-1] != "volumes")
    elif one != other and {str(one), str(other)} - {"None", "[]", "{}"}:
        yield pointer_of(at).replace(f"containers.{MAIN_CONTAINER}.", "containers[0].")


def _in_effect(resources: Json) -> Json:
    """Kubernetes takes a limit for the request that is not given, and `1000m` for `1`."""
    limits = resources.get("limits", {})
    amounts = {"limits": limits, "requests": limits | resources.get("requests", {})}
    parsed = {key: {name: parse_quantity(amount) for name, amount in each.items()} for key, each in amounts.items()}
    return resources | _without_empty(parsed)


def _by_name(entries: Any, at: Location) -> Json | None:
    key = "mountPath" if at[-1:] == ("volumeMounts",) else "name"
    is_named = isinstance(entries, list) and at[-1] in ("containers", "env", "volumeMounts")
    return {each[key]: each for each in entries} if is_named else None


def add_pod(draft: Draft, pod: Json, where: str) -> None:
    """Takes `pod` apart. `where` names it in messages."""
    spec, main = pod["spec"], main_of(pod)
    _refuse_operators_labels(draft, pod, where)
    draft.set(image=main.pop("image", None))
    words = main.pop("command", [])
    if not words and not draft.may_lack_command:
        draft.faults.append(
            f"{where} has no command, and an image's entrypoint cannot be known without pulling it. Add `command`; "
            "`docker inspect --format '{{.Config.Entrypoint}} {{.Config.Cmd}}' IMAGE` shows what the image runs."
        )
    _add_resources(draft, main)
    names, arguments = _add_variables(draft, main, where), main.pop("args", [])
    if words:
        draft.set(command=as_command(words + arguments, names, more_names=bool(main.get("envFrom"))))
    _add_volumes(draft, spec, main)
    draft.set(**{ours: spec.pop(key) for key, ours in _POD_KEYS.items() if key in spec})
    if len(spec.get("imagePullSecrets", ())) == 1:
        draft.set(image_pull_secret=spec.pop("imagePullSecrets")[0]["name"])
    if spec.get("schedulerName") == "volcano":
        del spec["schedulerName"]
        queue = pod["metadata"].get("annotations", {}).get("scheduling.volcano.sh/queue-name", "default")
        draft.fields.setdefault("queue", {"volcano": queue})
    if "hostname" in spec:
        draft.faults.append(f"{where} sets hostname, by which the ranks find each other. Remove it.")
    if others := [each["name"] for each in spec["containers"][1:]]:
        draft.notes.append(f"The operator's variables go to the main container only, and not to {', '.join(others)}.")
    spec["containers"][0] = _without_empty(main)
    if len(spec["containers"]) == len(spec["containers"][0]) == 1:
        del spec["containers"]
    draft.set(pod_overlay=_without_empty(pod | {"spec": _without_empty(spec)}))


def _refuse_operators_labels(draft: Draft, pod: Json, where: str) -> None:
    """A variable would be empty, and a rule that keeps pods apart or together would match none."""
    texts = [
        at[-1] if "matchLabels" in at else value
        for at, value in walk(pod["spec"])
        if {"fieldPath", "labelSelector", "matchLabelKeys", "mismatchLabelKeys"} & set(at)
    ]
    named = {name for text in texts if isinstance(text, str) for name in _OPERATORS_LABEL.findall(text)}
    for name in sorted(named.difference(*pod["metadata"].values())):
        draft.faults.append(
            f"{where} refers to {name}, which only an operator puts on pods. Use $NODE_RANK for a pod's number and "
            "$TAO_JOB_ID for the job, and select pods by a label that their template sets."
        )


def _without_empty(part: Json) -> Json:
    return {key: value for key, value in part.items() if value not in ([], {})}


def gpus_of(container: Json) -> tuple[str, int]:
    resources = container.get("resources", {})
    asked = resources.get("requests", {}) | resources.get("limits", {})
    found = ((name, int(parse_quantity(amount))) for name, amount in asked.items() if _GPU.fullmatch(name))
    return next((each for each in found if each[1]), ("nvidia.com/gpu", 0))


def _add_resources(draft: Draft, main: Json) -> None:
    gpu_resource, gpu_count = gpus_of(main)
    resources = main.pop("resources", {})
    requests, limits = resources.get("requests", {}), resources.get("limits", {})
    draft.set(gpu_count=gpu_count, gpu_resource=None if gpu_resource == "nvidia.com/gpu" else gpu_resource)
    for amounts in (requests, limits):
        if parse_quantity(amounts.pop(gpu_resource, gpu_count)) != gpu_count:
            draft.faults.append(f"{gpu_resource} must be one whole number in requests and limits. Keep the limit.")
    for name in ("cpu", "memory"):
        amount = requests.get(name, limits.get(name))
        if amount and parse_quantity(amount):
            # A job's key is both the request and the limit.
            draft.set(**{name: amount})
            requests.pop(name, None)
            limit = limits.pop(name, None)
            if limit is None or parse_quantity(limit) != parse_quantity(amount):
                limits[name] = limit
    main["resources"] = _without_empty(resources | {"requests": requests, "limits": limits})


def _add_variables(draft: Draft, main: Json, where: str) -> set[str]:
    """Returns the names that the command may refer to."""
    gpus, nodes = draft.fields["gpu_count"], draft.fields["num_nodes"]
    same_as_ours = {"NNODES": str(nodes), "NPROC_PER_NODE": str(max(gpus, 1)), "NUM_GPU_PER_NODE": str(gpus)}
    variables = main.pop("env", [])
    declared = [each["name"] for each in variables]
    earlier, plain_values, for_kubelet = set(_OF_EVERY_JOB), {}, []

    def is_set(name: str) -> bool:
        return name in earlier or (bool(main.get("envFrom")) and name not in declared)

    for variable in variables:
        name = variable["name"]
        value, is_expanded = as_value(variable.get("value", ""), is_set)
        if declared.count(name) > 1:
            draft.faults.append(f"{where} sets the variable {name} twice. Keep one.")
        elif name in draft.operator_variables:
            draft.notes.append(f"The variable {name} gets the operator's value in place of the manifest's.")
        elif nodes > 1 and name in RANK_VARIABLES:
            if value != same_as_ours.get(name):
                draft.faults.append(f"{where} sets {name}, which each rank of a job gets anyway. Remove or rename it.")
        elif "valueFrom" in variable:
            for_kubelet.append({"name": name, "valueFrom": variable["valueFrom"]})
        elif is_expanded:
            for_kubelet.append({"name": name, "value": value})
        else:
            plain_values[name] = value
        earlier.add(name)
    draft.set(env_vars=plain_values | draft.env_vars)
    main["env"] = [*({"name": name, "value": f"$({ours})"} for name, ours in draft.aliases.items()), *for_kubelet]
    return earlier | draft.operator_variables


def _add_volumes(draft: Draft, spec: Json, main: Json) -> None:
    others = [*spec["containers"][1:], *spec.get("initContainers", ())]
    shared = {mount["name"] for each in others for mount in each.get("volumeMounts", ())}
    volumes: list[Json] = []
    kept, mounts = [], main.pop("volumeMounts", [])
    for volume in spec.pop("volumes", []):
        own = [mount for mount in mounts if mount["name"] == volume["name"]]
        taken = [mount for mount in own if "emptyDir" in volume and normal_path(mount["mountPath"]) == "/dev/shm"]
        if taken:
            draft.set(shm_size=volume["emptyDir"].get("sizeLimit"))
            if "sizeLimit" not in volume["emptyDir"]:
                draft.notes.append("/dev/shm has no sizeLimit, and gets the job's shm_size.")
        elif volume["name"] not in shared and all(entries := [_as_volume(volume, mount) for mount in own]):
            volumes, taken = volumes + entries, own
        mounts = [mount for mount in mounts if mount not in taken]
        if not taken or taken != own or volume["name"] in shared:
            kept.append(volume)
    draft.set(volumes=volumes)
    spec["volumes"], main["volumeMounts"] = kept, mounts


def _as_volume(volume: Json, mount: Json) -> Json:
    """An entry of the job's `volumes`, or nothing where that cannot say it."""
    source = volume.get("persistentVolumeClaim") or volume.get("nfs")
    if not source or mount.keys() - {"name", "mountPath", "subPath", "readOnly"}:
        return {}
    rest = {key: value for key, value in source.items() if key != "readOnly"}
    if "nfs" not in volume and rest.keys() != {"claimName"}:
        return {}
    optional = {"sub_path": mount.get("subPath"), "read_only": mount.get("readOnly") or source.get("readOnly")}
    place = {"nfs": rest} if "nfs" in volume else {"claim": rest["claimName"]}
    return place | {"mount_path": mount["mountPath"]} | {key: value for key, value in optional.items() if value}
