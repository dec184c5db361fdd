import json
import os
import pty
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from tao_airflow.cli import main, records

SAMPLE_ID = "dino-train-f19a57"


@pytest.fixture(autouse=True)
def _sample_store(tmp_path, monkeypatch):
    sample = Path(__file__).parents[2] / "samples" / "store-1"
    monkeypatch.setenv("TAO_STATE_DIR", str(shutil.copytree(sample, tmp_path / "store")))


def cli(*arguments, **options):
    return CliRunner().invoke(main, arguments, catch_exceptions=False, prog_name="tao-airflow", **options)


@pytest.mark.parametrize("command", sorted({*main.list_commands(None)} - {"sandbox"}))
def test_every_command_has_an_example_in_its_help(command):
    assert f"tao-airflow {command}" in cli(command, "--help").stdout.partition("Example")[2]


def test_the_shell_completes_job_ids():
    typed = {"_TAO_AIRFLOW_COMPLETE": "bash_complete", "COMP_WORDS": "tao-airflow logs di", "COMP_CWORD": "2"}
    assert cli(env=typed).stdout == f"plain,{SAMPLE_ID}\n"


def test_a_table_is_plain_in_a_pipe_and_coloured_on_a_terminal():
    header, first, _ = cli("list").stdout.splitlines()
    assert (first.split()[:2], first.index("COMPLETE")) == ([SAMPLE_ID, "COMPLETE"], header.index("STATE"))

    ours, theirs = pty.openpty()
    environment = {name: value for name, value in os.environ.items() if name != "NO_COLOR"}
    command = [sys.executable, "-m", "tao_airflow.cli", "status", SAMPLE_ID]
    subprocess.run(command, stdout=theirs, env=environment | {"TERM": "xterm", "COLUMNS": "100"}, check=True)
    shown = os.read(ours, 65536).decode()
    os.close(ours)
    os.close(theirs)
    assert "\x1b[32mCOMPLETE" in shown


@pytest.mark.parametrize(
    "arguments",
    [["status", "no-such-job"], ["logs", "../x"], ["logs", SAMPLE_ID, "--rank", "3"], ["submit", "/no/such/job.yaml"]],
)
def test_a_mistake_gets_one_message_and_exit_2(arguments):
    result = cli(*arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert result.stderr.startswith("Error: ")


def test_rbac_binds_every_account_and_never_reads_secrets():
    items = json.loads(cli("rbac", "--service-account", "a", "--service-account", "b", "--json").stdout)["items"]
    bindings = [item for item in items if item["kind"].endswith("Binding")]
    assert [[subject["name"] for subject in each["subjects"]] for each in bindings] == [["a", "b"]] * 2
    verbs = [rule["verbs"] for item in items for rule in item.get("rules", ()) if rule["resources"] == ["secrets"]]
    assert verbs == [["create", "patch", "delete"]]
    assert "ClusterRole" not in cli("rbac", "--namespace-only").stdout


def test_rbac_can_bind_accounts_without_creating_them():
    items = json.loads(cli("rbac", "--service-account", "worker", "--no-service-accounts", "--json").stdout)["items"]
    assert [each["kind"] for each in items] == ["Role", "RoleBinding", "ClusterRole", "ClusterRoleBinding"]
    assert [subject["name"] for each in items for subject in each.get("subjects", ())] == ["worker", "worker"]


def listed(monkeypatch, *arguments, **of_first):
    async def found(*_, **__):
        tags = {"first": {"a=b": "c"}, "second": {"a": "x=y"}}
        first, second = (sample | {"id": name, "tags": each, "warnings": ["It is odd."]} for name, each in tags.items())
        return [first | of_first, second]

    sample = json.loads(cli("status", SAMPLE_ID, "--json").stdout)
    monkeypatch.setattr(records, "list_statuses", found)
    return cli("list", "--json", *arguments)


@pytest.mark.parametrize(
    ("tag", "ids"), [("a=b", ["first"]), ("a=b=c", ["first"]), ("a", ["second"]), ("a=x=y", ["second"]), ("a=x", [])]
)
def test_a_tags_key_and_value_may_hold_an_equals_sign(monkeypatch, tag, ids):
    assert [job["id"] for job in json.loads(listed(monkeypatch, "--tag", tag).stdout)] == ids


def test_a_list_gives_a_warning_that_a_retry_inherits_once(monkeypatch):
    assert listed(monkeypatch).stderr.count("It is odd.") == 2
    assert listed(monkeypatch, retry_of="second").stderr == "Warning: first: It is odd.\n"


def test_a_list_warns_only_of_the_jobs_that_it_shows_and_names_them(monkeypatch):
    assert listed(monkeypatch, "--limit", "1").stderr == "Warning: first: It is odd.\n"
