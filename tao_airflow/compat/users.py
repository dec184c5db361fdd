"""Who triggered a DAG run."""

_OF_A_TEST_RUN = "dag_test"  # What `airflow dags test` and `dag.test()` put in place of a user.


def triggering_user(dag_run: object) -> str | None:
    name: str | None = getattr(dag_run, "triggering_user_name", None)
    return None if name == _OF_A_TEST_RUN else name
