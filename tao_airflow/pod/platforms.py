"""Changes to a pod that the admission rules of some platforms demand."""

import copy
import re

from tao_airflow.job.containers import MAIN_CONTAINER
from tao_airflow.job.documents.nested import Json
from tao_airflow.pod.affinity import PREFERRED, REQUIRED, node_affinity
from tao_airflow.transfers.containers import NOBODY_UID

OPENSHIFT_USER_IDS = "openshift.io/sa.scc.uid-range"
SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict"
_LEADS_TO_GPU_NODES = re.compile(r"gpu|accelerator|nvidia\.com/|compute-class|^kubernetes\.io/hostname$")


def off_gpu_nodes(template: Json, transfer_image: str) -> Json:
    """A helper's pod for GKE Autopilot, which keeps pods without GPUs off GPU nodes. Its image must then be small."""
    template = copy.deepcopy(template)
    pod, affinity = template["spec"], node_affinity(template["spec"])
    (template["metadata"].get("annotations") or {}).pop(SAFE_TO_EVICT, None)
    pod["tolerations"] = [each for each in pod.get("tolerations") or () if _is_kept(each.get("key"))]
    pod["nodeSelector"] = {key: value for key, value in (pod.get("nodeSelector") or {}).items() if _is_kept(key)}
    affinity.pop(PREFERRED, None)
    terms = (affinity.get(REQUIRED) or {}).get("nodeSelectorTerms") or ()
    kept = [[each for each in term.get("matchExpressions") or () if _is_kept(each.get("key"))] for term in terms]
    if kept and all(kept):
        affinity[REQUIRED] = {"nodeSelectorTerms": [{"matchExpressions": each} for each in kept]}
    else:  # An empty term would match no node.
        affinity.pop(REQUIRED, None)
    next(each for each in pod["containers"] if each["name"] == MAIN_CONTAINER)["image"] = transfer_image
    return template


def _is_kept(key: str | None) -> bool:
    return not _LEADS_TO_GPU_NODES.search(key or "")


def without_fallback_user(template: Json, transfer_image: str) -> Json:
    """For OpenShift, which gives each pod a user of its namespace's range and refuses any other."""
    template = copy.deepcopy(template)
    for container in (*(template["spec"].get("initContainers") or ()), *template["spec"]["containers"]):
        security = container.get("securityContext") or {}
        if container.get("image") == transfer_image and security.get("runAsUser") == NOBODY_UID:
            del security["runAsUser"]
    return template
