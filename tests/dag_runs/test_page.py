"""The page and the trigger form, in Chromium against an Airflow of their own, which has users with several roles."""

import json
import re
import shutil
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from urllib.parse import quote

import httpx
import pytest
import yaml
from playwright.sync_api import expect, sync_playwright

from tao_airflow.state.attempt_parts import EarlierAttempts
from tao_airflow.state.blame import Blame
from tao_airflow.state.data import DataSet
from tao_airflow.state.outcome import Outcome
from tao_airflow.state.preparation import Preparation
from tao_airflow.state.sites import ClusterRef
from tao_airflow.state.task_ref import TaskRef
from tao_airflow.store.blames import read_blames, update_blames
from tao_airflow.store.gpus import add_samples
from tao_airflow.store.progress import update_progress
from tao_airflow.store.store import Store
from tao_airflow.store.usage import past_uses
from tao_airflow.training.gpus.views import summary
from tao_airflow_sandbox import images
from tests.support.airflow_api import IS_AIRFLOW_3_2, Run, add_connection, trigger
from tests.support.gpu_traces import Trace
from tests.support.preload import preload
from tests.support.sandbox import Space
from tests.support.stored_jobs import add_job
from tests.support.sweeps import add_sweep
from tests.support.tao import least_privileged_kubeconfig
from tests.support.waiting import eventually

ROOT = Path(__file__).parents[2]
DAG = "tao_manual"
PATIENCE = 240
USERS = "admin:admin,viewer:viewer,editor:user,operator:op,outsider:user,no_logs:viewer"
HOSTILE = '<img src="/pixel" onerror="document.title=1"><script>document.title=1</script>'
LONG_ID = "from-a-rather-long-experiment-name-with-many-parts-1a2b3c4d"
ROUTES = ["", "/manifest", "/logs", "/logs/search?q=a", "/logs/download"]

