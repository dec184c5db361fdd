"""The store on Cloud Storage or Blob Storage, through obstore."""

import os
import re
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

from tao_airflow.errors import InvalidInput
from tao_airflow.job.clouds import GCS
from tao_airflow.store.bucket import BucketBackend, StoredObject
from tao_airflow.transfers.connections import variables_of

T = TypeVar("T")

# Cloud Storage answers 429 to a second write to an object within a second. These pauses outlast that.
_RETRIES: Any = {
    "max_retries": 6,
    "retry_timeout": timedelta(seconds=15),
    "backoff": {"init_backoff": timedelta(seconds=0.25), "max_backoff": timedelta(seconds=1), "base": 2},
}
# Named, so that a key among the machine's variables cannot take the place of the Connection's.
_AZURE_CREDENTIAL_TYPES = {
    "AZURE_STORAGE_ACCOUNT_KEY": "access_key",
    "AZURE_STORAGE_SAS_TOKEN": "sas_token",
    "AZURE_CLIENT_SECRET": "client_secret",
}
_OBSTORES_VARIABLES = re.compile("GOOGLE_|AZURE_|SERVICE_ACCOUNT")
_MISSING_BUCKET = re.compile("NoSuchBucket|ContainerNotFound")


class ObstoreBackend(BucketBackend):
    def delete(self, key: str) -> None:
        self._call(lambda client: client.delete(self._prefix + key))

    def _get(self, key: str) -> StoredObject | None:
        def get(client: Any) -> StoredObject:
            reply = client.get(self._prefix + key)
            version = {name: reply.meta[name] for name in ("e_tag", "version") if reply.meta[name]}
            return StoredObject(bytes(reply.bytes()), version)

        return self._call(get)

    def _head(self, key: str) -> object:
        return self._call(lambda client: client.head(self._prefix + key))

    def _written_at(self, key: str) -> float:
        if not (found := self._call(lambda client: client.head(self._prefix + key))):
            raise self._unavailable(f"{key} is missing, though it was just written")
        return float(found["last_modified"].timestamp())

    def _put(self, key: str, data: bytes, replaces: StoredObject | None) -> bool:
        mode = replaces.version if replaces else "create"
        return self._call(lambda client: client.put(self._prefix + key, data, mode=mode)) is not None

    def _list(self, folder: str, *, recursive: bool) -> Iterator[tuple[str, int]]:
        prefix = f"{self._prefix}{folder}/"

        def objects(client: Any) -> Any:
            return client.list(prefix).collect() if recursive else client.list_with_delimiter(prefix)["objects"]

        return ((each["path"].removeprefix(prefix), each["size"]) for each in self._call(objects) or ())

    def _call(self, request: Callable[[Any], T]) -> T | None:
        """None if the object is missing, or a condition does not hold."""
        client = self._connect()
        from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError

        try:
            return request(client)
        except (AlreadyExistsError, PreconditionError):
            return None
        except ValueError as error:
            raise InvalidInput(f"The prefix of [tao] store cannot be used: {_evidence(error)}. Correct it.") from None
        except (BaseError, OSError) as error:
            if isinstance(error, FileNotFoundError) and not _MISSING_BUCKET.search(str(error)):
                return None
            raise self._unavailable(_evidence(error)) from None

    def _new_client(self) -> Any:
        try:
            from obstore.exceptions import BaseError
            from obstore.store import AzureStore, GCSStore
        except ImportError as error:
            raise self._missing_library("obstore") from error
        connection = self._connection()
        values = variables_of(self._cloud, connection) if connection else {}
        config: Any = {name.lower(): value for name, value in values.items()}
        for name in _AZURE_CREDENTIAL_TYPES.keys() & values.keys():
            config["credential_type"] = _AZURE_CREDENTIAL_TYPES[name]
        endpoint = "GOOGLE_BASE_URL" if self._cloud is GCS else "AZURE_STORAGE_ENDPOINT"
        allow_http = values.get(endpoint, os.environ.get(endpoint, "")).startswith("http://")
        options: Any = {"connect_timeout": "10s", "timeout": "60s", "allow_http": allow_http}
        try:
            store = GCSStore if self._cloud is GCS else AzureStore
            return store(self._bucket, config=config, client_options=options, retry_config=_RETRIES)
        except (BaseError, ValueError) as error:
            sources = [f"Connection {self._conn_id!r}"] if connection else []
            sources += [f"the variable {name}" for name in sorted(filter(_OBSTORES_VARIABLES.match, os.environ))]
            advice = f"Its options come from {', '.join(sources)}" if sources else "Name a Connection in it"
            raise InvalidInput(f"[tao] store cannot be opened: {_evidence(error).rstrip('.')}. {advice}.") from None


def _evidence(error: Exception) -> str:
    """Without the dump that obstore appends, and without the queries of URLs, where a SAS token travels."""
    return " ".join(re.sub(r"(://\S+?)\?\S+", r"\1", str(error).partition("\n\nDebug source")[0]).split())
