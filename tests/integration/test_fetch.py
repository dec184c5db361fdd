"""The scripts that fetch inputs and upload results, with the real rclone, and busybox's tools as in rclone's image."""

import pytest

from tests.support.fetcher import ODD, Fetcher
from tests.support.hubs import COMMIT, Hubs
from tests.support.minio import KMS_KEY

FILES = {"README.md": "read", f"train/{ODD}": "odd", "train/a/1": "one", "train/a/2": "two", "trainer.py": "code"}
TRAIN = {ODD: "odd", "a/1": "one", "a/2": "two"}
NGC_VERSION = "models/nvidia/tao/dino/versions/v1"
HTML = (200, {}, b"<html>Please sign in to the proxy.</html>")
NO_BACKEND = (404, {"Content-Type": "text/plain"}, b"default backend")


@pytest.fixture
def fetcher(tmp_path):
    return Fetcher(tmp_path)


@pytest.fixture
def hubs(fetcher):
    server = Hubs()
    server.push("datasets/org/set", FILES)
    server.push("org/net", {"a.bin": "proposed"}, "refs/pr/3")
    server.versions = {NGC_VERSION: FILES, "models/nvidia/solo/versions/v1": {"deep/net.pth": "weights"}}
    fetcher.env |= dict.fromkeys(("HF_ENDPOINT", "NGC_ENDPOINT"), f"http://127.0.0.1:{server.port}/")
    yield server
    server.close()


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("hf://datasets/org/set", FILES),
        ("hf://datasets/org/set/train/", TRAIN),
        ("hf://datasets/org/set/train/a/", {"1": "one", "2": "two"}),
        (f"hf://datasets/org/set/train/{ODD}", "odd"),
        ("hf://org/net@refs/pr/3", {"a.bin": "proposed"}),
        ("hf://org/net@refs/pr/3/a.bin", "proposed"),
        ("ngc://nvidia/tao/dino:v1", FILES),
        ("ngc://nvidia/tao/dino:v1/train/", TRAIN),
        ("ngc://nvidia/tao/dino:v1#README.md", "read"),
        ("ngc://nvidia/solo:v1", "weights"),
        ("ngc://nvidia/solo:v1/", {"deep/net.pth": "weights"}),
    ],
)
def test_an_input_arrives_whole_from_every_page_of_its_list(fetcher, hubs, address, expected):
    assert fetcher.fetch(address) == expected


@pytest.mark.parametrize("address", ["hf://org/net/données/", "ngc://nvidia/tao/dino:v1/données/"])
def test_names_that_a_list_escapes_are_read(fetcher, hubs, monkeypatch, address):
    monkeypatch.setattr("tests.support.hubs.ESCAPES", True)
    files = {ODD: "odd", "猫 \\u0041.png": "cat"}
    hubs.versions[NGC_VERSION] = {f"données/{name}": text for name, text in files.items()}
    hubs.push("org/net", hubs.versions[NGC_VERSION])
    assert fetcher.fetch(address) == files


def test_the_jobs_settings_for_rclones_log_hide_no_page(fetcher, hubs):
    fetcher.env |= {"RCLONE_USE_JSON_LOG": "true", "RCLONE_LOG_FILE": "/dev/null", "RCLONE_PROGRESS": "true"}
    assert fetcher.fetch("hf://datasets/org/set") == FILES


def test_a_mirror_that_knows_the_repository_is_believed_about_a_file(fetcher, hubs):
    hubs.faults["resolve"] = [NO_BACKEND]
    assert (fetcher.stage("hf://datasets/org/set/a"), fetcher.output) == (0, "tao: Absent: hf://datasets/org/set/a\n")


def test_more_files_than_one_batch_arrive(fetcher, hubs, monkeypatch):
    monkeypatch.setattr("tests.support.hubs.PAGE_SIZE", 400)
    many = {f"{number}.png": str(number) for number in range(1001)}
    hubs.push("org/many", many)
    assert fetcher.fetch("hf://org/many") == many


