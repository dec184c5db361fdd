"""Preflight's check of the store."""

import os
import re
from pathlib import Path

from tao_airflow.configuration import airflow_option
from tao_airflow.errors import RetryableError, TaoError
from tao_airflow.settings import Settings
from tao_airflow.state.checks import Check, TransientCheck
from tao_airflow.state.record import timestamp
from tao_airflow.store.guarantees import missing_guarantee
from tao_airflow.store.store import Store

_NETWORK_FILE_SYSTEMS = re.compile(r"nfs\d?|cifs|smb\d?|ceph|lustre|gpfs|beegfs|wekafs|glusterfs|fuse\..+")
# By a mount's type or source. On these a lock holds on one machine only, and reads may be stale.
_MOUNTED_BUCKETS = re.compile(r"(fuse\.)?(gcsfuse|s3fs|rclone|blobfuse2?|goofys|geesefs|mountpoint-s3|ossfs)")
_MOUNTS = Path("/proc/mounts")
JANITOR_FILE, _JANITOR_SECONDS = "janitor", 3600
_REMEDY = "Set [tao] store to s3://conn_id@bucket/prefix (or gs://, az://) or to a network volume."


def check_store(store: Store, settings: Settings) -> list[Check]:
    source, kind = _mount_of(store.folder) if store.folder else ("", "")
    if bucket := next((name for name in (kind, source) if _MOUNTED_BUCKETS.fullmatch(name)), None):
        message = f"{store.location} is a bucket mounted by {bucket}, where two writers can overwrite each other."
        return [Check("store", "failed", message, _REMEDY)]
    try:
        if fault := missing_guarantee(store):
            remedy = "Use a service that honours If-Match and If-None-Match, or a network volume."
            return [Check("store", "failed", f"{store.location} {fault}, so a job could run twice.", remedy)]
    except TaoError as error:
        return [(TransientCheck if isinstance(error, RetryableError) else Check)("store", "failed", str(error))]
    executors = airflow_option("core", "executor").split(",")
    remote = [name.strip() for name in executors if name.strip() and not name.strip().endswith("LocalExecutor")]
    is_local = store.folder and not settings.store_is_shared and not _NETWORK_FILE_SYSTEMS.fullmatch(kind)
    remedy = f"{_REMEDY} If they all do see this same folder, set [tao] store_is_shared = True."
    if is_local and remote:
        message = (
            f"{store.location} is on a local disk, which the workers of {remote[0]} and the triggerer do not share."
        )
        return [Check("store", "failed", message, remedy)]
    if is_local and "KUBERNETES_SERVICE_HOST" in os.environ:
        message = f"{store.location} is on this pod's own disk, which Airflow's other pods do not see."
        return [Check("store", "warning", message, remedy)]
    return [Check("store", "passed", f"{store.location} can be written.")]


def check_janitor(store: Store, now: float) -> list[Check]:
    try:
        ran_at = (store.read_json(JANITOR_FILE) or {}).get("ran_at")
    except TaoError as error:
        return [Check("janitor", "unchecked", str(error))]
    if ran_at and now - ran_at < _JANITOR_SECONDS:
        return [Check("janitor", "passed", f"It last ran at {timestamp(ran_at)}.")]
    when = f"since {timestamp(ran_at)}" if ran_at else "on this store"
    message = f"No janitor has run {when}, so a job whose watcher dies could hold its GPUs unnoticed."
    return [Check("janitor", "warning", message, "Deploy the DAG tao_janitor, or run `tao-airflow gc` from cron.")]


def _mount_of(folder: Path) -> tuple[str, str]:
    """The source and the type of the file system that holds it."""
    try:
        lines = [line.split() for line in _MOUNTS.read_text().splitlines()]
    except OSError:
        lines = []
    mounts = {Path(place.replace("\\040", " ")): (source, kind) for source, place, kind, *_ in lines}
    real = folder.resolve()
    return next((mounts[at] for at in (real, *real.parents) if at in mounts), ("", ""))
