"""Airflow's Google and Azure Connections as variables. Pods get them as they are, and obstore takes them as options.

The fields mean what they mean to GoogleBaseHook and WasbHook, whose providers need not be installed.
"""

import json
import re
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from tao_airflow.errors import InvalidInput
from tao_airflow.job.clouds import GCS, Cloud
from tao_airflow.job.documents.pointers import get_at

# Any of these would otherwise be passed over, and another identity used than the one that was asked for.
_UNSUPPORTED_GOOGLE_FIELDS = ("key_secret_name", "credential_config_file", "impersonation_chain")


def variables_of(cloud: Cloud, connection: Any) -> dict[str, str]:
    # Airflow's older forms stored extra__wasb__sas_token for sas_token.
    extra = {name.rpartition("__")[2]: value for name, value in connection.extra_dejson.items() if value}
    values = _of_google(connection.conn_id, extra) if cloud is GCS else _of_azure(connection, extra)
    return {name: str(value).strip() for name, value in values.items() if value}


def secret_parts(values: dict[str, str]) -> dict[str, str]:
    """What can be printed without the rest of its credential, and so is masked by itself."""
    parts = {}
    if key := _service_account_key(values.get("GOOGLE_SERVICE_ACCOUNT_KEY", "")):
        parts["GOOGLE_PRIVATE_KEY"] = key["private_key"]
    fields = dict(field.partition("=")[::2] for field in values.get("AZURE_STORAGE_SAS_TOKEN", "").split("&"))
    if signature := fields.get("sig"):
        spellings = dict.fromkeys((signature, unquote(signature), quote(unquote(signature), safe="")))
        parts["AZURE_STORAGE_SAS_SIGNATURE"] = "\n".join(spellings)
    return parts


def _service_account_key(text: str | bytes) -> dict[str, Any] | None:
    try:
        key = json.loads(text)
    except ValueError:
        return None
    return key if isinstance(key, dict) and isinstance(key.get("private_key"), str) else None


def _of_google(conn_id: str, extra: dict[str, Any]) -> dict[str, Any]:
    if field := next((name for name in _UNSUPPORTED_GOOGLE_FIELDS if name in extra), None):
        raise InvalidInput(
            f"Connection {conn_id!r} has {field}, which is not supported for gs://. "
            "Use a Connection with keyfile_dict or key_path, or one without a key for workload identity."
        )
    given = extra.get("keyfile_dict")
    if path := extra.get("key_path"):
        try:
            given = Path(path).read_bytes()
        except OSError as error:
            raise InvalidInput(
                f"The key_path of Connection {conn_id!r} cannot be read here: {error}. "
                "Put the file on every worker and triggerer, or its content in keyfile_dict."
            ) from None
    key = _service_account_key(given if isinstance(given, str | bytes) else json.dumps(given))
    if given is not None and not key:
        raise InvalidInput(
            f"The key in Connection {conn_id!r} is not JSON with a private_key. Use a service account's whole key file."
        )
    # On one line, since each line of a credential is masked wherever it shows.
    return {"GOOGLE_SERVICE_ACCOUNT_KEY": key and json.dumps(key), "GOOGLE_BASE_URL": extra.get("endpoint_url")}


def _of_azure(connection: Any, extra: dict[str, Any]) -> dict[str, Any]:
    account, address = connection.login, connection.host or ""
    secret = extra.get("shared_access_key") or extra.get("sas_token") or connection.password or extra.get("account_key")
    identity = {
        "AZURE_CLIENT_ID": extra.get("managed_identity_client_id"),
        "AZURE_TENANT_ID": extra.get("workload_identity_tenant_id"),
    }
    if text := extra.get("connection_string"):
        account, address, secret = _from_connection_string(text)
    elif tenant := extra.get("tenant_id") or extra.get("tenantId"):
        identity = {"AZURE_TENANT_ID": tenant, "AZURE_CLIENT_ID": account, "AZURE_CLIENT_SECRET": connection.password}
        if authority := get_at(extra, ("client_secret_auth_config", "authority")):
            identity["AZURE_AUTHORITY_HOST"] = f"https://{authority.removeprefix('https://')}"
        account = secret = None
    if secret and "://" in secret:
        address, _, secret = secret.partition("?")
    endpoint, named = _blob_endpoint(address)
    if not (named or account):
        raise InvalidInput(
            f"Connection {connection.conn_id!r} names no storage account. "
            "Put https://ACCOUNT.blob.core.windows.net in its host."
        )
    kind = "AZURE_STORAGE_SAS_TOKEN" if "sig=" in (secret or "") else "AZURE_STORAGE_ACCOUNT_KEY"
    if secret and "sig=" not in secret and not re.fullmatch(r"[A-Za-z0-9+/]+=*", secret.strip()):
        raise InvalidInput(
            f"The credential in Connection {connection.conn_id!r} is neither an account's key (base64) nor a whole SAS "
            "token (with sig=). In a Connection's URI, escape the token; a connection string goes in connection_string."
        )
    place = {"AZURE_STORAGE_ACCOUNT_NAME": named or account, "AZURE_STORAGE_ENDPOINT": endpoint}
    return place | ({kind: secret.lstrip("?")} if secret else identity)


def _from_connection_string(text: str) -> tuple[str | None, str, str | None]:
    """The account, its address and the key or SAS token."""
    pairs = (field.strip().partition("=") for field in text.split(";"))
    fields = {name.lower(): value for name, _, value in pairs}
    account, address = fields.get("accountname"), fields.get("blobendpoint", "")
    if account and not address and (suffix := fields.get("endpointsuffix")):
        address = f"{fields.get('defaultendpointsprotocol', 'https')}://{account}.blob.{suffix}"
    return account, address, fields.get("accountkey") or fields.get("sharedaccesssignature")


def _blob_endpoint(address: str) -> tuple[str, str]:
    """The endpoint, and the account that it names: before `.blob.`, or in the path as with an emulator."""
    url = urlsplit(address.strip() if "://" in address else f"https://{address.strip()}")
    if ".blob." in url.netloc:
        return f"{url.scheme}://{url.netloc}", url.netloc.partition(".")[0]
    if "." not in url.netloc and "://" not in address:
        return "", ""
    account = url.path.strip("/").partition("/")[0]
    return f"{url.scheme}://{url.netloc}/{account}".rstrip("/"), account
