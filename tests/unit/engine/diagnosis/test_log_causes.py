import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tao_airflow.engine.diagnosis.log_causes import explain
from tao_airflow.engine.diagnosis.log_rules import built_in_rules

CUDA_OOM = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 79 GiB"
)
OOM_WITH_FIGURES = CUDA_OOM + " of which {free} is free. Including non-PyTorch memory, this process has {own} in use."
ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
NCCL = "torch.distributed.DistBackendError: NCCL error in: ProcessGroupNCCL.cpp:1275, remote process exited"
GLOO = "RuntimeError: [../third_party/gloo/gloo/transport/tcp/pair.cc:598] Connection closed by peer [10.0.0.3]:28048"
OLD_DRIVER_WARNING = (
    "/torch/cuda/__init__.py:182: UserWarning: CUDA initialization: "
    "The NVIDIA driver on your system is too old (found version 12040)."
)
SIGNAL = "torch.distributed.elastic.multiprocessing.api.SignalException: Process 7 got signal: 15"
DURING = ["", "During handling of the above exception, another exception occurred:", ""]


def traceback(exception, prefix="", source="loss.backward()"):
    lines = [
        "Traceback (most recent call last):",
        '  File "/app/train.py", line 9, in main',
        f"    {source}",
        exception,
    ]
    return [prefix + line for line in lines]


def progress(count):
    return [f"Epoch 1, step {step}: loss=0.42" for step in range(count)]


def torchrun_summary(detail="To enable traceback see: https://pytorch.org/docs/stable/elastic/errors.html"):
    return [
        "W1128 07:42:14.609000 1 torch/distributed/elastic/multiprocessing/api.py:897] "
        "Sending process 77 closing signal SIGTERM",
        *traceback("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: "),
        "=" * 60,
        "train.py FAILED",
        "-" * 60,
        "Failures:",
        "  <NO_OTHER_FAILURES>",
        "Root Cause (first observed failure):",
        "[0]:",
        "  exitcode  : 1 (pid: 76)",
        f"  traceback : {detail}",
        "=" * 60,
        "Execution status: FAIL",
    ]


def reason(lines):
    found = explain(lines)
    return found and found.rule.reason


