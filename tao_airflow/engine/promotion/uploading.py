"""Copies a model's file or folder to MLflow's artifacts, with what MLflow needs to load it."""

import posixpath
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing

from tao_airflow.engine.promotion.reading import File, Reader, is_plain_path
from tao_airflow.errors import Refused, Unavailable
from tao_airflow.reporting.mlflow.artifacts import Artifacts
from tao_airflow.reporting.mlflow.flavors import MODEL_FILE, onnx_flavor
from tao_airflow.reporting.mlflow.onnx_files import OnnxModel, OnnxReader
from tao_airflow.state.updates import LogFn


async def upload(reader: Reader, path: str, target: Artifacts, log: LogFn) -> None:
    """It returns only if all has arrived."""
    listed = await reader.files(path)
    if not any(file.size for file in listed.values()):
        raise Refused(f"{path} is missing or empty, so no version is registered. Correct `source`, or train again.")
    folder, name = posixpath.split(path) if "" in listed else (path, "")
    if name and not is_plain_path(name):
        raise Refused(f"MLflow cannot keep a file named {name!r}. Rename it.")
    files = {each or name: file for each, file in listed.items()}
    log(f"Copying {path} to MLflow: {sum(file.size for file in files.values()):,} bytes.")

    async def copy(each: str, file: File, look_at: Callable[[bytes], object] = len) -> None:
        async with aclosing(reader.chunks(f"{folder}/{each}", file.size)) as chunks:
            await target.write(each, file.size, _passing(chunks, look_at))

    graph, model = _graph_among(files), None
    if graph:
        await copy(graph, files[graph], (onnx := OnnxReader(files[graph].size)).feed)
        if model := _model_in(onnx, f"{folder}/{graph}", log):
            files |= await _weights(reader, folder, model, files)
    for each in sorted(files.keys() - {graph}):
        await copy(each, files[each])
    if await reader.files(path) != listed:
        raise Unavailable(f"{path} has changed while it was copied, so no version is registered. Check what writes it.")
    for each, text in onnx_flavor(graph, model, target.run_id).items() if model else ():
        if each not in files:
            await target.write(each, len(data := text.encode()), _once(data))


def _graph_among(files: dict[str, File]) -> str:
    """A folder that is an MLflow model already stays as it is."""
    graphs = [name for name in files if name.lower().endswith(".onnx") and "/" not in name]
    return graphs[0] if len(graphs) == 1 and MODEL_FILE not in files else ""


def _model_in(onnx: OnnxReader, path: str, log: LogFn) -> OnnxModel | None:
    try:
        model = onnx.model()
    except ValueError as error:
        raise Refused(f"{path} is not registered, since {error}. Export it again.") from None
    if not model:
        log(f"Warning: {path} is not in ONNX's format. MLflow gets the file, but cannot load it as a model.")
    return model


async def _weights(reader: Reader, folder: str, model: OnnxModel, known: dict[str, File]) -> dict[str, File]:
    found = {}
    for name in sorted(set(map(posixpath.normpath, model.external_files)) - known.keys()):
        if not is_plain_path(name) or not (file := (await reader.files(f"{folder}/{name}")).get("")):
            raise Refused(f"The model keeps weights in {name!r}, which is no file within {folder}. Export it again.")
        found[name] = file
    return found


async def _passing(chunks: AsyncIterator[bytes], look_at: Callable[[bytes], object]) -> AsyncIterator[bytes]:
    async for chunk in chunks:
        look_at(chunk)
        yield chunk


async def _once(data: bytes) -> AsyncIterator[bytes]:
    yield data
