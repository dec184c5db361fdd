"""Writes files to a run's artifacts: through the server where it proxies them, and else to where it says they are."""

import asyncio
import posixpath
import tempfile
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from yarl import URL

from tao_airflow.errors import InvalidInput, Refused, Unavailable
from tao_airflow.job.credential_lint import scrub
from tao_airflow.reporting.mlflow.api import Mlflow

_PROXY = "api/2.0/mlflow-artifacts/artifacts"


@dataclass(frozen=True)
class Artifacts:
    """A folder among a run's artifacts."""

    mlflow: Mlflow
    run_id: str
    root: str  # The run's artifact URI.
    folder: str

    @property
    def uri(self) -> str:
        return f"{self.root.rstrip('/')}/{self.folder}"

    async def write(self, name: str, size: int, chunks: AsyncIterator[bytes]) -> None:
        place = urlsplit(self.uri)
        try:
            if place.scheme in ("mlflow-artifacts", "http", "https"):
                await self.mlflow.put(self._proxy().joinpath(*name.split("/")), size, chunks)
            elif place.scheme in ("", "file"):
                await _save(chunks, Path(unquote(place.path) if place.scheme else self.uri, name))
                await self._require_seen(name, size)
            else:
                await self._write_with_client(name, chunks)
        except OSError as error:
            raise Refused(
                f"{name} could not be written on this worker, on its way to {scrub(self.uri)}: {error}. "
                "Start MLflow with --serve-artifacts, or give the worker room and access."
            ) from None

    def _proxy(self) -> URL:
        server, place = URL(self.mlflow.url), urlsplit(self.uri)
        if place.scheme != "mlflow-artifacts":
            return URL(self.uri)
        return URL(f"{server.scheme}://{place.netloc or server.raw_authority}{server.raw_path.rstrip('/')}").joinpath(
            _PROXY, place.path.strip("/")
        )

    async def _require_seen(self, name: str, size: int) -> None:
        """A folder of that name can be made on any machine."""
        path = f"{self.folder}/{name}"
        listed = await self.mlflow.find("artifacts/list", run_id=self.run_id, path=posixpath.dirname(path))
        if not any((each["path"], int(each.get("file_size", 0))) == (path, size) for each in listed.get("files", ())):
            raise Refused(
                f"MLflow keeps artifacts in its folder {self.root}, and does not see what this worker wrote there. "
                "Mount that folder on the workers, or start MLflow with --serve-artifacts and use a new experiment."
            )

    async def _write_with_client(self, name: str, chunks: AsyncIterator[bytes]) -> None:
        """MLflow's client knows every kind of store, but takes only files."""
        try:
            from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository  # noqa: PLC0415
        except ImportError:
            raise InvalidInput(
                f"MLflow has its clients write to {scrub(self.root)} themselves, and its client is missing here. "
                "Install this package with its [mlflow] extra."
            ) from None
        with tempfile.TemporaryDirectory(prefix="tao-model-") as folder:
            await _save(chunks, file := Path(folder, posixpath.basename(name)))
            try:
                repository = await asyncio.to_thread(get_artifact_repository, self.uri)
                await asyncio.to_thread(repository.log_artifact, str(file), posixpath.dirname(name) or None)
            except Exception as error:  # Each store's library has its own.
                raise Unavailable(
                    scrub(f"{name} could not be written to {self.uri}: {error}. ")
                    + "The worker needs the library and the variables with which MLflow's client reaches that store."
                ) from None


async def _save(chunks: AsyncIterator[bytes], path: Path) -> None:
    await asyncio.to_thread(path.parent.mkdir, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".tao-", dir=path.parent) as drafts:
        with (draft := Path(drafts, path.name)).open("wb") as file:
            async for chunk in chunks:
                await asyncio.to_thread(file.write, chunk)
        await asyncio.to_thread(draft.replace, path)
