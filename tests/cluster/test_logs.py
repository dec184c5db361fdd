import tracemalloc

import pytest

from tao_airflow.state.pod_facts import PodFacts
from tao_airflow_sandbox import images
from tests.support.fault_proxy import Fault
from tests.support.tao import HELD
from tests.support.tiers import extended
from tests.support.waiting import eventually

PAD = "x" * 990


def numbered(first, last):
    """A command, and what it prints: a thousand bytes a line."""
    return f"seq {first} {last} | sed 's/$/ {PAD}/'", "".join(f"{n} {PAD}\n" for n in range(first, last + 1))


def rotations(tao, job_id):
    """The times of the rotations, once the runtime has moved on from the last file to a new one."""
    names = [path.name for path in tao.space.sandbox.dir.glob(f"run/*/pod-logs/*_{job_id}-*/tao/*")]
    return {name.split(".")[2] for name in names if name != "0.log"} if "0.log" in names else set()


def streams(tao, job_id):
    return [(stream.whole, stream.from_copy) for stream in tao.store.attempt(job_id).archive.streams.values()]


def test_each_line_is_kept_once_across_dropped_connections(tao, proxy):
    cuts = iter([1, 40, 4097, 33333, 70001, 150_000, 8191])
    proxy.decide = lambda request: request.path.endswith("/log") and Fault(cut_after=next(cuts, 0))
    status = tao.run("for i in 0 1 2 3; do seq ${i}0001 ${i}2500; echo same; echo same; sleep 0.6; done")

    blocks = ["".join(f"{n}\n" for n in range(i * 10000 + 1, i * 10000 + 2501)) for i in range(4)]
    assert tao.logs(status["id"]) == "same\nsame\n".join([*blocks, ""])
    assert next(cuts, None) is None
    assert streams(tao, status["id"]) == [(True, False)]


def test_invalid_bytes_survive_and_a_long_progress_bar_is_collapsed(tao):
    program = (
        "import os\n"
        "os.write(1, b'before \\xff\\xfe after \\xe2\\x96'); os.write(1, b'\\x88\\n')\n"
        "for n in range(100001): os.write(1, b'\\r%6d/100000 ' % n + b'#' * 36)\n"
        "os.write(1, b'\\nunfinished')"
    )
    job_id = tao.submit(["python3", "-c", program], image=images.TRAINER)
    watcher = tao.watch(job_id)
    assert watcher.result().outcome.state == "COMPLETE"

    first, bar, last, _ = tao.cli("logs", job_id).stdout_bytes.split(b"\n")
    assert (first, last) == (b"before \xff\xfe after \xe2\x96\x88", b"unfinished")
    assert bar == b"".join(b"\r%6d/100000 " % n + b"#" * 36 for n in range(100001))
    assert {"before \ufffd\ufffd after █", "100000/100000 " + "#" * 36, "unfinished"} <= set(watcher.said)
    assert len(watcher.log) < 5000


@pytest.mark.extended
def test_three_rotations_lose_nothing_and_memory_stays_flat(tao):
    # Two megabytes a second, for 50 MB at least and until the kubelet, which looks every ten seconds, has rotated.
    batch = f"seq $((n + 1)) $((n + 2000)) | sed 's/$/ {PAD}/'"
    more = "[ $n -lt 50000 ] || [ ! -e /data/release ]"
    job_id = tao.submit(f"n=0; while {more}; do {batch}; n=$((n + 2000)); sleep 1; done; echo $n >/data/count")
    tracemalloc.start()
    try:
        watcher, seen = tao.watch(job_id), set()
        eventually(lambda: seen.update(rotations(tao, job_id)) or len(seen) >= 3, 300, "three rotations")
        tao.release()
        watcher.result(300)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    count = int((tao.space.volume / "count").read_text())
    archived = tao.logs(job_id)
    assert (len(archived), hash(archived)) == (len(expected := numbered(1, count)[1]), hash(expected))
    assert peak < 35_000_000
    assert len(watcher.said) < 3000
    assert f"{count} {PAD}" in watcher.said


@pytest.mark.parametrize("may_exec", [True, extended(False)])
def test_output_rotated_away_while_nobody_watched(tao, proxy, may_exec):
    proxy.decide = lambda request: request.path.endswith("/exec") and not may_exec and Fault(403)
    flood, flooded = numbered(1, 11_000)
    job_id = tao.submit(f"{HELD}; {flood}; until [ -e /data/end ]; do sleep 0.1; done; echo last")
    watcher = tao.watch(job_id)
    eventually(
        lambda: [
            each
            for each in tao.store.attempt(job_id).archive.streams.values()
            if tao.store.archive(job_id, each).end()[0]
        ]
    )
    watcher.kill()
    tao.release()
    eventually(lambda: rotations(tao, job_id), 90, "the kubelet to rotate the log")
    (tao.space.volume / "end").touch()

    assert tao.watch(job_id).result().outcome.state == "COMPLETE"
    if may_exec:
        assert tao.logs(job_id) == f"started\nreleased\n{flooded}last\n"
    else:
        first, gap, *_, last, closing = tao.logs(job_id).splitlines()
        assert (first, last) == ("started", "last")
        assert "lines may be missing" in gap
        assert "may be incomplete" in closing
        copy = tao.space.volume / gap.rpartition(" /data/")[2].removesuffix("]")
        assert copy.read_text() == f"started\nreleased\n{flooded}last\n"
        proxy.decide = lambda request: None
        assert tao.logs(job_id) == copy.read_text()
    tao.assert_clean()


