"""Runs the pod's scripts, unchanged, as the first process of a root folder and a PID namespace."""

import base64
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
from msgspec.structs import replace

from tao_airflow.engine.logs.parser import LogParser
from tao_airflow.engine.planning import Plan
from tao_airflow.job.model import parse_job
from tao_airflow.pod.setup import set_up_pod
from tao_airflow.pod.templates import script
from tao_airflow.settings import Settings
from tao_airflow.state.attempt_parts import SecretFacts
from tao_airflow.state.log_cursor import Cursor
from tao_airflow.state.sites import ClusterRef
from tao_airflow.training.metrics.tao_lines import points_of
from tests.support.waiting import eventually

SHELLS = ("dash", "busybox")
_ENTER = """
set -e
mount -t proc proc proc
[ ! -L volume ] || mount --bind volume/ data
mount --bind /dev/null dev/null
mount --bind /dev/urandom dev/urandom
[ ! -d usr ] || mount --bind -o ro /usr usr
exec chroot . /bin/env -i "$@"
"""


class PodShell:
    """With dash the image is this machine's /usr, which has bash and coreutils. With busybox it is that alone."""

    def __init__(self, root, shell, name="pod", volume=None):
        self._name = name
        self.root, self.results, self._process = root, root / "data/results", None
        for folder in ("proc", "dev", "tmp", "tao/config", "tao/work", "data"):
            (root / folder).mkdir(parents=True)
        (root / "dev/null").touch()
        if volume:
            (root / "volume").symlink_to(volume)
        (root / "dev/urandom").touch()
        if shell == "dash":
            (root / "usr").mkdir()
            (root / "etc/alternatives").mkdir(parents=True)
            (root / "etc/alternatives/awk").symlink_to(Path(shutil.which("awk")).resolve())
            for name in ("bin", "lib", "lib64"):
                (root / name).symlink_to(f"usr/{name}")
        else:
            (root / "bin").mkdir()
            busybox = shutil.copy(shutil.which("busybox"), root / "bin")
            subprocess.run([busybox, "--install", root / "bin"], check=True)

    def start(self, command, *, credentials=None, minimums=None, attempt=None, variables=None, **fields):
        place = {"volumes": [{"claim": "data", "mount_path": "/data"}], "results_root": "/data"}
        if "results_dir" in fields:
            del place["results_root"]
        job = parse_job({"image": "trainer:1", "command": command, **place, **fields})
        self.attempt = replace(
            Plan(job, ClusterRef(), "tao").first_attempt("key"), secret=SecretFacts(masked=list(credentials or ()))
        )
        folder = job.results_dir or "/data/results"
        self.attempt = replace(self.attempt, **{"results_dir": folder} | (attempt or {}))
        setup = set_up_pod(job, self.attempt, Settings(), minimums)
        for name, text in setup.files.items():
            (self.root / "tao/config" / name).write_text(text)
        for name, content in setup.binary_files.items():
            (self.root / "tao/config" / name).write_bytes(base64.b64decode(content))
        self._spawn(["/tao/config/run.sh", *setup.args], setup.env | (credentials or {}) | (variables or {}))

    def run(self, command, **fields):
        self.start(command, **fields)
        return self.wait()

    def run_script(self, name, *arguments):
        (self.root / "tao/config" / name).write_text(script(name))
        self._spawn([f"/tao/config/{name}", *arguments], {})
        return self.wait()

    def _spawn(self, arguments, env):
        variables = [f"{name}={value}" for name, value in {"PATH": "/bin", "TAO_RUN_POD": self._name, **env}.items()]
        unshare = ["env", "--default-signal", "unshare", "--mount", "--pid", "--fork", "--kill-child"]
        command = [*unshare, "sh", "-c", _ENTER, "sh", *variables, "/bin/sh", *arguments]
        with (self.root / "output").open("wb") as output:
            self._process = subprocess.Popen(
                command, cwd=self.root, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
            )

    def wait(self):
        return self._process.wait(60)

    def stop_after(self, line):
        eventually(lambda: line in self.lines, 60, f"the line {line!r}", interval=0.02)
        psutil.Process(self._process.pid).children()[0].send_signal(signal.SIGTERM)
        return self.wait()

    def close(self):
        if self._process:
            self._process.kill()
            self._process.wait()

    @property
    def output(self):
        return (self.root / "output").read_bytes()

    @property
    def lines(self):
        """The job's own, without the status lines that the wrapper relays."""
        return [line for line in self.output.decode(errors="replace").splitlines() if "@tao-status:" not in line]

    def _parsed(self):
        parser = LogParser(Cursor(), self.attempt.id, None)
        parser.feed(b"".join(b"2026-01-01T00:00:00Z " + line + b"\n" for line in self.output.split(b"\n")[:-1]))
        return parser

    @property
    def relayed(self):
        return self._parsed().statuses

    @property
    def samples(self):
        return self._parsed().samples

    @property
    def points(self):
        return points_of(None, self.relayed)

    @property
    def copy(self):
        return (self.results / "tao-logs" / self.attempt.id / "pod.log").read_text()

    @property
    def report(self):
        return dict(
            line.split("=", 1) for line in (self.root / "dev/termination-log").read_text(errors="replace").splitlines()
        )
