"""Containers that run the transfer image beside a job: what they take over from its main container."""

from tao_airflow.errors import InvalidInput
from tao_airflow.job.containers import FETCH_CONTAINER, MAIN_CONTAINER
from tao_airflow.job.documents.nested import Json
from tao_airflow.job.overlay_merge import merge_overlay
from tao_airflow.job.quantity import parse_quantity
from tao_airflow.transfers.instructions import WORK, is_transfer_variable

NOBODY_UID = 65534
_LEAST_MEMORY = "512Mi"
_WRAPPER_VARIABLES = ("TAO_JOB_ID", "TAO_RUN_POD", "TAO_RUN_MASK")
_RULE_VARIABLES = (
    "TAO_RUN_TRAINING",
    "TAO_RUN_RETRY",
    "TAO_RUN_REFUSED",
    "TAO_RUN_CHECKPOINTS",
    "TAO_RUN_UPLOAD_TO",
    "TAO_RUN_TURN",
    "TAO_RUN_UNENDED",
    "NNODES",
    "NODE_RANK",
)


def needs_a_user_from_its_image(pod: Json, main: Json) -> bool:
    security = (pod.get("securityContext") or {}) | (main.get("securityContext") or {})
    return bool(security.get("runAsNonRoot")) and security.get("runAsUser") is None


def borrowed_settings(pod: Json, main: Json) -> Json:
    """The main container's user, credentials and mounts. Its other settings suit only its own image."""
    security = dict(main.get("securityContext") or {})
    if needs_a_user_from_its_image(pod, main):
        # The job's image names its user; rclone's would run as root, and be refused.
        security["runAsUser"] = NOBODY_UID
    settings = {
        "securityContext": security,
        "env": [entry for entry in main.get("env") or () if is_transfer_variable(str(entry.get("name")))],
        "envFrom": main.get("envFrom"),
        "volumeMounts": main.get("volumeMounts"),
    }
    return {key: value for key, value in settings.items() if value}


def with_fetch(pod: Json, image: str, command: list[str]) -> Json:
    """The pod with the init container that fills its scratch space. An overlay may have an entry to merge into it."""
    main = next(container for container in pod["containers"] if container["name"] == MAIN_CONTAINER)
    fetch = {"name": FETCH_CONTAINER, "image": image, "command": main["command"], "args": command}
    fetch |= borrowed_settings(pod, main)
    wrapper = [entry for entry in main["env"] if entry["name"] in (*_WRAPPER_VARIABLES, *_RULE_VARIABLES)]
    parts = "mask" if any(entry["name"] == "TAO_RUN_MASK" for entry in wrapper) else ""
    own = [{"name": "TAO_RESULTS_ROOT", "value": f"{WORK}/helper"}, {"name": "TAO_RUN_PARTS", "value": parts}]
    fetch["env"] = [*wrapper, *own, *fetch.get("env", ())]
    # The kubelet would make a folder of each input that is not there yet.
    fetch["volumeMounts"] = [
        mount for mount in main["volumeMounts"] if mount["name"] != "tao-work" or mount["mountPath"] == WORK
    ]
    if resources := _resources(main.get("resources") or {}):
        fetch["resources"] = resources
    others = pod.get("initContainers") or []
    changes = next((each for each in others if each["name"] == FETCH_CONTAINER), None)
    if changes is None:
        return pod | {"initContainers": [fetch, *others]}
    if changes.keys() & {"image", "command", "args"}:
        raise InvalidInput(
            f"pod_overlay has an init container {FETCH_CONTAINER}, which is the name of the one that fetches this "
            "job's data. Give yours another name. The image of that one is [tao] transfer_image."
        )
    return pod | {"initContainers": [merge_overlay(fetch, changes) if each is changes else each for each in others]}


def _resources(main: Json) -> Json:
    """The pod holds the main container's share from its start, so the same share costs nothing and keeps its QoS."""
    resources = {}
    for kind in ("requests", "limits"):
        amounts = {name: amount for name, amount in (main.get(kind) or {}).items() if name in ("cpu", "memory")}
        if "memory" in amounts:
            amounts["memory"] = max(str(amounts["memory"]), _LEAST_MEMORY, key=parse_quantity)
        if amounts:
            resources[kind] = amounts
    return resources
