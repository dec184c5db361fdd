import subprocess
import sys

WRITES_AS_IT_ENDS = """
import os, signal
from tao_airflow.cli.running import hangup_as_interrupt

signal.signal(signal.SIGHUP, signal.SIG_DFL)
window, terminal = os.openpty()
os.dup2(terminal, 2)
os.close(window)
try:
    with hangup_as_interrupt():
        signal.raise_signal(signal.SIGHUP)
except KeyboardInterrupt:
    os.write(2, b"the spinner's last frame")
    print("interrupted")
"""


def test_a_closed_terminal_takes_further_output_and_a_pipe_keeps_its_own():
    done = subprocess.run([sys.executable, "-c", WRITES_AS_IT_ENDS], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "interrupted\n")
