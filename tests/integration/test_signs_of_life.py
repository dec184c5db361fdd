"""What the wrapper takes for a sign of life. Its hour is cut to three turns of a second."""

import pytest

from tests.support.waiting import eventually

HASTY = {"TAO_RUN_STILL": "3", "TAO_RUN_TICK": "1", "PATH": "/bin:/usr/bin"}
HOLD = "until [ -e /data/release ]; do sleep 0.2; done"
WORK = """
import os, sys, time

def load():
    time.sleep(0.2)

def train():
    time.sleep(0.2)

def compute():
    while True:
        pass

while not os.path.exists("/data/release"):
    exec(sys.argv[1])
"""


def said(pod, word):
    return sum(line.startswith(word) for line in pod.relayed)


def await_turns(pod, count):
    """A turn that sees no output renews `counted`, and one that looks at the files renews `looked`."""
    seen = {pod.root / "tao/work/life" / name: set() for name in ("counted", "looked")}

    def most_renewals():
        for file, times in seen.items():
            if file.exists():
                times.add(file.stat().st_mtime_ns)
        return max(map(len, seen.values()))

    eventually(lambda: most_renewals() > count, interval=0.05)


def test_a_pod_that_only_waits_is_still_until_it_prints(pod):
    pod.start(f"{HOLD}; echo on; sleep 99", variables=HASTY)
    eventually(lambda: said(pod, b"still "))
    (pod.root / "data/release").touch()
    eventually(lambda: said(pod, b"alive"))


@pytest.mark.parametrize("pod", ["dash"], indirect=True)
@pytest.mark.parametrize(
    ("work", "is_alive"),
    [
        ("load(); train()", True),
        ("time.sleep(0.5); open(os.environ['TAO_RESULTS_ROOT'] + '/log', 'a').write('x')", True),
        ("import threading; (t := threading.Thread(target=compute)).start(); t.join()", True),
        ("time.sleep(99)", False),
        ("while True: pass", False),
    ],
)
def test_silent_python_is_alive_while_a_file_grows_or_its_stack_moves(pod, work, is_alive):
    (pod.root / "data/work.py").write_text(WORK)
    pod.start(["python3", "/data/work.py", work], variables=HASTY)
    await_turns(pod, 6) if is_alive else eventually(lambda: said(pod, b"still "))
    assert not is_alive or not said(pod, b"still ")


@pytest.mark.parametrize(("file", "is_busy"), [("final.ckpt", True), ("step-3.bin.tmp", True), ("train.log", False)])
def test_a_growing_checkpoint_holds_the_timeouts_and_a_growing_log_does_not(pod, file, is_busy):
    pod.start(f"while sleep 0.2; do echo x >>$TAO_RESULTS_ROOT/{file}; done", progress_timeout=4)
    eventually((pod.results / file).exists)
    await_turns(pod, 1)
    before = said(pod, b"busy")
    await_turns(pod, 3)
    assert (said(pod, b"busy") > before) == is_busy


def test_post_commands_hold_the_timeouts_until_they_show_no_sign_of_life(pod):
    pod.start("true", post_commands=["sleep 99"], progress_timeout=4, variables=HASTY)
    eventually(lambda: said(pod, b"still "))
    assert said(pod, b"busy") >= 3
