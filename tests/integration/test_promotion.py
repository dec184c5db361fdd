"""Promotion against a real MLflow server. The jobs are put in the store by hand, and this machine is their volume."""

import asyncio
import json
from contextlib import asynccontextmanager
from datetime import UTC, datetime

import onnx
import pytest
from airflow.sdk.exceptions import AirflowException, AirflowFailException
from msgspec.structs import replace

from tao_airflow import TaoClient
from tao_airflow.configuration import read_settings
from tao_airflow.engine.helper_jobs.idle_pod import Pod
from tao_airflow.engine.promotion import reading, registering
from tao_airflow.errors import Refused, Unavailable
from tao_airflow.reporting.mlflow.api import Mlflow, connect
from tao_airflow.state.data import DataSet
from tao_airflow.state.outcome import Outcome
from tao_airflow.state.pod_facts import PodFacts
from tao_airflow.store.progress import update_progress
from tao_airflow.store.promoted import read_promoted
from tao_airflow.store.store import Store
from tests.support.promotion import promote, scaling_model, task_context
from tests.support.stored_jobs import mark, opened
from tests.support.tiers import extended

pytestmark = pytest.mark.xdist_group("mlflow")


class ThisMachine(Pod):
    async def run(self, command, streams):
        process = await asyncio.create_subprocess_exec(*command, stdout=-1, stderr=-1)
        output, errors = await process.communicate()
        for at in range(0, len(output), 50):
            if asyncio.iscoroutine(taking := streams.stdout(output[at : at + 50])):
                await taking
        streams.stderr(errors)
        return process.returncode


@pytest.fixture
def store():
    return Store(read_settings().store)


@pytest.fixture
def readers(monkeypatch):
    """The paths for which a pod was started."""
    started = []

    @asynccontextmanager
    async def reader_of(ctx, attempt, path, log):
        started.append(path)
        yield reading.Reader(ThisMachine(None, "", ""))

    monkeypatch.setattr(registering, "reader_of", reader_of)
    return started


@pytest.fixture
def job(store, tmp_path, readers, mlflow):
    """Makes a complete job, whose checkpoint holds its key."""

    def complete(key, acc, data="monday", **fields):
        (results := tmp_path / "volume" / key).mkdir(parents=True)
        (results / "model.pt").write_text(key)
        volumes = [{"claim": "data", "mount_path": str(results.parent)}]
        stored = {
            "image": "trainer:1",
            "command": "train",
            "volumes": volumes,
            "results_root": str(results.parent),
        } | fields
        job_id = opened(store, key, job=stored, results_dir=str(results)).id
        update_progress(store, job_id, lambda _: [{"line": 1, "own": True, "kpi": {"acc": acc, "loss": 1 - acc}}])

        def end(attempt):
            attempt.pods = {"pod": PodFacts("pod", 0, checkpoint="model.pt")}
            sets = [DataSet("s3://sets/digits/", data, 2, 10)] if data else []
            attempt.preparation = replace(attempt.preparation, data=sets, image_digest="sha256:abc")
            attempt.outcome, attempt.ended_at, attempt.finalized = Outcome("COMPLETE", "Completed", "Done."), 1.0, True
            attempt.mark_cleaned_up()

        store.update_attempt(job_id, end)
        mark(store, job_id, "COMPLETE")
        return job_id

    return complete


def holder(name):
    return (TaoClient().model_version(name) or {}).get("version")


def outcome(job_id, name, **arguments):
    found = promote(job_id, name, **arguments)
    return found["version"], found["promoted"], holder(name)


