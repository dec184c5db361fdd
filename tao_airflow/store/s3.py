"""The store on S3, through Airflow's Amazon provider, which brings roles and profiles."""

from collections.abc import Iterator
from typing import Any

from tao_airflow.store.bucket import BucketBackend, StoredObject

_LOST_RACE = {"PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey"}  # The last, against a deletion.


class S3Backend(BucketBackend):
    _unquotes_etags = False

    def delete(self, key: str) -> None:
        self._call("delete_object", Key=self._prefix + key)

    def _get(self, key: str) -> StoredObject | None:
        reply = self._call("get_object", Key=self._prefix + key, tolerate={"NoSuchKey"})
        return StoredObject(reply["Body"], reply["ETag"]) if reply else None

    def _head(self, key: str) -> dict[str, Any]:
        return self._call("head_object", Key=self._prefix + key, tolerate={"404"})

    def _written_at(self, key: str) -> float:
        return float(self._call("head_object", Key=self._prefix + key)["LastModified"].timestamp())

    def _put(self, key: str, data: bytes, replaces: StoredObject | None) -> bool:
        def put(**condition: Any) -> bool:
            return bool(self._call("put_object", Key=self._prefix + key, Body=data, tolerate=_LOST_RACE, **condition))

        if replaces is None:
            return put(IfNoneMatch="*")
        bare = replaces.version.strip('"')
        if put(IfMatch=bare if self._unquotes_etags else replaces.version):
            return True
        if self._unquotes_etags or self._head(key).get("ETag") != replaces.version:
            return False
        # No race was lost: Ceph and its kin match an ETag only without its quotes.
        if written := put(IfMatch=bare):
            self._unquotes_etags = True
        return written

    def _list(self, folder: str, *, recursive: bool) -> Iterator[tuple[str, int]]:
        prefix = f"{self._prefix}{folder}/"
        options: dict[str, Any] = {} if recursive else {"Delimiter": "/"}
        while True:
            page = self._call("list_objects_v2", Prefix=prefix, **options)
            yield from ((item["Key"].removeprefix(prefix), item.get("Size", 0)) for item in page.get("Contents", ()))
            if not page.get("IsTruncated"):
                return
            options["ContinuationToken"] = page["NextContinuationToken"]

    def _call(self, action: str, *, tolerate: set[str] | None = None, **arguments: Any) -> dict[str, Any]:
        """The reply, with its body read; empty for a tolerated error."""
        client = self._connect()
        from botocore.exceptions import BotoCoreError, ClientError
        from urllib3.exceptions import HTTPError

        try:
            reply = dict(getattr(client, action)(Bucket=self._bucket, **arguments))
            return reply | {"Body": reply["Body"].read()} if "Body" in reply else reply
        except (ClientError, BotoCoreError, HTTPError) as error:
            if isinstance(error, ClientError) and error.response.get("Error", {}).get("Code") in (tolerate or ()):
                return {}
            raise self._unavailable(str(error)) from error

    def _new_client(self) -> Any:
        try:
            from airflow.providers.amazon.aws.hooks.base_aws import AwsBaseHook
            from botocore.config import Config
        except ImportError as error:
            raise self._missing_library("Airflow's Amazon provider") from error
        connection = self._connection()
        extra = connection.extra_dejson if connection else {}
        limits: dict[str, Any] = {"connect_timeout": 10, "read_timeout": 30, "retries": {"max_attempts": 1}}
        # Not every other service takes the checksums that boto3 adds unasked.
        if extra.get("endpoint_url") and "request_checksum_calculation" in Config.OPTION_DEFAULTS:
            limits["request_checksum_calculation"] = "when_required"
        config = Config(**limits | extra.get("config_kwargs", {}))
        return AwsBaseHook(self._conn_id, client_type="s3", config=config).get_conn()
