"""Looks up the values of a job's Secret. Everything here blocks, and nothing here may log or keep a value."""

import hashlib
import os
from typing import Any

from tao_airflow.compat.connections import find_connection, find_variable, missing_connection
from tao_airflow.errors import InvalidInput, MissingSecretValue, Refused, TaoError
from tao_airflow.job.clouds import AZURE, CLOUDS, GCS, S3, Cloud, cloud_of
from tao_airflow.job.documents.pointers import get_at
from tao_airflow.job.model import TaoJob
from tao_airflow.job.overlay import main_container_entries
from tao_airflow.job.parts import parse_secret_ref
from tao_airflow.pod.launchers import MPI_TOKEN, has_mpi_peers
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.lease import Host
from tao_airflow.store.store import Store
from tao_airflow.transfers.connections import secret_parts, variables_of

_KEY_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
# Where to look for those, in order. A key works only with the secret and token of its own row.
_KEY_SETS = (_KEY_VARIABLES, ("S3_ACCESS_KEY", "S3_SECRET_KEY"), ("ACCESS_KEY", "SECRET_KEY"))
_S3_SETTINGS = {
    "AWS_ENDPOINT_URL": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "S3_ENDPOINT_URL"),
    "AWS_DEFAULT_REGION": ("AWS_DEFAULT_REGION", "AWS_REGION", "S3_REGION", "CLOUD_REGION"),
}
_HUB_VARIABLES = {"hf://": ("HF_TOKEN", "HF_ENDPOINT"), "ngc://": ("NGC_KEY", "NGC_ENDPOINT")}
_ACCOUNT = "AZURE_STORAGE_ACCOUNT_NAME"
_SETTINGS = {GCS: ("GOOGLE_BASE_URL",), AZURE: (_ACCOUNT, "AZURE_STORAGE_ENDPOINT")}
_IDENTITY_SETTINGS = ("RCLONE_GCS_ENV_AUTH", "AZURE_TENANT_ID", "AZURE_CLIENT_ID", "AZURE_AUTHORITY_HOST")
_NEVER_MASKED = (*_S3_SETTINGS, "HF_ENDPOINT", "NGC_ENDPOINT")
_NOT_SECRET = (*_NEVER_MASKED, *_SETTINGS[GCS], *_SETTINGS[AZURE], *_IDENTITY_SETTINGS)


def lends_own_keys(host: Host) -> bool:
    """A person's keys and tokens go to their jobs. A command or a client that runs within a task has the worker's."""
    return host.is_interactive and "AIRFLOW_CTX_DAG_ID" not in os.environ


def withheld_key(job: TaoJob, host: Host) -> str:
    """The variable with this process's AWS key, if the job is not given that and names no other way in."""
    has_identity = _has_service_account(job) or "RCLONE_S3_ENV_AUTH" in job.env_vars
    has_own = has_identity or job.s3_conn_id or "AWS_ACCESS_KEY_ID" in _own_variables(job)
    if has_own or S3 not in job.clouds or lends_own_keys(host):
        return ""
    return next((names[0] for names in _KEY_SETS if _variable(names[0])), "")


def withheld_tokens(job: TaoJob, host: Host) -> list[str]:
    """The variables with this process's tokens for the job's hubs, which the job does not name and is not given."""
    unnamed = [token for token, _ in _hubs_of(job) if _variable(token) and token not in _own_variables(job)]
    return [] if lends_own_keys(host) else unnamed


def _hubs_of(job: TaoJob) -> list[tuple[str, str]]:
    return [
        names for scheme, names in _HUB_VARIABLES.items() if any(uri.startswith(scheme) for uri in job.inputs.values())
    ]


