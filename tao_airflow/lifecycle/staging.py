"""Before a job takes its GPUs, a pod without any proves its remote inputs and fills its claims."""

from tao_airflow.lifecycle.site import Say, Site
from tao_airflow.model.job import TaoJob
from tao_airflow.model.run import Outcome, Run


def needs_staging(job: TaoJob) -> bool:
    return bool(job.inputs) or job.uses_s3


async def stage(site: Site, run: Run, job: TaoJob, say: Say) -> Outcome | None:
    """Why the job must not start, if anything is missing."""
    return Outcome("ERROR", "Unsupported", "Remote inputs and results are not supported.", err_class="ERR_PROGRAM")
