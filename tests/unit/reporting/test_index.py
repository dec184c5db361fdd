"""What the page reads: the index of jobs, curves and GPUs."""

import asyncio
import time

import msgspec
import pytest

from tao_airflow.context import open_context
from tao_airflow.errors import Unavailable
from tao_airflow.reporting.cluster_usage import gpus_by_node
from tao_airflow.reporting.differences import compare
from tao_airflow.reporting.index import JobIndex
from tao_airflow.scheduling.capacity.view import ClusterView, slim_node, slim_pod
from tao_airflow.settings import Settings
from tao_airflow.state import labels
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.attempt_parts import EarlierAttempts
from tao_airflow.state.lease import Host
from tao_airflow.state.record import Transition
from tao_airflow.store.store import Store
from tao_airflow.training.metrics.curves import curves
from tests.support.stored_jobs import add_job, record_of


@pytest.fixture
def store(tmp_path):
    return Store(str(tmp_path / "store"))


def with_context(store, work):
    async def run():
        async with open_context(Host.WORKER, Settings(store=store.location), outage_timeout=0.1) as ctx:
            return await work(ctx)

    return asyncio.run(run())


async def entries_of(index):
    entries, up_to_date = await index.entries(within=120)
    assert up_to_date
    return {entry.id: entry for entry in entries}


def listed(store):
    """By an API server that has just started."""
    return with_context(store, lambda ctx: entries_of(JobIndex(ctx)))


def test_the_index_lists_our_jobs_and_other_tools_but_no_helper(store):
    add_job(store, "done", hours=3, gpus=2, nodes=2, epochs=5, earlier=EarlierAttempts(gpu_seconds=3600))
    helper = add_job(store, "probe", "RUNNING", role="nccl-probe")
    (store.folder / "jobs" / f"{helper.id}.json").unlink()
    (store.folder / "jobs/Theirs.1.json").write_bytes(msgspec.json.encode(record_of("Theirs.1", platform="slurm")))
    (store.folder / "jobs/torn.json").write_text("{")
    entries = listed(store)
    assert {key: entry.state for key, entry in entries.items()} == {
        "done": "COMPLETE",
        "Theirs.1": "COMPLETE",
        "torn": "UNKNOWN",
    }
    done = entries["done"]
    assert (done.gpu_hours, done.running_seconds, done.epoch, done.max_epoch) == (12, 10800, 4, 11)
    assert (entries["Theirs.1"].task, entries["Theirs.1"].gpu_hours) == (None, None)


def test_a_restart_reads_only_the_jobs_that_have_not_ended(store):
    add_job(store, "done")
    add_job(store, "deleted")
    add_job(store, "live", "PENDING")
    listed(store)
    (store.folder / "jobs/done.json").write_text("Reading this again would show.")
    (store.folder / "jobs/deleted.json").unlink()
    store.update_record("live", lambda record: record.add_transition(Transition("2026-01-01", "RUNNING", "", "agent")))
    add_job(store, "unseen", "ERROR")
    states = {key: entry.state for key, entry in listed(store).items()}
    assert states == {"done": "COMPLETE", "live": "RUNNING", "unseen": "ERROR"}


@pytest.mark.parametrize("damage", ["{", '{"value": [[1]]}', '{"format_version": 99}'])
def test_a_damaged_index_is_built_again(store, damage):
    add_job(store, "done")
    listed(store)
    [saved] = (store.folder / "index").glob("*.json")
    whole = saved.read_text()
    saved.write_text(damage)
    assert (list(listed(store)), saved.read_text()) == (["done"], whole)


def test_a_job_is_followed_to_its_end_although_its_marker_is_gone(store):
    add_job(store, "live", "RUNNING")

    async def follow(ctx):
        index = JobIndex(ctx)
        assert (await entries_of(index))["live"].state == "RUNNING"
        store.update_record(
            "live", lambda record: record.add_transition(Transition("2026-01-01", "COMPLETE", "", "agent"))
        )
        await ctx.store.update_attempt("live", Attempt.mark_cleaned_up)
        async with asyncio.timeout(90):
            while True:
                if (entry := (await entries_of(index))["live"]).final:
                    return entry.state
                await asyncio.sleep(0.01)

    assert with_context(store, follow) == "COMPLETE"