def test_an_alias_moves_only_to_a_model_that_is_better_on_the_same_data(job, mlflow, readers, tmp_path):
    name, weak, first = "it's a model", job("weak", 0.3), job("first", 0.8, tracking={"experiment": "models"})
    assert outcome(weak, name, minimum="0.8") == ("1", False, None)
    assert outcome(first, name, minimum=0.8) == outcome(first, name) == ("2", True, "2")
    assert outcome(weak, name) == ("1", False, "2")
    assert len(readers) == 2
    assert outcome(job("equal", 0.8), name) == ("3", False, "2")

    drifted = job("drifted", 0.7, data="tuesday")
    for job_id, arguments in ((drifted, {}), (job("unknown", 0.99, None), {}), (weak, {"metrics": {"acc": 1}})):
        with pytest.raises(AirflowFailException, match=r"stays with version 2 .* Give this task `evaluation`"):
            promote(job_id, name, **arguments)
    assert outcome(drifted, name, holder_metrics={"acc": 0.6}) == ("4", True, "4")
    assert TaoClient().model_version(name) == {
        "name": name,
        "version": "4",
        "source": "pvc://data/drifted/model.pt",
        "job_id": drifted,
        "checkpoint": f"{tmp_path}/volume/drifted/model.pt",
        "metrics": {"acc": 0.7, "loss": 1 - 0.7},
        "overrides": {},
    }
    version = mlflow.call("model-versions/get", name=name, version="2")["model_version"]
    assert version["run_id"] == mlflow.runs("models")[first]["run_id"]
    assert mlflow.artifacts(name, "2") == {"model.pt": b"first"}
    with pytest.raises(AirflowFailException, match="has no finite f1, only acc"):
        promote(first, name, metric="f1")


@pytest.mark.extended
def test_metrics_of_the_holder_do_not_stand_for_one_that_has_taken_over_since(job):
    promote(job("old", 0.5), "stale", upload=False)
    began, given = datetime.now(UTC), {"holder_metrics": {"acc": 0.4}, "upload": False}
    promote(job("best", 0.9, None), "stale", **given)
    assert outcome(job("good", 0.7, None), "stale", context=task_context(began), **given) == ("3", False, "2")
    with pytest.raises(AirflowFailException, match="took the alias during this DAG run"):
        promote(job("other", 0.7, None), "stale", task_context(began), holder_metrics={"acc": 0.3}, upload=False)


@pytest.mark.parametrize(
    ("stalled", "other", "fault"),
    [
        (0.7, 0.9, "is slow"),
        (0.9, 0.7, "dies before"),
        *(extended(0.7, 0.9, fault) for fault in ("dies before", "dies after")),
        *(extended(0.9, 0.7, fault) for fault in ("is slow", "dies after")),
    ],
)
def test_of_two_promotions_at_once_the_better_keeps_the_alias(job, monkeypatch, fault, stalled, other):
    """The whole of one happens while the other is about to tell MLflow."""
    name, ids, post = f"race {fault} {stalled}", [job("stalled", stalled), job("other", other)], Mlflow.post

    async def overtaken(self, path, **body):
        if path != "registered-models/alias":
            return await post(self, path, **body)
        monkeypatch.setattr(Mlflow, "post", post)
        await asyncio.to_thread(promote, ids[1], name, upload=False)
        if fault != "dies before":
            await post(self, path, **body)
        if fault != "is slow":
            raise Unavailable("It dies.")
        return {}

    monkeypatch.setattr(Mlflow, "post", overtaken)
    if fault != "is slow":
        with pytest.raises(AirflowException, match="It dies"):
            promote(ids[0], name, upload=False)
    if fault != "dies before":
        assert promote(ids[0], name, upload=False)["promoted"] == (stalled > other)
    assert TaoClient().model_version(name)["metrics"]["acc"] == 0.9


@pytest.mark.extended
def test_an_alias_that_was_moved_back_by_hand_stays_there(job, mlflow):
    for key, acc in (("first", 0.7), ("second", 0.9)):
        promote(job(key, acc), "back", upload=False)
    mlflow.call("registered-models/alias", {"name": "back", "alias": "champion", "version": "1"})
    assert outcome(job("third", 0.6), "back", upload=False) == ("3", False, "1")


def test_an_onnx_model_with_external_weights_predicts_in_another_process(job, mlflow, tmp_path):
    job_id, file = job("onnx", 0.9), tmp_path / "volume/onnx/my model.onnx"
    onnx.save(scaling_model(2), file, save_as_external_data=True, location="weights.bin", size_threshold=0)
    promote(job_id, "served", source=str(file))
    loaded = mlflow.load("models:/served@champion", [[1, 2, 3]])
    tensor = {"type": "tensor", "tensor-spec": {"dtype": "float32", "shape": [-1, 3]}}
    assert loaded["outputs"] == {"y": [[2, 4, 6]]}
    assert loaded["signature"] == [[tensor | {"name": "x"}], [tensor | {"name": "y"}]]
    assert loaded["data"] == [{"uri": "s3://sets/digits/"}]
    assert {"my model.onnx", "weights.bin", "model.pt"} & {*loaded["files"]} == {"my model.onnx", "weights.bin"}
    assert mlflow.runs("served")[job_id]["tags"]["tao.image_digest"] == "sha256:abc"


