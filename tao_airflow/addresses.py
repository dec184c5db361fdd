"""Where the page is, also when Airflow is served below a path, and the link to it that a task saves."""

from typing import Any
from urllib.parse import urlencode, urlsplit

from airflow.sdk import BaseOperator, BaseOperatorLink, conf

from tao_airflow.state.ids import is_id, is_sweep_id

LINK_NAME = "TAO job"
PREFIX = "/tao"
ROUTE = "tao-jobs"


def airflow_url() -> str:
    return str(conf.get("api", "base_url", fallback="") or "").strip().rstrip("/")


def airflow_path() -> str:
    return urlsplit(airflow_url()).path


def page_path(rest: str = "") -> str:
    return f"{airflow_path()}{PREFIX}/{rest}"


def framed_path(rest: str) -> str:
    """The same page with Airflow's navigation around it."""
    return _framed(airflow_path(), rest)


def page_url(rest: str, base_url: str = "") -> str | None:
    """The same for a reader outside Airflow. None if its address is not known."""
    url = urlsplit(base_url.rstrip("/") or airflow_url())
    if not url.netloc:
        return None
    return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{_framed(url.path, rest)}"


def _framed(root: str, rest: str) -> str:
    return f"{root}/plugin/{ROUTE}{root}{PREFIX}/{rest}"


def job_or_run_path(job_id: object, task: Any) -> str:
    """A task without a job leads to the jobs of its DAG run."""
    if is_id(job_id):
        return framed_path(f"{'sweeps' if is_sweep_id(job_id) else 'jobs'}/{job_id}")
    return framed_path("?" + urlencode({"dag_id": task.dag_id, "run_id": task.run_id}))


class SavedJobLink(BaseOperatorLink):
    """For a user's own subclass. Airflow saves it in an XCom as the task ends, and the task also does so earlier."""

    name = LINK_NAME

    def get_link(self, operator: BaseOperator, *, ti_key: Any) -> str:
        return job_or_run_path(getattr(getattr(operator, "_execution", None), "linked_id", ""), ti_key)


SAVED_LINK = SavedJobLink()