def test_a_store_that_cannot_be_read_is_an_error_and_not_an_empty_list(store):
    store.folder.write_text("not a folder")
    with pytest.raises(Unavailable, match="cannot be used"):
        listed(store)


def test_curves_have_one_point_an_epoch_and_a_resumed_epoch_replaces_the_first():
    history = [
        {"line": 1, "status": "STARTED"},
        {"line": 2, "epoch": 0, "kpi": {"loss": 3.0}},
        {"line": 3, "epoch": 1, "kpi": {"loss": 2.5}},
        {"line": 4, "epoch": 1, "kpi": {"loss": 2.0, "mAP": 0.5}},
        {"line": 5, "kpi": {"loss": 2.0, "mAP": 0.5}},
    ]
    assert curves(history) == {"axis": "epoch", "x": [0, 1], "series": {"loss": [3.0, 2.0], "mAP": [None, 0.5]}}
    assert curves(history[-1:]) == {"axis": "line", "x": [5], "series": {"loss": [2.0], "mAP": [0.5]}}


def test_gpus_are_free_only_on_nodes_that_take_pods():
    def node(name, gpus, **spec):
        status = {"allocatable": {"nvidia.com/gpu": gpus}, "conditions": [{"type": "Ready", "status": "True"}]}
        return slim_node({"metadata": {"name": name}, "spec": spec, "status": status})

    nodes = [node("a", "8"), node("b", "8", unschedulable=True), node("cpu", "0")]
    spec = {"nodeName": "a", "containers": [{"name": "c", "resources": {"requests": {"nvidia.com/gpu": "3"}}}]}
    pods = [slim_pod({"metadata": {"name": "p", "namespace": "n"}, "spec": spec})]
    counts = [(each["name"], each["used"], each["free"]) for each in gpus_by_node(ClusterView(nodes, pods))]
    assert counts == [("a", 3, 5), ("b", 0, 0)]
    assert gpus_by_node(ClusterView(nodes, None))[0]["free"] is None


def test_the_sites_own_kind_of_gpu_is_shown():
    status = {"allocatable": {"amd.com/gpu": "8", "rdma/hca": "1"}}
    view = ClusterView([slim_node({"metadata": {"name": "a"}, "spec": {}, "status": status})], [])
    assert [(each["resource"], each["total"]) for each in gpus_by_node(view, "amd.com/gpu")] == [("amd.com/gpu", 8)]


def test_a_pod_is_a_jobs_by_its_labels_and_not_by_its_name():
    def pod(name, own_labels):
        spec = {"nodeName": "a", "containers": [{"name": "c", "resources": {"requests": {"nvidia.com/gpu": "1"}}}]}
        return slim_pod({"metadata": {"name": name, "namespace": "n", "labels": own_labels}, "spec": spec})

    node = slim_node({"metadata": {"name": "a"}, "status": {"allocatable": {"nvidia.com/gpu": "8"}}})
    ours = pod("train-0a1b2c-0-x7k2p", {labels.STORE: "store", labels.JOB_ID: "train-0a1b2c"})
    [gpus] = gpus_by_node(ClusterView([node], [ours, pod("train-0a1b2c-debug", {})]))
    assert [each["job_id"] for each in gpus["pods"]] == ["train-0a1b2c", None]


def test_compared_attempts_have_their_own_gpu_hours_as_in_the_list(store):
    first = add_job(store, "first", "ERROR", retried_by="second")
    second = add_job(store, "second", number=2, retry_of="first", earlier=EarlierAttempts(gpu_seconds=7200))
    assert [row["gpu_hours"] for row in compare(store, [first, second], "", time.time())["trials"]] == [2, 2]
