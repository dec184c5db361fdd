"""What Airflow reads to list this provider. It runs while Airflow is being imported, so it must not import Airflow."""

from dataclasses import Field, fields
from typing import Any

from tao_airflow.settings import Settings

_INTEGRATION = "NVIDIA TAO"
_TYPES: dict[type, str] = {bool: "boolean", float: "float"}


def _option(setting: Field[Any]) -> dict[str, Any]:
    variable = setting.metadata["variable"]
    kind = _TYPES.get(type(setting.default), "string")
    description = setting.metadata["description"]
    default = str(setting.default) if isinstance(setting.default, str | bool | float) else ""
    if variable:
        # Airflow must report these as empty, or the recipe's variable would never be read.
        description += f" When empty: ${variable}" + (f", else {default}." if default else ".")
        kind, default = "string", ""
    return {"description": description, "version_added": "0.1.0", "type": kind, "example": None, "default": default}


def _modules(*names: str) -> list[dict[str, Any]]:
    return [{"integration-name": _INTEGRATION, "python-modules": [f"tao_airflow.{name}" for name in names]}]


def get_provider_info() -> dict[str, Any]:
    return {
        "package-name": "tao-airflow",
        "name": "NVIDIA TAO on Kubernetes",
        "description": "Run NVIDIA TAO and torchrun training as Kubernetes Jobs.",
        "integrations": [{"integration-name": _INTEGRATION, "tags": ["software"]}],
        "operators": _modules(
            *(f"operators.{name}" for name in ("job", "setup", "teardown", "janitor", "sweep", "promote"))
        ),
        "sensors": _modules("sensors.capacity", "sensors.job"),
        "triggers": _modules("triggers.trigger"),
        "task-decorators": [{"name": "tao", "class-name": "tao_airflow.operators.function.tao_task"}],
        "notifications": ["tao_airflow.operators.notifier.TaoNotifier"],
        "extra-links": ["tao_airflow.web.plugin.TaoJobLink"],
        "config": {
            "tao": {
                "description": "Settings of the tao_airflow provider.",
                "options": {setting.name: _option(setting) for setting in fields(Settings)},
            }
        },
    }
