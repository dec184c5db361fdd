import sys

import pytest

from tao_airflow.configuration import read_settings
from tao_airflow.errors import InvalidInput

TEXT = "[tao]\r\nstore = /srv/café\r\nautoscaled = Yes\r\ngang_timeout = 4.5\r\njob_folders = /a, /b\r\n"


@pytest.fixture
def file(tmp_path, monkeypatch):
    """As the command line reads it, without Airflow."""
    monkeypatch.delitem(sys.modules, "airflow.sdk", raising=False)
    monkeypatch.setenv("AIRFLOW_CONFIG", str(tmp_path / "airflow.cfg"))
    return tmp_path / "airflow.cfg"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_settings_read_the_same_however_they_are_saved(file, encoding):
    file.write_bytes(TEXT.encode(encoding))
    read = read_settings()
    assert (read.store, read.autoscaled, read.gang_timeout, read.job_folders) == ("/srv/café", True, 4.5, ("/a", "/b"))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (TEXT, "0xe9 .* Save it as UTF-8"),
        ('[tao]\nnamespace = "ml"', "namespace or TAO_K8S_NAMESPACE is in quotes"),
        ("[tao]\nautoscaled = 'True'", "autoscaled is in quotes"),
    ],
)
def test_a_fault_in_the_file_is_named(file, text, said):
    file.write_bytes(text.encode("cp1252"))
    with pytest.raises(InvalidInput, match=said):
        read_settings()
