"""Jobs that name several clusters, on two fake ones."""

import asyncio
import dataclasses
import functools
import inspect
import json

import pytest

from tao_airflow.engine import launching
from tao_airflow.engine.opening import open_attempt
from tao_airflow.engine.planning import plan_job
from tao_airflow.engine.queueing.prioritizing import prioritize
from tao_airflow.engine.rerunning import plan_rerun
from tao_airflow.errors import InvalidInput, MissingConnection, Refused, Unavailable
from tao_airflow.reporting.usage import UsageQuery, report_usage
from tao_airflow.state.lease import Host
from tao_airflow.supervisor import submitting
from tao_airflow.supervisor.supervising import supervise
from tests.support import sweeps
from tests.support.fake.api_server import failure
from tests.support.fake.clusters import NAMES, OUTAGE_SECONDS, is_training, on_two_clusters
from tests.support.fake.process import Faults

ON_VOLUME = {"volumes": [{"claim": "data", "mount_path": "/data"}], "results_root": "/data/results"}
LONG = "echo started; sleep 1000"


def scenario(test):
    """Makes a test of `async def test_...(world, *parameters)`."""

    def run(**parameters):
        on_two_clusters(functools.partial(test, **parameters))

    signature = inspect.signature(test)
    run.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
    return run


async def finished(world, command="echo done", **fields):
    await world.watch(job_id := await world.request(command, **fields))
    status = await world.status(job_id)
    assert status["state"] == "COMPLETE", status["message"]
    return status


def created(world):
    return [len(cluster.jobs()) for cluster in world.clusters.values()]


def with_own_volumes(world):
    for cluster in world.clusters.values():
        cluster.add_claim()
        cluster.extra["job_defaults"] = ON_VOLUME


def with_teams(world, tmp_path, **terms):
    (tmp_path / "teams.yaml").write_text(json.dumps(terms))
    world.settings = dataclasses.replace(world.settings, teams=str(tmp_path / "teams.yaml"))


@pytest.mark.parametrize("names", [NAMES, NAMES[::-1]])
@scenario
async def test_it_starts_on_the_first_where_all_have_room(world, names):
    status = await finished(world, clusters=names)
    assert (status["cluster"], status["passed_over"], sum(created(world))) == (names[0], {}, 1)


def shrink(cluster):
    for node in cluster.api.objects["nodes"].values():
        node["status"]["allocatable"]["nvidia.com/gpu"] = node["status"]["capacity"]["nvidia.com/gpu"] = "2"


TROUBLES = {
    "Waiting for free nvidia.com/gpu": lambda cluster: cluster.fill(),
    "keeps answering 503": lambda cluster: setattr(cluster, "fault", "refuses"),
    "It is down. It did not answer": lambda cluster: setattr(cluster, "fault", "hangs"),
    "nvidia.com/gpu": shrink,
    "Namespace tao": lambda cluster: cluster.api.objects["namespaces"].clear(),
    "The Secret": lambda cluster: setattr(
        cluster,
        "intercept",
        lambda method, path: failure(403, "no") if method == "POST" and path.endswith("/secrets") else None,
    ),
}


@pytest.mark.parametrize("reason", TROUBLES)
@scenario
async def test_a_cluster_is_passed_over_with_its_reason(world, reason):
    TROUBLES[reason](world.on_prem)
    status = await finished(world)
    assert (status["cluster"], created(world)) == ("burst", [0, 1])
    assert reason in status["passed_over"]["on_prem"]


@pytest.mark.parametrize(("freed", "winner"), [(["burst"], "burst"), (["burst", "on_prem"], "on_prem")])
@scenario
async def test_it_waits_at_all_and_preference_decides_a_tie(world, freed, winner):
    for cluster in world.clusters.values():
        cluster.fill()
    watcher = world.watch(job_id := await world.request("echo done"))
    status = await world.until_status(job_id, "burst: Waiting for", reason="CapacityGate", cluster=None, position=1)
    assert "on_prem: Waiting for" in status["message"]
    await asyncio.sleep(300)
    for name in freed:
        world.clusters[name].empty()
        await asyncio.sleep(0.5)
    assert ((await watcher).cluster.conn_id, sum(created(world))) == (winner, 1)


@pytest.mark.parametrize("falls_late", [False, True])
@scenario
async def test_a_cluster_that_comes_back_is_checked_and_used(world, falls_late):
    world.burst.fill()
    world.on_prem.fill()
    world.on_prem.fault = None if falls_late else "refuses"
    watcher = world.watch(job_id := await world.request("echo done"))
    await world.until_status(job_id, "burst: Waiting")
    world.on_prem.fault = "refuses"
    world.on_prem.empty()
    await world.until_status(job_id, "on_prem: It is down")
    await asyncio.sleep(3 * OUTAGE_SECONDS)
    world.on_prem.fault = None
    last = await watcher
    assert (last.cluster.conn_id, last.number, last.outcome.state) == ("on_prem", 1, "COMPLETE")
    assert last.site("on_prem").is_checked


