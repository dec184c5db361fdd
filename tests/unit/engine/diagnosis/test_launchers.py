"""The verdicts on elastic and MPI jobs, and what such jobs may not be."""

import pytest

from tao_airflow.engine.diagnosis.assessment import assess
from tao_airflow.engine.diagnosis.elastic import with_departures
from tao_airflow.engine.diagnosis.failure import Output, diagnose
from tao_airflow.engine.planning import Plan
from tao_airflow.errors import InvalidInput
from tao_airflow.pod.facts import facts_of, update_pod_facts
from tao_airflow.scheduling.admission.schedule import Need, Pool, Shape, Waiter, schedule
from tao_airflow.state.sites import ClusterRef
from tao_airflow.state.snapshot import JobSnapshot
from tao_airflow.state.stored_job import job_of
from tests.support.snapshots import NOW, ended, job, judged, pod, running, tao_job

ELASTIC = {"command": "torchrun train.py", "num_nodes": 4, "min_nodes": 2}
EVICTION = [{"type": "DisruptionTarget", "reason": "EvictionByEvictionAPI"}]
SILENT_NODE = [{"type": "DisruptionTarget", "reason": "DeletionByTaintManager"}]
UNHEARD_OF = [{"type": "Ready", "status": "False"}, {"type": "ContainersReady"}]
NO_ROOM = [{"type": "PodScheduled", "status": "False", "message": "0/4 nodes: 4 Insufficient nvidia.com/gpu."}]


def up(*ranks):
    return [pod(running(), rank=rank) for rank in ranks]


def evicted(rank, conditions=EVICTION):
    return pod(running(), rank=rank, deleted=-5, conditions=conditions)


def verdict(*snapshots):
    """On the last of them, each of which is a list of pods."""
    elastic, pods = tao_job(**ELASTIC), {}
    for shown in snapshots:
        snapshot = JobSnapshot(job(backoff_limit=99), shown)
        pods = with_departures(elastic, update_pod_facts(pods, snapshot, NOW), snapshot)
    found = assess(elastic, snapshot, pods, autoscaled=False)
    return found and (str(found.reason), getattr(found, "rank", None))


@pytest.mark.parametrize(
    ("snapshots", "expected"),
    [
        ([up(0, 1)], None),
        ([[*up(0, 1), pod(rank=2, node=None, conditions=NO_ROOM)]], None),
        ([[*up(0), pod(rank=1, node=None, conditions=NO_ROOM)]], ("PartlyPlaced", None)),
        ([[*up(0, 2), evicted(1)]], None),
        ([up(0, 1, 2), up(0, 2)], None),
        ([[*up(0), evicted(1)]], ("Evicted", 1)),
        ([[*up(1, 2), evicted(0)]], ("Evicted", 0)),
        ([[*up(0, 2), evicted(1, SILENT_NODE)]], ("NodeLost", 1)),
        ([[*up(0, 2), evicted(1, UNHEARD_OF)]], ("NodeLost", 1)),
        ([[*up(0, 2), evicted(1)], [*up(0), pod(ended(3), rank=2)]], ("ExitCode", 2)),
        ([[*up(1), pod(ended(0))]], None),
        ([[pod(ended(0)), pod(ended(143, stopped=True), rank=1, deleted=1)]], ("Completed", None)),
        ([[pod(ended(0)), pod(ended(1, note="UploadFailed"), rank=1)]], ("UploadFailed", 1)),
        ([[*up(0, 2), pod(ended(0), rank=1)]], None),
    ],
)
def test_an_elastic_job_goes_on_while_it_has_its_first_pod_and_enough_others(snapshots, expected):
    assert verdict(*snapshots) == expected


@pytest.mark.parametrize(
    ("deleted", "conditions", "reason"),
    [
        (-5, UNHEARD_OF, "NodeLost"),
        (None, UNHEARD_OF, None),
        (-5, [UNHEARD_OF[0] | {"reason": "ReadinessGatesNotReady"}, UNHEARD_OF[1]], None),
    ],
)
def test_a_pod_that_is_deleted_on_a_silent_node_is_lost_before_its_toleration_ends(deleted, conditions, reason):
    found = judged(job(), pod(running(), deleted=deleted, conditions=conditions))
    assert (found and found.reason) == reason


@pytest.mark.parametrize(("results", "least"), [("/data/results", 2), ("s3://bucket/results", 4)])
def test_a_job_is_elastic_only_where_its_pods_share_their_checkpoints(results, least):
    plan = Plan(tao_job(command="torchrun a.py", num_nodes=4, min_nodes=2, results_root=results), ClusterRef(), "tao")
    assert (job_of(plan.first_attempt("key")).least_nodes, plan.is_held_to_all_nodes) == (least, least == 4)


@pytest.mark.parametrize(("free", "quota", "nodes"), [(1, 99, 0), (3, 99, 3), (9, 99, 4), (9, 24, 3)])
def test_the_gate_gives_an_elastic_job_what_there_is(free, quota, nodes):
    pools = {str(name): Pool(str(name), {"gpu": 8}) for name in range(free)}
    need = Need(list(pools), {"gpu": 8}, 2)
    shape = Shape(need, [Need(["quota"], {"gpu": 16})], "gpu", 2, [Need(["quota"], {"gpu": 8})])
    [decision] = schedule([Waiter("job", shape)], pools | {"quota": Pool("quota", {"gpu": quota})}, 0).values()
    assert len(set(getattr(decision, "nodes", ()))) == nodes


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (pod(ended(0), rank=1), ("GpuFault", None, False)),
        (pod(ended(143, 2, stopped=True), rank=1, deleted=1), ("GpuFault", None, False)),
        (pod(ended(143, stopped=True), rank=1, deleted=-1), ("PodDeleted", 1, False)),
        (pod(ended(0, reason="OOMKilled"), rank=1), ("OOMKilled", 1, False)),
    ],
)
def test_mpiruns_failure_blames_no_node_and_gives_way_to_what_happened_to_another_pod(other, expected):
    ranks = [facts_of(pod(ended(1))), facts_of(other)]
    output = Output({ranks[0].name: ["RuntimeError: CUDA error: uncorrectable ECC error encountered"]})
    found = diagnose(tao_job(launcher="mpi", num_nodes=2), ranks, "", output)
    assert (found.reason, found.rank, found.blames_node) == expected


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"command": "dino train -e {config_path}", "spec": {}}, "It reads the number of nodes once"),
        ({"command": "python train.py"}, "min_nodes needs torchrun"),
        ({"command": "torchrun --nnodes=4 train.py"}, "`--nnodes=4` would undo"),
        ({"command": ["torchrun", "--standalone", "train.py"]}, "`--standalone` would undo"),
        ({"min_nodes": 5}, "above num_nodes 4"),
        ({"launcher": "mpi"}, "mpi, which ends when a rank does"),
        ({"queue": {"kueue": "team"}}, "admits all nodes or none"),
        ({"launcher": "ssh", "min_nodes": None}, "mpi"),
    ],
)
def test_a_job_that_cannot_be_elastic_is_told_why(fields, words):
    with pytest.raises(InvalidInput, match=words):
        tao_job(**ELASTIC | fields)


@pytest.mark.parametrize("nodes", ["$NNODES", "2:4", "12:16"])
def test_a_command_may_still_name_its_nodes(nodes):
    assert tao_job(**ELASTIC | {"command": f"torchrun --nnodes {nodes} train.py"}).least_nodes == 2
