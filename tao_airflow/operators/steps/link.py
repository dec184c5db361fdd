"""The link from a task of a user's own subclass to its job's page. Unlike the rest here, a DAG's parse imports it."""

from typing import Any

from airflow.sdk import BaseOperator, BaseOperatorLink

from tao_airflow.addresses import LINK_NAME, job_or_run_path


class SavedJobLink(BaseOperatorLink):
    """Airflow reads such a link from an XCom, which it writes as the task ends. The task also writes it earlier."""

    name = LINK_NAME

    def get_link(self, operator: BaseOperator, *, ti_key: Any) -> str:
        return job_or_run_path(getattr(getattr(operator, "_execution", None), "linked_id", ""), ti_key)


SAVED_LINK = SavedJobLink()
