"""The store in each cloud: how it is opened, and what it says when it cannot be."""

import sys

import pytest

from tao_airflow.errors import InvalidInput, MissingConnection, StoreUnavailable
from tao_airflow.store.guarantees import missing_guarantee
from tao_airflow.store.store import Store
from tests.support.azurite import ACCOUNT


@pytest.fixture
def store_on(monkeypatch):
    def connect(cloud, connection, bucket=None):
        monkeypatch.setenv("AIRFLOW_CONN_RECORDS", connection)
        return Store(f"{cloud.scheme}://records@{bucket or cloud.bucket()}/tao")

    return connect


def test_the_keys_are_those_of_a_folder_under_the_prefix(cloud, store_on):
    bucket = cloud.bucket()
    store_on(cloud, cloud.connection(), bucket).replace_json("a/b", 1)
    assert list(cloud.contents(bucket)) == ["tao/a/b.json"]


def test_a_missing_bucket_is_not_an_empty_store(cloud, store_on):
    store = store_on(cloud, cloud.connection(), "no-such-bucket")
    for request in (store.ids, lambda: store.read_json("store"), lambda: missing_guarantee(store)):
        with pytest.raises(StoreUnavailable, match=f"{cloud.scheme}://no-such-bucket/tao/ cannot be used"):
            request()


def test_a_missing_connection_is_not_replaced_by_the_machines_identity(cloud):
    with pytest.raises(MissingConnection, match="'absent' is not defined"):
        Store(f"{cloud.scheme}://absent@{cloud.bucket()}/tao").ids()


@pytest.mark.parametrize(("scheme", "extra"), [("gs", "gcs"), ("az", "azure")])
def test_a_missing_extra_is_named(monkeypatch, scheme, extra):
    monkeypatch.setitem(sys.modules, "obstore.store", None)
    with pytest.raises(InvalidInput, match=rf"obstore is missing.*\[{extra}\] extra"):
        Store(f"{scheme}://bucket/tao").ids()


def test_a_refused_key_is_an_error_until_the_connection_is_corrected(gcs, store_on, monkeypatch):
    store = store_on(gcs, gcs.connection(keyfile_dict=gcs.key(owner="stranger")))
    with pytest.raises(StoreUnavailable, match=r"403.*Connection 'records'"):
        store.read_json("store")
    monkeypatch.setenv("AIRFLOW_CONN_RECORDS", gcs.connection())
    assert store.read_json("store") is None


def test_without_a_key_the_metadata_server_gives_the_token(gcs, store_on, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("GCE_METADATA_HOST", f"127.0.0.1:{gcs.port}")
    assert missing_guarantee(store_on(gcs, gcs.connection(keyfile_dict=""))) == ""


def test_the_limit_of_one_write_a_second_is_waited_out(gcs, store_on):
    gcs.limits_writes = True
    store = store_on(gcs, gcs.connection())
    assert [store.update_json("count", lambda count: (count or 0) + 1) for _ in range(3)] == [1, 2, 3]
    assert missing_guarantee(store) == ""


def test_a_service_that_ignores_generations_is_found_out(gcs, store_on):
    gcs.ignores_conditions = True
    assert "told only to create" in missing_guarantee(store_on(gcs, gcs.connection()))


@pytest.mark.parametrize("form", ["token", "shared key", "url", "connection string"])
def test_each_form_of_an_azure_connection_opens_the_store(azurite, store_on, monkeypatch, form):
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", "YW5vdGhlciBrZXk=")
    bucket, address = azurite.bucket(), f"{azurite.endpoint}/{ACCOUNT}"
    extra = {
        # Of the container: Azurite cannot check an account's token for the batch in which obstore deletes.
        "token": {"sas_token": f"?{azurite.sas_token(bucket)}"},
        "shared key": {"shared_access_key": azurite.secret},
        "url": {"sas_token": f"{address}/{bucket}?{azurite.sas_token(bucket)}"},
        "connection string": {"connection_string": f"AccountKey={azurite.secret};BlobEndpoint={address};"},
    }[form]
    assert missing_guarantee(store_on(azurite, azurite.connection(**extra), bucket)) == ""


@pytest.mark.parametrize("is_up", [True, False])
def test_no_error_quotes_a_sas_token(azurite, store_on, refusing_endpoint, is_up):
    endpoint = azurite.endpoint if is_up else refusing_endpoint
    store = store_on(azurite, azurite.connection(endpoint, sas_token=azurite.sas_token(permission="r")))
    with pytest.raises(StoreUnavailable, match="403" if is_up else "sending request") as raised:
        missing_guarantee(store)
    assert "sig=" not in str(raised.getrepr(style="native"))


def test_a_variable_that_obstore_takes_for_an_option_is_named(gcs, store_on, monkeypatch):
    monkeypatch.setenv("SERVICE_ACCOUNT", "airflow-worker")
    with pytest.raises(InvalidInput, match="Connection 'records', the variable SERVICE_ACCOUNT"):
        store_on(gcs, gcs.connection()).ids()


def test_a_prefix_with_an_empty_part_is_refused(gcs, store_on):
    with pytest.raises(InvalidInput, match=r"The prefix of \[tao\] store"):
        store_on(gcs, gcs.connection(), f"{gcs.bucket()}/a/").ids()
