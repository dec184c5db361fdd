"""A real S3 server on loopback."""

import base64
import json
import secrets
import uuid

import boto3
from botocore.config import Config

from tao_airflow_sandbox import servers
from tests.support.server_process import ServerProcess

REGION = servers.REGION
KMS_KEY = "company-key"


class Minio(ServerProcess):
    scheme, conn_key = "s3", "s3_conn_id"

    def __init__(self, folder):
        super().__init__(folder)
        self.access_key = f"key{secrets.token_hex(8)}"
        self.secret_key = secrets.token_hex(20)
        self.client = boto3.client(
            "s3",
            endpoint_url=self.endpoint,
            aws_access_key_id=self.access_key,
            aws_secret_access_key=self.secret_key,
            region_name=REGION,
            config=Config(retries={"total_max_attempts": 1}, proxies={}),
        )

    def _command(self):
        return servers.minio_command(self.port)

    def _variables(self):
        return {
            "HOME": str(self._folder),
            **servers.minio_variables(self.access_key, self.secret_key),
            "MINIO_PROMETHEUS_AUTH_TYPE": "public",  # A benchmark counts the bytes that it sends.
            "MINIO_KMS_SECRET_KEY": f"{KMS_KEY}:{base64.b64encode(self.secret_key[:32].encode()).decode()}",
        }

    def bucket(self):
        name = f"bucket-{uuid.uuid4().hex[:8]}"
        self.client.create_bucket(Bucket=name)
        return name

    @property
    def secret(self):
        return self.secret_key

    def put(self, bucket, key, data):
        self.client.put_object(Bucket=bucket, Key=key, Body=data)

    def contents(self, bucket):
        listed = self.client.list_objects_v2(Bucket=bucket).get("Contents", [])
        return {each["Key"]: self.client.get_object(Bucket=bucket, Key=each["Key"])["Body"].read() for each in listed}

    def connection(self, endpoint=None):
        """The value of an AIRFLOW_CONN_* variable. For pods, pass f"http://{sandbox.expose(minio.port)}"."""
        extra = {"endpoint_url": endpoint or self.endpoint, "region_name": REGION}
        return json.dumps({"conn_type": "aws", "login": self.access_key, "password": self.secret_key, "extra": extra})

    def _answers(self):
        try:
            return self.client.list_buckets()
        except Exception:
            return False
