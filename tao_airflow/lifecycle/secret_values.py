"""Looks up the values of a job's Secret. Everything here blocks, and nothing here may log or keep a value."""

import os
from typing import Any

from tao_airflow.cluster.credentials import missing_connection
from tao_airflow.model.errors import InvalidInput
from tao_airflow.model.job import TaoJob, parse_secret_ref
from tao_airflow.store.store import Store

# Each variable that S3 tools read, and where to look for it, in order.
_S3_VARIABLES = {
    "AWS_ACCESS_KEY_ID": ("AWS_ACCESS_KEY_ID", "S3_ACCESS_KEY", "ACCESS_KEY"),
    "AWS_SECRET_ACCESS_KEY": ("AWS_SECRET_ACCESS_KEY", "S3_SECRET_KEY", "SECRET_KEY"),
    "AWS_SESSION_TOKEN": ("AWS_SESSION_TOKEN",),
    "AWS_ENDPOINT_URL": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "S3_ENDPOINT_URL"),
    "AWS_DEFAULT_REGION": ("AWS_DEFAULT_REGION", "AWS_REGION", "S3_REGION", "CLOUD_REGION"),
}
_HUB_TOKENS = {"hf://": "HF_TOKEN", "ngc://": "NGC_KEY"}
NOT_SECRET = ("AWS_ENDPOINT_URL", "AWS_DEFAULT_REGION")


def secret_values(job: TaoJob, store: Store) -> dict[str, str]:
    """What the job names, and what its transfers need."""
    implied = _s3_values(job, store) if job.uses_s3 else {}
    for scheme, variable in _HUB_TOKENS.items():
        if any(uri.startswith(scheme) for uri in job.inputs.values()) and os.environ.get(variable):
            implied[variable] = os.environ[variable]
    named = {variable: _resolve(variable, reference) for variable, reference in job.secrets.items()}
    return {variable: value for variable, value in implied.items() if variable not in job.env_vars} | named


def _resolve(variable: str, reference: str) -> str:
    kind, name, field = parse_secret_ref(reference)
    value: Any
    if kind == "env":
        value, fix = os.environ.get(name), f"Set {name} wherever this step runs"
    elif kind == "variable":
        from airflow.sdk import Variable

        value = Variable.get(name, default=None)
        fix = (
            f"Add that Variable to Airflow. The command line does not read its database: set AIRFLOW_VAR_{name.upper()}"
        )
    else:
        connection, field = _connection(name), str(field)
        is_extra = field.startswith("extra.")
        value = connection.extra_dejson.get(field.removeprefix("extra.")) if is_extra else getattr(connection, field)
        fix = f"Fill in {field} of Connection {name!r}"
    if value is None or value == "":
        raise InvalidInput(f"secrets.{variable} refers to {reference}, which has no value. {fix}.")
    if "\0" in str(value):
        raise InvalidInput(f"secrets.{variable} has a NUL byte, which no variable can hold. Store it in base64.")
    return str(value)


def _connection(conn_id: str) -> Any:
    from airflow.sdk import BaseHook
    from airflow.sdk.exceptions import AirflowNotFoundException

    try:
        return BaseHook.get_connection(conn_id)
    except AirflowNotFoundException:
        raise InvalidInput(missing_connection(conn_id)) from None


def _s3_values(job: TaoJob, store: Store) -> dict[str, str]:
    if job.s3_conn_id:
        return _s3_of_connection(job.s3_conn_id)
    if "AWS_ACCESS_KEY_ID" in job.secrets:
        wanted: tuple[str, ...] = NOT_SECRET
    elif store.folder is None and store.conn_id is None and "AWS_ACCESS_KEY_ID" in os.environ:
        raise InvalidInput(
            "The job uses s3://, and the AWS_* variables here are the store's own credentials, which pods never get "
            "unasked. Give the job `s3_conn_id`, or name AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY in `secrets`."
        )
    else:
        wanted = tuple(_S3_VARIABLES)
    found = {name: next(filter(None, map(os.environ.get, _S3_VARIABLES[name])), "") for name in wanted}
    if not found.get("AWS_ACCESS_KEY_ID"):  # SECRET_KEY alone is somebody else's, such as a web server's.
        found = {name: found[name] for name in NOT_SECRET}
    return {name: value for name, value in found.items() if value}


def _s3_of_connection(conn_id: str) -> dict[str, str]:
    connection = _connection(conn_id)
    extra = connection.extra_dejson
    if extra.get("role_arn") or extra.get("profile_name"):
        raise InvalidInput(
            f"Connection {conn_id!r} names a role or a profile, whose credentials would expire during training. "
            "Put keys in it, or leave them out and give the job a `service_account` that is bound to the role."
        )
    values = {
        "AWS_ACCESS_KEY_ID": connection.login or extra.get("aws_access_key_id"),
        "AWS_SECRET_ACCESS_KEY": connection.password or extra.get("aws_secret_access_key"),
        "AWS_SESSION_TOKEN": extra.get("aws_session_token"),
        "AWS_ENDPOINT_URL": extra.get("service_config", {}).get("s3", {}).get("endpoint_url")
        or extra.get("endpoint_url"),
        "AWS_DEFAULT_REGION": extra.get("region_name"),
    }
    return {name: str(value) for name, value in values.items() if value}
