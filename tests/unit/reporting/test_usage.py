"""`usage` adds up what the store's jobs held, however they got there and whatever has become of them."""

import csv
import io
import json
import random
import shutil
import time
from datetime import UTC, date, datetime
from pathlib import Path

import msgspec
import pytest
from click.testing import CliRunner

from tao_airflow import TaoClient
from tao_airflow.cli import main
from tao_airflow.errors import StoreUnavailable
from tao_airflow.reporting.spreadsheet import to_csv
from tao_airflow.reporting.usage import UsageQuery, usage_chart, usage_rows
from tao_airflow.state.attempt import Role
from tao_airflow.state.gpus import GpuUse
from tao_airflow.state.lease import Host
from tao_airflow.state.usage import Span, Use
from tao_airflow.store.folder import FolderBackend
from tao_airflow.store.store import Store
from tests.support.stored_jobs import add_job

APRIL = datetime(2026, 4, 1, tzinfo=UTC).timestamp()


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("TAO_STATE_DIR", str(tmp_path / "store"))
    return Store(str(tmp_path / "store"))


@pytest.fixture
def teams(tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW__TAO__TEAMS", str(tmp_path / "teams.yaml"))
    return tmp_path / "teams.yaml"


def cli(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def usage(*arguments, by="team", figure="gpu_hours"):
    return {row[by]: row[figure] for row in json.loads(cli("usage", "--json", "--by", by, *arguments).stdout)}


def delete(store, job_id):
    shutil.rmtree(store.folder / "runs" / job_id)
    (store.folder / "jobs" / f"{job_id}.json").unlink()


def use(start, hours, team="vision", idle=None, price=None):
    end = start + hours * 3600
    return Use(f"job-{start}", end, team, None, None, "", {}, idle, (Span(start, end, 2, None, price),))


def test_each_grouping_adds_up_to_the_hours_of_the_list(store):
    add_job(store, "a", team="vision", user="ada", hours=3, gpus=4)
    add_job(store, "b", "ERROR", team="vision", user="bob", dag_id=None, nodes=2, ago=2000)
    add_job(store, "c", team="speech", user="ada", gpus=0)
    add_job(store, "waits", "PENDING", team="speech")
    store.update_attempt("a", lambda attempt: attempt.job.update(tags={"project": "x"}))
    assert usage() == {"vision": 16}
    assert usage(by="owner") == {"ada": 12, "bob": 4}
    assert usage(by="dag") == {"nightly": 12, None: 4}
    assert usage(by="tag:project") == {"x": 12, None: 4}
    assert sum(job["attempt_gpu_hours"] for job in json.loads(cli("list", "--json").stdout)) == 16
    assert TaoClient().usage("dag", since=date(2020, 1, 1)) == json.loads(cli("usage", "--by", "dag", "--json").stdout)


def test_the_list_shows_and_filters_owners_and_teams(store):
    for job_id, team, user in [("a", "vision", "ada"), ("b", "vision", "bob"), ("c", "speech", "ada")]:
        add_job(store, job_id, team=team, user=user)
    header, row = (line.split() for line in cli("list", "--owner", "ada", "--team", "vision").stdout.splitlines())
    assert [row[header.index(name)] for name in ("ID", "OWNER", "TEAM")] == ["a", "ada", "vision"]
    assert {job["id"] for job in TaoClient().list(owner="ada")} == {"a", "c"}
    assert {job["id"] for job in TaoClient().list(team="vision")} == {"a", "b"}
    assert cli("list", "--team", "none").stderr == "No job matches.\n"


def test_a_store_of_the_first_release_agrees_with_its_list(store):
    shutil.copytree(Path(__file__).parents[2] / "samples/store-1", store.folder)
    listed = sum(job["attempt_gpu_hours"] or 0 for job in json.loads(cli("list", "--json").stdout))
    assert listed > 0
    assert usage() == {"default": pytest.approx(listed)}


def test_a_running_job_counts_up_to_now_and_is_not_entered(store):
    add_job(store, "runs", "RUNNING", hours=5, job_uid="uid")
    store.leases.renew("lease", Host.WORKER, ["runs"], time.time())
    assert usage() == {"default": pytest.approx(10, abs=0.5)}
    assert store.ledger.team_hours() == {}


def test_history_outlives_a_job_and_its_id_can_be_used_again(store):
    add_job(store, "a", ago=30)
    assert usage() == {"default": 2}
    delete(store, "a")
    assert usage() == {"default": 2}
    add_job(store, "a")
    assert usage() == usage() == {"default": 4}


def test_the_probe_of_an_older_release_goes_on_its_jobs_account(store):
    add_job(store, "probe", role=Role.NCCL_PROBE, dag_id=None, first_attempt="a")
    (store.folder / "jobs/probe.json").unlink()
    add_job(store, "a", team="vision", helpers=["probe", "gone"])
    assert (usage(), usage(by="dag")) == ({"vision": 4}, {"nightly": 4})


def test_a_price_is_fixed_once_there_is_one_and_a_broken_file_hides_no_hours(store, teams):
    teams.write_text("prices: {H100: 3}")
    add_job(store, "named", gpus=1)
    store.update_attempt("named", lambda attempt: setattr(attempt, "gpus", GpuUse(product="H100")))
    add_job(store, "other", gpus=2)
    add_job(store, "unknown", team="speech")
    assert usage(figure="cost") == {"default": 3, "speech": None}
    assert usage(figure="unpriced_gpu_hours") == {"default": 2, "speech": 2}
    assert "HOURS WITHOUT A PRICE" in cli("usage").stdout
    teams.write_text("prices: {H100: 100, default: 0.5}")
    assert usage(figure="cost") == {"default": 4, "speech": 1}
    teams.write_text("prices: [")
    assert usage(figure="cost") == {"default": 3, "speech": None}
    assert str(teams) in cli("usage").stderr


@pytest.mark.parametrize("pattern", ["days/*.json", "teams.json", "checked.json"])
@pytest.mark.parametrize("content", [b"", b'{"format_version": 1}', b"\xff["])
def test_a_damaged_file_is_made_again(store, pattern, content):
    add_job(store, "a", hours=30)
    usage()
    before, [path] = store.ledger.team_hours(), (store.folder / "usage").glob(pattern)
    assert sum(before["default"].values()) == pytest.approx(60)
    path.write_bytes(content)
    assert store.ledger.team_hours() == ({} if pattern == "teams.json" else before)
    assert (usage(), store.ledger.team_hours()) == ({"default": 60}, before)
    assert path.with_suffix(".json.damaged").exists() == pattern.startswith("days")


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: data.index(b"last")],
        lambda data: data.replace(b"last", b"l\xffst"),
        lambda data: data.replace(b'"last"', b"\0" * 6),
        lambda data: json.dumps(json.loads(data), indent=2).encode().replace(b'"last",', b'"last"'),
        lambda data: data.replace(b'"last",', b'"last","odd",'),
    ],
    ids=["cut", "bad byte", "zeros", "edited", "wrong type"],
)
def test_a_damaged_day_keeps_the_intact_lines_of_deleted_jobs(store, damage):
    uses = [msgspec.structs.replace(use(APRIL, 1), id=name, tags={"note": '["x"]'}) for name in ("a", "b", "last")]
    store.ledger.add(uses, APRIL)
    path = store.folder / "usage/days/2026-04-01.json"
    path.write_bytes(damage(path.read_bytes()))
    assert (usage(), store.ledger.uses("2026-04-01")) == ({"vision": 4}, uses[:2])


