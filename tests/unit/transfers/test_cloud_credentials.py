"""What a job with gs:// or az:// addresses gets in its Secret."""

import json
import subprocess

import pytest

from tao_airflow.engine.helper_jobs.jobs import without_gpus
from tao_airflow.engine.planning import Plan
from tao_airflow.engine.secret_values import access_key_digest, masked_variables, secret_values, values_for_reading
from tao_airflow.errors import InvalidInput, Refused
from tao_airflow.job.model import parse_job
from tao_airflow.pod.templates import script
from tao_airflow.state.attempt_parts import SecretFacts
from tao_airflow.state.sites import ClusterRef
from tao_airflow.store.store import Store

KEY = {"type": "service_account", "client_email": "a@b.iam.gserviceaccount.com", "private_key": "first\nsecond\n"}
WITH_KEY = {"GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(KEY), "GOOGLE_PRIVATE_KEY": KEY["private_key"]}
POD_IDENTITY = {"RCLONE_GCS_ENV_AUTH": "true"}
ON_GOOGLE = {"results_root": "gs://bucket/runs", "gcp_conn_id": "lake"}
ON_AZURE = {"results_root": "az://bucket/runs", "wasb_conn_id": "lake"}
URL, SAS = "https://acme.blob.core.windows.net", "sv=2024&sig=a%2Bb/c%3D"
WITH_SAS = {"STORAGE_SAS_TOKEN": SAS, "STORAGE_SAS_SIGNATURE": "a%2Bb/c%3D\na+b/c=\na%2Bb%2Fc%3D"}


def job(**fields):
    return parse_job({"image": "trainer:1", "command": "train", **fields})


@pytest.fixture
def store(tmp_path):
    return Store(str(tmp_path))


@pytest.fixture
def lake(monkeypatch):
    return lambda **fields: monkeypatch.setenv("AIRFLOW_CONN_LAKE", json.dumps({"conn_type": "generic", **fields}))


@pytest.mark.parametrize(
    ("extra", "expected"),
    [
        ({"keyfile_dict": KEY}, WITH_KEY),
        ({"keyfile_dict": json.dumps(KEY, indent=2), "key_path": "", "impersonation_chain": None}, WITH_KEY),
        ({"extra__google_cloud_platform__keyfile_dict": json.dumps(KEY)}, WITH_KEY),
        ({"project": "p"}, {}),
    ],
)
def test_a_google_connection_gives_its_key_or_the_pods_identity(lake, store, extra, expected):
    lake(extra=extra)
    assert secret_values(job(**ON_GOOGLE), store) == expected | POD_IDENTITY


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_key_file_is_read_however_it_was_saved(lake, store, tmp_path, encoding):
    (tmp_path / "key.json").write_text(json.dumps(KEY, indent=2), encoding, newline="\r\n")
    lake(extra={"key_path": str(tmp_path / "key.json")})
    assert secret_values(job(**ON_GOOGLE), store) == WITH_KEY | POD_IDENTITY


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"login": "acme", "password": "key\r\n"}, {"STORAGE_ACCOUNT_KEY": "key"}),
        ({"login": "acme", "host": "a-directory-id", "extra": {"account_key": "key"}}, {"STORAGE_ACCOUNT_KEY": "key"}),
        ({"login": "acme", "password": f"?{SAS}"}, WITH_SAS),
        ({"login": "acme", "extra": {"extra__wasb__sas_token": SAS}}, WITH_SAS),
        ({"extra": {"sas_token": f"{URL}/bucket?{SAS}"}}, {"STORAGE_ENDPOINT": URL, **WITH_SAS}),
        ({"host": "acme.blob.core.windows.net/"}, {"STORAGE_ENDPOINT": URL}),
        ({"login": "acme", "extra": {"managed_identity_client_id": "id"}}, {"CLIENT_ID": "id"}),
        (
            {"host": URL, "login": "app", "password": "word", "extra": {"tenant_id": "t"}},
            {"STORAGE_ENDPOINT": URL, "TENANT_ID": "t", "CLIENT_ID": "app", "CLIENT_SECRET": "word"},
        ),
        (
            {"host": URL, "extra": {"tenant_id": "t", "client_secret_auth_config": {"authority": "login.example"}}},
            {"STORAGE_ENDPOINT": URL, "TENANT_ID": "t", "AUTHORITY_HOST": "https://login.example"},
        ),
        (
            {"extra": {"connection_string": "AccountName=acme;AccountKey=key==;EndpointSuffix=core.chinacloudapi.cn"}},
            {"STORAGE_ENDPOINT": "https://acme.blob.core.chinacloudapi.cn", "STORAGE_ACCOUNT_KEY": "key=="},
        ),
        (
            {"extra": {"connection_string": f"BlobEndpoint={URL}/;SharedAccessSignature={SAS}"}},
            {"STORAGE_ENDPOINT": URL, **WITH_SAS},
        ),
    ],
)
def test_an_azure_connection_is_read_as_its_hook_reads_it(lake, store, fields, expected):
    lake(**fields)
    values = secret_values(job(**ON_AZURE), store)
    assert values == {f"AZURE_{name}": value for name, value in (expected | {"STORAGE_ACCOUNT_NAME": "acme"}).items()}
    public = {"AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ENDPOINT", "AZURE_CLIENT_ID", "AZURE_TENANT_ID"}
    public.add("AZURE_AUTHORITY_HOST")
    assert set(masked_variables(job(**ON_AZURE), values)) == values.keys() - public


