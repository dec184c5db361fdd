"""What a pod is told so that it can tell a hang from quiet work."""

from tao_airflow.job.model import TaoJob
from tao_airflow.state.reasons import STILL_SECONDS

_TICK_SECONDS = 60


def life_variables(job: TaoJob) -> dict[str, str]:
    """For `part-life.sh`. It is empty for a job that no hang ends."""
    timeouts, is_waived = job.hang_timeouts.values(), "never" in (job.stall_timeout, job.progress_timeout)
    if is_waived and not timeouts:
        return {}
    variables = {
        "TAO_RUN_TICK": str(max(int(min([_TICK_SECONDS, *(each / 4 for each in timeouts)])), 1)),
        "TAO_RUN_STILL": "0" if is_waived else str(STILL_SECONDS),
        "TAO_RUN_HAS_TIMEOUT": "1" * bool(timeouts),
        "TAO_RUN_HAS_GPUS": "1" * bool(job.gpu_count),
    }
    return {name: value for name, value in variables.items() if value}
