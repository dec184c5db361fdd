"""The wrapper beside the sandbox's nvidia-smi."""

import shutil

import pytest

from tao_airflow.training.gpus.samples import read_sample
from tao_airflow_sandbox.images import NVIDIA_SMI
from tests.support.waiting import eventually

HOLD = "until [ -e /data/release ]; do sleep 0.1; done"
VARIABLES = {"PATH": "/data:/bin:/usr/bin", "SIMULATED_GPUS": "/data/state", "TAO_RUN_GPU_TICK": "0.05"}
only_busybox = pytest.mark.parametrize("pod", ["busybox"], indirect=True)


def start(pod, command, *state, variables=None, **fields):
    shutil.copy(NVIDIA_SMI, pod.root / "data/nvidia-smi")
    (pod.root / "data/state").write_text("\n".join(state))
    pod.start(command, variables=VARIABLES | (variables or {}), **{"gpu_count": 2} | fields)


def samples(pod):
    return [read_sample(line, 0, None, 0) for line in pod.samples]


def test_samples_stay_out_of_the_log_and_lack_only_what_the_driver_does(pod):
    slowed = "1:clocks_event_reasons.sw_thermal_slowdown=Active"
    start(pod, f"echo on; {HOLD}", "lacks=gpu_recovery_action", "lacks=temperature.gpu", "0:power.draw=[N/A]", slowed)
    first, second = eventually(lambda: samples(pod))[0].gpus
    assert (first.utilization, first.power, first.temperature, first.slowdown) == (1, None, None, "")
    assert (second.gpu, second.power, second.clock, second.slowdown) == (1, 0.9, 1, "heat")
    assert samples(pod)[0].product == "NVIDIA-H100-80GB-HBM3"
    (pod.root / "data/release").touch()
    assert (pod.wait(), pod.copy) == (0, "on\n")


@only_busybox
@pytest.mark.parametrize(
    ("state", "evidence"),
    [
        ("1:gpu_recovery_action=Reset", "recovery of GPU 1: Reset"),
        ("0:ecc.errors.uncorrected.volatile.total=3", "GPU 0 has 3 uncorrected"),
        ("1:remapped_rows.pending=Yes", "GPU 1 needs a reset"),
        ("1:utilization.gpu=[GPU requires reset]", "GPU 1 requires reset"),
        ("1:remapped_rows.pending=Yes\nwarning=infoROM is corrupted", "GPU 1 needs a reset"),
        ("count=1", "1 of the pod's 2 GPUs"),
        ("count=0", "No devices were found"),
        ("error=Unable to determine the device handle for GPU0000:0B:00.0: Unknown Error", "GPU0000:0B"),
    ],
)
def test_a_faulty_gpu_ends_the_pod_before_any_work(pod, state, evidence):
    start(pod, "echo worked", state)
    assert (pod.wait(), pod.report["note"], "worked" in pod.lines) == (1, "GpuFault", False)
    assert evidence in pod.lines[-1]


@only_busybox
@pytest.mark.parametrize(
    "state",
    [
        "delay=600",
        "error=Failed to initialize NVML: Unknown Error",
        "count=1\nmig.mode.current=Enabled",
        "count=8\n7:remapped_rows.pending=Yes",
        "gpu_recovery_action=[N/A]\necc.errors.uncorrected.volatile.total=[N/A]",
    ],
)
def test_what_is_not_known_to_be_a_fault_of_its_own_gpus_stops_no_job(pod, state):
    start(pod, "echo worked", state)
    assert (pod.wait(), pod.lines) == (0, ["worked"])


@only_busybox
def test_a_whole_answer_counts_whatever_the_exit_code(pod):
    start(pod, HOLD, "warning=infoROM is corrupted at gpu 0000:00:04.0")
    assert [each.utilization for each in eventually(lambda: samples(pod))[0].gpus] == [1, 1]


@only_busybox
def test_two_shares_of_one_gpu_are_not_a_missing_one(pod):
    (pod.root / "dev/nvidia3").touch()
    start(pod, "true", "count=1")
    assert pod.wait() == 0


def test_a_crash_is_followed_by_another_look(pod):
    start(pod, "echo 1:remapped_rows.failure=Yes >/data/state; exit 3", variables={"TAO_RUN_GPU_TICK": "99"})
    assert (pod.wait(), pod.report["gpu_fault"][:16]) == (3, "GPU 1 has faulty")


@only_busybox
def test_gpus_that_spin_are_no_sign_of_life_and_those_that_work_are(pod):
    start(
        pod,
        "sleep 99",
        "power.draw=120",
        variables={"TAO_RUN_STILL": "2", "TAO_RUN_TICK": "1", "TAO_RUN_GPU_TICK": "0.5"},
    )
    eventually(lambda: any(line.startswith(b"still") for line in pod.relayed))
    assert samples(pod)[-1].gpus[0].spins
    (pod.root / "data/state").write_text("")
    eventually(lambda: b"alive" in pod.relayed)


@pytest.mark.parametrize("pod", ["dash"], indirect=True)
def test_gpus_that_wait_are_explained_by_the_trainers_own_line(pod):
    library = pod.root / "data/site-packages/torch/utils/data"
    library.mkdir(parents=True)
    (library / "loader.py").write_text("import time\ndef fetch(): time.sleep(99)")
    (pod.root / "data/train.py").write_text("import loader\nloader.fetch()")
    variables = {"PYTHONPATH": f"/{library.relative_to(pod.root)}"}
    start(pod, "python3 /data/train.py", "utilization.gpu=20", variables=variables)
    eventually(
        lambda: any((each.doing, each.where) == ("loading", "/data/train.py:2 in <module>") for each in samples(pod))
    )
