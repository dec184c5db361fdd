from itertools import permutations

import msgspec
import pytest
from msgspec.structs import replace

from tao_airflow.engine.diagnosis.assessment import expiry
from tao_airflow.engine.diagnosis.failure import Output, diagnose, diagnose_hang
from tao_airflow.engine.planning import Plan
from tao_airflow.kube.job_feed import _slim_pod
from tao_airflow.pod.facts import facts_of
from tao_airflow.state.attempt_parts import EarlierAttempts
from tao_airflow.state.outcome import Outcome
from tao_airflow.state.pod_facts import PodFacts
from tao_airflow.state.reasons import Reason
from tao_airflow.state.retry import plan_retry
from tao_airflow.state.sites import ClusterRef
from tao_airflow.training.metrics.history import merge_history
from tao_airflow.training.metrics.latest import describe_progress, latest_values
from tao_airflow.training.metrics.tao_lines import point_of
from tao_airflow.training.usage import gpu_seconds, time_spent
from tests.support.snapshots import NOW, ended, event, job, judged, pod, running, tao_job

NOISE = [{"type": "Failed", "status": "False"}, {"type": "Complete", "status": "False"}, "SomethingNew"]
PEER_GONE = ["torch.distributed.DistBackendError: NCCL error: remote process exited or there was a network error"]
CUDA_OOM = ["torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."]


def run_of(the_job, **fields):
    return replace(Plan(the_job, ClusterRef(), "tao").first_attempt("key"), **fields)


@pytest.mark.parametrize(
    ("conditions", "state"), [(["SuccessCriteriaMet", "Complete"], "COMPLETE"), (["FailureTarget", "Failed"], "ERROR")]
)
def test_the_order_of_conditions_does_not_matter(conditions, state):
    assert {judged(job(*order)).state for order in permutations([*conditions, *NOISE])} == {state}
    assert judged(job(*NOISE), pod(running())) is None


def test_a_failed_pod_is_no_verdict_while_the_job_may_replace_it():
    first, second = pod(ended(1), name="first"), pod(running(), name="second", created=50)
    assert judged(job(backoff_limit=2, failed=1, active=1), first, second) is None
    assert judged(job(backoff_limit=2, failed=1), first).reason == "Starting"
    assert judged(job(backoff_limit=2), first, pod(ended(0), name="second", created=50)).state == "COMPLETE"


def test_a_job_that_vanished_without_a_verdict_is_never_a_success():
    assert judged(None).state == judged(None, pod(ended(143, stopped=True), deleted=0)).state == "UNKNOWN"
    assert judged(None, pod(ended(0)), num_nodes=2).state == "UNKNOWN"
    assert judged(None, pod(ended(0))).state == "COMPLETE"


def test_it_runs_only_when_every_rank_does():
    creating = pod({"waiting": {"reason": "ContainerCreating"}}, rank=1)
    assert judged(job(), pod(running()), creating, num_nodes=2).reason == "Starting"
    assert judged(job(), pod(running()), pod(running(), rank=1), num_nodes=2) is None
    assert judged(job(), pod(ended(0)), pod(running(), rank=1), num_nodes=2) is None


def pull_failure(message, *later):
    waiting = pod({"waiting": {"reason": "ImagePullBackOff", "message": "Back-off pulling image"}})
    events = [
        event(waiting, "Failed", f'Failed to pull image "x": {message}'),
        event(waiting, "Failed", "Error: ErrImagePull"),
    ]
    return judged(job(), waiting, events=events + [event(waiting, each, "") for each in later], image_pull_secret="ngc")


@pytest.mark.parametrize("message", ["unexpected status code: 429 Too Many Requests", "502 Bad Gateway"])
def test_a_passing_pull_error_waits_and_is_worth_a_retry(message):
    wait = pull_failure(message)
    due, outcome = expiry(tao_job(), run_of(tao_job(), wait=wait, wait_changed_at=NOW), NOW)
    assert (due, outcome.retriable) == (NOW + 600, True)
    assert expiry(tao_job(), run_of(tao_job(), wait=pull_failure(message, "Pulling")), NOW) is None


def test_a_lasting_auth_error_fails_after_a_grace_period_and_names_the_pull_secret():
    wait = pull_failure("failed to authorize: 401 Unauthorized")
    due, outcome = expiry(tao_job(), run_of(tao_job(), wait=wait, wait_changed_at=NOW), NOW)
    assert (due, outcome.retriable) == (NOW + 60, False)
    assert "pull Secret ngc" in outcome.suggestion


def test_a_mistyped_tag_fails_at_once():
    assert (
        pull_failure('rpc error: code = NotFound desc = failed to resolve reference "x": not found').reason
        == "ImageNotFound"
    )