def secret_values(job: TaoJob, store: Store, *, lend_keys: bool = False) -> dict[str, str]:
    """What the job names, and what its transfers need. `lend_keys` lets this process's own keys serve for those."""
    implied: dict[str, str] = {}
    for cloud in job.clouds:
        implied |= _s3_values(job, store, lend_keys) if cloud is S3 else _google_or_azure_values(job, cloud)
    for token, endpoint in _hubs_of(job):
        implied |= {name: value for name in (endpoint, *[token] * lend_keys) if (value := _variable(name))}
    named = {variable: _resolve(variable, reference) for variable, reference in job.secrets.items()}
    if has_mpi_peers(job):
        implied[MPI_TOKEN] = os.urandom(32).hex()
    values = {variable: value for variable, value in implied.items() if variable not in job.env_vars} | named
    return secret_parts(values) | values


def has_values_anywhere(job: TaoJob, store: Store) -> bool:
    """Whether they all come from Airflow's Connections and Variables, and this process finds them.

    A process's own variables may differ from the worker's, and would silently give the job other credentials.
    """
    is_named = any(parse_secret_ref(reference).kind == "env" for reference in job.secrets.values())
    if _hubs_of(job) or is_named or not all(getattr(job, cloud.conn_key) for cloud in job.clouds):
        return False
    try:
        secret_values(job, store)
    except TaoError:
        return False
    return True


def masked_variables(job: TaoJob, values: dict[str, str]) -> list[str]:
    return sorted(name for name in values if name not in (_NEVER_MASKED if name in job.secrets else _NOT_SECRET))


def access_key_digest(values: dict[str, str], cloud: Cloud | None = None) -> str:
    """Of the key for the cloud that holds the results."""
    key = "".join(values.get(name, "") for name in (cloud or S3).key_variables)
    return hashlib.sha256(os.fsencode(key)).hexdigest()[:16] if key else ""


def values_for_reading(job: TaoJob, owner: Attempt, store: Store) -> dict[str, str]:
    """For a helper that any reader of `owner` may start. It gets their credentials only if they are the job's."""
    if not job.clouds:  # It reads a volume. Any keys that the job had were for its inputs.
        return {}
    cloud = job.results_cloud or S3
    others = tuple(each.variable_prefix for each in CLOUDS if each is not cloud)
    secrets = {name: reference for name, reference in job.secrets.items() if not name.startswith(others)}
    if not set(cloud.key_variables) & set(owner.secret.masked):
        places = {name: reference for name, reference in secrets.items() if name in _SETTINGS.get(cloud, ())}
        with_keys = job.model_copy(update={"env_vars": job.env_vars | {"AWS_ACCESS_KEY_ID": ""}, "secrets": places})
        return {name: value for name, value in secret_values(with_keys, store).items() if name in _NOT_SECRET}
    values = secret_values(job.model_copy(update={"secrets": secrets}), store, lend_keys=True)
    # Format 1 has no digest, and there only a Connection names the same keys everywhere.
    if access_key_digest(values, cloud) != owner.secret.access_key_digest and (
        owner.secret.access_key_digest or not job.s3_conn_id
    ):
        raise Refused(
            f"The {cloud.name} credentials here are not those that the job was given, so they were not put in a pod."
        )
    return {name: value for name, value in values.items() if name in (*owner.secret.masked, *_NOT_SECRET)}


def _variable(name: str) -> str:
    """A .env file from Windows leaves a carriage return, which no key or address has."""
    return os.environ.get(name, "").strip()


def _resolve(variable: str, reference: str) -> str:
    kind, name, field = parse_secret_ref(reference)
    value: Any
    if kind == "env":
        value, fix = os.environ.get(name), f"Set {name} wherever this step runs"
    elif kind == "variable":
        value = find_variable(name)
        fix = (
            f"Add that Variable to Airflow. The command line does not read its database: set AIRFLOW_VAR_{name.upper()}"
        )
    else:
        connection, field = _connection(name), str(field)
        is_extra = field.startswith("extra.")
        value = connection.extra_dejson.get(field.removeprefix("extra.")) if is_extra else getattr(connection, field)
        fix = f"Fill in {field} of Connection {name!r}"
    if value is None or value == "":
        raise MissingSecretValue(f"secrets.{variable} refers to {reference}, which has no value. {fix}.")
    if "\0" in str(value):
        raise InvalidInput(f"secrets.{variable} has a NUL byte, which no variable can hold. Store it in base64.")
    return str(value)