pytestmark = [pytest.mark.xdist_group("own_airflow"), pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def namespace(sandbox):
    space = Space(sandbox)
    sandbox.create_claim(space.name, "tao-data")
    yield space
    space.release()


@pytest.fixture(scope="module")
def airflow(sandbox, namespace, tmp_path_factory):
    from tao_airflow_sandbox.airflow_local import LocalAirflow

    home = tmp_path_factory.mktemp("page")
    shutil.copytree(ROOT / "dags", home / "dags", ignore=shutil.ignore_patterns("*.py"))
    shutil.copy(ROOT / "dags" / f"{DAG}.py", home / "dags")
    _add_past_jobs(Store(str(home / "store")))
    preload(home)
    environment = sandbox.environment() | {
        "KUBECONFIG": str(least_privileged_kubeconfig(sandbox, namespace.name, home / "kubeconfig")),
        "PYTHONPATH": str(ROOT),
        "AIRFLOW__CORE__AUTH_MANAGER": "tests.support.auth_manager.PerDagAuthManager",
        "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS": USERS,
        "AIRFLOW__SCHEDULER__SCHEDULER_IDLE_SLEEP_TIME": "1",
        "AIRFLOW__TAO__NAMESPACE": namespace.name,
        "AIRFLOW__TAO__STORE": str(home / "store"),
    }
    with LocalAirflow(home, home / "dags", environment) as running:
        running.wait_for_dag(DAG, f"{DAG}.py")
        running.kill("dag-processor")  # It would only use the CPU.
        yield running


def _add_past_jobs(store):
    failure = Outcome("ERROR", "Crashed", HOSTILE, "Try less.", "ERR_INFRA", rank=1, log_lines=(HOSTILE,))
    logs = [[b"first rank\n"], [f"{HOSTILE}\n".encode(), b"\x1b[31mred\x1b[0m \xff\n"]]
    add_job(store, "failed", "ERROR", dag_id=DAG, nodes=2, epochs=4, logs=logs, outcome=failure, retried_by="retried")
    add_job(
        store,
        "retried",
        dag_id=DAG,
        nodes=2,
        number=2,
        retry_of="failed",
        earlier=EarlierAttempts(gpu_seconds=4 * 3600),
    )
    add_job(store, "from-terminal", dag_id=None, team="vision", user=f"=Zoë{HOSTILE}")
    history, found, _ = Trace(2, "overheats").run()
    add_samples(store, "from-terminal", Trace(2, "overheats").samples())
    steps = [{"line": at, "step": at, "kpi": {"loss": 1}, "at": history.began + 60 * at} for at in (1, 50)]
    update_progress(store, "from-terminal", lambda _: steps)
    store.update_attempt("from-terminal", lambda attempt: setattr(attempt, "gpus", summary(history, found)))
    prepared = Preparation(
        data=[DataSet("s3://lake/set/", "ab12", 2, 10), DataSet("/data/<b>")], image_digest="sha256:cd"
    )
    store.update_attempt("from-terminal", lambda attempt: setattr(attempt, "preparation", prepared))
    add_job(store, "from-elsewhere", origin=TaskRef("http://other.invalid", DAG, "run", "task"), gpus=0)
    long = TaskRef("", "a_dag_with_a_long_name_of_its_own", "manual__2026-01-01T00:00:00.000000+00:00", "group." * 8)
    add_job(
        store,
        LONG_ID,
        "CANCELED",
        origin=long,
        team=LONG_ID,
        user=LONG_ID,
        ago=50,
        epochs=4,
        outcome=Outcome("CANCELED", "ExecutionTimeout", ""),
    )
    add_job(store, "deleted", origin=TaskRef("http://other.invalid", DAG, "run", "task"), team="elsewhere")
    store.ledger.add(past_uses(store, store.attempt("deleted"), {"default": 2.5}), time.time())
    (store.folder / "jobs/deleted.json").unlink()
    add_sweep(store, "sweep.large", 1000, dag_id=DAG, choice=HOSTILE)
    for number in range(30):
        add_job(store, f"past-{number:02}", dag_id="deleted_dag", ago=100 + number)


@pytest.fixture(scope="module")
def api(airflow):
    """A client for each user, by name."""
    passwords = json.loads((airflow.home / "passwords.json").read_text())
    options = {"base_url": f"{airflow.url}/tao/api/", "timeout": PATIENCE, "trust_env": False}
    clients = {name: httpx.Client(**options, headers={"Connection": "close"}) for name in ("nobody", *passwords)}
    for name, password in passwords.items():
        answer = clients[name].post(f"{airflow.url}/auth/token", json={"username": name, "password": password})
        clients[name].cookies.set("_token", answer.json()["access_token"])
    eventually(lambda: clients["admin"].get("jobs", params={"q": "past-"}).json()["total"] == 30, PATIENCE)
    eventually(lambda: clients["admin"].get("jobs").json()["total"] == 35, PATIENCE)
    yield clients
    for client in clients.values():
        client.close()


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed. `make setup` installs it.")
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--no-proxy-server", "--disable-gpu"])


@pytest.fixture
def page(airflow, api, browser):
    """Logged in as the admin. The test fails on a script error, a breach of the policy or a request to elsewhere."""
    # Without a GPU, animations keep the CPU busy.
    looks = {"viewport": {"width": 1440, "height": 900}, "color_scheme": "light", "reduced_motion": "reduce"}
    context = browser.new_context(base_url=airflow.url, **looks)
    context.set_default_timeout(PATIENCE * 1000)
    context.add_cookies([{"name": "_token", "value": api["admin"].cookies["_token"], "url": airflow.url}])
    page, faults = context.new_page(), []
    own = (f"{airflow.url}/", f"blob:{airflow.url}/", "data:")
    page.on("request", lambda request: request.url.startswith(own) or faults.append(request.url))
    page.on("pageerror", lambda error: "/tao/assets/" in (error.stack or "") and faults.append(error.stack))
    page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
    yield page
    context.close()
    assert not faults


def test_every_route_needs_a_login(airflow, api):
    paths = [
        "jobs",
        "cluster",
        "usage",
        "usage.csv",
        "sweeps",
        "sweeps/sweep.large",
        "compare?jobs=failed",
        *(f"jobs/failed{route}" for route in ROUTES),
        "../assets/main.js",
    ]
    assert {api["nobody"].get(path).status_code for path in paths} == {401}
    assert {api["admin"].get(path).status_code for path in paths} == {200}
    assert api["nobody"].post("jobs/failed/cancel").status_code == 401
    assert api["nobody"].get(f"{airflow.url}/tao/jobs/failed").headers["location"].startswith("/api/v2/auth/login")
    stale = {"Cookie": f"_token={api['admin'].cookies['_token'][:-8]}AAAAAAAA"}  # As after a change of Airflow's key.
    assert api["nobody"].get("jobs", headers=stale).status_code == 401
    assert api["nobody"].get(f"{airflow.url}/tao/", headers=stale).headers["location"].startswith("/api/v2/auth/login")


def test_users_see_only_the_jobs_of_dags_that_they_may_read(api):
    def seen_by(name):
        listed = api[name].get("jobs", params={"limit": 500}).json()
        return {job["id"] for job in listed["jobs"] if not job["id"].startswith("dino-")}, listed["dag_ids"]

    assert seen_by("viewer") == seen_by("operator") == ({"failed", "retried"}, [DAG])
    assert seen_by("outsider") == (set(), [])
    assert {"from-terminal", "from-elsewhere", "past-00"} < seen_by("admin")[0]
    absent = api["admin"].get("jobs/absent")
    for name, job_id in [("outsider", "failed"), ("operator", "from-terminal"), ("operator", "from-elsewhere")]:
        answers = [api[name].get(f"jobs/{job_id}{route}") for route in ROUTES]
        answers.append(api[name].post(f"jobs/{job_id}/cancel"))
        assert {(answer.status_code, answer.text) for answer in answers} == {(404, absent.text)}


def test_logs_take_the_right_to_read_task_logs(api):
    assert {api["no_logs"].get(f"jobs/failed{route}").status_code for route in ROUTES[2:]} == {403}
    assert api["no_logs"].get("jobs/failed").json()["log_lines"] == []
    assert api["viewer"].get("jobs/failed").json()["log_lines"] == [HOSTILE]


def test_bad_input_is_refused_with_a_message(api):
    for path in ["jobs/..%2Fstore", "jobs/%2E%2E", "jobs/a%00b", "../assets/%2E%2E/app.py"]:
        assert api["admin"].get(path).status_code == 404, path
    for path, said in [
        ("jobs?limit=0", "limit"),
        ("usage?since=soon", "no date"),
        ("jobs?state=FINE", "RUNNING"),
        ("jobs/failed/logs?rank=2", "ranks are 0 to 1"),
        ("jobs/failed/logs/download?rank=../x", "rank"),
        ("jobs/failed/logs/search?q=a%0Ab", "q"),
    ]:
        answer = api["admin"].get(path)
        assert (answer.status_code, said in answer.json()["detail"]) == (400, True), path


def test_gpu_hours_count_each_attempt_once_and_only_within_the_period(api):
    def hours(name, days):
        dags = api[name].get("cluster", params={"days": days}).json()["gpu_hours"]
        return {dag["dag_id"]: dag["gpu_hours"] for dag in dags}

    assert hours("admin", 30)["deleted_dag"] == pytest.approx(60)
    assert hours("admin", 1).keys() == {DAG, None}
    assert hours("viewer", 30).keys() == {DAG}
    rows = api["viewer"].get("jobs", params={"q": "retried"}).json()["jobs"]
    assert ([row["gpu_hours"] for row in rows], api["viewer"].get("jobs/retried").json()["gpu_hours"]) == ([4], 8)


def test_usage_has_only_the_dags_that_a_user_may_read(api):
    def teams(name):
        rows, text = api[name].get("usage").json()["rows"], api[name].get("usage.csv").text
        assert text.count("\n") == len(rows) + 1
        return {row["team"] for row in rows}

    assert (teams("outsider"), teams("viewer")) == (set(), {"default"})
    assert teams("admin") == {"default", "vision", "elsewhere", LONG_ID}
    assert [row["dag"] for row in api["viewer"].get("usage?by=dag").json()["rows"]] == [DAG]


def test_usage_is_charted_downloaded_and_leads_to_an_owners_jobs(page):
    page.goto("/tao/usage")
    expect(page.get_by_role("row", name="elsewhere").locator("td")).to_contain_text(["2.00", "5.00"])
    expect(page.get_by_role("figure").locator("canvas")).to_be_visible()
    page.get_by_role("combobox").select_option("owner")
    owner = page.get_by_role("link", name=f"=Zoë{HOSTILE}")
    expect(owner).to_be_visible()
    with page.expect_download() as download:
        page.get_by_role("link", name="Download CSV").click()
    assert "\n\"'=Zoë<img" in Path(download.value.path()).read_text("utf-8-sig")
    owner.click()
    expect(page.get_by_role("table", name="Jobs").locator("tbody th")).to_have_text(["from-terminal"])
    page.get_by_role("link", name="from-terminal").click()
    expect(page.locator(".details")).to_contain_text("Teamvision")
    shown = "Image digestsha256:cdDatas3://lake/set/: ab12, 2 files, 10 bytes/data/<b>: no fingerprint"
    expect(page.locator(".details")).to_contain_text(shown)


def test_the_list_is_filtered_searched_and_paged_by_keyboard(page):
    page.goto("/")
    page.get_by_role("link", name="TAO jobs").press("Enter")
    frame = page.frame_locator("iframe")
    jobs = frame.get_by_role("rowheader")
    frame.get_by_label("DAG", exact=True).select_option("deleted_dag")
    expect(jobs).to_have_text([f"past-{number:02}" for number in range(25)])
    frame.get_by_role("button", name="Next").press("Enter")
    expect(jobs).to_have_text([f"past-{number:02}" for number in range(25, 30)])
    page.keyboard.press("/")
    page.keyboard.type("nothing like it")
    frame.get_by_role("button", name="Clear the filters").press("Enter")
    frame.get_by_role("group", name="State").get_by_role("button", name="Error").press("Space")
    expect(jobs).to_have_text(["failed"])
    for _ in ("Canceled", "its box", "failed"):
        page.keyboard.press("Tab")
    expect(frame.get_by_role("link", name="failed")).to_be_focused()
    with page.expect_response("**/tao/api/jobs?*"):
        pass  # An update must leave the focus where it is.
    page.keyboard.press("Enter")
    expect(frame.get_by_role("heading", level=1)).to_have_text("failed")
    if not IS_AIRFLOW_3_2:  # Its address bar does not follow the frame.
        expect(page).to_have_url(re.compile("/plugin/tao-jobs/tao/jobs/failed$"))
    page.evaluate("history.back()")
    expect(jobs).to_have_text(["failed"])


def test_a_sweep_of_a_thousand_trials_is_sorted_paged_and_stays_text(page, api):
    assert api["outsider"].get("sweeps").json() == {"sweeps": []}
    assert api["outsider"].get("sweeps/sweep.large").status_code == 404
    assert api["viewer"].post("sweeps/sweep.large/cancel").status_code == 403
    page.goto("/tao/sweeps")
    page.get_by_role("link", name="sweep.large").click()
    rows = page.get_by_role("table", name="Trials").locator("tbody tr")
    expect(rows).to_have_count(25)
    expect(rows.first.locator("th, td")).to_have_text(
        ["7", "trial-7 Best", "Complete", "0.02665", "0.07", HOSTILE, "3.00"]
    )
    expect(page.get_by_role("figure", name="val_loss").locator("canvas")).to_be_visible()
    for _ in ("ascending", "descending"):
        page.get_by_role("button", name="lr", exact=True).click()
    page.get_by_role("button", name="Next").click()
    page.reload()
    expect(rows.first).to_contain_text("trial-974")
    expect(page.get_by_text("26–50 of 1,000 trials")).to_be_visible()  # noqa: RUF001
    assert page.title() != "1"


@pytest.mark.extended
def test_ticked_jobs_are_compared_and_the_address_keeps_the_view(page, api):
    assert api["viewer"].get("compare?jobs=failed,from-terminal").status_code == 404
    assert api["admin"].get("compare?jobs=failed,absent").json()["detail"].startswith("absent: ")
    page.goto("/plugin/tao-jobs/tao/")
    frame = page.frame_locator("iframe")
    frame.get_by_label("Compare from-elsewhere").check()
    frame.get_by_role("group", name="State").get_by_role("button", name="Error").click()
    frame.get_by_label("Compare failed").check()
    if not IS_AIRFLOW_3_2:
        expect(page).to_have_url(re.compile("state=ERROR.*failed"))
        page.reload()
    row = frame.get_by_role("table", name="Jobs").locator("tbody tr")
    expect(row).to_contain_text([re.compile(r"failed.*scheduled__1.*val_mAP 0\.15", re.S)])
    frame.get_by_role("link", name="Compare 2 jobs").click()
    heads = frame.get_by_role("columnheader")
    expect(heads).to_have_text(["Job", "State", "val_mAP", "gpu_count", "num_nodes", "GPU-hours"])
    frame.get_by_label("Metric").select_option("train_loss")
    expect(frame.get_by_role("figure", name="train_loss").locator("canvas")).to_be_visible()


def test_the_form_keeps_what_is_typed_key_by_key_and_names_the_field(page):
    dialog = _open_form(page)
    _open_section(dialog, "Resources")
    for text in ("-1", "two", "99", "1.5"):
        _type_into(dialog, "gpu_count", text)
        assert _press_trigger(page).status == 400
        expect(page.get_by_text(re.compile(f"gpu_count.*'{text}'")).first).to_be_visible()


def test_back_leads_to_the_filtered_list_after_a_reload_and_after_a_visit_to_the_task(page):
    page.goto("/plugin/tao-jobs/tao/")
    frame = page.frame_locator("iframe")
    title, jobs = frame.get_by_role("heading", level=1), frame.get_by_role("rowheader")
    frame.get_by_role("group", name="State").get_by_role("button", name="Error").click()
    frame.get_by_role("link", name="failed").click()
    expect(title).to_have_text("failed")
    frame.get_by_label("Diagnosis").get_by_role("link", name="retried").click()
    expect(title).to_have_text("retried")
    page.reload()
    expect(title).to_have_text("retried")
    page.evaluate("history.back()")
    expect(title).to_have_text("failed")
    page.evaluate("history.back()")
    expect(jobs).to_have_text(["failed"])
    page.evaluate("history.forward()")
    expect(title).to_have_text("failed")
    frame.get_by_role("link", name="train.status").click()
    expect(page.locator("iframe")).to_have_count(0)
    page.evaluate("history.back()")
    expect(title).to_have_text("failed")
    page.evaluate("history.back()")
    expect(jobs).to_have_text(["failed"])


def test_long_names_push_no_figure_out_of_view(page):
    page.set_viewport_size({"width": 1216, "height": 900})  # What Airflow leaves of 1,280.
    page.goto("/tao/?q=from-")
    expect(page.get_by_role("link", name=LONG_ID)).to_be_visible()
    expect(page.get_by_role("columnheader", name="GPU-hours")).to_be_in_viewport(ratio=0.99)
    page.set_viewport_size({"width": 356, "height": 900})
    expect(page.get_by_role("columnheader", name="State")).to_be_in_viewport(ratio=0.99)


def test_a_slow_gpu_stands_out_in_the_job_the_list_and_the_cluster(page):
    page.goto("/tao/jobs/from-terminal")
    card = page.get_by_role("region", name="GPUs")
    expect(card.locator("td.named")).to_contain_text("Throttled")
    expect(card.locator("canvas")).to_have_count(7)
    use = card.get_by_role("figure", name="Utilisation")
    expect(use).to_contain_text(re.compile(r"Step 50.*mean \d+%"))
    card.get_by_role("combobox").select_option("By minute")
    expect(use).to_contain_text("Minute")
    page.goto("/tao/?q=from-terminal")
    expect(page.get_by_role("row", name="from-terminal")).to_contain_text(re.compile(r"\d%Throttled"))
    page.goto("/tao/cluster")
    expect(page.get_by_role("table", name="Jobs that wasted most")).to_contain_text("from-terminal")


def test_the_search_covers_every_attempt(api):
    items = map(json.loads, api["viewer"].get("jobs/retried/logs/search?q=first").text.splitlines())
    assert [(item["attempt"], item["matches"]) for item in items if item.get("matches")] == [(1, [[1, "first rank"]])]


def test_what_has_ended_cannot_be_cancelled(airflow, api):
    assert {api["admin"].post(f"{each}/cancel").status_code for each in ("jobs/failed", "sweeps/sweep.large")} == {409}
    assert not airflow.client.call("GET", "/eventLogs", event="cancel_tao_sweep")["event_logs"]


def test_a_failed_job_is_explained_and_its_hostile_log_stays_text(page):
    page.goto("/plugin/tao-jobs/tao/jobs/failed")
    frame = page.frame_locator("iframe")
    diagnosis = frame.get_by_label("Diagnosis")
    for text in (f"Crashed: {HOSTILE}", "Fix: Try less.", "tried again as retried"):
        expect(diagnosis).to_contain_text(text)
    expect(frame.get_by_label("Timeline").get_by_role("heading", level=3)).to_have_text([re.compile("^Attempt")] * 2)
    expect(frame.get_by_label("Output")).to_have_text(f"{HOSTILE}\nred \ufffd")
    if not IS_AIRFLOW_3_2:  # Its frame may not download.
        with page.expect_download() as download:
            frame.get_by_role("link", name="Download").click()
        assert download.value.suggested_filename == "failed-rank-1.log"
        assert download.value.path().read_bytes() == HOSTILE.encode() + b"\n\x1b[31mred\x1b[0m \xff\n"
    frame.get_by_label("Rank").select_option("0")
    expect(frame.get_by_label("Output")).to_have_text("first rank")
    frame.get_by_label("Rank").select_option("")
    frame.get_by_label("Search the logs").fill("<IMG")
    page.keyboard.press("Enter")
    expect(frame.get_by_label("Matches")).to_have_text(f"attempt 1, rank 1: 1{HOSTILE}")
    expect(frame.locator("mark")).to_have_text("<img")
    expect(frame.locator("body img, body script")).to_have_count(0)

    loss = frame.get_by_role("figure", name="Loss")
    expect(loss).to_contain_text("train_loss 0.4724")
    loss.press("Home")
    expect(loss).to_contain_text("train_loss 1")

    body = frame.locator("body")
    expect(body).to_have_css("background-color", "rgb(255, 255, 255)")
    eventually(lambda: _columns_drawn(loss, [37, 99, 235]) > 200, what="the light theme's curve")
    page.get_by_role("button", name="User").click()
    page.get_by_role("menuitem", name="Appearance").click()
    page.get_by_role("menuitemradio", name="Dark Mode").click()
    expect(body).to_have_css("background-color", "rgb(22, 29, 45)")
    eventually(lambda: _columns_drawn(loss, [96, 165, 250]) > 200, what="the dark theme's curve")


def test_a_blamed_node_is_shown_with_its_evidence_and_only_an_admin_forgives_it(airflow, api, page):
    store, now = Store(str(airflow.home / "store")), time.time()
    evidence = {"job_id": "failed", "reason": "GpuFault", "message": HOSTILE, "at": now, "until": now + 3600}
    update_blames(store, lambda blames: blames.add(Blame(cluster=["other"], node="gpu-7", **evidence), None), now)
    [hidden] = api["outsider"].get("cluster").json()["blamed"][0]["evidence"]
    assert (hidden["reason"], hidden["job_id"], hidden["message"]) == ("GpuFault", None, "")
    assert api["operator"].post("nodes/gpu-7/forgive").status_code == 403

    page.goto("/tao/cluster")
    page.get_by_label("Period").select_option("7")
    expect(page.get_by_role("table", name="Blamed nodes")).to_contain_text(HOSTILE)
    page.get_by_role("table", name="Blamed nodes").get_by_role("link", name="failed").click()
    expect(page.locator(".figures")).to_contain_text(re.compile(r"Goodput\s*100.0%"))
    page.go_back()
    expect(page.get_by_label("Period")).to_have_value("7")
    page.get_by_role("button", name="Forgive gpu-7").click()
    expect(page.get_by_role("table", name="Blamed nodes")).to_have_count(0)
    assert read_blames(store, now).blames == []


def _columns_drawn(figure, colour):
    script = """(figure, colour) => {
        const canvas = figure.querySelector("canvas"), columns = new Set();
        const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        for (let at = 0; at < data.length; at += 4)
            if (colour.every((value, part) => Math.abs(data[at + part] - value) < 8))
                columns.add(at / 4 % canvas.width);
        return columns.size;
    }"""
    return figure.evaluate(script, colour)


def test_the_page_says_what_is_wrong_and_recovers(page, api):
    page.goto("/tao/jobs/absent")
    expect(page.get_by_text("Job not found")).to_be_visible()
    page.goto("/tao/?q=retried")
    expect(page.get_by_role("rowheader")).to_have_count(1)
    page.context.set_offline(True)
    expect(page.get_by_role("alert")).to_contain_text("Airflow does not answer")
    expect(page.get_by_role("rowheader")).to_have_count(1)
    page.context.set_offline(False)
    expect(page.get_by_role("alert")).to_have_count(0)
    page.context.clear_cookies()
    expect(page.get_by_role("alert")).to_contain_text("Log in again")
    page.context.add_cookies(
        [{"name": "_token", "value": api["outsider"].cookies["_token"], "url": page.url.split("/tao")[0]}]
    )
    page.goto("/tao/")
    expect(page.get_by_text("No jobs yet")).to_be_visible()


@pytest.mark.extended
def test_a_dry_run_by_rest_shows_the_overrides_and_submits_nothing(airflow, api, namespace):
    def made():
        return namespace.kubectl("get", "jobs,configmaps,secrets", "-l", "tao-airflow/store", "-o", "name")

    def listed(run):
        return api["admin"].get("jobs", params={"run_id": run.run_id}).json()["jobs"]

    before = made()
    typed = {"job": "Image classification", "gpu_count": 3, "train.num_epochs": 17, "train.optim.lr": "1e-3"}
    run = trigger(airflow, DAG, typed | {"dry_run": True})
    refused = {key: trigger(airflow, DAG, {key: "true"}) for key in ("command", "undeclared")}
    assert run.wait(PATIENCE) == "success", run.log()
    assert {state for task, state in run.task_states().items() if task != "choose_job"} == {"skipped"}
    manifests = {item["kind"]: item for item in run.xcom("choose_job", "manifests")}
    [container] = manifests["Job"]["spec"]["template"]["spec"]["containers"]
    assert int(container["resources"]["limits"]["nvidia.com/gpu"]) == 3
    [spec] = [yaml.safe_load(text) for name, text in manifests["ConfigMap"]["data"].items() if name.endswith(".yaml")]
    assert (spec["train"]["num_epochs"], spec["train"]["optim"]["lr"]) == (17, 0.001)
    assert (run.xcom("choose_job", "verdict"), run.xcom("choose_job", "job")) == ("now", None)
    assert "kind: Job" in run.log("choose_job")
    assert "Capacity: now: There is room" in run.log("choose_job")
    for key, other in refused.items():
        assert other.wait(PATIENCE) == "failed"
        assert f"{key} is not a known key" in other.log("choose_job")
        [row] = eventually(partial(listed, other), PATIENCE)
        assert f"{key} is not a known key" in api["admin"].get(f"jobs/{row['id']}").json()["message"]
    assert not listed(run)
    eventually(lambda: made() == before, PATIENCE, "the TTL controller to delete the path probe")


def test_a_job_from_the_form_is_watched_live_and_cancelled(airflow, api, page, namespace):
    typed = {"gpu_count": "5", "num_nodes": "2", "train.num_epochs": "3000", "stand_in.seconds_per_epoch": "1.5"}
    run = _submit_form(airflow, page, typed)
    run.wait_for_task("train.submit", "success", timeout=2 * PATIENCE)
    behind = trigger(airflow, DAG, {"gpu_count": 8})
    run.wait_for_task("train.status", "deferred", timeout=PATIENCE)
    job_id = run.xcom("train.status", "job_id")

    page.goto(f"/dags/{DAG}/runs/{quote(run.run_id)}/tasks/train.status/details")
    page.get_by_role("link", name="TAO job", exact=True).click()
    frame = page.frame_locator("iframe")
    expect(frame.get_by_role("heading", level=1)).to_have_text(job_id)
    expect(frame.locator(".figures")).to_contain_text(re.compile(r"of 0.2999.*2 \S 5 GPUs"))
    reached = api["admin"].get(f"jobs/{job_id}").json()["progress"]["epoch"]
    expect(frame.get_by_label("Output")).to_contain_text(f"Epoch {reached + 2}: train_loss")
    loss = frame.get_by_role("figure", name="Loss").locator("figcaption")
    expect(loss).not_to_have_text(loss.text_content())
    frame.get_by_label("Rank").select_option("1")
    expect(frame.get_by_label("Output")).to_contain_text("Epoch 0")
    frame.get_by_text("Manifest", exact=True).click()
    expect(frame.get_by_role("region", name="Manifest")).to_contain_text("completionMode: Indexed")

    behind.wait_for_task("train.capacity", "deferred", timeout=PATIENCE)
    frame.get_by_role("link", name="Cluster").click()
    expect(frame.get_by_role("table", name="Nodes").get_by_role("link")).to_have_text([job_id] * 2)
    expect(frame.get_by_role("table", name="Waiting")).to_contain_text("Waiting for free nvidia.com/gpu")
    waiting = frame.get_by_role("table", name="Waiting").locator("tbody tr")
    expect(waiting.locator("td")).to_contain_text(["1", "0", DAG, "default", "8 GPUs"])
    expect(waiting.get_by_role("link").first).to_have_attribute("href", re.compile("^jobs/dino-"))
    theirs = api["outsider"].get("cluster")
    assert not re.search(f"{job_id}|{DAG}", theirs.text)
    for node in theirs.json()["clusters"][0]["nodes"]:  # An earlier test's pods may still hold GPUs too.
        assert node["holders"] == [{"job_id": None, "pod": None, "gpus": 8 - node["free"]}]
        assert node["used"] >= 5
    assert theirs.json()["others_waiting"] == 1
    behind.mark("failed")

    cancel = f"jobs/{job_id}/cancel"
    assert api["viewer"].post(cancel).status_code == 403
    for headers in ({"Origin": "http://other.invalid"}, {"Origin": "null"}, {"Sec-Fetch-Site": "same-site"}):
        assert api["editor"].post(cancel, headers=headers).status_code == 403
    assert [api[name].get(f"jobs/{job_id}").json()["may_cancel"] for name in ("viewer", "editor")] == [False, True]

    page.context.add_cookies([{"name": "_token", "value": api["editor"].cookies["_token"], "url": airflow.url}])
    frame.get_by_role("link", name=job_id).first.click()
    frame.get_by_role("button", name="Cancel job").press("Enter")
    expect(frame.get_by_role("button", name="Keep it running")).to_be_focused()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(frame.get_by_label("Diagnosis")).to_contain_text("editor cancelled it")
    expect(frame.get_by_label("Logs", exact=True)).to_contain_text("Archived.")
    expect(frame.locator(".title .badge")).to_have_text("Canceled")
    expect(frame.get_by_label("Output")).to_contain_text("Received SIGTERM")
    assert namespace.get("job", job_id) is None
    [event] = airflow.client.call("GET", "/eventLogs", event="cancel_tao_job")["event_logs"]
    assert (event["owner"], event["dag_id"]) == ("editor", DAG)

    frame.get_by_role("link", name="train.status").click()
    expect(page).to_have_url(re.compile("/tasks/train.status$"))
    expect(page.locator("iframe")).to_have_count(0)
    run.wait_for_task("train.status", "failed", timeout=PATIENCE)


def start_sweep(airflow, job, **keys):
    job |= {"volumes": [{"claim": "tao-data", "mount_path": "/data"}], "results_root": "/data/results"}
    (file := airflow.home / "sweep.json").write_text(json.dumps({"job": job, **keys}))
    command = [Path(sys.executable).with_name("tao-airflow"), "sweep", file]
    environment = airflow.environment | {"XDG_CONFIG_HOME": str(airflow.home / "config")}
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


@pytest.mark.extended
def test_a_sweep_is_watched_live_reached_from_its_trial_and_cancelled(airflow, page, namespace):
    command = """echo "{\\"step\\": 1, \\"loss\\": $RATE}" >>"$TAO_METRICS_FILE"; sleep 900"""
    space = {"env_vars": {"RATE": {"choices": [0.25]}}}
    sweep_id = start_sweep(airflow, {"image": images.BUSYBOX, "command": command}, space=space, metric="loss", trials=1)
    page.goto(f"/tao/sweeps/{sweep_id}")
    row = page.get_by_role("table", name="Trials").locator("tbody tr")
    expect(row).to_contain_text(re.compile(r"Running\s*0\.250*\s*0\.25"))
    row.get_by_role("link").click()
    expect(page.get_by_text("pvc://tao-data/results/")).to_be_visible()
    expect(page.get_by_label("Timeline")).to_contain_text("Running")
    page.get_by_role("link", name=sweep_id).click()
    page.get_by_role("button", name="Cancel sweep").click()
    page.get_by_role("button", name="Yes, cancel it").click()
    expect(page.locator(".title .badge")).to_have_text("Canceled")
    expect(page.get_by_label("Summary")).to_contain_text("admin cancelled the sweep")
    expect(row).to_contain_text("Canceled")
    assert not namespace.get("jobs", selector="tao-airflow/role=job")


@pytest.mark.extended
def test_a_job_whose_cluster_is_gone_is_not_shown_running_and_is_closed_by_force(airflow, api, page):
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        kubeconfig = {
            "current-context": "gone",
            "contexts": [{"name": "gone", "context": {"cluster": "gone", "user": "gone"}}],
            "clusters": [{"name": "gone", "cluster": {"server": f"https://127.0.0.1:{unanswered.getsockname()[1]}"}}],
            "users": [{"name": "gone", "user": {"token": "unused"}}],
        }
        add_connection(airflow, "gone", "kubernetes", {"kube_config": json.dumps(kubeconfig)})
        store = Store(str(airflow.home / "store"))
        add_job(store, "stranded", "RUNNING", dag_id=DAG, cluster=ClusterRef("gone"), job_uid="uid", submitted_at=1)

        page.goto("/tao/")
        row = page.get_by_role("row").filter(has_text="stranded")
        expect(row).to_contain_text("Unknown")
        expect(page.get_by_role("rowheader").first).to_have_text("stranded")
        assert api["admin"].post("jobs/stranded/cancel").status_code == 503
        row.get_by_role("link", name="stranded").click()
        expect(page.get_by_label("Diagnosis")).to_contain_text("cannot be reached")
        expect(page.get_by_label("Diagnosis")).not_to_contain_text("SSLContext")
        page.get_by_role("button", name="Close by force").click()
        page.get_by_role("button", name="Yes, close it").click()
        expect(page.locator(".title .badge")).to_have_text("Canceled")
        expect(page.get_by_label("Diagnosis")).to_contain_text("admin closed it by force")
    assert "stranded" not in store.active_ids()


def _open_form(page):
    page.goto(f"/dags/{DAG}")
    page.get_by_role("button", name="Trigger").first.click()
    return page.get_by_role("dialog")


def _open_section(dialog, name):
    """From Airflow 3.4 on it is a heading, and always open."""
    dialog.get_by_text(name, exact=True).click()


def _type_into(dialog, key, text):
    """Key by key, since a box may drop what is no value yet."""
    box = dialog.locator(f'input[name="element_{key}"]')
    box.clear()
    box.press_sequentially(text)
    box.blur()
    expect(box).to_have_value(text)


def _press_trigger(page):
    with page.expect_response(lambda answer: answer.request.method == "POST" and "/dagRuns" in answer.url) as sent:
        page.get_by_role("dialog").get_by_role("button", name="Trigger").press("Enter")  # A toast may cover it.
    return sent.value


def _submit_form(airflow, page, typed):
    dialog = _open_form(page)
    for section in ("Resources", "Spec"):
        _open_section(dialog, section)
        for key in (key for key in typed if ("." in key) == (section == "Spec")):
            _type_into(dialog, key, typed[key])
    expect(dialog.get_by_text("Passes over the data.")).to_be_visible()
    answer = _press_trigger(page)
    assert answer.ok, answer.text()
    return Run(airflow, DAG, answer.json()["dag_run_id"])