def test_a_slow_pull_is_not_stuck():
    creating = pod({"waiting": {"reason": "ContainerCreating"}})
    wait = judged(job(), creating, events=[event(creating, "Pulling", 'Pulling image "x"')])
    assert (wait.reason, expiry(tao_job(), run_of(tao_job(), wait=wait), NOW)) == ("Pulling", None)


def test_on_an_autoscaled_cluster_a_pod_without_a_node_is_queued():
    said = {"type": "PodScheduled", "status": "False", "message": "0/1 nodes are available: 1 node(s) didn't match."}
    pending = pod(node=None, conditions=[said])
    assert (judged(job(), pending).kind, judged(job(), pending, autoscaled=True).kind) == ("stuck", "queue")


@pytest.mark.parametrize(
    ("status", "reason", "retriable", "blames_node"),
    [
        (
            {"reason": "UnexpectedAdmissionError", "message": "Allocate failed: GPU is lost"},
            "AdmissionError",
            True,
            True,
        ),
        ({"reason": "Evicted", "message": "The node was low on resource: memory."}, "Evicted", True, True),
        (
            {"reason": "Evicted", "message": 'Usage of EmptyDir volume "tao-shm" exceeds the limit'},
            "StorageLimit",
            False,
            False,
        ),
        ({"reason": "Terminated", "message": "in response to imminent node shutdown."}, "NodeLost", True, True),
        ({"reason": "DeadlineExceeded", "message": "active longer than the deadline"}, "RunTimeout", False, False),
    ],
)
def test_a_failed_pod_without_containers_is_explained_by_its_status(status, reason, retriable, blames_node):
    outcome = judged(job("Failed"), pod(phase="Failed", **status))
    assert (outcome.reason, outcome.retriable, outcome.blames_node, outcome.node) == (
        reason,
        retriable,
        blames_node,
        "gpu-0",
    )
    assert status["message"] in outcome.message


def blamed(*ranks, failure="PodFailurePolicy: failed"):
    facts = [facts_of(each) for each, _ in ranks]
    tails = {each["metadata"]["name"]: lines for each, lines in ranks}
    outcome = diagnose(tao_job(num_nodes=len(ranks)), facts, failure, Output(tails))
    return outcome.rank, outcome.reason


def test_an_nccl_error_that_follows_another_ranks_crash_is_not_the_cause():
    echo = pod(ended(1, at=0), rank=0), PEER_GONE
    assert blamed(echo, (pod(ended(1, at=3), rank=1), CUDA_OOM)) == (1, "CudaOutOfMemory")
    assert blamed(echo, (pod(ended(1, at=3, stopped=True), rank=1, deleted=1), CUDA_OOM)) == (1, "CudaOutOfMemory")
    assert blamed(echo, (pod(ended(1, at=3), rank=1), ["bye"])) == (1, "ExitCode")
    assert blamed(echo, (pod(ended(1, at=3, reason="OOMKilled"), rank=1), [])) == (1, "OOMKilled")
    assert blamed(echo, (pod(ended(143, at=3, stopped=True), rank=1, deleted=1), [])) == (0, "NcclTransport")
    assert blamed(echo, (pod(ended(143, at=3, stopped=True), rank=1, deleted=-2), [])) == (1, "PodDeleted")


def test_the_first_of_two_crashes_is_blamed_and_a_stopped_rank_is_not():
    stopped = pod(ended(143, at=1, stopped=True), rank=0, deleted=1), []
    assert blamed(stopped, (pod(ended(2, at=9), rank=1), []), (pod(ended(3, at=0), rank=2), [])) == (2, "ExitCode")


def test_a_bus_error_names_shm_size():
    line = "RuntimeError: DataLoader worker (pid 7) is killed by signal: Bus error."
    outcome = diagnose(tao_job(), [facts_of(pod(ended(1)))], "", Output({"job-abc123-0-aaaaa": [line]}))
    assert "shm_size" in outcome.suggestion


def test_a_preemption_spends_no_retry_and_nothing_follows_a_cancel():
    preempted = Outcome("ERROR", "Preempted", "", err_class="ERR_INFRA", retriable=True)
    spent = EarlierAttempts(retries_used=1)
    assert plan_retry(run_of(tao_job(infra_retries=1), outcome=preempted, earlier=spent)).retries_used == 1
    assert plan_retry(run_of(tao_job(), outcome=preempted)).retries_used == 0
    assert plan_retry(run_of(tao_job(), outcome=preempted, retries_blocked=True)) is None


@pytest.mark.parametrize("fields", [{}, {"queue": {"volcano": "a"}}, {"priority": 0}, {"priority_class": "low"}])
@pytest.mark.parametrize("reason", ["Preempted", "Evicted", "NodeLost"])
def test_a_job_without_retries_never_runs_twice(fields, reason):
    lost = Outcome("ERROR", reason, "", err_class="ERR_INFRA", retriable=True)
    assert plan_retry(run_of(tao_job(infra_retries=0, **fields), outcome=lost)) is None
    assert plan_retry(run_of(tao_job(**fields), outcome=lost))