def _connection(conn_id: str) -> Any:
    if (connection := find_connection(conn_id)) is None:
        raise MissingSecretValue(missing_connection(conn_id))
    return connection


def _own_variables(job: TaoJob) -> set[str]:
    overlaid = [str(entry.get("name")) for entry in main_container_entries(job.pod_overlay, "env")]
    return {*job.secrets, *job.env_vars, *overlaid}


def _has_service_account(job: TaoJob) -> bool:
    return bool(job.service_account or get_at(job.pod_overlay, ("spec", "serviceAccountName")))


def _google_or_azure_values(job: TaoJob, cloud: Cloud) -> dict[str, str]:
    """The worker's variables lend their addresses, and never their credentials."""
    own = _own_variables(job)
    if conn_id := getattr(job, cloud.conn_key):
        values = variables_of(cloud, _connection(conn_id))
    else:
        values = {name: value for name in _SETTINGS[cloud] if (value := _variable(name))}
    if own.intersection(cloud.key_variables):
        values = {name: value for name, value in values.items() if name not in cloud.key_variables}
    if cloud is AZURE:
        _check_storage_account(job, values.get(_ACCOUNT), own)
    # GKE's Workload Identity leaves no sign in a pod. rclone still prefers a key.
    if cloud is GCS and (conn_id or _has_service_account(job)):
        values["RCLONE_GCS_ENV_AUTH"] = "true"
    return values


def _check_storage_account(job: TaoJob, account: str | None, own: set[str]) -> None:
    if not account and not any(name == _ACCOUNT or name.startswith("RCLONE_AZUREBLOB_") for name in own):
        raise InvalidInput(
            f"The job uses az://, and names no storage account. Give it `wasb_conn_id`, or {_ACCOUNT} in `env_vars`."
        )
    if job.wasb_conn_id and job.env_vars.get(_ACCOUNT, account) != account:
        raise InvalidInput(
            f"Connection {job.wasb_conn_id!r} is for the storage account {account}, but {_ACCOUNT} in `env_vars` is "
            f"{job.env_vars[_ACCOUNT]}. A job has one account; remove one of the two."
        )


def _s3_values(job: TaoJob, store: Store, lend_keys: bool) -> dict[str, str]:
    has_keys = "AWS_ACCESS_KEY_ID" in _own_variables(job)
    if job.s3_conn_id:
        values = _s3_of_connection(job.s3_conn_id)
    else:
        values = {name: next(filter(None, map(_variable, places)), "") for name, places in _S3_SETTINGS.items()}
        values |= _keys_of_environment(store) if lend_keys and not has_keys else {}
    return {name: value for name, value in values.items() if value and not (has_keys and name in _KEY_VARIABLES)}


def _keys_of_environment(store: Store) -> dict[str, str]:
    found = [names for names in _KEY_SETS if _variable(names[0])]
    stores_key = _key_of(store) if found else ""
    for names in found:
        if _variable(names[0]) == stores_key:
            continue
        if not _variable(names[1]):
            raise InvalidInput(f"The job uses s3://, and {names[0]} is set here without {names[1]}. Set both.")
        return dict(zip(_KEY_VARIABLES, map(_variable, names), strict=False))
    if found:
        raise InvalidInput(
            f"The job uses s3://, and {found[0][0]} here is the store's own key, which pods never get unasked. "
            "Give the job `s3_conn_id`, or name AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY in `secrets`."
        )
    return {}


def _key_of(store: Store) -> str:
    if cloud_of(store.location) is not S3:
        return ""
    connection = _connection(store.conn_id) if store.conn_id else None
    own = connection and (connection.login or connection.extra_dejson.get("aws_access_key_id"))
    return str(own or _variable("AWS_ACCESS_KEY_ID"))  # A Connection without keys falls back on the variables.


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
        "AWS_ENDPOINT_URL": get_at(extra, ("service_config", "s3", "endpoint_url")) or extra.get("endpoint_url"),
        "AWS_DEFAULT_REGION": extra.get("region_name"),
    }
    return {name: str(value) for name, value in values.items() if value}