def test_a_damaged_job_is_named_and_hides_no_other(store):
    add_job(store, "a")
    add_job(store, "b")
    (store.folder / "runs/b/run.json").write_text("{")
    assert (usage(), "runs/b/run.json is damaged" in cli("usage").stderr) == ({"default": 2}, True)


def test_a_newer_ledger_is_kept_and_so_are_a_lines_new_fields(store):
    store.ledger.add([use(APRIL, 1)], APRIL)
    stored = json.loads((path := store.folder / "usage/days/2026-04-01.json").read_text())
    stored["uses"][0].append("new")
    path.write_text(json.dumps(stored))
    store.ledger.add([use(APRIL + 1, 1)], APRIL)
    assert (json.loads(path.read_text())["uses"][0][-1], usage()) == ("new", {"vision": 4})
    path.write_text(newer := '{"format_version": 2}')
    assert ("Upgrade" in cli("usage").stderr, path.read_text()) == (True, newer)


def test_a_store_that_may_only_be_read_gives_the_same_answer(store, monkeypatch):
    def refuse(*_):
        raise StoreUnavailable("It is read-only.") from PermissionError()

    add_job(store, "a")
    usage()
    add_job(store, "b")
    monkeypatch.setattr(FolderBackend, "update", refuse)
    assert usage() == {"default": 4}