def test_a_pod_that_came_and_went_unwatched_is_read_from_its_copy(tao):
    job_id = tao.submit("echo working; echo 'RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB'; exit 1")
    eventually(
        lambda: any(each["type"] == "Failed" for each in tao.space.get("job", job_id)["status"].get("conditions", ()))
    )
    tao.space.kubectl("delete", "pods", "--all")

    status = tao.status(job_id)
    assert (status["state"], status["reason"], status["exit_code"]) == ("ERROR", "CudaOutOfMemory", 1)
    assert tao.logs(job_id).startswith("working\nRuntimeError")
    tao.assert_clean()


@pytest.mark.extended
def test_a_pod_last_seen_before_its_start_is_read_from_its_copy_and_a_dead_readers_objects_go(tao, proxy):
    job_id = tao.submit(HELD, infra_retries=0)
    [pod] = tao.wait_for_pods(job_id, "Running")
    name = pod["metadata"]["name"]
    tao.store.update_attempt(job_id, lambda run: run.pods.update({name: PodFacts(name, 0)}))
    eventually(lambda: "started" in tao.space.kubectl("logs", name))
    tao.evict(pod)
    eventually(lambda: not tao.pods(job_id))

    # The first reader's process dies with its ConfigMap made and its Job not.
    proxy.decide = lambda request: request.path.endswith("/configmaps") and Fault(lose_reply=True)
    dying = tao.spawn("status", job_id)
    eventually(lambda: "tao-log-reader" in tao.space.kubectl("get", "configmaps"), 120)
    dying.kill()
    dying.wait()
    proxy.decide = lambda request: None

    assert tao.status(job_id)["reason"] == "Evicted"
    assert tao.logs(job_id).startswith("started\n")
    tao.assert_clean()


def test_a_ttl_of_zero_loses_neither_verdict_nor_logs(tao):
    job_id = tao.submit("echo kept", ttl_seconds_after_finished=0)
    tao.space.kubectl("wait", "--for=condition=Complete", f"job/{job_id}", "--timeout=90s")
    assert "ttlSecondsAfterFinished" not in tao.space.get("job", job_id)["spec"]

    assert tao.status(job_id)["state"] == "COMPLETE"
    eventually(lambda: not tao.space.get("jobs") and not tao.space.get("pods"), what="the Job to expire")
    assert (tao.status(job_id)["state"], tao.logs(job_id)) == ("COMPLETE", "kept\n")


@pytest.mark.extended
def test_a_log_api_that_always_fails_does_not_change_the_verdict(tao, proxy):
    proxy.decide = lambda request: request.path.endswith("/log") and Fault(500)
    status = tao.run("echo fine")
    assert (status["state"], tao.logs(status["id"])) == ("COMPLETE", "fine\n")
    assert streams(tao, status["id"]) == [(True, True)]


@pytest.mark.extended
def test_two_watchers_at_once_archive_each_line_once_and_both_show_all(tao):
    job_id = tao.submit(f"{HELD}; for i in $(seq 40); do echo line $i; sleep 0.15; done")
    watchers = [tao.watch(job_id), tao.watch(job_id)]
    for watcher in watchers:
        watcher.wait_for("started")
    tao.release()

    lines = ["started", "released", *(f"line {n}" for n in range(1, 41))]
    for watcher in watchers:
        assert watcher.result().outcome.state == "COMPLETE"
        assert [line for line in watcher.said if line in lines] == lines
    assert tao.logs(job_id).splitlines() == lines
    assert [each.state for each in tao.store.record(job_id).transitions].count("COMPLETE") == 1


@pytest.mark.extended
def test_a_failing_init_container_is_named_with_its_exit_code_and_output(tao):
    init = {"name": "warm-up", "image": images.BUSYBOX, "command": ["sh", "-c", "echo no data today; exit 7"]}
    job_id = tao.submit(pod_overlay={"spec": {"initContainers": [init]}})
    watcher = tao.watch(job_id)
    outcome = watcher.result().outcome

    assert "Init container warm-up exited 7" in outcome.message
    assert (outcome.err_class, outcome.log_lines) == ("ERR_PROGRAM", ("no data today",))
    assert "[warm-up] no data today" in watcher.said
    assert tao.logs(job_id) == "[warm-up] no data today\n"


@pytest.mark.extended
def test_a_job_that_empties_its_results_folder_keeps_its_verdict_its_archive_and_its_copy(tao):
    status = tao.run("echo before; rm -r {results_dir}/*; echo after")
    assert (status["state"], tao.logs(status["id"])) == ("COMPLETE", "before\nafter\n")
    assert streams(tao, status["id"]) == [(True, False)]
    assert [path.read_text() for path in tao.space.volume.rglob("*.log")] == ["before\nafter\n"]


@pytest.mark.extended
def test_a_full_volume_loses_no_output_though_nobody_watched(tao):
    small = {"name": "small", "emptyDir": {"medium": "Memory", "sizeLimit": "64Ki"}}
    mounts = [{"name": "small", "mountPath": "/data/run/tao-logs"}]
    fill = {"name": "fill", "image": images.BUSYBOX, "command": ["sh", "-c", "! yes >/data/run/tao-logs/full"]}
    pod = {"volumes": [small], "initContainers": [fill | {"volumeMounts": mounts}]}
    pod["containers"] = [{"name": "tao", "volumeMounts": mounts}]
    job_id = tao.launch("echo the last words; exit 1", results_dir="/data/run", pod_overlay={"spec": pod})
    tao.wait_for_pods(job_id, "Failed")

    assert tao.status(job_id)["exit_code"] == 1
    assert [pod.lines for pod in tao.store.attempt(job_id).pods.values()] == [None]
    assert "the last words\n" in tao.logs(job_id)