def test_progress_keeps_the_last_of_each_value_and_only_finite_numbers():
    lines = [
        '1 {"epoch": 0, "max_epoch": 11, "eta": "1:00", "kpi": {"mAP": "0.25", "loss": NaN}}',
        '2 {"kpi": {"loss": 2}}',
    ]
    history = merge_history(None, map(point_of, [*lines, lines[0]]))
    assert describe_progress(latest_values(history)) == "epoch 0 of 0 to 11, ETA 1:00, mAP 0.25, loss 2"
    assert [point_of(text) for text in ("", "3 [1]", "x {}", '4 {"torn')] == [None] * 4
    long = merge_history(None, [{"line": line} for line in range(5001)])
    assert (len(long), long[-1]) == (3751, {"line": 5000})


def test_time_and_gpu_hours_include_what_was_lost():
    pods = {"a": PodFacts("a", 0, placed_at=110, started_at=130, ended_at=200), "b": PodFacts("b", 1, placed_at=120)}
    run = run_of(
        tao_job(gpu_count=4, num_nodes=2), pods=pods, requested_at=100, earlier=EarlierAttempts(gpu_seconds=1000)
    )
    assert gpu_seconds(run, 220) == 1000 + 4 * (90 + 100)
    assert time_spent(run, 220) == {"waiting": 10, "starting": 20, "running": 90}


def test_an_oom_kill_is_recognised_when_the_runtime_misses_it():
    counted, killed = ended(1), ended(137)
    counted["terminated"]["message"] += "oom=1\n"
    killed["terminated"]["message"] = ""
    assert judged(job(), pod(counted)).reason == judged(job(), pod(killed)).reason == "OOMKilled"
    assert judged(job(), pod(ended(137))).reason == "Killed"
    assert judged(job("Failed"), pod(killed, deleted=-120)).reason == "PodDeleted"


def test_a_pod_that_its_kubelet_ended_needs_no_word_from_the_job_controller():
    assert judged(job(), pod(ended(143, stopped=True), reason="DeadlineExceeded")).reason == "RunTimeout"


def test_a_container_found_dead_after_a_reboot_is_a_lost_node():
    dead = ended(255, reason="Unknown")
    dead["terminated"]["message"] = ""
    outcome = judged(job(), pod(dead))
    assert (outcome.reason, outcome.retriable) == ("NodeLost", True)


def test_a_kubelets_passing_trouble_is_waited_out_and_a_root_image_is_not():
    def config_error(message):
        return judged(job(), pod({"waiting": {"reason": "CreateContainerConfigError", "message": message}}))

    assert config_error("failed to sync secret cache: timed out waiting for the condition").kind == "stuck"
    assert config_error("container has runAsNonRoot and image will run as root").state == "ERROR"


def test_a_pull_whose_event_has_expired_is_not_stuck_and_its_time_does_not_count_afterwards():
    creating = pod({"waiting": {"reason": "ContainerCreating"}})
    silent, pulled = judged(job(), creating), judged(job(), creating, events=[event(creating, "Pulled", "")])
    assert (silent.kind, pulled.kind, pulled.continues(silent)) == ("busy", "stuck", False)
    assert judged(job(), pod()).kind == "stuck"


@pytest.mark.parametrize("name", ["example.org/a:build-403", "forbidden.example.org/unauthorized@sha256:401"])
def test_words_in_an_images_name_do_not_make_a_passing_pull_error_a_refusal(name):
    said = f'failed to resolve "{name}": HEAD request to https://{name}/v2/manifests/403: 429 Too Many Requests'
    assert (pull_failure(said).reason, pull_failure(f"{said[:-21]}403 Forbidden").reason) == (
        "ImagePull",
        "ImagePullDenied",
    )


def test_words_in_a_volumes_name_or_a_path_decide_nothing():
    full = pod(phase="Failed", reason="Evicted", message='Usage of EmptyDir volume "volcano-tiles" exceeds the limit')
    unstarted = ended(128, reason="StartError")
    unstarted["terminated"]["message"] = 'chdir to cwd ("/opt/nvidia/volcano") failed: permission denied'
    assert (judged(job(), full).reason, judged(job(), pod(unstarted)).reason) == ("StorageLimit", "StartError")