def test_the_teams_hours_are_split_by_day_and_reach_back_62_days(store):
    now = APRIL + 62 * 86400 + 86399
    store.ledger.add([use(APRIL - 40 * 86400, 1, "old")], APRIL)
    store.ledger.add([use(APRIL - 3600, 3), use(APRIL + 60, 1)] * 2, now)
    assert store.ledger.team_hours() == {"vision": {"2026-03-31": 2, "2026-04-01": 6}}


def test_hours_are_split_at_the_edges_of_a_period(store):
    store.ledger.add([use(APRIL - 3 * 3600, 4, idle=2, price=10)], APRIL)
    before, after = ("--until", "2026-04-01"), ("--since", "2026-04-01")
    assert [usage(*before, figure=name)["vision"] for name in ("gpu_hours", "idle_gpu_hours", "cost")] == [6, 1.5, 60]
    assert usage(*after) == usage("--since", "2026-04-01T02:00+02:00") == {"vision": 2}
    assert usage("--since", "2026-04-01T01:00") == usage("--since", "9999-12-31T23:59-12:00") == {}


@pytest.mark.parametrize(("days", "step"), [(20, "day"), (400, "month")])
def test_adjoining_periods_and_the_chart_add_up(days, step):
    dice = random.Random(days)
    uses = [use(APRIL + dice.uniform(-days, days) * 86400, dice.uniform(0, 90), f"t{n % 9}") for n in range(200)]
    total = 0
    for query in (UsageQuery.parse("team", None, "2026-04-01T07:00"), UsageQuery.parse("team", "2026-04-01T07:00", "")):
        rows = usage_rows(uses, query, {})
        chart, hours = usage_chart(uses, query, [row["team"] for row in rows]), [row["gpu_hours"] for row in rows]
        assert list(map(sum, chart["series"])) == pytest.approx([*hours[:5], sum(hours[5:])])
        assert (chart["step"], {len(each) for each in chart["series"]}) == (step, {len(chart["x"])})
        total += sum(hours)
    assert total == pytest.approx(sum(each.spans[0].gpu_seconds for each in uses) / 3600)


@pytest.mark.parametrize(
    "arguments",
    [
        "--by cost",
        "--by tag:",
        "--since 03/04/26",
        "--until 2026-02-30",
        "--since 2026-04-01 --until 2026-04-01",
        "--csv --json",
    ],
)
def test_a_mistake_is_explained(store, arguments):
    result = cli("usage", *arguments.split())
    assert (result.exit_code, result.stderr[:7]) == (2, "Error: ")


def test_csv_has_a_byte_order_mark_quoted_text_and_bare_numbers(store):
    add_job(store, "a", user='Zoë "李", Jr')
    output = cli("usage", "--by", "owner", "--csv").stdout_bytes
    assert output.decode() == (
        '\ufeff"owner","gpu_hours","idle_gpu_hours","cost","unpriced_gpu_hours"\r\n"Zoë ""李"", Jr",2.0,"","",2.0\r\n'
    )


def test_only_what_a_spreadsheet_would_misread_gets_an_apostrophe():
    misread = [
        "=1+1",
        "+a",
        "-a",
        "@a",
        "\t=a",
        " =a",
        "\uff1da",
        "=a\nb",
        "'a",
        "007",
        "1e-3",
        "1/2",
        "MARCH1",
        "True",
    ]
    plain = ["vision", "3d-vision", "e2e", "a=b", "a\n=b", "may", "v1.2", "日本"]
    text = to_csv(["name"], [{"name": name} for name in (*misread, *plain, -1.5)]).decode("utf-8-sig")
    cells = [cell for [cell] in csv.reader(io.StringIO(text), quoting=csv.QUOTE_NONNUMERIC)]
    assert cells == ["name", *(f"'{name}" for name in misread), *plain, -1.5]
