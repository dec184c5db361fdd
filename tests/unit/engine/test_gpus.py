"""What the watcher makes of a pod's samples, and of its faulty GPUs."""

import asyncio
import json
from contextlib import aclosing
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from tao_airflow.cli import main
from tao_airflow.cli.output import status_rows
from tao_airflow.compat import metrics
from tao_airflow.configuration import read_settings
from tao_airflow.engine.diagnosis.failure import Output, diagnose
from tao_airflow.kube.job_feed import _slim_pod
from tao_airflow.pod.facts import facts_of
from tao_airflow.reporting.status import job_status
from tao_airflow.state.pod_facts import PodFacts
from tao_airflow.store.gpus import add_samples
from tao_airflow.store.store import Store
from tao_airflow.training.gpus.views import summary
from tests.support.fake.api_server import Reply
from tests.support.fake.world import simulate
from tests.support.gpu_traces import Trace, line, row
from tests.support.snapshots import tao_job
from tests.support.stored_jobs import add_job


def sampled(seconds, **state):
    return f"say {line([row(0, **state)])}; sleep 10; " * (seconds // 10)


def run(*commands, **fields):
    """`say WORD` is the wrapper's. There is a command for each rank, and a retry ends at once."""
    seen = SimpleNamespace()

    async def scenario(world):
        def command_of(pod):
            rank = int(pod["metadata"].get("annotations", {}).get("batch.kubernetes.io/job-completion-index", 0))
            job_id = pod["metadata"]["labels"]["job-name"]
            own = commands[rank] if job_id == world.jobs_created()[0] else ""
            return own.replace("say ", f"echo @tao-status:{job_id}@") + "exit 0"

        world.controllers.command_of = command_of
        job_id = await world.submit("train", num_nodes=len(commands), nccl_probe=False, gpu_count=1, **fields)
        seen.last, seen.log = await world.watch(job_id), "\n".join(world.lines)
        seen.status = await world.admin.store.query(job_status, job_id, world.now())

    simulate(scenario)
    return seen


def test_idle_gpus_are_told_once_and_the_job_goes_on():
    seen = run(sampled(2400, use=0))
    gpus = seen.status["gpus"]
    assert (seen.status["state"], gpus["utilization"], gpus["findings"][0]["kind"]) == ("COMPLETE", 0, "Idle")
    assert gpus["idle_gpu_hours"] == pytest.approx(2400 / 3600, abs=0.01)
    assert (seen.log.count("Warning: Idle:"), "gpus " in seen.log) == (1, False)


def test_idle_timeout_ends_a_job_after_its_grace_period_and_for_good():
    seen = run("trap 'sleep 20; echo saved; exit 1' TERM; " + sampled(300) + sampled(900, use=0), idle_timeout=600)
    assert (seen.status["state"], seen.status["reason"], seen.last.number) == ("ERROR", "IdleGpus", 1)
    assert "saved" in seen.log
    assert 900 < seen.status["seconds"]["running"] < 1000


@pytest.mark.parametrize(
    "other", [sampled(900), sampled(900, use=None), "sleep 900; ", sampled(20, use=0) + "sleep 880; "], ids=range(4)
)
def test_a_rank_that_works_or_cannot_tell_keeps_it_running(other):
    assert run(sampled(900, use=0), other, idle_timeout=300).status["state"] == "COMPLETE"


@pytest.mark.parametrize(("first", "fields"), [("", {"stall_timeout": 120}), ("sleep 5; say still 3600; ", {})])
def test_samples_hide_no_hang(first, fields):
    assert run(first + sampled(600, use=0), **fields).status["reason"] == "StallTimeout"


def test_an_old_sample_proves_no_silence():
    async def scenario(world):
        def command_of(pod):
            mark = f"echo @tao-status:{pod['metadata']['labels']['job-name']}@"
            return f"echo step; {sampled(50)}".replace("say ", mark) * 12 + "exit 0"

        def log(pod, query):
            async def stream():
                async with aclosing(whole(pod, query).body) as chunks:
                    async for chunk in chunks:
                        if 30 < world.now() - began < 400:
                            return
                        yield chunk

            return Reply(200, stream())

        whole, world.controllers.log, world.controllers.command_of = world.controllers.log, log, command_of
        job_id, began = await world.submit("train", stall_timeout=120, infra_retries=0), world.now()
        assert (await world.watch(job_id)).outcome.state == "COMPLETE"

    simulate(scenario)


def test_the_next_attempt_avoids_a_node_that_stayed_throttled():
    seen = run(sampled(900, clock=0.5, slowdown="heat") + "say still 3600; sleep 99; ")
    assert seen.last.avoidance.own_nodes == [seen.status["gpus"]["findings"][0]["node"]]


@pytest.mark.parametrize(
    ("command", "fields", "is_told"),
    [
        ("sleep 700; ", {"idle_timeout": 300}, True),
        (sampled(700, use=None), {"idle_timeout": 300}, True),
        (sampled(700), {"idle_timeout": 300}, False),
        ("sleep 60; ", {"idle_timeout": 30}, False),
        ("sleep 700; ", {}, False),
    ],
    ids=["no sample", "no utilisation", "measured", "too early", "no limit"],
)
def test_an_idle_timeout_that_cannot_work_says_so(command, fields, is_told):
    assert ("`idle_timeout` cannot end" in "".join(run(command, **fields).status["warnings"])) == is_told


@pytest.mark.parametrize("use", [0, None])
def test_airflows_metrics_have_what_is_known_once(monkeypatch, use):
    sent = []
    monkeypatch.setattr(metrics, "_send", lambda *metric: sent.append(metric))
    run(sampled(2400, use=use))
    expected = [
        ("incr", "gpu_findings", 1, {"kind": "Idle"}),
        ("gauge", "gpu_utilization", 0, {"dag_id": "none"}),
        ("incr", "idle_gpu_seconds", pytest.approx(2400, abs=20), {"dag_id": "none"}),
    ]
    names = [name for _, name, *_ in expected]
    assert [each for each in sent if each[1] in names] == ([] if use is None else expected)


def test_a_pod_that_a_device_taint_evicts_is_retried_and_its_node_is_not_blamed():
    async def scenario(world):
        world.controllers.command_of = lambda pod: "sleep 600" if len(world.jobs_created()) == 1 else "exit 0"
        job_id = await world.submit("train", gpu_count=1)
        watching = world.watch(job_id)
        await asyncio.sleep(30)
        [pod] = world.api.objects["pods"].values()
        taint = {"type": "DisruptionTarget", "status": "True", "reason": "DeletionByDeviceTaintManager"}
        pod["status"]["conditions"].append(taint)
        world.controllers.delete("pods", pod, {})
        last, first = await watching, (await world.admin.store.attempt(job_id)).outcome
        assert (first.reason, first.blames_node, "devices was tainted" in first.message) == ("GpuFault", False, True)
        assert (last.number, last.outcome.state) == (2, "COMPLETE")

    simulate(scenario)


def test_without_samples_nothing_is_claimed():
    assert run("sleep 60; ").status["gpus"] is None


TRACEBACK = ["Traceback (most recent call last):", '  File "train.py", line 1, in <module>']


@pytest.mark.parametrize(
    ("lines", "is_the_gpus"),
    [
        (["step 5"], True),
        (["Segmentation fault (core dumped)"], True),
        ([*TRACEBACK, "RuntimeError: CUDA error: unspecified launch failure"], True),
        ([*TRACEBACK, "KeyError: 'label'"], False),
        ([*TRACEBACK, "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"], False),
    ],
)
def test_a_faulty_gpu_explains_a_crash_that_has_no_other_cause(lines, is_the_gpus):
    pod = PodFacts("pod", 0, "gpu-1", exit_code=1, lines=1, gpu_fault="GPU 3 is lost.")
    outcome = diagnose(tao_job(), [pod], "", Output({"pod": lines}))
    assert [outcome.reason == "GpuFault", outcome.blames_node, "GPU 3" in outcome.message] == [is_the_gpus] * 3


@pytest.mark.parametrize(
    ("resource", "health", "reason"),
    [
        ("nvidia.com/gpu", "Unhealthy", "GpuFault"),
        ("nvidia.com/gpu", "Unknown", "ExitCode"),
        ("rdma/ib", "Unhealthy", "ExitCode"),
    ],
)
def test_kubernetes_own_word_on_a_device_counts(resource, health, reason):
    devices = [{"name": resource, "resources": [{"resourceID": "7", "health": health}]}]
    container = {"name": "tao", "state": {"terminated": {"exitCode": 1}}, "allocatedResourcesStatus": devices}
    pod = {"metadata": {"name": "pod"}, "spec": {"containers": [{}]}, "status": {"containerStatuses": [container]}}
    assert diagnose(tao_job(), [facts_of(_slim_pod(pod))], "", Output({})).reason == reason


def test_top_and_the_status_show_the_gpus_and_what_was_found():
    store, trace = Store(read_settings().store), Trace(0, "overheats")
    history, found, _ = trace.run()
    add_job(store, "hot", "RUNNING", gpus=trace.gpus, nodes=trace.ranks)
    store.update_attempt("hot", lambda attempt: attempt.set_gpus(summary(history, found)))
    add_job(store, "over")
    add_samples(store, "hot", Trace(0, "overheats").samples())

    def output(*arguments):
        return CliRunner().invoke(main, arguments, catch_exceptions=False).stdout

    [job] = json.loads(output("top", "--json"))
    assert (job["id"], len(job["devices"])) == ("hot", trace.ranks * trace.gpus)
    assert output("top").count("\nhot ") == len(job["devices"])
    assert "over: No sample is saved" in output("top", "over")
    assert "hot: Throttled: GPU" in output("top", "hot")
    assert "Throttled: GPU" in "".join(map(str, status_rows(job_status(store, "hot", 0))))
