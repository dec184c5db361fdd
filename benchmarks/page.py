"""Times the page's list of jobs over HTTP against a real API server, with the store in a folder and on MinIO.

Run it from the repository's root: `.venv/bin/python -m benchmarks.page [RECORDS]`.
"""

import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from tao_airflow.job.documents.nested import Json
from tao_airflow.reporting.index import INDEX_FILE
from tao_airflow.store.store import Store
from tao_airflow_sandbox.airflow_local import LocalAirflow
from tests.support.minio import Minio
from tests.support.stored_jobs import add_job
from tests.support.waiting import eventually

LIVE, REQUESTS = 20, 30
QUERIES: list[Json] = [{}, {"state": "ERROR"}, {"q": "dino 12"}, {"dag_id": "dag_7"}, {"offset": 5000}]


def fill(store: Store, records: int) -> None:
    def add(number: int) -> None:
        state = "RUNNING" if number < LIVE else "ERROR" if number % 10 == 0 else "COMPLETE"
        add_job(store, f"dino-train-{number:06x}", state, dag_id=f"dag_{number % 40}", ago=number / 4, epochs=12)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(add, range(records)))


def upload(folder: Path, minio: Minio, bucket: str) -> None:
    """Every record, the saved index and the live runs. Ended runs are left out to save minutes: no list reads them."""
    live = [f"runs/{job_id}/*.json" for job_id in Store(str(folder)).active_ids()]
    paths = [path for pattern in ("jobs/*.json", "index/*.json", "active/*", *live) for path in folder.glob(pattern)]

    def put(path: Path) -> None:
        minio.client.put_object(Bucket=bucket, Key=f"tao/{path.relative_to(folder)}", Body=path.read_bytes())

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(put, paths))


def measure(name: str, home: Path, location: str, records: int) -> None:
    settings = {"AIRFLOW__TAO__STORE": location, "AIRFLOW_CONN_STORE": os.environ["AIRFLOW_CONN_STORE"]}
    airflow = LocalAirflow(home, home / "dags", settings)
    airflow.make_home()
    with httpx.Client(base_url=airflow.url, timeout=120, trust_env=False, headers={"Connection": "close"}) as http:

        def ask(query: Json) -> tuple[float, Json]:
            began = time.perf_counter()
            answer = http.get("/tao/api/jobs", params={"limit": 25, **query}).raise_for_status().json()
            return time.perf_counter() - began, answer

        try:
            airflow.start("api-server")
            began = time.perf_counter()
            login = http.post("/auth/token", json={"username": airflow.user, "password": airflow.password})
            http.headers["Authorization"] = f"Bearer {login.json()['access_token']}"
            eventually(lambda: ask({})[1]["total"] == records, 3600, "the index to be built", interval=1)
            build = time.perf_counter() - began
            eventually(lambda: Store(location).read_json(INDEX_FILE), 120, "the index to be saved")

            airflow.kill("api-server")
            airflow.start("api-server")
            http.get("/api/v2/dags").raise_for_status()  # Airflow's own first request is slow, whatever it is for.
            first, answer = ask({})
            times = []
            for number in range(REQUESTS):
                time.sleep(1)
                times.append(ask(QUERIES[number % len(QUERIES)])[0])
        finally:
            airflow.kill("api-server")
    print(
        f"{name}: first after a restart {first:.2f} s ({answer['total']} jobs), then median "
        f"{statistics.median(times):.2f} s, slowest {max(times):.2f} s; "
        f"all jobs listed {build:.0f} s after the very first start; load average {os.getloadavg()[0]:.1f}",
        flush=True,
    )


def main(records: int) -> None:
    with tempfile.TemporaryDirectory(prefix="tao-page-") as scratch:
        root = Path(scratch)
        (root / "minio").mkdir()
        minio = Minio(root / "minio")
        os.environ.update(AIRFLOW_HOME=str(root / "own"), AIRFLOW_CONN_STORE=minio.connection())
        os.environ.update(AWS_EC2_METADATA_DISABLED="true")
        fill(Store(str(root / "store")), records)
        try:
            minio.start()
            measure("folder", root / "on-folder", str(root / "store"), records)
            upload(root / "store", minio, bucket := minio.bucket())
            measure("S3", root / "on-s3", f"s3://store@{bucket}/tao", records)
        finally:
            minio.stop()


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 10_000)