EXCEPTIONS = [
    ("CudaOutOfMemory", CUDA_OOM),
    ("CudaOutOfMemory", "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    ("CudaOutOfMemory", "torch.AcceleratorError: CUDA error: out of memory"),
    ("SharedMemory", "RuntimeError: DataLoader worker (pid 81) is killed by signal: Bus error. It is possible that"),
    ("SharedMemory", "RuntimeError: unable to write to file </torch_81_37_0>: No space left on device (28)"),
    ("GpuFault", ECC),
    ("GpuFault", "RuntimeError: CUDA error: uncorrectable NVLink error detected during the execution"),
    ("OldDriver", "RuntimeError: The NVIDIA driver on your system is too old (found version 11040)."),
    ("OldDriver", "RuntimeError: Error 803: system has unsupported display driver / cuda driver combination"),
    ("NcclTransport", NCCL),
    ("NcclTransport", GLOO),
    ("NcclTransport", "torch.distributed.DistNetworkError: Failed to resolve: No such file or directory"),
    ("NcclTransport", "torch.distributed.elastic.rendezvous.api.RendezvousTimeoutError"),
    ("NcclMisuse", "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.hpp:268, invalid usage"),
    ("DeviceSideAssert", "RuntimeError: CUDA error: device-side assert triggered"),
    ("CudaError", "RuntimeError: CUDA error: an illegal memory access was encountered"),
    ("NoGpu", "RuntimeError: Found no NVIDIA driver on your system."),
    ("HostOutOfMemory", "RuntimeError: DataLoader worker (pid 81) is killed by signal: Killed."),
    ("HostOutOfMemory", "MemoryError"),
    ("HostOutOfMemory", "numpy._core._exceptions._ArrayMemoryError: Unable to allocate 74.5 GiB for an array"),
    ("DiskFull", "OSError: [Errno 28] No space left on device"),
    ("MissingFile", "FileNotFoundError: [Errno 2] No such file or directory: '/data/train.json'"),
    ("PermissionDenied", "OSError: [Errno 30] Read-only file system: '/data/out'"),
    ("SpecError", "omegaconf.errors.ConfigKeyError: Key 'lrr' not in 'OptimConfig'"),
    (
        "FabricManager",
        "RuntimeError: Unexpected error from cudaGetDeviceCount(). Error 802: system not yet initialized",
    ),
    ("DriverFault", "pynvml.NVMLError_LibRmVersionMismatch: RM has detected an NVML/RM version mismatch."),
    ("GpuInUse", OOM_WITH_FIGURES.format(free="20.00 MiB", own="3.10 GiB")),
    ("CudaOutOfMemory", OOM_WITH_FIGURES.format(free="20.00 MiB", own="78.50 GiB")),
    ("OpenFiles", "RuntimeError: received 0 items of ancdata"),
    ("ProcessLimit", "RuntimeError: can't start new thread"),
    ("StorageFault", "OSError: [Errno 107] Transport endpoint is not connected: '/data/a.jpg'"),
    ("CorruptCheckpoint", "_pickle.UnpicklingError: pickle data was truncated"),
    ("CorruptData", "PIL.UnidentifiedImageError: cannot identify image file '/data/a.jpg'"),
    ("CheckpointMismatch", "RuntimeError: Error(s) in loading state_dict for Net:"),
    ("GpuCount", "RuntimeError: CUDA error: invalid device ordinal"),
    ("CudaLaunchFailure", "RuntimeError: CUDA error: unspecified launch failure"),
    ("CudaAfterFork", "RuntimeError: Cannot re-initialize CUDA in forked subprocess."),
    ("CudaLibraryError", "RuntimeError: cuDNN error: CUDNN_STATUS_NOT_INITIALIZED"),
    ("PortInUse", "torch.distributed.DistNetworkError: failed to listen. port: 29500, name: EADDRINUSE"),
    ("LaunchError", "KeyError: 'LOCAL_RANK'"),
    ("MissingLibrary", "ImportError: libGL.so.1: cannot open shared object file: No such file or directory"),
    ("UserWithoutName", "KeyError: 'getpwuid(): uid not found: 1234'"),
    ("Diverged", "ValueError: matrix contains invalid numeric entries"),
    ("ServiceRefused", "requests.exceptions.HTTPError: 403 Client Error: Forbidden for url: https://example.org/500"),
    ("ServiceUnreachable", "urllib.error.URLError: <urlopen error [Errno -2] Name or service not known>"),
    ("ServiceFault", "botocore.exceptions.ClientError: An error occurred (SlowDown) when calling the GetObject"),
    ("EmptyDataset", "ValueError: num_samples should be a positive integer value, but got num_samples=0"),
    ("WorkerDied", "RuntimeError: DataLoader worker (pid(s) 88) exited unexpectedly"),
    ("MissingFile", "FileNotFoundError: [Errno 2] No such file or directory: '/data/GPU is lost/Bad Gateway.txt'"),
    ("Traceback", "KeyError: 'nan_policy'"),
    ("Traceback", "ValueError: num_classes must be positive"),
    ("Traceback", "AssertionError"),
    ("Traceback", "Exception: no"),
    ("Traceback", "StopIteration"),
    ("Traceback", "omegaconf.errors.MissingMandatoryValue: Missing mandatory value: results_dir"),
    ("Traceback", "subprocess.CalledProcessError: Command 'make' returned non-zero exit status 2."),
]
LAST_WORDS = [
    ("OldDriver", "tao: driver 550.54 on this node is older than the minimum 580"),
    ("OldDriver", "tao: CUDA 12.4 on this node is older than the minimum 13.0"),
    ("GpuFault", "NVRM: Xid (PCI:0000:3b:00): 79, pid=0, GPU has fallen off the bus."),
    *(("GpuFault", f"NVRM: Xid (PCI:0000:3b:00): {xid}, pid=2114") for xid in (46, 48, 110, 136, 155, 156, 158)),
    ("NcclImex", "mnnvl.cc:67 NCCL WARN MNNVL (cliqueSize 8) is available but not working on this system. Check the"),
    ("SharedMemory", "ERROR: Unexpected bus error encountered in worker. This might be caused by insufficient shm."),
    ("SharedMemory", "dd: error writing '/dev/shm/x': No space left on device"),
    ("NcclTransport", "[E1128 ProcessGroupNCCL.cpp:616] [Rank 1] Watchdog caught collective operation timeout: Work"),
    (
        "NcclTransport",
        "a:1:2 [0] misc/socket.cc:49 NCCL WARN socketProgress: Connection closed by remote peer b<51159>",
    ),
    ("CommandNotFound", "bash: line 1: dino: command not found"),
    ("CommandNotFound", "sh: 1: dino: not found"),
    ("MissingFile", "python: can't open file '/app/train.py': [Errno 2] No such file or directory"),
    ("PermissionDenied", "mkdir: can't create directory '/results': Permission denied"),
    ("Crash", "Segmentation fault (core dumped)"),
    ("LockedMemory", "a:1:2 [0] misc/ibvwrap.cc:278 NCCL WARN Call to ibv_reg_mr failed with error Cannot allocate"),
    ("NcclInterface", "a:1:2 [0] bootstrap.cc:45 NCCL WARN Bootstrap : no socket interface found"),
    ("NcclPeerAccess", "a:1:2 [0] NCCL WARN Cuda failure 217 'peer access is not supported between these two devices'"),
    ("NcclStartTimeout", "[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=1, OpType=BROADCAST"),
    ("ExitCode", "train.py: error: the following arguments are required: --data"),
]
SIGNALS = [
    ("SharedMemory", "bash: line 1:    12 Bus error               (core dumped) python train.py"),
    ("SharedMemory", "[ERROR] [launch.py:325:sigkill_handler] ['python', 'fit.py'] exits with return code = -7"),
    ("Killed", "E0304 10:00:09 api.py:869] failed (exitcode: -9) local_rank: 0 (pid: 71) of binary: python"),
    ("Killed", "subprocess.CalledProcessError: Command '['python']' died with <Signals.SIGKILL: 9>."),
    ("Killed", "[rank: 1] Child process with PID 77 terminated with code -9. Forcefully terminating all others"),
    ("Crash", "torch.multiprocessing.spawn.ProcessExitedException: process 0 terminated with signal SIGSEGV"),
    ("Crash", "mpirun noticed that process rank 1 with PID 0 on node a exited on signal 4 (Illegal instruction)."),
]


@pytest.mark.parametrize(("expected", "line"), SIGNALS)
def test_a_signal_that_a_launcher_reports_outranks_an_exception_that_was_survived(expected, line):
    assert reason([*traceback("KeyError: 'skipped'"), *progress(10), line]) == expected


def test_ranks_that_torchrun_had_to_kill_are_not_the_cause():
    failed = "E0304 10:00:09 api.py:869] failed (exitcode: 1) local_rank: 0 (pid: 71) of binary: python"
    assert (
        reason([*traceback(NCCL), failed, *torchrun_summary("Signal 9 (SIGKILL) received by PID 7")]) == "NcclTransport"
    )


def test_an_error_keeps_the_lines_around_it_that_say_more():
    assert explain(traceback("AssertionError", source="assert width > 0")).lines == [
        "AssertionError, at `assert width > 0`"
    ]
    assert explain([*traceback("ValueError: bad config:"), "depth is negative"]).lines[1] == "depth is negative"
    assert "ERROR: no codec" in explain(["ERROR: no codec", *traceback("RuntimeError: open failed")]).message
    assert explain([*traceback(NCCL), "ncclSystemError: x", "Last error:", "socket: ouch"]).lines[1] == "socket: ouch"


@pytest.mark.parametrize("prefix", ["", "[rank1]: ", "[default0]:[rank1]: "])
@pytest.mark.parametrize(("expected", "line"), EXCEPTIONS)
def test_an_exception_is_explained_by_its_own_line_and_not_by_torchruns(expected, line, prefix):
    cause, telling = explain([*progress(3), *traceback(line, prefix), *torchrun_summary()])
    assert (cause.reason, telling) == (expected, [line])


@pytest.mark.parametrize(("expected", "line"), LAST_WORDS)
def test_last_words_explain_a_failure_without_a_traceback(expected, line):
    cause, telling = explain([*progress(3), line])
    assert (cause.reason, telling) == (expected, [line])


def test_every_rule_has_an_example():
    assert {rule.reason for rule in built_in_rules()} <= {expected for expected, _ in EXCEPTIONS + LAST_WORDS + SIGNALS}


def test_only_faults_of_a_node_the_network_storage_or_a_service_are_retried():
    of_a_node = {"GpuFault", "OldDriver", "FabricManager", "DriverFault", "GpuInUse", "CudaLaunchFailure"}
    retried = {rule.reason for rule in built_in_rules() if rule.retriable}
    assert retried == of_a_node | {"NcclTransport", "StorageFault", "ServiceFault"}
    assert {rule.reason for rule in built_in_rules() if rule.blames_node} == of_a_node


def test_a_bus_error_names_the_shm_setting():
    cause, _ = explain(torchrun_summary("Signal 7 (SIGBUS) received by PID 76"))
    assert "`shm_size`" in cause.remedy


@pytest.mark.parametrize(
    ("expected", "detail"),
    [
        ("CudaOutOfMemory", "Cuda failure 2 'out of memory'"),
        ("SharedMemory", "Error while creating shared memory segment /dev/shm/nccl-KWfVyt (size 5967872)"),
        ("NcclMisuse", "Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 1000"),
    ],
)
def test_an_nccl_error_is_explained_by_what_caused_it(expected, detail):
    log = [*traceback(NCCL), "ncclUnhandledCudaError: Call to CUDA function failed.", "Last error:", detail]
    cause, telling = explain(log)
    assert (cause.reason, telling[0]) == (expected, detail)


@pytest.mark.parametrize(("crash", "expected"), [(CUDA_OOM, "CudaOutOfMemory"), ("KeyError: 'bbox'", "Traceback")])
def test_one_process_crashing_outranks_its_echo_in_the_others(crash, expected):
    frames = [f"frame #{n}: c10d::ProcessGroupNCCL::watchdogHandler()" for n in range(200)]
    log = [*traceback(crash, "[rank1]: "), *progress(8), *traceback(NCCL, "[rank0]: "), *frames, *torchrun_summary()]
    cause, telling = explain(log)
    assert (cause.reason, telling[0]) == (expected, crash)


def test_interleaved_tracebacks_are_told_apart():
    pairs = zip(traceback("StopIteration", "[rank0]: "), traceback(GLOO, "[rank1]: "), strict=True)
    assert explain([line for pair in pairs for line in pair])[1] == ["StopIteration"]


def test_an_error_in_the_handler_does_not_hide_the_error_that_it_handled():
    assert reason([*traceback(NCCL), *DURING, *traceback("AttributeError: no logger")]) == "NcclTransport"


def test_a_data_loader_workers_own_exception_is_the_telling_one():
    log = [*traceback("KeyError: Caught KeyError in DataLoader worker process 0."), *traceback("KeyError: 'bbox'")]
    assert explain(log)[1][0] == "KeyError: 'bbox'"


@pytest.mark.parametrize(
    "chatter",
    [
        ["a:1:1 [0] NCCL INFO NET/Plugin: libnccl-net.so: cannot open shared object file: No such file or directory"],
        ["a:1:1 [0] NCCL INFO ncclSystemError is returned when the network fails"],
        ["a:1:1 [0] misc/socket.cc:49 NCCL WARN socketProgress: Connection closed by remote peer b<51159>"],
        ["GPU 0: ECC enabled", "| GPU  Name | Volatile Uncorr. ECC |", "Uncorrectable ECC errors: 0"],
        ["NVRM: Xid (PCI:0000:3b:00): 31, pid=2114, MMU Fault"],
        *([f"NVRM: Xid (PCI:0000:3b:00): {xid}, pid=2114"] for xid in (63, 92, 121)),
        ["WARNING: /data/cache.bin: No such file or directory"],
        ["ls: cannot access '/data/cache': No such file or directory"],
        ["tao: driver 550.54 on this node is older than the minimum 580"],
        [OLD_DRIVER_WARNING],
        ["[W socket.cpp:697] [c10d] The client socket has failed to connect to [train-0]:29500"],
        [*traceback(ECC), *progress(20)],
        [*traceback(NCCL), *progress(20)],
        [*traceback("FileNotFoundError: cache.bin"), *progress(20)],
    ],
)
def test_harmless_chatter_does_not_change_a_program_error(chatter):
    cause, telling = explain([*chatter, *traceback("ValueError: bad spec"), *torchrun_summary()])
    assert (cause.reason, telling[0]) == ("Traceback", "ValueError: bad spec")


def test_a_message_in_quoted_source_is_not_evidence():
    assert reason(traceback("KeyError: 0", source='if "CUDA out of memory" in e.args[0]:')) == "Traceback"


def test_an_old_driver_warning_counts_once_the_program_finds_no_gpu():
    no_gpu = "lightning.fabric.utilities.exceptions.MisconfigurationException: No supported gpu backend found!"
    cause, telling = explain([OLD_DRIVER_WARNING, *progress(80), *traceback(no_gpu)])
    assert (cause.reason, telling) == ("OldDriver", [OLD_DRIVER_WARNING, no_gpu])


def test_a_survived_exception_does_not_make_a_network_fault_a_program_error():
    assert reason([*traceback("ValueError: skipped a sample"), *progress(30), *traceback(NCCL)]) == "NcclTransport"
    assert reason([*traceback(NCCL), "Exception ignored in: <function>", *traceback("TypeError: x")]) == "NcclTransport"


@pytest.mark.parametrize(
    "log",
    [
        [],
        progress(5),
        [*traceback(NCCL), *progress(100)],
        ["cat: x: No such file or directory", *progress(10)],
        ["tao: warning: driver 550.54 on this node is older than the minimum 580"],
        torchrun_summary(),
        traceback(SIGNAL),
        traceback("KeyboardInterrupt"),
        [*traceback("_queue.Empty"), *DURING, *traceback(SIGNAL)],
        traceback("RuntimeError: DataLoader worker (pid 81) is killed by signal: Terminated."),
    ],
)
def test_a_log_that_shows_no_cause_explains_nothing(log):
    assert explain(log) is None


def test_a_real_interpreters_traceback_is_read():
    program = "try:\n  {}['a']\nexcept KeyError as e:\n  raise ValueError('bad\\n' + '  detail\\n' * 99) from e"
    log = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False).stderr
    assert explain(log.splitlines())[1] == ["ValueError: bad", "detail", "KeyError: 'a'"]