@pytest.mark.parametrize("address", ["hf://datasets/org/set/train/", "hf://datasets/org/set/README.md"])
def test_staging_names_the_commit_and_files_are_fetched_from_it(fetcher, hubs, address):
    assert (fetcher.stage(address), fetcher.output.splitlines()[0]) == (0, f"tao: Commit: {COMMIT} {address}")
    fetcher.fetch(address)
    assert COMMIT in hubs.requests[-1][1]


@pytest.mark.parametrize(
    "address",
    [
        "hf://datasets/org/set/none",
        "hf://datasets/org/set/none/",
        "hf://datasets/org/set@none",
        "ngc://nvidia/tao/dino:v2",
        "ngc://nvidia/tao/dino:v1/none",
        "ngc://nvidia/tao/dino:v1/none/",
    ],
)
def test_what_the_hub_does_not_have_is_absent(fetcher, hubs, address):
    assert (fetcher.stage(address), fetcher.output) == (0, f"tao: Absent: {address}\n")


@pytest.mark.parametrize("address", ["hf://org/private", "hf://org/private/weights.pt"])
def test_a_repository_that_may_be_private_is_not_left_out_as_absent(fetcher, hubs, address):
    assert fetcher.stage(address) != 0
    assert ("MissingInput" in fetcher.output, "needs HF_TOKEN" in fetcher.output) == (True, True)


@pytest.mark.parametrize(
    ("address", "pattern", "answer", "said"),
    [
        ("hf://datasets/org/set", "revision", (503, {}, b""), "503"),
        ("hf://datasets/org/set", "revision", HTML, "whole list"),
        ("hf://datasets/org/set", "revision", (401, {}, b""), "401"),
        ("hf://datasets/org/set", "tree", HTML, "whole list"),
        ("hf://datasets/org/set", "tree", (200, {}, b'[{"type":"file","path":"a"},{"ty'), "whole list"),
        ("hf://datasets/org/set", "tree", (200, {}, b'[{"type":"file","path":"../a"}]'), "has ../a"),
        ("hf://datasets/org/set", "cursor=2", (404, {"X-Error-Code": "EntryNotFound"}, b""), "whole list"),
        ("hf://datasets/org/set", "tree", (429, {"Retry-After": 7200}, b""), "429"),
        ("hf://datasets/org/set/README.md", "/cdn", (404, {}, b""), "404"),
        ("hf://datasets/org/set/README.md", "", (401, {"X-Error-Code": "GatedRepo"}, b""), "accept its terms"),
        ("ngc://nvidia/tao/dino:v1", "", (412, {}, b""), "licence terms"),
        ("hf://datasets/org/set", "tree", NO_BACKEND, "404"),
        ("hf://datasets/org/set/README.md", "", NO_BACKEND, "404"),
        ("ngc://nvidia/tao/dino:v1", "", NO_BACKEND, "404"),
        ("ngc://nvidia/tao/dino:v1", "", HTML, "whole list"),
        ("ngc://nvidia/tao/dino:v1", "number=1", (404, {}, b""), "whole list"),
        ("ngc://nvidia/tao/dino:v1", "number=2", (200, {}, b'{"paginationInfo":{"totalResults":5}}'), "whole list"),
    ],
)
def test_a_fault_of_the_hub_is_never_an_absent_input(fetcher, hubs, address, pattern, answer, said):
    hubs.faults[pattern] = [answer] * 20
    assert fetcher.stage(address) == 69
    assert fetcher.output.startswith(f"tao: FetchFailed: {address} ")
    assert said in fetcher.output