@pytest.mark.parametrize(
    ("name", "fields", "kind"),
    [
        ("injected", {}, "stuck"),
        ("fetch", {}, "stuck"),
        ("fetch", {"inputs": {"/inputs/a": "s3://bucket/a"}, "start_timeout": 5}, "busy"),
        ("own", {}, "busy"),
        ("own", {"start_timeout": 60}, "busy"),
    ],
)
def test_only_the_jobs_own_init_containers_may_outlast_start_timeout(name, fields, kind):
    overlay = {"spec": {"initContainers": [{"name": "own", "image": "a"}]}}
    starting = pod(initContainerStatuses=[{"name": name, "state": running()}])
    wait = judged(job(), starting, pod_overlay=overlay, **fields)
    assert (wait.reason, wait.kind, wait.continues(replace(wait, kind="queue"))) == ("Initializing", kind, False)


@pytest.mark.parametrize(("started", "kind"), [(False, "stuck"), (True, "busy")])
def test_a_sidecar_that_never_passes_its_startup_probe_is_stuck(started, kind):
    starting = pod(initContainerStatuses=[{"name": "proxy", "state": running(), "started": started}])
    starting["spec"]["sidecars"] = ["proxy"]
    assert judged(job(), starting).kind == kind


def test_a_timeout_quotes_the_error_before_the_silence_and_a_stall_is_retried_by_it():
    ranks, ecc = (
        [PodFacts("a", 0, exit_code=0), PodFacts("b", 1, "gpu-1")],
        "RuntimeError: uncorrectable ECC error detected",
    )
    job = tao_job(stall_timeout=20)
    stalled = diagnose_hang(job, Reason.STALL_TIMEOUT, ranks, Output({"b": [ecc]}), None, False)
    assert (stalled.reason, stalled.retriable, stalled.node, stalled.log_lines) == (
        "StallTimeout",
        True,
        "gpu-1",
        (ecc,),
    )
    silent = diagnose_hang(job, Reason.STALL_TIMEOUT, ranks, Output({"b": ["step 7"]}), None, False)
    assert (silent.retriable, silent.log_lines, "Rank 0 has ended" in silent.message) == (True, ("step 7",), True)
    late = PodFacts("b", 0, exit_code=143, reason="DeadlineExceeded")
    assert ecc in diagnose(tao_job(), [late], "", Output({"b": [ecc]})).message


def test_a_failure_with_two_likely_causes_is_tried_on_one_other_node():
    tails = {"a": ["RuntimeError: CUDA error: unspecified launch failure"]}
    first, second = (
        diagnose(tao_job(), [PodFacts("a", 0, exit_code=1)], "", Output(tails, None, earlier))
        for earlier in ("Evicted", "CudaLaunchFailure")
    )
    assert (first.retriable, first.blames_node, second.retriable) == (True, True, False)


def test_a_hidden_crash_is_explained_by_the_log_or_else_by_the_wrapper():
    detail = "`python a.py` exited 1, and the script went on, after KeyError: 7"
    hidden = [PodFacts("a", 0, exit_code=1, note="HiddenCrash", detail=detail)]
    near, far = (diagnose(tao_job(), hidden, "", Output({"a": tail})) for tail in (CUDA_OOM, ["done"]))
    assert (near.reason, "`python a.py` exited 1" in near.message) == ("CudaOutOfMemory", True)
    assert (far.reason, far.message.endswith(detail)) == ("HiddenCrash", True)


@pytest.mark.parametrize(
    "odd", [r'"message": "\udce9"', r'"kpi": {"\udce9": 1}', '"epoch": 1' + "0" * 30, '"eta": "\t"']
)
def test_any_status_line_can_be_stored(odd):
    assert msgspec.json.decode(msgspec.json.encode(point_of(f'1 {{"step": 2, {odd}}} junk')))["step"] == 2


def test_thinning_keeps_a_metric_that_is_rarely_measured():
    history = [{"line": at, "kpi": {"loss": 1} | ({"val_mAP": at} if at % 100 == 1 else {})} for at in range(5001)]
    assert sum("val_mAP" in point["kpi"] for point in merge_history(None, history)) == 50


@pytest.mark.parametrize(("code", "expected"), [(1, ("Interrupted", True)), (124, ("ExitCode", False))])
def test_a_sigterm_to_torchrun_alone_is_retried_unless_the_jobs_own_timeout_sent_it(code, expected):
    tail = ["torch.distributed.elastic.multiprocessing.api.SignalException: Process 9 got signal: 15"]
    outcome = diagnose(tao_job(), [PodFacts("a", 0, exit_code=code)], "", Output({"a": tail}))
    assert (outcome.reason, outcome.retriable) == expected


def test_only_an_init_container_that_always_restarts_is_a_sidecar():
    inits = [{"name": policy, "restartPolicy": policy} for policy in ("Always", "Never", "OnFailure")]
    whole = {"metadata": {}, "spec": {"initContainers": inits, "containers": [{}]}, "status": {}}
    assert _slim_pod(whole)["spec"]["sidecars"] == ["Always"]
