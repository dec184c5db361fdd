"""How Airflow's Slack and HTTP Connections hold a webhook. Its URL is a credential, which no message may quote."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from yarl import URL

from tao_airflow.compat.connections import find_connection, missing_connection
from tao_airflow.errors import InvalidInput, MissingConnection, Unavailable

_SLACK = "hooks.slack.com"
_SCHEMES = ("http", "https")


@dataclass(frozen=True)
class Webhook:
    conn_id: str
    url: URL = field(repr=False)
    proxy: str | None = field(default=None, repr=False)

    def __str__(self) -> str:
        return f"The webhook of Connection {self.conn_id!r}"


def is_conn_id(value: object) -> bool:
    return isinstance(value, str) and re.fullmatch(r"[\w.-]{1,250}", value) is not None


def check_conn_id(value: object) -> str:
    """What is no id may well be the URL itself."""
    if not is_conn_id(value):
        raise InvalidInput(
            "[tao] notify and TaoNotifier take the id of a Connection, such as slack_default, and were given "
            "something else. Put the webhook's URL into that Connection's password."
        )
    return str(value)


def find_webhook(conn_id: str) -> Webhook:
    """It blocks."""
    check_conn_id(conn_id)
    try:
        connection = find_connection(conn_id)
        proxy = connection and connection.extra_dejson.get("proxy")
    except Exception as error:
        raise Unavailable(f"Connection {conn_id!r} cannot be read ({type(error).__name__}). Check it.") from None
    if not connection:
        raise MissingConnection(missing_connection(conn_id))
    with suppress(ValueError):
        if (url := _url_of(connection)).host and url.scheme in _SCHEMES:
            if url.host != _SLACK:
                return Webhook(conn_id, url, proxy or None)
            if url.path.strip("/") not in ("", "services"):
                return Webhook(conn_id, url.with_scheme("https"), proxy or None)
    raise InvalidInput(f"Connection {conn_id!r} has no webhook's URL. Put the whole URL into its password.")


def _url_of(connection: Any) -> URL:
    """A password without a login is the URL, or its end. A Connection written as a URI has its path in `schema`."""
    host, password = (connection.host or "").strip(), (connection.password or "").strip()
    if "://" in password:
        return URL(password)
    schema = (connection.schema or "").strip("/")
    scheme = next((each for each in (schema, connection.conn_type) if each in _SCHEMES), "https")
    host = host or f"{_SLACK}/services" * (connection.conn_type == "slackwebhook")
    if not (url := URL(host if "://" in host else f"{scheme}://{host}")).host:
        return url
    url = url.with_port(url.explicit_port or connection.port or None)
    for part in filter(None, (schema * (schema not in _SCHEMES), password * (not connection.login))):
        url = URL(f"{str(url).rstrip('/')}/{part.lstrip('/')}")
    return url.with_user(connection.login).with_password(password) if connection.login else url
