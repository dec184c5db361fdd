import json

import pytest
from click.testing import CliRunner

from tao_airflow.cli import main
from tao_airflow.engine.diagnosis.log_rules import load_rules
from tao_airflow.errors import InvalidInput

RULES = """rules:
  - reason: LicenseServer
    retry: yes
    summary: The license server did not answer.
    remedy: Ask the platform team.
    common: 'lmgrd: .* (down|No such file or directory)'
"""


def test_a_sites_rule_outranks_ours(tmp_path, monkeypatch):
    (tmp_path / "rules.yaml").write_text(RULES)

    def diagnose():
        result = CliRunner().invoke(main, ["diagnose", "-", "--json"], "OSError: lmgrd: a: No such file or directory\n")
        return [json.loads(result.stdout)[key] for key in ("reason", "err_class", "retriable")]

    assert diagnose() == ["MissingFile", "ERR_PROGRAM", False]
    monkeypatch.setenv("AIRFLOW__TAO__FAILURE_RULES", str(tmp_path / "rules.yaml"))
    assert diagnose() == ["LicenseServer", "ERR_INFRA", True]


LOG = "10%|#\r100%|##\nValueError: café\n"


@pytest.mark.parametrize(
    "data",
    [LOG.encode("utf-8-sig"), LOG.replace("\n", "\r\n").encode("utf-16"), b"\0" * 9 + LOG.encode()],
    ids=["Notepad", "PowerShell", "truncated in place"],
)
def test_a_log_is_diagnosed_however_it_was_saved(tmp_path, data):
    (tmp_path / "train.log").write_bytes(data)
    result = CliRunner().invoke(main, ["diagnose", str(tmp_path / "train.log"), "--json"])
    assert json.loads(result.stdout)["log_lines"] == ["ValueError: café"]


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("retry: yes", "retry: often", "must be yes, no or elsewhere"),
        ("remedy:", "remedi:", "unknown field `remedi`"),
        ("(down|", "((down|", "patterns of the rule LicenseServer"),
        ("'lmgrd", "'|lmgrd", "every line"),
        ("rules:", "format_version: 2\nrules:", "format_version"),
    ],
)
def test_a_mistake_in_a_rule_is_named(tmp_path, old, new, complaint):
    (tmp_path / "rules.yaml").write_text(RULES.replace(old, new))
    with pytest.raises(InvalidInput, match=complaint):
        load_rules(str(tmp_path / "rules.yaml"))
