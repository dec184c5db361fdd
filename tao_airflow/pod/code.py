"""How a job's code reaches its pods: in ConfigMaps, or beside its results if it would weigh on etcd."""

import base64
import math

from tao_airflow.job.documents.nested import Json
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.code import Code

PARTS_FOLDER = "/tao/code"
_PART_BYTES = 1_000_000  # A ConfigMap holds 1 MiB.
_MAX_PARTS = 12


def travels_in_config_maps(code: Code) -> bool:
    return code.size <= _MAX_PARTS * _PART_BYTES


def path_in_results(code: Code) -> str:
    """Nothing under .tao is uploaded again."""
    return f".tao/code-{code.sha256[:16]}.tar.gz"


def config_map_names(attempt: Attempt) -> list[str]:
    parts = math.ceil(attempt.code.size / _PART_BYTES) if attempt.code and travels_in_config_maps(attempt.code) else 0
    return [f"{attempt.id}-code-{number}" for number in range(parts)]


def config_maps(attempt: Attempt, archive: bytes, labels: dict[str, str]) -> list[Json]:
    return [
        {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": name, "namespace": attempt.namespace, "labels": labels},
            "immutable": True,
            "binaryData": {
                f"part-{number:02}": base64.b64encode(
                    archive[number * _PART_BYTES : (number + 1) * _PART_BYTES]
                ).decode()
            },
        }
        for number, name in enumerate(config_map_names(attempt))
    ]


def volumes_and_mounts(attempt: Attempt) -> tuple[list[Json], list[Json]]:
    if not (names := config_map_names(attempt)):
        return [], []
    volume = {"name": "tao-code", "projected": {"sources": [{"configMap": {"name": name}} for name in names]}}
    return [volume], [{"name": "tao-code", "mountPath": PARTS_FOLDER, "readOnly": True}]
