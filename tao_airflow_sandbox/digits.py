"""The nightly example's data, in the bucket of `make up`."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tao_airflow.errors import Unavailable
from tao_airflow_sandbox import binaries
from tao_airflow_sandbox.servers import Servers

PLACE = "datasets/digits/"
_SCRIPT = Path("dags/scripts/digits_prepare.py")


def upload(servers: Servers, *, inverted: bool = False) -> None:
    """Replaces what is there. A file with the same bytes is not sent again."""
    remote = {
        "RCLONE_CONFIG": os.devnull,
        "RCLONE_S3_PROVIDER": "Minio",
        "RCLONE_S3_ENDPOINT": servers.minio_url,
        "RCLONE_S3_ACCESS_KEY_ID": servers.access_key,
        "RCLONE_S3_SECRET_ACCESS_KEY": servers.secret_key,
    }
    rclone = [str(binaries.prefix("rclone") / "bin/rclone"), "--checksum", "--s3-no-head", "--low-level-retries=2"]
    with tempfile.TemporaryDirectory() as folder:
        _run([sys.executable, str(_SCRIPT), folder, *["--inverted"] * inverted], None)
        _run([*rclone, "sync", folder, f":s3:{PLACE}"], remote)


def _run(command: list[str], environment: dict[str, str] | None) -> None:
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        evidence = (done.stderr.strip().splitlines() or [f"exit code {done.returncode}"])[-1]
        raise Unavailable(f"The digits did not reach s3://{PLACE}: {evidence}. Run `make down`, then `make up`.")
