"""What the engine makes of the pods' reports of a job's data. tests/integration runs the scripts that write them."""

import asyncio

import pytest

from tao_airflow.cli.output import status_rows
from tao_airflow.client.types import Differences
from tao_airflow.engine.helper_jobs.data_paths import data_paths
from tao_airflow.engine.helper_jobs.readers import ended_readers
from tao_airflow.engine.submission import manifests_of
from tao_airflow.errors import InvalidInput
from tao_airflow.job.model import parse_job
from tao_airflow.reporting.differences import differences
from tao_airflow.reporting.lineage import inputs_of
from tao_airflow.reporting.status import job_status
from tao_airflow.state import labels
from tao_airflow.state.data import DataSet, InputState
from tests.support.fake.world import simulated
from tests.support.sweeps import open_sweep, run_sweep

OLD, NEW, SET = "a" * 32, "b" * 32, "s3://lake/set/"
PLACE = {"image": "trainer:1", "volumes": [{"claim": "data", "mount_path": "/data"}], "results_root": "/data/out/runs"}


def helpers_say(world, *scripts):
    """Returns the arguments of each helper's pod, once that has run."""
    usual, left, given = world.controllers.command_of, list(scripts), []

    def command_of(pod):
        if pod["metadata"]["labels"][labels.ROLE] == "job":
            return usual(pod)
        assert "nvidia.com/gpu" not in pod["spec"]["containers"][0]["resources"]["requests"]
        given.append(pod["spec"]["containers"][0]["args"])
        return left.pop(0)

    world.controllers.command_of = command_of
    return given


def found(fingerprint, copy="-"):
    return f"echo tao: Data: 0 {fingerprint} 2 1500 17 {copy}"


def status_of(world, job_id):
    return job_status(world.admin.store.blocking, job_id, world.now())


@simulated
async def test_the_status_tells_of_edits_that_staging_undid(world):
    helpers_say(world, found(OLD, "path") + "; echo tao: Edited: /data/set had been changed.")
    attempt = await world.watch(await world.submit("echo", inputs={"/data/set": SET}))
    assert "/data/set had been changed." in status_of(world, attempt.id)["warnings"]


@simulated
async def test_fingerprints_are_shown_and_compared(world):
    helpers_say(world, *[found(OLD)] * 4, found(NEW), found(NEW))
    job = {"inputs": {"/in": SET}, "data": ["/data/coco"]}
    first, second = [await world.watch(await world.submit("echo", key=key, **job)) for key in "ab"]
    ids = first.id, second.id

    assert first.preparation.data == [DataSet(SET, OLD, 2, 1500), DataSet("/data/coco", OLD, 2, 1500)]
    assert ["data", f"{SET}: {OLD}, 2 files, 1,500 bytes"] in status_rows(status_of(world, first.id))
    diff = differences(world.admin.store.blocking, *ids, world.now())
    assert diff["data"] == {"/data/coco": [OLD, NEW]}
    assert diff.keys() == Differences.__annotations__.keys()
    assert inputs_of(first) == [("s3://lake", "set", OLD), ("pvc://data", "coco", OLD)]
    (fetch,) = (await manifests_of(world.admin, first)).job["spec"]["template"]["spec"]["initContainers"]
    assert f"--seen={OLD}:17" in fetch["args"]


@simulated
async def test_a_path_that_changes_between_attempts_is_said_and_loses_its_fingerprint(world):
    helpers_say(world, found(OLD), found(OLD), found(NEW))
    watcher = world.watch(first := await world.submit("sleep 60", inputs={"/in": SET}, data=["/data/coco"]))
    await world.evict(*await world.pods(first, "Running"))
    last = await watcher

    assert (last.number, last.outcome.state) == (2, "COMPLETE")
    assert last.preparation.data == [DataSet(SET, OLD, 2, 1500), DataSet("/data/coco")]
    (warning,) = status_of(world, last.id)["warnings"]
    assert warning.startswith(f"/data/coco changed before attempt 2, from {OLD}")
    assert f"Warning: {warning}" in world.lines


@simulated
async def test_a_path_that_has_changed_by_the_end_loses_its_fingerprint(world):
    helpers_say(world, found(OLD), found(NEW), found(OLD), "echo tao: NoPath: 0", found(OLD), "exit 1")
    changed, *others = [await world.watch(await world.submit("echo", key=key, data=["/data/coco"])) for key in "abc"]

    assert (changed.outcome.state, changed.preparation.data) == ("COMPLETE", [DataSet("/data/coco")])
    (warning,) = status_of(world, changed.id)["warnings"]
    assert warning.startswith(f"/data/coco changed while the job waited or ran, from {OLD}")
    assert [each.preparation.data for each in others] == [[DataSet("/data/coco", OLD, 2, 1500)]] * 2