@pytest.mark.parametrize("headers", [{"Retry-After": 1}, {"RateLimit": '"resolvers";r=0;t=1'}])
@pytest.mark.parametrize("pattern", ["cursor=2", "^/datasets.*/a/2"])
def test_a_rate_limit_is_waited_out_and_nothing_is_fetched_twice(fetcher, hubs, headers, pattern):
    fetcher.env["RCLONE_LOW_LEVEL_RETRIES"] = "1"
    hubs.faults[pattern] = [(429, headers, b"")] * 2
    assert fetcher.fetch("hf://datasets/org/set") == FILES
    assert "tao: waiting 1 s for the rate limit of hf://datasets/org/set" in fetcher.output
    assert sum(path.startswith("/cdn") and path.endswith("/a/1") for _, path, _ in hubs.requests) == 1


@pytest.mark.parametrize("answer", [(404, {}, b""), (200, {"Content-Length": 999_999}, b"x" * 500_000)])
def test_a_folder_with_a_file_that_does_not_arrive_whole_is_not_delivered(fetcher, hubs, answer):
    fetcher.env["RCLONE_LOW_LEVEL_RETRIES"] = "1"
    hubs.faults["/cdn.*/a/2"] = [answer] * 50
    with pytest.raises(AssertionError, match="tao: FetchFailed: "):
        fetcher.fetch("ngc://nvidia/tao/dino:v1")
    assert not (fetcher.root / "work/inputs/0").exists()


def test_an_object_that_cannot_be_reached_is_not_absent(fetcher, hubs):
    """The server lists nothing below the name, and has no answer to HEAD."""
    hubs.faults[""] = [(200, {}, b"<ListBucketResult></ListBucketResult>")] * 9
    fetcher.env["AWS_ENDPOINT_URL"] = fetcher.env["HF_ENDPOINT"]
    assert fetcher.stage("s3://bucket/net.pth") == 69, fetcher.output


@pytest.fixture
def bucket(fetcher, minio):
    keys = {"AWS_ACCESS_KEY_ID": minio.access_key, "AWS_SECRET_ACCESS_KEY": minio.secret_key}
    fetcher.env |= keys | {"AWS_ENDPOINT_URL": minio.endpoint}
    return minio.bucket()


@pytest.mark.parametrize("address", ["{}/none", "{}/none/", "{}/deep/none", "{}-none/a"])
def test_what_the_bucket_does_not_have_is_absent(fetcher, bucket, address):
    assert fetcher.stage(f"s3://{address.format(bucket)}") == 0
    assert fetcher.output.startswith("tao: Absent: ")


def test_a_bucket_under_kms_is_read_and_written_with_its_own_key(fetcher, minio, bucket):
    default = {"ApplyServerSideEncryptionByDefault": {"SSEAlgorithm": "aws:kms", "KMSMasterKeyID": KMS_KEY}}
    minio.client.put_bucket_encryption(Bucket=bucket, ServerSideEncryptionConfiguration={"Rules": [default]})
    minio.client.put_object(Bucket=bucket, Key=f"in/{ODD}", Body=b"secret")
    results = f"s3://{bucket}/run"
    assert fetcher.stage(f"s3://{bucket}/in/", results) == 0, fetcher.output
    assert fetcher.fetch(f"s3://{bucket}/in/") == {ODD: "secret"}
    assert fetcher.fetch(f"s3://{bucket}/in/{ODD}") == "secret"

    fetcher.env |= {"TAO_RESULTS_ROOT": str(fetcher.root / "results"), "TAO_RUN_UPLOAD_TO": results}
    fetcher.env["RCLONE_S3_UPLOAD_CUTOFF"] = "5M"
    assert fetcher.sh("sh", "/tao/config/upload.sh", "remember") == 0
    sizes = {"small.pth": 9, "in-parts.pth": 6 << 20}
    for name, size in sizes.items():
        (fetcher.root / "results" / name).write_bytes(b"x" * size)
    assert fetcher.sh("sh", "/tao/config/upload.sh", "finish", "0", "0") == 0
    for name, size in sizes.items():
        stored = minio.client.head_object(Bucket=bucket, Key=f"run/{name}")
        assert (stored["ContentLength"], stored["SSEKMSKeyId"]) == (size, f"arn:aws:kms:{KMS_KEY}")
