"""What a pod needs in order to install the job's `requirements`."""

import hashlib
import re

from tao_airflow.job.model import TaoJob
from tao_airflow.job.requirements import is_in_code
from tao_airflow.state.attempt import Attempt, Role

_PYTHON = re.compile(r"\s*((?:/[-\w./]*/)?python[\d.]*)(?:\s|$)")


def requirements_variables(job: TaoJob, attempt: Attempt) -> dict[str, str]:
    variables = {"TAO_RUN_PINS": pins_in_results(job, attempt)}
    if found := _PYTHON.match(job.command if isinstance(job.command, str) else job.command[0]):
        variables["TAO_RUN_PYTHON"] = found[1]
    return variables | ({"TAO_RUN_IN_COPY": "1"} if attempt.role == Role.SHELL else {})


def pins_in_results(job: TaoJob, attempt: Attempt) -> str:
    """A job that resumes another keeps its versions, unless what they were chosen from has changed."""
    code = attempt.code.sha256 if attempt.code and any(map(is_in_code, job.requirements)) else ""
    digest = hashlib.sha256("\n".join((job.image, code, *job.requirements)).encode()).hexdigest()
    return f".tao/requirements-{attempt.training_id}-{digest[:8]}.txt"