def test_data_may_name_an_input_which_is_not_listed_twice():
    job = {"command": "train", "data": ["/data/set", "/data/set/a", "/data/b"], "inputs": {"/data/set": SET}, **PLACE}
    assert data_paths(parse_job(job)) == ["/data/b"]


@simulated
async def test_a_missing_path_takes_no_gpu_and_a_failed_listing_stops_nothing(world):
    helpers_say(world, "echo tao: NoPath: 0", "exit 1")
    missing, unlisted = [await world.watch(await world.submit("echo", key=key, data=["/data/coco"])) for key in "ab"]

    assert (missing.outcome.reason, missing.job_uid) == ("MissingInput", None)
    assert (unlisted.outcome.state, unlisted.preparation.data) == ("COMPLETE", [DataSet("/data/coco")])
    assert status_of(world, unlisted.id)["warnings"][0].startswith("No fingerprint was taken of /data/coco.")


@simulated
async def test_staging_is_told_which_readers_have_ended_and_a_newer_copy_is_mounted(world):
    ended = (await world.watch(await world.submit("echo", key="ended"))).id
    running = await world.submit("sleep 600", key="running")
    ages = {ended: 1, running: 10**7, "other-store-123abc": 10**7, "earlier-release": 5}
    assert await ended_readers(world.admin, ages) == [ended, "other-store-123abc"]

    given = helpers_say(world, f"echo tao: Readers: {ended}=1 {running}=1", found(NEW, NEW))
    volumes = [{"claim": "data", "mount_path": "/data"}, {"claim": "data", "mount_path": "/set", "sub_path": "s"}]
    last = await world.watch(await world.submit("echo", inputs={"/set": SET}, volumes=volumes))
    (main,) = (await manifests_of(world.admin, last)).job["spec"]["template"]["spec"]["containers"]

    assert [[word for word in words if word.startswith("--ended")] for words in given] == [[], [f"--ended={ended}"]]
    assert {each["mountPath"]: each["subPath"] for each in main["volumeMounts"] if "subPath" in each} == {
        "/set": f"s/.tao-root.copies/{NEW}/data",
        "/tao/readers/0": "s/.tao-root.readers",
    }
    assert {"name": "TAO_RUN_HOLDS", "value": f"/tao/readers/0/{last.id}"} in main["env"]
    await world.watch(running)


@simulated
async def test_a_job_does_not_guess_its_state_when_the_report_is_lost(world):
    helpers_say(world, "echo")
    last = await world.watch(await world.submit("echo", inputs={"/data/set": SET}))
    assert (last.outcome.reason, last.job_uid) == ("FetchFailed", None)


def test_a_tao_job_needs_no_key():
    sources = [{"image_dir": "/data/coco/images", "json_file": "/data/train.json"}]
    job = {"command": "dino train -e {config_path}", "spec": {"dataset": {"train_data_sources": sources}}, **PLACE}
    assert data_paths(parse_job(job)) == ["/data/coco/images", "/data/train.json"]
    assert data_paths(parse_job(job | {"data": ["/data/coco/"]})) == ["/data/coco", "/data/train.json"]


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (["/elsewhere"], "on no mounted volume"),
        (["/data/out"], "overlaps the results"),
        (["/data/sets"], "holds the input"),
        (["coco"], "absolute path"),
    ],
)
def test_a_path_that_can_have_no_fingerprint_is_refused(data, said):
    with pytest.raises(InvalidInput, match=said):
        parse_job({"command": "train", "data": data, "inputs": {"/data/sets/a": SET}, **PLACE})


@simulated
async def test_the_trials_of_a_sweep_share_the_first_ones_state_and_its_hold(world):
    job = {"inputs": {"/data/set": SET}}
    sweep_id = await open_sweep(world, lambda _: "sleep 5; echo step=1 loss=1", job, trials=3, parallel=1)
    helpers_say(world, found(OLD, OLD))
    running = asyncio.ensure_future(run_sweep(world, sweep_id))
    await world.until_logged("Trial 2 ")
    first = (await world.admin.store.sweep(sweep_id)).trials[0].job_id
    assert await ended_readers(world.admin, {first: 1}) == []

    for trial in (await running).trials:
        prepared = (await world.admin.store.attempt(trial.job_id)).preparation
        assert prepared.data == [DataSet(SET, OLD, 2, 1500)]
        assert prepared.input_states == {"/data/set": InputState(OLD, "17", first, OLD)}
    assert await ended_readers(world.admin, {first: 1}) == [first]
