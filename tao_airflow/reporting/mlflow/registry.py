"""Versions in MLflow's registry, and what we keep in their tags."""

import json
import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from tao_airflow.errors import Unavailable
from tao_airflow.job.documents.nested import Json
from tao_airflow.reporting.mlflow.api import Mlflow, by_key, connect, pairs

METRIC_TAG, _SCORE_TAG = "tao.metric.", "tao.score."


@dataclass(frozen=True)
class Version:
    name: str
    number: str
    uri: str  # What MLflow loads.
    tags: dict[str, str]

    @classmethod
    def of(cls, described: Json) -> Self:
        tags = by_key(described.get("tags"))
        return cls(described["name"], str(described["version"]), described.get("source", ""), tags)

    def __str__(self) -> str:
        return f"version {self.number} of {self.name}"

    @property
    def job_id(self) -> str | None:
        return self.tags.get("tao.job_id")

    @property
    def source(self) -> str:
        """Where its job left it."""
        return self.tags.get("tao.source", self.uri)

    @property
    def has_copy(self) -> bool:
        return self.source != self.uri

    def mapping(self, tag: str) -> dict[str, Any]:
        with suppress(ValueError):
            if isinstance(value := json.loads(self.tags.get(tag, "")), dict):
                return value
        return {}

    def score(self, basis: str) -> float | None:
        value = self.mapping(_SCORE_TAG + basis).get("value")
        return value if isinstance(value, int | float) and math.isfinite(value) else None

    def summary(self) -> dict[str, Any]:
        metrics: dict[str, float] = {}
        for key, text in self.tags.items():
            with suppress(ValueError):
                metrics |= {key.removeprefix(METRIC_TAG): float(text)} if key.startswith(METRIC_TAG) else {}
        own = {"job_id": self.job_id, "checkpoint": self.tags.get("tao.checkpoint"), "metrics": metrics}
        own["overrides"] = self.mapping("tao.overrides")
        return {"name": self.name, "version": self.number, "source": self.source, **own}


async def get_version(mlflow: Mlflow, name: str, number: str) -> Version:
    if not (found := await mlflow.find("model-versions/get", name=name, version=number)):
        raise Unavailable(f"Version {number} of {name} was deleted just now.")
    return Version.of(found["model_version"])


async def find_version(mlflow: Mlflow, name: str, key: str) -> Version | None:
    """The first that was registered with this `tao.key`."""
    found = await mlflow.find("model-versions/search", filter=f"tags.`tao.key` = '{key}'")
    versions = [Version.of(each) for each in found.get("model_versions", ()) if each["name"] == name]
    return min(versions, key=lambda each: int(each.number), default=None)


async def save_score(mlflow: Mlflow, name: str, number: str, basis: str, score: Json) -> None:
    [tag] = pairs({_SCORE_TAG + basis: json.dumps(score)})
    await mlflow.add_keys("model-versions/set-tag", name=name, version=number, **tag)


async def holder_of(conn_id: str, name: str, alias: str) -> dict[str, Any] | None:
    async with connect(conn_id) as mlflow:
        number = (await mlflow.aliases(name)).get(alias)
        return (await get_version(mlflow, name, number)).summary() if number else None
