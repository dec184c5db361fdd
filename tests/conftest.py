import os
import shutil
import tempfile
from pathlib import Path

import pytest

pytest_plugins = ["pytester", "tests.support.together"]

_USERS_OWN = ("AIRFLOW_", "AWS_", "AZURE_", "GOOGLE_", "KUBERNETES_", "TAO_K8S_")
_USERS_CREDENTIALS = {"ACCESS_KEY", "SECRET_KEY", "S3_ENDPOINT_URL", "S3_BUCKET_NAME", "CLOUD_REGION"}


def _leave_the_users_setup():
    """Runs on import, because Airflow and the Kubernetes client read these variables when they are imported."""
    home = Path(tempfile.mkdtemp(prefix="tao-tests-"))
    for name in list(os.environ):
        if name.startswith(_USERS_OWN) or name in _USERS_CREDENTIALS:
            del os.environ[name]
    os.environ.update(
        AIRFLOW_HOME=str(home / "airflow"),
        AIRFLOW__CORE__LOAD_EXAMPLES="False",
        KUBECONFIG=str(home / "no-kubeconfig"),
        TAO_STATE_DIR=str(home / "tao"),
        AWS_CONFIG_FILE=str(home / "no-aws-config"),
        AWS_SHARED_CREDENTIALS_FILE=str(home / "no-aws-credentials"),
        AWS_EC2_METADATA_DISABLED="true",
        # No test asks a real metadata server for a token.
        **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_IP"), "127.0.0.1:9"),
        IDENTITY_ENDPOINT="http://127.0.0.1:9",
    )
    return home


_HOME = _leave_the_users_setup()


def pytest_unconfigure():
    shutil.rmtree(_HOME, ignore_errors=True)


def _fail_skips_in_ci(report):
    if os.environ.get("CI", "").lower() in {"1", "true"} and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"A skip is a failure in CI. {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_skips_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_skips_in_ci((yield))


@pytest.fixture(autouse=True)
def _own_store(monkeypatch):
    """No test sees another's records in the default store."""
    monkeypatch.setenv("TAO_STATE_DIR", tempfile.mkdtemp(dir=_HOME))


@pytest.fixture(autouse=True)
def _no_background_process(request, monkeypatch):
    """A command that runs in the test's own process leaves its job unwatched, so the test decides who watches."""
    monkeypatch.setenv("XDG_CONFIG_HOME", tempfile.mkdtemp(dir=_HOME))
    if "background" not in request.fixturenames:
        for name in ("leave_to_background", "take_over_unwatched", "hand_over"):
            monkeypatch.setattr(f"tao_airflow.supervisor.handover.{name}", lambda *arguments: None)


@pytest.fixture
def background():
    """Commands hand their jobs to a real process in the background."""


@pytest.fixture(scope="session")
def sandbox(tmp_path_factory):
    """A real cluster for this worker, or the running one whose folder TAO_TEST_SANDBOX names."""
    from tests.support.sandbox import skip_unless_privileged

    skip_unless_privileged()
    from tao_airflow_sandbox import cluster, launch

    if directory := os.environ.get("TAO_TEST_SANDBOX"):
        yield cluster.Sandbox(Path(directory))
    else:
        with launch.running(tmp_path_factory.mktemp("sandbox")) as started:
            yield started


@pytest.fixture(scope="session")
def real_tao():
    """The variables under which a subprocess runs NVIDIA's TAO. With this fixture, `images.TAO` works too."""
    from tao_airflow_sandbox.real_tao import environment

    if reason := environment.why_unavailable():
        pytest.skip(f"REAL TAO DID NOT RUN. {reason}")
    return environment.variables()


@pytest.fixture
def space(sandbox):
    from tests.support.sandbox import Space

    fresh = Space(sandbox)
    yield fresh
    fresh.release()


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    from tests.support.minio import Minio

    with Minio(tmp_path_factory.mktemp("minio")) as server:
        yield server.start()


@pytest.fixture(scope="session")
def azurite(tmp_path_factory):
    from tests.support.azurite import Azurite

    with Azurite(tmp_path_factory.mktemp("azurite")) as server:
        yield server.start()


@pytest.fixture
def gcs():
    from tests.support.gcs import CloudStorage

    server = CloudStorage()
    yield server
    server.stop()


@pytest.fixture
def refusing_endpoint():
    from tao_airflow_sandbox.airflow_local import reserve_port

    with reserve_port() as held:
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture(params=["minio", "gcs", "azurite"])
def cloud(request):
    """Each cloud's server in turn."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def tao(space, tmp_path, monkeypatch):
    from tests.support.tao import Tao

    driver = Tao(space, tmp_path, monkeypatch)
    yield driver
    driver.close()


@pytest.fixture
def bucket(tao, minio, sandbox, monkeypatch):
    """One that pods reach."""
    from tests.support.bucket import Bucket

    monkeypatch.setenv("AIRFLOW_CONN_LAKE", minio.connection(f"http://{sandbox.expose(minio.port)}"))
    return Bucket(minio)


@pytest.fixture
def proxy(tao, tmp_path, monkeypatch):
    """From here on, `tao` reaches the cluster through a proxy that can inject faults."""
    from tests.support.fault_proxy import FaultProxy

    faulty = FaultProxy(tao.kubeconfig, tmp_path)
    monkeypatch.setenv("KUBECONFIG", str(faulty.kubeconfig))
    yield faulty
    tao.close()
    faulty.close()


@pytest.fixture(scope="session")
def mlflow_server(tmp_path_factory):
    from tests.support.mlflow_server import MlflowServer

    with MlflowServer(tmp_path_factory.mktemp("mlflow")) as server:
        yield server.start()


@pytest.fixture
def mlflow(mlflow_server, monkeypatch):
    """As the Connection mlflow_default."""
    monkeypatch.setenv("AIRFLOW_CONN_MLFLOW_DEFAULT", mlflow_server.connection)
    return mlflow_server


@pytest.fixture
def no_registries(monkeypatch):
    """Housekeeping asks no MLflow about promoted models."""
    from tao_airflow.reporting.mlflow.promoted import Registries

    async def nothing(*_, **__):
        return Registries()

    for module in ("needs", "old_jobs"):
        monkeypatch.setattr(f"tao_airflow.supervisor.housekeeping.{module}.ask_registries", nothing)
