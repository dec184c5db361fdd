"""What preflight proves of a store. Other services' faults are laid over MinIO's requests."""

import pytest

from tao_airflow.engine.preflight import store as store_check
from tao_airflow.engine.preflight.checks import refuse_failures
from tao_airflow.engine.preflight.store import check_store
from tao_airflow.errors import Refused, RetryableError
from tao_airflow.settings import Settings
from tao_airflow.store.store import Store
from tests.support.sandbox import skip_unless_privileged
from tests.support.small_disk import filled, small_disk


@pytest.fixture
def bucket(minio, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_RECORDS", minio.connection())
    return minio.bucket()


def store_behind(bucket, alter):
    """`alter` gets each request before it is signed."""
    store = Store(f"s3://records@{bucket}/tao")
    store.backend._connect().meta.events.register("before-sign.s3", lambda request, **_: alter(request))
    return store


def without(header):
    def alter(request):
        del request.headers[header]

    return alter


def denying(is_denied):
    def alter(request):
        if is_denied(request):
            request.headers["x-amz-security-token"] = "unknown"

    return alter


def as_ceph(request):
    if '"' in request.headers.get("If-Match", ""):
        request.headers.replace_header("If-Match", "0" * 32)
    assert not [name for name in request.headers if "checksum-crc" in name.lower()]


@pytest.mark.parametrize("alter", [lambda request: None, as_ceph])
def test_a_sound_bucket_passes_again_and_again_and_keeps_nothing(minio, bucket, alter):
    store = store_behind(bucket, alter)
    assert [check.status for _ in range(2) for check in check_store(store, Settings())] == ["passed"] * 2
    assert minio.client.list_objects_v2(Bucket=bucket)["KeyCount"] == 0


@pytest.mark.parametrize(
    ("alter", "said", "error"),
    [
        (without("If-None-Match"), "told only to create", Refused),
        (without("If-Match"), "changed since it was read", Refused),
        (denying(lambda request: request.method == "DELETE"), "DeleteObject", RetryableError),
        (denying(lambda request: "list-type" in request.url), "ListObjectsV2", RetryableError),
    ],
)
def test_a_bucket_that_lacks_something_fails(bucket, alter, said, error):
    with pytest.raises(error, match=said):
        refuse_failures(check_store(store_behind(bucket, alter), Settings()))


def test_a_full_disk_leaves_the_task_its_retries(tmp_path):
    skip_unless_privileged()
    with small_disk(tmp_path / "store") as folder:
        with filled(folder), pytest.raises(RetryableError, match="No space left"):
            refuse_failures(check_store(Store(str(folder)), Settings()))
        assert [check.status for check in check_store(Store(str(folder)), Settings())] == ["passed"]


@pytest.mark.parametrize(
    ("source", "kind", "status"),
    [
        ("composer-bucket", "fuse.gcsfuse", "failed"),
        ("s3fs", "fuse.s3fs", "failed"),
        ("blobfuse2", "fuse", "failed"),
        ("mountpoint-s3", "fuse", "failed"),
        ("server:/volume", "fuse.glusterfs", "passed"),
        ("server:/rclone", "nfs4", "passed"),
    ],
)
def test_a_bucket_mounted_as_a_folder_is_refused(tmp_path, monkeypatch, source, kind, status):
    (tmp_path / "mounts").write_text(f"/dev/vda / ext4 rw 0 0\n{source} {tmp_path}/my\\040data {kind} rw 0 0\n")
    monkeypatch.setattr(store_check, "_MOUNTS", tmp_path / "mounts")
    [check] = check_store(Store(f"{tmp_path}/my data/tao"), Settings(store_is_shared=True))
    assert check.status == status
