"""How soon a stuck job's cause is in its task log and its record. Kubernetes cannot know it before the Job exists."""

import time

from benchmarks.rig import Rig, our_job, until
from benchmarks.triggerer import Triggerer, our_trigger
from tao_airflow.job.documents.nested import Json
from tao_airflow_sandbox.objects import NAMESPACE

_ABSENT_SECRET = {"name": "tao", "envFrom": [{"secretRef": {"name": "absent"}}]}
_STUCK: dict[str, Json] = {
    "Unschedulable": {"gpu_count": 12},
    "MissingClaim": {"volumes": [{"claim": "absent", "mount_path": "/data"}]},
    "MissingSecret": {"pod_overlay": {"spec": {"containers": [_ABSENT_SECRET]}}},
    "MissingServiceAccount": {"service_account": "absent"},
    "ImagePull": {"image": "sandbox.local/absent:1"},
    "QuotaExceeded": {},
}


async def delays(rig: Rig, triggerer: Triggerer) -> list[float]:
    """Afterwards the namespace has a quota that admits no more pods."""
    return [await _delay(rig, triggerer, reason) for reason in _STUCK]


async def _delay(rig: Rig, triggerer: Triggerer, reason: str) -> float:
    if reason == "QuotaExceeded":
        rig.sandbox.kubectl("create", "quota", "none", "--hard=pods=0", f"--namespace={NAMESPACE}")
        quota = f"/api/v1/namespaces/{NAMESPACE}/resourcequotas/none"
        await until(lambda: '"used"' in rig.sandbox.read(quota), "the quota to count")
    job = await rig.submit(reason, our_job("true", **_STUCK[reason]))
    began = time.monotonic()
    [task] = triggerer.defer([our_trigger(job)])

    def is_told() -> bool:
        recorded = rig.store.record(job).transitions[-1].message
        return f"PENDING {reason}" in triggerer.log(task) and recorded.startswith(reason)

    await until(is_told, f"{reason} to be told", within=60)
    return time.monotonic() - began
