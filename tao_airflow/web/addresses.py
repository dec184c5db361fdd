"""Where the page is, also when Airflow is served below a path."""

from urllib.parse import urlsplit

from airflow.sdk import conf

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
    return f"{airflow_path()}/plugin/{ROUTE}{page_path(rest)}"
