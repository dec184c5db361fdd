"""Notices over real HTTP, the Connections that hold a webhook, and the notifier."""

import asyncio
import json
import socket
from types import SimpleNamespace

import pytest
from airflow.sdk.log import mask_secret

from tao_airflow import TaoNotifier
from tao_airflow.compat.webhooks import find_webhook
from tao_airflow.configuration import read_settings
from tao_airflow.context import open_context
from tao_airflow.engine.preflight import checks
from tao_airflow.errors import InvalidInput, Refused
from tao_airflow.state.lease import Host
from tao_airflow.state.notice import Notice
from tao_airflow.state.outcome import Outcome
from tao_airflow.store.store import Store
from tao_airflow.supervisor.late_notices import send_late_notices
from tao_airflow.supervisor.notices import notify, notify_of_end
from tests.support.stored_jobs import add_job
from tests.support.webhook import TOKEN, serving_webhook, titles

SLACK = f"https://hooks.slack.com/services/{TOKEN}"
NOTICE = Notice(key="key", title="Job a failed", cause="Crash", page="jobs/a", airflow="https://airflow.example")


@pytest.fixture
def chat(monkeypatch):
    with serving_webhook() as server:
        for name in ("CHAT", "OTHER"):
            monkeypatch.setenv(f"AIRFLOW_CONN_{name}", json.dumps({"conn_type": "http", "password": server.url}))
        monkeypatch.setenv("AIRFLOW__TAO__NOTIFY", "chat")
        yield server


def in_a_process(step):
    """Returns what it logged."""

    async def run():
        async with open_context(Host.WORKER) as ctx:
            await step(ctx, lines.append)

    lines = []
    asyncio.run(run())
    return "\n".join(map(str, lines))


def send(notice=NOTICE):
    async def step(ctx, log):
        notify(ctx, notice, log)

    return in_a_process(step)


def collect():
    async def step(ctx, log):
        log(await send_late_notices(ctx, dry_run=False))

    return in_a_process(step)


@pytest.mark.parametrize(
    ("connection", "url"),
    [
        ({"conn_type": "slackwebhook", "password": f" {SLACK}\n"}, SLACK),
        ({"conn_type": "slackwebhook", "password": TOKEN}, SLACK),
        ({"conn_type": "slackwebhook", "host": "chat.example/hooks", "password": "x"}, "https://chat.example/hooks/x"),
        ({"conn_type": "http", "host": "https://hooks.slack.com/services/", "password": f"/{TOKEN}"}, SLACK),
        ({"conn_type": "http", "host": "hooks.slack.com/services", "password": TOKEN}, SLACK),
        ({"conn_type": "http", "host": SLACK}, SLACK),
        ({"conn_type": "http", "host": "h/x?key=1", "schema": "https", "port": 8443}, "https://h:8443/x?key=1"),
        ({"conn_type": "http", "host": "h/x", "login": "ada", "password": "p@ss"}, "http://ada:p%40ss@h/x"),
        (SLACK, SLACK),
        ("slackwebhook://:T0123%2FB0456%2Fc4naryOfAWebhook7Qx@", SLACK),
        ({"conn_type": "slackwebhook"}, None),
        ({"conn_type": "http", "password": TOKEN}, None),
        ({"conn_type": "http", "password": f"ftp://h/{TOKEN}"}, None),
        ({"conn_type": "http", "password": f"https://h:port/{TOKEN}"}, None),
    ],
)
def test_the_url_is_read_as_airflows_connections_hold_it(monkeypatch, connection, url):
    monkeypatch.setenv("AIRFLOW_CONN_CHAT", connection if isinstance(connection, str) else json.dumps(connection))
    if url:
        assert (str((webhook := find_webhook("chat")).url), TOKEN in repr(webhook)) == (url, False)
    else:
        with pytest.raises(InvalidInput, match=r"^Connection 'chat' has no webhook's URL\. Put the whole URL into"):
            find_webhook("chat")


def test_users_text_stays_text_within_slacks_limits_and_without_credentials(chat):
    key = "hf_" + "aB3dE6gH9j" * 3 + "KlMn"
    hostile = f"<!channel> <@U1> @here <https://evil.example|bank> [a](//evil) www.evil.example \x1b[31m{key} & "
    fields = dict.fromkeys(("title", "cause", "fix", "whose"), hostile * 99)
    assert send(Notice(key="key", **fields, log_lines=(hostile * 9,) * 50, page="jobs/a", airflow="https://a/")) == ""
    [post] = chat.posts
    *texts, link = (block["text"] for block in post["blocks"])
    assert link["text"] == "<https://a/plugin/tao-jobs/tao/jobs/a|Open in Airflow>"
    assert ({text["type"] for text in texts}, len(texts)) == ({"plain_text"}, 5)
    for text in (post["text"].rpartition("\n")[0], *(text["text"] for text in texts)):
        assert "&lt;!channel&gt;" in text
        assert [each for each in ("<", ">", "@here", "https://", "](", "www.", "\x1b", key[:9]) if each in text] == []