@scenario
async def test_a_job_that_no_cluster_can_take_is_refused_with_each_reason(world):
    with pytest.raises(Refused, match=r"(?s)on_prem.*\nburst: "):
        await world.request("true", gpu_count=16)
    with pytest.raises(MissingConnection, match="'brust'"):
        await world.request("true", clusters=["on_prem", "brust"])
    world.on_prem.fault = world.burst.fault = "refuses"
    with pytest.raises(Unavailable, match="None of the job's clusters answers"):
        await world.request("true")
    assert await world.admin.store.ids() == []


@pytest.mark.parametrize("end", ["Canceled", "QueueTimeout"])
@scenario
async def test_a_job_that_ends_as_it_waits_leaves_nothing_anywhere(world, end):
    world.on_prem.fault = "hangs"
    world.burst.fill()
    watcher = world.watch(job_id := await world.request("echo done", queue_timeout=200))
    await world.until_status(job_id, "burst: Waiting")
    assert len(world.burst.api.objects["secrets"]) == 1
    if end == "Canceled":
        await world.run(lambda ctx: submitting.cancel(ctx, job_id, "a test", world.log, force=False))
    assert (await watcher).outcome.reason == end
    assert not (await world.admin.store.queue(world.now())).entries
    assert (created(world), world.burst.api.objects["secrets"]) == ([0, 0], {})


@scenario
async def test_several_watchers_start_it_once_and_one_without_credentials_can(world):
    world.on_prem.fill()
    job_id = await world.request("echo done")
    await asyncio.gather(*(world.run(lambda ctx: supervise(ctx, job_id, world.log), Host.TRIGGERER) for _ in range(3)))
    assert ((await world.status(job_id))["state"], created(world)) == ("COMPLETE", [0, 1])


@scenario
async def test_a_new_priority_counts_on_every_cluster(world):
    for cluster in world.clusters.values():
        cluster.fill()
    world.watch(job_id := await world.request("echo done"))
    await world.until_status(job_id, "burst: Waiting")
    await world.run(lambda ctx: prioritize(ctx, job_id, 7))
    assert [each.priority for each in (await world.admin.store.queue(world.now())).entries.values()] == [7, 7]
    await world.cancel(job_id)


@scenario
async def test_a_connection_brings_its_namespace_defaults_and_prices(world, tmp_path):
    with_teams(world, tmp_path, prices={"default": 1})
    general = {"image": "trainer:1", "env_vars": {"A": "all", "B": "all"}}
    world.settings = dataclasses.replace(world.settings, job_defaults=general)
    world.burst.api.add("namespaces", {"metadata": {"name": "rented"}})
    defaults = {"image": "mirror/trainer:1", "env_vars": {"B": "burst", "C": "burst"}, "gpu_count": 1}
    world.burst.extra |= {"namespace": "rented", "job_defaults": json.dumps(defaults), "prices": {"default": 4}}
    variables = {"A": "all", "B": "all", "C": "own"}
    first = await finished(world, "sleep 900", env_vars=variables)
    world.on_prem.fill()
    second = await finished(world, "sleep 900", env_vars=variables)

    assert (second["backend_ref"], second["image"]) == (f"rented/{second['id']}", "mirror/trainer:1")
    seen = world.burst.controllers.runs[second["id"]].variables
    assert ([seen[name] for name in "ABC"], second["gpu_count"]) == (["all", "burst", "own"], 8)
    assert world.on_prem.controllers.runs[first["id"]].variables["B"] == "all"
    rows = await report_usage(world.admin.store, UsageQuery.parse("cluster", None, None), {}, world.now(), world.log)
    assert {row["cluster"]: round(row["cost"]) for row in rows} == {"on_prem": 2, "burst": 8}


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"job_defaults": {"imgae": "x"}}, "Connection 'burst'.*imgae"),
        ({"job_defaults": [1]}, "must be a JSON object"),
        ({"job_defaults": {"command": "true"}}, "command cannot differ"),
        ({"job_defaults": {"priority": 3}}, "differ in priority"),
        ({"prices": {"default": "cheap"}}, "Connection 'burst'.*prices"),
    ],
)
@scenario
async def test_a_mistake_in_a_connection_is_named(world, extra, message):
    world.burst.extra |= extra
    with pytest.raises(InvalidInput, match=f"(?s){message}"):
        await world.request("true")


@scenario
async def test_a_retry_moves_to_where_there_is_room(world):
    watcher = world.watch(job_id := await world.request(LONG))
    await world.until_logged("started")
    world.on_prem.controllers.evict(*world.on_prem.training_pods())
    world.on_prem.fill()
    last = await watcher
    assert (last.number, last.cluster.conn_id, last.outcome.state) == (2, "burst", "COMPLETE")
    assert last.results_dir == f"s3://lake/results/{job_id}"


