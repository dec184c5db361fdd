import re
import shutil
import socketserver
import threading
from pathlib import Path

import pytest

from tests.support.airflow_api import add_connection, query
from tests.support.preload import preload
from tests.support.tao import least_privileged_kubeconfig
from tests.support.webhook import serving_webhook

_HERE = Path(__file__).parent
_SHARING = (
    "test_clusters.py",
    "test_exactly_once.py",
    "test_examples.py",
    "test_loops.py",
    "test_stops.py",
    "test_sweeps.py",
    "test_tasks.py",
)
_PARSED = "select 1 from dag where relative_fileloc = ? union select 1 from import_error where filename = ?"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The files that share one Airflow go to one worker, which starts with the tests that run together."""
    for item in items:
        if item.path.name in _SHARING and item.path.parent == _HERE:
            item.add_marker(pytest.mark.xdist_group("airflow"))
    items.sort(key=lambda item: not item.get_closest_marker("together"))


@pytest.fixture(scope="package")
def statsd():
    """The port of a StatsD server, and the lines that it has received."""
    lines = []

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            lines.append(self.request[0].decode())

    with socketserver.UDPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_address[1], lines
        server.shutdown()


@pytest.fixture(scope="package")
def webhooks():
    """By the id of their Connections."""
    with serving_webhook() as site, serving_webhook() as team:
        yield {"site_chat": site, "team_chat": team}


@pytest.fixture(scope="package")
def airflow(sandbox, statsd, webhooks, tmp_path_factory):
    """A real Airflow on the example DAGs and on those in `dags/` here. Jobs run in the sandbox's namespace `tao`."""
    from tao_airflow_sandbox.airflow_local import LocalAirflow

    home = tmp_path_factory.mktemp("airflow")
    shutil.copytree(_HERE.parents[1] / "dags", home / "dags")
    shutil.copytree(_HERE / "dags", home / "dags", dirs_exist_ok=True)
    # No run starts by the clock. Airflow's own switch for that would also keep Assets from starting any.
    for dag in (home / "dags").glob("*.py"):
        dag.write_text(re.sub(r'schedule="[^"]*"', "schedule=None", dag.read_text()))
    preload(home)
    environment = sandbox.environment() | {
        "KUBECONFIG": str(least_privileged_kubeconfig(sandbox, "tao", home / "kubeconfig")),
        "AIRFLOW__TAO__STORE": str(home / "store"),
        "AIRFLOW__TAO__NOTIFY": "site_chat",
        "AIRFLOW__CORE__PARALLELISM": "16",
        "AIRFLOW__METRICS__STATSD_ON": "True",
        "AIRFLOW__METRICS__STATSD_HOST": "127.0.0.1",
        "AIRFLOW__METRICS__STATSD_PORT": str(statsd[0]),
        "AIRFLOW__METRICS__METRICS_ALLOW_LIST": "^tao",
    }
    with LocalAirflow(home, home / "dags", environment) as running:
        for path in (home / "dags").glob("*.py"):
            running.wait_until(lambda name=path.name: query(running, _PARSED, name, name), f"{path.name} to be parsed")
        running.kill("dag-processor")  # It would only use the CPU.
        running.metrics, running.webhooks = statsd[1], webhooks
        for conn_id, server in webhooks.items():
            add_connection(running, conn_id, "http", password=server.url)
        yield running


@pytest.fixture(scope="package")
def dag_cases(airflow, sandbox):
    from tests.support.dag_cases import DagCases

    return DagCases(airflow, sandbox)


@pytest.fixture
def store(airflow):
    from tao_airflow.store.store import Store

    return Store(airflow.environment["AIRFLOW__TAO__STORE"])
