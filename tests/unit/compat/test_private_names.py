"""Each name that Airflow or asyncio may change without notice, so that an upgrade of either fails here first."""

import asyncio
import inspect
import socket
import subprocess
import sys
from asyncio import sslproto
from pathlib import Path
from ssl import create_default_context
from types import SimpleNamespace
from unittest.mock import Mock, create_autospec

import msgspec
import pytest
from airflow.api_fastapi.auth.managers.base_auth_manager import BaseAuthManager
from airflow.api_fastapi.auth.managers.simple.user import SimpleAuthManagerUser
from airflow.jobs.triggerer_job_runner import TriggerCommsDecoder
from airflow.models import import_all_models
from airflow.models.base import Base
from airflow.models.log import Log
from airflow.sdk import DAG, BaseOperator
from airflow.sdk.execution_time import comms, context, task_runner
from airflow.sdk.listener import get_listener_manager
from airflow.serialization.definitions.operatorlink import XComOperatorLink
from sqlalchemy import create_engine
from sqlalchemy.orm import Session

from tao_airflow.compat import api_server
from tao_airflow.compat.connections import detached_environment
from tao_airflow.compat.operators import bundle_path, is_being_unmapped
from tao_airflow.compat.task_runner import (
    after_deferral,
    is_dag_run_live,
    load_task_state,
    save_task_state,
    task_instance_states,
)
from tao_airflow.compat.users import triggering_user
from tao_airflow.kube.client import _STREAM_BUFFER_BYTES, _shrink_buffer
from tao_airflow.state.task_ref import TaskRef

TASK = TaskRef("", "dag", "run", "train", 2)


@pytest.fixture
def supervisor(monkeypatch):
    assert "SUPERVISOR_COMMS" in task_runner.__annotations__
    channel = Mock(spec=comms.CommsDecoder)
    monkeypatch.setattr(task_runner, "SUPERVISOR_COMMS", channel, raising=False)
    return channel


@pytest.fixture
def database(monkeypatch):
    engine = create_engine("sqlite://")
    import_all_models()
    Base.metadata.create_all(engine)
    with Session(engine) as session:
        monkeypatch.setattr("airflow.settings.Session", lambda: session)
        yield session


def test_from_mapped_is_set_while_a_mapped_task_is_made():
    class Noting(BaseOperator):
        def __init__(self, value, **arguments):
            super().__init__(**arguments)
            self.was_unmapped = is_being_unmapped(self)

    with DAG("example"):
        plain, mapped = Noting(task_id="plain", value=1), Noting.partial(task_id="mapped").expand(value=[1])
    assert (plain.was_unmapped, mapped.unmap({"value": 1}).was_unmapped) == (False, True)


def test_a_task_instance_has_its_bundle():
    assert "bundle_instance" in task_runner.RuntimeTaskInstance.model_fields
    instance = task_runner.RuntimeTaskInstance.model_construct(bundle_instance=SimpleNamespace(path="/bundle"))
    assert bundle_path({"ti": instance}) == Path("/bundle")


def test_get_task_states_asks_for_one_task_instance(supervisor):
    supervisor.send.return_value = comms.TaskStatesResult(task_states={"run": {"train_2": "failed"}})
    assert task_instance_states(TASK) == ["failed"]
    [asked] = supervisor.send.call_args.args
    assert (asked.dag_id, asked.run_ids, asked.task_ids, asked.map_index) == ("dag", ["run"], ["train"], 2)


@pytest.mark.parametrize(
    ("last", "ended", "live_runs", "expected"),
    [
        pytest.param("success", [("loop", 1, "success")], 1, "running", id="cleared after a later one has ended"),
        pytest.param(None, [], 1, "running", id="beside a later one that has not begun"),
        pytest.param("running", [("loop", 0, "failed")], 1, "failed", id="ended while a later one runs"),
        pytest.param("deferred", [("other", 0, "failed")], 1, "deferred", id="the same index in another region"),
        pytest.param("success", [("fork", 0, "success")], 0, "success", id="discarded by a clear, in an ended run"),
    ],
)
def test_a_looped_task_is_not_judged_by_another_iteration(supervisor, last, ended, live_runs, expected):
    rows = [{"task_id": "train", "region_id": region, "region_index": n, "state": state} for region, n, state in ended]
    supervisor.send.side_effect = [
        comms.TaskStatesResult(task_states={"run": {"train": last}}),
        comms.TaskBreadcrumbsResult(breadcrumbs=rows),
        comms.DRCount(count=live_runs),
    ]
    assert task_instance_states(TaskRef("", "dag", "run", "train", iteration=0, region="loop")) == [expected]


def test_get_dr_count_tells_whether_a_dag_run_is_live(supervisor):
    supervisor.send.side_effect = [comms.DRCount(count=1), comms.DRCount(count=0)]
    assert [is_dag_run_live(TASK), is_dag_run_live(TASK)] == [True, False]
    [asked] = supervisor.send.call_args.args
    assert (asked.dag_id, asked.run_ids, asked.states) == ("dag", ["run"], ["queued", "running"])


