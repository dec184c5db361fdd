"""Preflight's check that an object exists."""

from collections.abc import Awaitable

from tao_airflow.kube.client import ApiError
from tao_airflow.state.checks import Check

RBAC_REMEDY = "Have an administrator apply what `tao-airflow rbac` prints."


async def exists(name: str, what: str, lookup: Awaitable[object], remedy: str) -> list[Check]:
    try:
        found = await lookup
    except ApiError as error:
        return [Check(name, "unchecked", f"{what} could not be looked up: {error.message}", RBAC_REMEDY)]
    return [
        Check(name, "passed", f"{what} exists.") if found else Check(name, "failed", f"{what} does not exist.", remedy)
    ]