@pytest.mark.parametrize(
    ("place", "fields", "said"),
    [
        (ON_GOOGLE, {"extra": {"impersonation_chain": "narrower@p"}}, "impersonation_chain, which is not supported"),
        (ON_GOOGLE, {"extra": {"keyfile_dict": '{"private_key": "hidden'}}, "is not JSON with a private_key"),
        (ON_GOOGLE, {"extra": {"key_path": "/absent.json"}}, "cannot be read here"),
        (ON_AZURE, {"login": "app", "password": "hidden", "extra": {"tenant_id": "t"}}, "names no storage account"),
        (ON_AZURE, {"login": "acme", "extra": {"sas_token": "sv=hidden"}}, "nor a whole SAS token"),
        (ON_AZURE, {"login": "acme", "password": "AccountName=acme;AccountKey=hidden"}, "goes in connection_string"),
        (ON_AZURE | {"env_vars": {"AZURE_STORAGE_ACCOUNT_NAME": "other"}}, {"login": "acme"}, "has one account"),
        (ON_AZURE | {"results_root": "az://acme.blob.core.windows.net/a"}, {}, "az://container/prefix"),
        (ON_AZURE | {"wasb_conn_id": None}, {}, "Give it `wasb_conn_id`"),
    ],
)
def test_a_connection_that_cannot_serve_says_why(lake, store, place, fields, said):
    lake(**fields)
    with pytest.raises(InvalidInput, match=said) as raised:
        secret_values(job(**place), store)
    assert "hidden" not in str(raised.value)


def test_the_worker_lends_its_addresses_and_never_its_credentials(store, monkeypatch):
    for name in ("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT_KEY", "GOOGLE_SERVICE_ACCOUNT_KEY"):
        monkeypatch.setenv(name, "acme")
    both = {"results_root": "az://bucket/runs", "inputs": {"/in/a": "gs://bucket/a"}}
    assert secret_values(job(**both), store) == {"AZURE_STORAGE_ACCOUNT_NAME": "acme"}
    assert POD_IDENTITY.items() < secret_values(job(**both, service_account="trainer"), store).items()


def test_the_jobs_own_secrets_come_before_the_connections_and_are_all_masked(lake, store, monkeypatch):
    lake(login="acme", password="key")
    monkeypatch.setenv("OWN", "word")
    own = job(**ON_AZURE, secrets=dict.fromkeys(("AZURE_CLIENT_ID", "AZURE_CLIENT_SECRET"), "env:OWN"))
    assert masked_variables(own, secret_values(own, store)) == ["AZURE_CLIENT_ID", "AZURE_CLIENT_SECRET"]