@scenario
async def test_a_retry_keeps_its_place_and_its_cluster_where_it_can(world):
    watcher = world.watch(await world.request(LONG))
    await world.until_logged("started")
    world.on_prem.controllers.evict(*world.on_prem.training_pods())
    assert ((await watcher).number, created(world)) == (2, [2, 0])


@pytest.mark.parametrize("fault", ["refuses", "hangs"])
@pytest.mark.parametrize("host", [Host.WORKER, Host.BACKGROUND])
@scenario
async def test_a_lost_cluster_is_given_up_and_its_job_deleted_when_it_is_back(world, fault, host):
    job_id = await world.request(LONG)
    watcher = asyncio.create_task(world.run(lambda ctx: supervise(ctx, job_id, world.log, world.log), host))
    await world.until_logged("started")
    world.on_prem.fault, lost_at = fault, world.now()
    await asyncio.sleep(OUTAGE_SECONDS + 75)
    [(retry_id, run)] = world.burst.controllers.runs.items()
    assert OUTAGE_SECONDS < run.began - lost_at < OUTAGE_SECONDS + 60
    assert (run.variables["TAO_RUN_TURN"][-2:], run.variables["TAO_RUN_UNENDED"]) == (" 2", "1")
    assert (await world.admin.store.attempt(job_id)).outcome.reason == "ClusterGone"

    world.on_prem.fault = None
    await world.until_logged("on_prem is back")
    await asyncio.sleep(5)
    assert not any(world.on_prem.api.objects[kind] for kind in ("secrets", "configmaps")), world.on_prem.api.objects
    assert job_id not in world.on_prem.api.objects["jobs"]
    await watcher
    assert (await world.status(job_id))["checkpoint"].endswith(f"/{retry_id}.pt")


@pytest.mark.parametrize("forced", [False, True])
@scenario
async def test_the_janitor_deletes_the_job_of_a_cluster_that_comes_back_late(world, forced):
    watcher = world.watch(job_id := await world.request(LONG))
    await world.until_logged("started")
    world.on_prem.fault = "refuses"
    assert (await watcher).outcome.state == "COMPLETE"
    if forced:
        await world.run(lambda ctx: submitting.cancel(ctx, job_id, "a test", world.log, force=True))
        assert await world.admin.store.active_ids() == []
    world.on_prem.fault = None
    await world.collect_garbage()
    await asyncio.sleep(5)
    assert job_id not in world.on_prem.api.objects["jobs"]


@pytest.mark.parametrize("why", ["all are silent", "no retry is left", "it is brief", "results on a volume"])
@scenario
async def test_a_silent_cluster_is_waited_for(world, why):
    if why == "results on a volume":
        world.on_prem.add_claim()
    fields = {"no retry is left": {"infra_retries": 0}, "results on a volume": ON_VOLUME}.get(why, {})
    watcher = world.watch(await world.request(LONG, **fields))
    await world.until_logged("started")
    for _ in range(4):
        world.on_prem.fault, world.burst.fault = "refuses", "refuses" if why == "all are silent" else None
        await asyncio.sleep(OUTAGE_SECONDS - 20 if why == "it is brief" else 2 * OUTAGE_SECONDS)
        world.on_prem.fault = world.burst.fault = None
        await asyncio.sleep(10)
    last = await watcher
    assert (last.number, last.outcome.state, created(world)) == (1, "COMPLETE", [1, 0])


@pytest.mark.parametrize(("of_site", "winner"), [(NAMES, "burst"), (NAMES[::-1], "on_prem")])
@scenario
async def test_a_named_connection_prevails_over_the_sites_clusters_and_not_the_jobs(world, of_site, winner):
    world.settings = dataclasses.replace(world.settings, job_defaults={"clusters": list(of_site)})
    assert (await finished(world, conn_id="burst"))["cluster"] == winner


@scenario
async def test_a_claim_that_no_cluster_has_is_named_for_each(world):
    with pytest.raises(Refused, match="claim on on_prem, burst: Claim data"):
        await world.request("true", **ON_VOLUME)


@scenario
async def test_a_job_with_its_own_volume_runs_only_on_the_first_cluster_that_has_it(world):
    world.burst.add_claim()
    assert (await finished(world, **ON_VOLUME))["cluster"] == "burst"
    world.on_prem.fault = "refuses"
    with pytest.raises(Unavailable):
        await world.request("true", **ON_VOLUME)
    world.on_prem.fault = None
    world.on_prem.add_claim()
    world.on_prem.fill()
    world.watch(job_id := await world.request("true", **ON_VOLUME))
    await world.until_status(job_id, "Waiting for", cluster="on_prem")
    await world.cancel(job_id)