def test_a_model_is_registered_whole_or_not_at_all(job, mlflow, tmp_path, monkeypatch):
    job_id, folder = job("parts", 0.9), tmp_path / "volume/parts"
    onnx.save(scaling_model(2), folder / "a.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    (folder / "w.bin").unlink()
    (folder / "b.onnx").write_bytes(scaling_model(2).SerializeToString()[:-20])
    for name, message in (("a.onnx", "keeps weights in 'w.bin'"), ("b.onnx", "cut off"), ("c", "missing or empty")):
        with pytest.raises(AirflowFailException, match=message):
            promote(job_id, "parts", source=str(folder / name))

    (folder / "hf/inner").mkdir(parents=True)
    (folder / "hf/empty").touch()
    (folder / "hf/inner/é;link").symlink_to(folder / "model.pt")
    chunks = reading.Reader.chunks
    for size in (2, 200):
        with monkeypatch.context() as patch:
            patch.setattr(reading.Reader, "chunks", lambda self, path, _, size=size: chunks(self, path, size))
            with pytest.raises(AirflowException, match="has changed while it was read"):
                promote(job_id, "parts", source=str(folder / "model.pt"))
    assert outcome(job_id, "parts", source=str(folder / "hf")) == ("1", True, "1")
    assert mlflow.artifacts("parts", "1") == {"empty": b"", "inner/é;link": b"parts"}


@pytest.mark.extended
def test_a_server_that_does_not_proxy_a_folder_has_it_written_directly(job, mlflow, tmp_path):
    mlflow.call("experiments/create", {"name": "folder", "artifact_location": (tmp_path / "shared").as_uri()})
    promote(job("direct", 0.9), "folder")
    assert [path.read_text() for path in (tmp_path / "shared").rglob("*") if path.is_file()] == ["direct"]


@pytest.mark.extended
def test_a_server_that_does_not_proxy_a_bucket_has_it_written_by_its_client(job, mlflow, minio, monkeypatch):
    connection, bucket = json.loads(minio.connection()), minio.bucket()
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", connection["login"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", connection["password"])
    monkeypatch.setenv("MLFLOW_S3_ENDPOINT_URL", minio.endpoint)
    mlflow.call("experiments/create", {"name": "bucket", "artifact_location": f"s3://{bucket}/mlflow"})
    promote(job("direct", 0.9), "bucket")
    assert "model.pt" in mlflow.load("models:/bucket@champion")["files"]


def test_a_job_stays_while_a_version_needs_it(job, store, monkeypatch, refusing_endpoint):
    jobs = {key: job(key, acc) for key, acc in (("former", 0.7), ("copied", 0.6), ("only", 0.5), ("champion", 0.9))}

    def kept():
        actions = {(each.subject, each.action) for each in TaoClient().gc(older_than="1d", dry_run=True)}
        return {key for key, job_id in jobs.items() if (job_id, "keep") in actions}

    for key in ("former", "copied", "only"):
        promote(jobs[key], "kept", upload=key != "only")
    store.replace_json("promoted", {"asked": ["mlflow_default"]})  # As an earlier release left it.
    assert kept() == {"former", "only"}
    with monkeypatch.context() as down:
        down.setenv("AIRFLOW_CONN_MLFLOW_DEFAULT", refusing_endpoint)
        assert kept() == jobs.keys()

    promote(jobs["champion"], "kept")
    with monkeypatch.context() as laptop:
        TaoClient().gc(older_than="1d")
        laptop.delenv("AIRFLOW_CONN_MLFLOW_DEFAULT")
        assert (kept(), store.has_attempt(jobs["copied"])) == ({"former", "only", "champion"}, False)
        with pytest.raises(Refused, match=r"version 3 of the model kept .* Delete the version in MLflow .* --force"):
            TaoClient().delete_results(jobs["only"])
        assert len(TaoClient().delete_results(jobs["only"], force=True, dry_run=True)) == 1

    async def delete_versions():
        async with connect("mlflow_default") as api:
            for version in "13":
                await api._call("DELETE", "model-versions/delete", json={"name": "kept", "version": version})

    asyncio.run(delete_versions())
    TaoClient().gc(older_than="1d")
    assert store.ids() == [jobs["champion"]]
    assert [each.version for each in read_promoted(store).models if each.name == "kept"] == ["4"]