def test_aws_keys_are_not_taken_for_those_of_a_store_in_another_cloud(monkeypatch):
    keys = {"AWS_ACCESS_KEY_ID": "the-workers", "AWS_SECRET_ACCESS_KEY": "secret"}
    for name, value in keys.items():
        monkeypatch.setenv(name, value)
    assert secret_values(job(results_root="s3://bucket/runs"), Store("gs://bucket/tao"), lend_keys=True) == keys


@pytest.mark.parametrize("given", [None, "theWorkers", "aLaptops"])
def test_a_log_reader_gets_the_readers_key_only_if_it_is_the_jobs(lake, store, given):
    lake(login="acme", password=given)
    reader = job(**ON_AZURE)
    owner, values = Plan(reader, ClusterRef(), "tao").first_attempt("key"), secret_values(reader, store)
    owner.set_secret(
        SecretFacts(
            "secret", masked_variables(reader, values), 1, True, access_key_digest(values, reader.results_cloud)
        )
    )
    lake(login="acme", password="aLaptops")
    if given == "theWorkers":
        with pytest.raises(Refused, match="Blob Storage credentials here are not those"):
            values_for_reading(reader, owner, store)
    else:
        assert values_for_reading(reader, owner, store) == values


@pytest.mark.parametrize(
    "fields",
    [
        {"inputs": {"/data/set": "s3://bucket/set/"}, "s3_conn_id": "lake"},
        {"inputs": {"/data/set": "az://bucket/set/"}, "wasb_conn_id": "lake"},
        {"secrets": dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "env:OWN")},
    ],
)
def test_results_on_a_volume_are_read_without_the_keys_that_the_job_had(lake, store, monkeypatch, fields):
    lake(login="acme", password="secret")
    monkeypatch.setenv("OWN", "acme")
    ran = job(volumes=[{"claim": "data", "mount_path": "/data"}], results_root="/data/runs", **fields)
    owner, values = Plan(ran, ClusterRef(), "tao").first_attempt("key"), secret_values(ran, store)
    owner.set_secret(SecretFacts("secret", masked_variables(ran, values), 1, True, access_key_digest(values)))
    assert values_for_reading(without_gpus(ran, ["true"]), owner, store) == {}


@pytest.mark.parametrize("key", [{}, {"AZURE_STORAGE_ACCOUNT_KEY": "env:OWN"}])
def test_a_log_reader_gets_the_account_and_nothing_of_another_cloud(store, monkeypatch, key):
    monkeypatch.setenv("OWN", "acme")
    named = dict.fromkeys(("AZURE_STORAGE_ACCOUNT_NAME", "AWS_ACCESS_KEY_ID"), "env:OWN") | key
    reader = job(results_root="az://bucket/runs", secrets=named)
    owner, values = Plan(reader, ClusterRef(), "tao").first_attempt("key"), secret_values(reader, store)
    owner.set_secret(
        SecretFacts(
            "secret", masked_variables(reader, values), 1, True, access_key_digest(values, reader.results_cloud)
        )
    )
    assert values_for_reading(reader, owner, store).keys() == {"AZURE_STORAGE_ACCOUNT_NAME", *key}


@pytest.mark.parametrize(
    ("variables", "asks_entra"),
    [
        ({}, False),
        ({"AZURE_FEDERATED_TOKEN_FILE": "/token"}, True),
        ({"AZURE_CLIENT_SECRET": "word"}, True),
        ({"AZURE_FEDERATED_TOKEN_FILE": "/token", "AZURE_STORAGE_ACCOUNT_KEY": "key"}, False),
    ],
)
def test_rclone_asks_for_an_azure_token_only_where_the_pod_has_an_identity_and_no_key(tmp_path, variables, asks_entra):
    (tmp_path / "rclone").write_text('#!/bin/sh\nprintf %s "$RCLONE_AZUREBLOB_ENV_AUTH"')
    (tmp_path / "rclone").chmod(0o755)
    command = ["/bin/sh", "-c", script("rclone.sh"), "rclone.sh", "lsf", "az:bucket"]
    assert subprocess.check_output(command, env={"PATH": str(tmp_path), **variables}) == b"true" * asks_entra
