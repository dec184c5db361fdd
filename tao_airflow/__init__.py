"""Run NVIDIA TAO and torchrun training on Kubernetes from Apache Airflow."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

# Airflow imports this package while it discovers providers, before it can be imported itself. So names load on use.
_HOMES = {
    "TaoArchiveLogsOperator": "operators.teardown",
    "TaoCancelJobOperator": "operators.teardown",
    "TaoCapacitySensor": "sensors.capacity",
    "TaoCleanupOperator": "operators.teardown",
    "TaoClient": "client.client",
    "TaoCreateSecretOperator": "operators.setup",
    "TaoJanitorOperator": "operators.janitor",
    "TaoJob": "job.model",
    "TaoJobForm": "operators.form",
    "TaoJobOperator": "operators.job",
    "TaoJobSensor": "sensors.job",
    "TaoJobTaskGroup": "task_groups.job",
    "TaoNcclProbeOperator": "operators.setup",
    "TaoNotifier": "operators.notifier",
    "TaoOpenRecordOperator": "operators.setup",
    "TaoPipelineTaskGroup": "task_groups.pipeline",
    "TaoPreflightOperator": "operators.setup",
    "TaoPromoteOperator": "operators.promote",
    "TaoSubmitJobOperator": "operators.setup",
    "TaoSweepOperator": "operators.sweep",
}
__all__ = list(_HOMES)

if TYPE_CHECKING:
    from tao_airflow.client.client import TaoClient as TaoClient
    from tao_airflow.job.model import TaoJob as TaoJob
    from tao_airflow.operators.form import TaoJobForm as TaoJobForm
    from tao_airflow.operators.janitor import TaoJanitorOperator as TaoJanitorOperator
    from tao_airflow.operators.job import TaoJobOperator as TaoJobOperator
    from tao_airflow.operators.notifier import TaoNotifier as TaoNotifier
    from tao_airflow.operators.promote import TaoPromoteOperator as TaoPromoteOperator
    from tao_airflow.operators.setup import TaoCreateSecretOperator as TaoCreateSecretOperator
    from tao_airflow.operators.setup import TaoNcclProbeOperator as TaoNcclProbeOperator
    from tao_airflow.operators.setup import TaoOpenRecordOperator as TaoOpenRecordOperator
    from tao_airflow.operators.setup import TaoPreflightOperator as TaoPreflightOperator
    from tao_airflow.operators.setup import TaoSubmitJobOperator as TaoSubmitJobOperator
    from tao_airflow.operators.sweep import TaoSweepOperator as TaoSweepOperator
    from tao_airflow.operators.teardown import TaoArchiveLogsOperator as TaoArchiveLogsOperator
    from tao_airflow.operators.teardown import TaoCancelJobOperator as TaoCancelJobOperator
    from tao_airflow.operators.teardown import TaoCleanupOperator as TaoCleanupOperator
    from tao_airflow.sensors.capacity import TaoCapacitySensor as TaoCapacitySensor
    from tao_airflow.sensors.job import TaoJobSensor as TaoJobSensor
    from tao_airflow.task_groups.job import TaoJobTaskGroup as TaoJobTaskGroup
    from tao_airflow.task_groups.pipeline import TaoPipelineTaskGroup as TaoPipelineTaskGroup


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
