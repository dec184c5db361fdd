import shutil
from pathlib import Path

import pytest

from tests.support.tao import least_privileged_kubeconfig

_HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def airflow(sandbox, tmp_path_factory):
    """A real Airflow on the example DAGs and on those in `dags/` here. Jobs run in the sandbox's namespace `tao`."""
    from tao_airflow.sandbox.airflow_local import LocalAirflow

    home = tmp_path_factory.mktemp("airflow")
    shutil.copytree(_HERE.parents[1] / "dags", home / "dags")
    shutil.copytree(_HERE / "dags", home / "dags", dirs_exist_ok=True)
    environment = sandbox.environment() | {
        "KUBECONFIG": str(least_privileged_kubeconfig(sandbox, "tao", home / "kubeconfig")),
        "AIRFLOW__TAO__STORE": str(home / "store"),
        "AIRFLOW__SCHEDULER__USE_JOB_SCHEDULE": "False",
    }
    with LocalAirflow(home, home / "dags", environment) as running:
        yield running


@pytest.fixture
def store(airflow):
    from tao_airflow.store.store import Store

    return Store(airflow.environment["AIRFLOW__TAO__STORE"])