@scenario
async def test_retries_readers_and_reruns_stay_with_results_on_a_connections_volume(world):
    with_own_volumes(world)
    world.settings = dataclasses.replace(world.settings, job_defaults={"results_root": "s3://lake/results"})
    world.on_prem.fill()
    watcher = world.watch(job_id := await world.request(LONG))
    await world.until_logged("started")
    world.on_prem.empty()
    world.burst.controllers.evict(*world.burst.training_pods())
    assert ((await watcher).results_dir, created(world)) == (f"/data/results/{job_id}", [0, 2])

    reads = f"echo {(await world.status(job_id))['checkpoint']}"
    assert (await finished(world, reads))["cluster"] == "burst"
    assert (await finished(world, parent_job=job_id))["cluster"] == "burst"
    assert (await finished(world))["cluster"] == "on_prem"
    for resume in (False, True):
        plan = await world.run(functools.partial(plan_rerun, job_id=job_id, changes={}, resume=resume))
        assert (plan.cluster.conn_id, plan.sites) == ("burst", ())
    with pytest.raises(InvalidInput, match="on a volume of burst"):
        await world.run(lambda ctx: plan_rerun(ctx, job_id, {"clusters": "on_prem"}, resume=True))


@scenario
async def test_a_rerun_with_results_in_a_bucket_chooses_anew(world):
    world.on_prem.fill()
    world.burst.extra["job_defaults"] = {"env_vars": {"WHERE": "burst"}}
    old = await finished(world)
    world.on_prem.empty()

    async def rerun(ctx):
        return await submitting.open_checked(ctx, await plan_rerun(ctx, old["id"], {}, resume=True), world.log)

    last = await world.watch((await world.run(rerun)).id)
    assert (last.cluster.conn_id, last.results_dir, last.job["env_vars"]) == ("on_prem", old["results_dir"], {})


@scenario
async def test_a_sweeps_trials_spread_over_the_clusters(world):
    for cluster in world.clusters.values():
        cluster.controllers.command_of = lambda pod: sweeps.training(lambda step: 1 / step) if is_training(pod) else ""
    sweep_id = await sweeps.open_sweep(world, trials=4, parallel=4)
    await sweeps.run_sweep(world, sweep_id)
    sweep = await world.admin.store.sweep(sweep_id)
    assert ([trial.state for trial in sweep.trials], created(world)) == (["COMPLETE"] * 4, [2, 2])


@scenario
async def test_a_teams_gpus_count_once_and_on_all_clusters_together(world, tmp_path):
    with_teams(world, tmp_path, teams={"vision": {"max_gpus": 24}})
    ids = [await world.request("sleep 60", team="vision") for _ in range(4)]
    watchers = [world.watch(job_id) for job_id in ids]
    await asyncio.sleep(40)
    holders = (await world.admin.store.queue(world.now())).gpu_holders()
    assert (created(world), sum(each.gpus for each in holders.values())) == ([2, 1], 24)
    assert [(await each).outcome.state for each in watchers] == ["COMPLETE"] * 4


@scenario
async def test_two_clusters_at_one_address_share_neither_queue_nor_gpus(world):
    world.burst.extra["server"] = world.on_prem.extra["server"]
    ids = [await world.request("sleep 60", conn_id=name, clusters=[]) for name in NAMES for _ in range(3)]
    watchers = [world.watch(job_id) for job_id in ids]
    await asyncio.sleep(40)
    positions = [(await world.status(job_id))["position"] for job_id in ids]
    assert (created(world), list(filter(None, positions))) == ([2, 2], [1, 1])
    await asyncio.gather(*watchers)


def test_a_list_of_one_cluster_costs_no_request_more_than_its_connection():
    def requests(**fields):
        world = on_two_clusters(lambda world: finished(world, **fields))
        return sorted(method for cluster in world.clusters.values() for method, _ in cluster.requests)

    assert requests(clusters=["on_prem"]) == requests(clusters=[], conn_id="on_prem")


@pytest.mark.extended
def test_a_kill_at_any_point_of_the_choice_starts_it_once():
    async def story(world):
        world.on_prem.fill()

        async def start(ctx):
            attempt = await open_attempt(ctx, await plan_job(ctx, world.job("echo done"), "unused"), "key")
            return (await launching.launch(ctx, attempt.id, world.log)).id

        job_id = await world.run(start)
        with world.without_faults():
            assert ((await world.watch(job_id)).outcome.state, created(world)) == ("COMPLETE", [0, 1])

    calls = on_two_clusters(story).faults.calls
    writes = [at for at, call in enumerate(calls) if call.startswith(("update", "POST")) and "tao-staging" not in call]
    for at in writes:
        assert on_two_clusters(story, Faults("kill", at)).kills, calls[at]