def test_colours_and_progress_bars_are_left_out():
    assert explain(traceback(f"Epoch 0:  5%|#   |\r\x1b[31m{CUDA_OOM}\x1b[0m\r\n"))[1] == [CUDA_OOM]


def test_the_evidence_is_bounded():
    asserts = [f"Loss.cu:250: block: [0,0,0], thread: [{n},0,0] Assertion `t >= 0` {'x' * 9000}" for n in range(99)]
    raised = "RuntimeError: CUDA error: device-side assert triggered"
    _, telling = explain([*asserts, *traceback(raised)])
    assert telling[0] == raised
    assert len(telling) == 5
    assert max(map(len, telling)) == 400


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.text(max_size=30) | st.sampled_from([*DURING, *traceback(NCCL), *traceback(SIGNAL, "[rank1]: ")])))
def test_a_final_cuda_oom_is_found_after_any_output(noise):
    assert reason([*noise, "saving", *traceback(CUDA_OOM)]) == "CudaOutOfMemory"


@pytest.mark.parametrize(
    ("said", "expected"),
    [
        (["Error locating target 'src.Net', see chained exception above.", "full_key: model"], "MissingLibrary"),
        (
            ["Error in call to target 'src.Data':", "OSError(116, 'Stale file handle')", "full_key: data"],
            "StorageFault",
        ),
        (["Error in call to target 'src.Net':", "TypeError('no width')", "full_key: model"], "Traceback"),
    ],
)
def test_hydras_errors_without_a_traceback_are_found(said, expected):
    found = explain([*progress(3), "Error executing job with overrides: []", *said])
    assert (found.rule.reason, said[0] in found.message) == (expected, True)