@pytest.mark.parametrize(
    "answer", [(500, TOKEN), (429, ""), (410, "channel_is_archived"), (404, f"Cannot POST /{TOKEN}"), (302, "")]
)
def test_what_is_refused_is_sent_later_and_no_message_has_the_url(chat, answer, caplog):
    chat.answer = answer
    said = send() + collect()
    assert (said.count(f"answered {answer[0]}"), "c4nary" in said + caplog.text) == (2, False)
    assert ("channel_is_archived" in said) == (answer[0] == 410)
    chat.answer = (200, "ok")
    for step in (collect, collect, send):
        step()
    assert titles(chat.posts) == [NOTICE.title]


def test_a_closed_port_is_tried_again_and_again_and_a_webhook_that_hangs_up_three_times(chat, monkeypatch):
    with socket.socket() as closed, monkeypatch.context() as patch:
        closed.bind(("127.0.0.1", 0))
        patch.setenv("AIRFLOW_CONN_CHAT", f"http://127.0.0.1:{closed.getsockname()[1]}/{TOKEN}")
        said = send() + "".join(collect() for _ in range(4))
    assert (said.count("does not answer (ClientConnectorError)"), "c4nary" in said) == (5, False)
    chat.answer = (None, "")
    for _ in range(5):
        collect()
    assert len(chat.posts) == 3


def test_preflight_posts_nothing_and_a_url_in_place_of_the_id_is_neither_shown_nor_stored(chat, monkeypatch):
    found = [check for name in ("chat", "absent", chat.url, "") for check in checks._notify(name)]
    assert [check.status for check in found] == ["passed", "warning", "warning"]
    monkeypatch.setenv("AIRFLOW__TAO__NOTIFY", chat.url)
    said = send() + str(found)
    assert ("c4nary" in said, said.count("take the id of a Connection"), chat.posts) == (False, 2, [])
    assert Store(read_settings().store).notices.unsent() == []


def context_of(job_id=None, **more):
    instance = SimpleNamespace(dag_id="d", run_id="r", task_id="t", map_index=-1, id="1", state="failed")
    instance.xcom_pull = lambda _, key, **__: job_id if key == "job_id" else None
    return {"dag": SimpleNamespace(dag_id="d", owner="ada"), "run_id": "r", "ti": instance, **more}


def add_failed(job_id, reason="Crash", retried_by=None):
    def fail(attempt):
        attempt.outcome, attempt.finalized = Outcome("ERROR", reason, "It broke.", "Mend it."), True
        attempt.ended_at, attempt.retried_by = 4e9, retried_by

    add_job(store := Store(read_settings().store), job_id, "ERROR")
    store.update_attempt(job_id, fail)


def test_the_notifier_says_the_same_and_repeats_nothing_to_the_same_connection(chat):
    async def of_the_site(ctx, log):
        notify_of_end(ctx, "broken", log)

    add_failed("broken")
    in_a_process(of_the_site)
    TaoNotifier("chat").notify(context_of("broken"))
    assert titles(chat.posts) == ["Job broken failed"]
    for _ in range(2):
        TaoNotifier("other").notify(context_of("broken"))
    assert chat.posts[1:] == chat.posts[:1]


def test_the_notifier_tells_of_a_lost_attempt_and_of_a_task_or_a_run_without_a_job(chat):
    mask_secret("hunter2-of-a-connection")
    add_failed("lost", "Evicted", retried_by="next")
    TaoNotifier("chat").notify(context_of(attempt={"id": "lost"}, next_job_id="next"))
    TaoNotifier("chat").notify(context_of(exception=ValueError("No <data> in \udcff for hunter2-of-a-connection")))
    TaoNotifier("chat").notify(context_of(reason="timed_out", dag_run=SimpleNamespace(state="failed")))
    assert titles(chat.posts) == [
        "Job lost failed, and is tried again",
        "Task d.t has the state failed",
        "Run r of DAG d has the state failed",
    ]
    assert "No &lt;data&gt; in ? for ***" in chat.posts[1]["text"]


def test_the_notifier_needs_neither_the_setting_nor_the_store(chat, monkeypatch):
    monkeypatch.delenv("AIRFLOW__TAO__NOTIFY")
    chat.answer = (404, "no_service")
    with pytest.raises(Refused, match="answered 404 no_service"):
        TaoNotifier("chat").notify(context_of())
    assert Store(read_settings().store).notices.unsent() == []
    chat.answer = (200, "ok")
    monkeypatch.setenv("AIRFLOW__TAO__STORE", "not/absolute")
    TaoNotifier("chat").notify(context_of("broken"))
    assert titles(chat.posts) == ["Task d.t has the state failed"]