@pytest.mark.skipif(not hasattr(context, "NEVER_EXPIRE"), reason="Airflow 3.2 has no task state store.")
def test_the_task_state_store_takes_never_expire():
    store = create_autospec(context.TaskStateStoreAccessor, instance=True)
    store.get.return_value = None
    assert load_task_state({"task_state_store": store}) == {}
    save_task_state({"task_state_store": store}, {"id": "job"})
    store.set.assert_called_once_with("tao_job", {"id": "job"}, retention=context.NEVER_EXPIRE)


def test_many_threads_of_a_triggerer_each_get_their_own_answer(monkeypatch):
    """Airflow 3.2.1 fails at this, and its whole triggerer ends."""

    async def answer(reader, writer):
        for _ in range(20):
            request = msgspec.msgpack.decode(await reader.readexactly(int.from_bytes(await reader.readexactly(4))))
            states = {"run": {"train_2": request[1]["dag_id"]}}
            writer.write(
                comms._ResponseFrame(request[0], {"type": "TaskStatesResult", "task_states": states}).as_bytes()
            )

    async def ask():
        ours, theirs = socket.socketpair()
        reader, writer = await asyncio.open_connection(sock=ours)
        channel = TriggerCommsDecoder(async_reader=reader, async_writer=writer, socket=ours)
        await channel.start_reader()
        monkeypatch.setattr(task_runner, "SUPERVISOR_COMMS", channel, raising=False)
        asking = [asyncio.to_thread(task_instance_states, TaskRef("", str(n), "run", "train", 2)) for n in range(20)]
        return (await asyncio.gather(answer(*await asyncio.open_connection(sock=theirs)), *asking))[1:]

    assert asyncio.run(ask()) == [[str(n)] for n in range(20)]


def test_before_stopping_is_called_under_a_supervisor(supervisor):
    callback = Mock()
    after_deferral(callback)
    try:
        get_listener_manager().hook.before_stopping(component=None)
    finally:
        get_listener_manager().clear()
    callback.assert_called_once_with()
    assert "before_stopping" in inspect.getsource(task_runner.finalize)


def test_airflow_can_be_imported_by_a_child_of_a_task(monkeypatch):
    monkeypatch.setenv("AIRFLOW_CTX_TASK_ID", "train")
    for section in ("CORE", "DATABASE"):
        monkeypatch.setenv(f"AIRFLOW__{section}__SQL_ALCHEMY_CONN", "airflow-db-not-allowed:///")
    subprocess.run([sys.executable, "-c", "import airflow"], env=detached_environment(), check=True)


@pytest.mark.parametrize(("role", "is_admin"), [("admin", True), ("viewer", False), (None, False)])
def test_the_simple_auth_managers_user_has_a_role(role, is_admin):
    assert api_server.is_admin(SimpleAuthManagerUser(username="name", role=role)) is is_admin


def test_another_auth_manager_is_asked_about_roles(monkeypatch):
    manager = create_autospec(BaseAuthManager, instance=True)
    monkeypatch.setattr(api_server, "get_auth_manager", lambda: manager)
    api_server.is_admin("user")
    manager.is_authorized_custom_view.assert_called_once_with(method="PUT", resource_name="Roles", user="user")


def test_the_rights_that_the_page_asks_for_exist():
    assert {"TASK_LOGS", "TASK_INSTANCE"} <= api_server.DagAccessEntity.__members__.keys()
    assert "CLUSTER_ACTIVITY" in api_server.AccessView.__members__
    assert api_server.GetUserDep.__metadata__[0].dependency.__name__ == "get_user"


def test_a_dags_team_is_looked_up(database):
    assert api_server.dag_details("dag") == api_server.DagDetails(id="dag", team_name=None)


def test_an_audit_event_is_a_row_of_the_log_table(database):
    api_server.add_audit_event("cancel_tao_job", "name", TASK, {"job_id": "job"})
    row = database.query(Log.event, Log.owner, Log.task_id, Log.extra).one()
    assert tuple(row) == ("cancel_tao_job", "name", "train", '{"job_id": "job"}')


def test_an_xcom_link_takes_a_name_and_a_key(monkeypatch, database):
    get_link = create_autospec(XComOperatorLink.get_link, side_effect=lambda link, *_, **__: link.xcom_key)
    monkeypatch.setattr(XComOperatorLink, "get_link", get_link)
    assert api_server.read_xcom("operator", TASK, "job_id") == "job_id"


def test_the_user_that_a_test_run_makes_up_owns_no_job():
    assert 'triggering_user_name="dag_test"' in inspect.getsource(DAG.test)
    runs = [SimpleNamespace(triggering_user_name=name) for name in ("dag_test", None, "ada")]
    assert [triggering_user(run) for run in runs] == [None, None, "ada"]


def test_asyncios_tls_buffer_can_be_shrunk():
    async def size_of_buffer():
        tls = sslproto.SSLProtocol(asyncio.get_running_loop(), asyncio.Protocol(), create_default_context(), None)
        _shrink_buffer(SimpleNamespace(connection=SimpleNamespace(transport=tls._app_transport)))
        return len(tls.get_buffer(-1))

    assert asyncio.run(size_of_buffer()) == _STREAM_BUFFER_BYTES
