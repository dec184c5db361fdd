"""A callback for DAGs that posts what the site's notices say."""

from airflow.sdk import BaseNotifier, Context


class TaoNotifier(BaseNotifier):
    """Posts why a task's job or sweep has failed, with the fix and a link, unless that webhook has been told already.

    For `on_failure_callback` and `on_attempt_lost_callback`. Of a task without a failed job it posts the error.

    :param conn_id: The Connection of a Slack webhook, of type `slackwebhook` or `http`.
    """

    def __init__(self, conn_id: str = "slack_default") -> None:
        super().__init__()
        self.conn_id = conn_id

    def notify(self, context: Context) -> None:
        # Loaded here, so that parsing a DAG loads no HTTP client.
        from tao_airflow.operators.steps.notifying import notify  # noqa: PLC0415

        notify(self.conn_id, context)
