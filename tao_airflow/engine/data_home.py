"""Which of its clusters has a job's data. Claims of one name in two clusters are two volumes."""

import re
from collections.abc import Sequence
from contextlib import suppress

from tao_airflow.context import Context
from tao_airflow.errors import PermanentError
from tao_airflow.job.clouds import in_bucket
from tao_airflow.job.documents.nested import walk
from tao_airflow.job.model import TaoJob
from tao_airflow.kube.client import ApiError
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.ids import is_id, is_sweep_id
from tao_airflow.state.sites import ClusterRef

_FOLDER = re.compile(r"(?<=/)[a-z0-9-]+-[0-9a-f]{6}(?![-\w.])")
_MAX_NAMED = 20


async def earlier_on_volume(ctx: Context, job: TaoJob) -> Attempt | None:
    """The job whose results it reads from a volume: one whose folder it names, or else its `parent_job`."""
    texts = [job.command, job.pre_commands, job.post_commands, job.env_vars, job.spec, job.results_dir]
    text = "\n".join(each for _, each in walk(texts) if isinstance(each, str))
    for job_id in dict.fromkeys((*_FOLDER.findall(text)[:_MAX_NAMED], job.parent_job or "")):
        with suppress(PermanentError):
            if is_id(job_id) and not is_sweep_id(job_id) and await ctx.store.find_attempt(job_id):
                earlier = await ctx.store.latest_attempt(job_id)
                is_read = job_id == job.parent_job or earlier.results_dir in text
                if is_read and earlier.job_uid and not in_bucket(earlier.results_dir):
                    return earlier
    return None


async def has_claims(ctx: Context, cluster: ClusterRef, namespace: str, claims: Sequence[str]) -> bool:
    """Raises if the cluster is down, since the data may well be there."""
    api = ctx.clusters[cluster]
    await api.ping()
    with suppress(ApiError):
        return all([await api.get("PersistentVolumeClaim", namespace, claim) for claim in claims])
    return True
