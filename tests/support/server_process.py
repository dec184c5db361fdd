"""A server that the tests run as a child process, on a loopback port of its own."""

import subprocess

from tao_airflow_sandbox.airflow_local import reserve_port
from tests.support.waiting import eventually


class ServerProcess:
    """A subclass has `_command`, `_variables` and `_answers`."""

    def __init__(self, folder):
        self._folder, self._process = folder, None
        # Held throughout, since installing the server may take minutes.
        self._reserved = reserve_port()
        self.port = self._reserved.getsockname()[1]
        self.endpoint = f"http://127.0.0.1:{self.port}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        self._reserved.close()

    def start(self):
        """Start it, or start it again on the same port."""
        if self._process:
            return self
        with (self._folder / "log").open("ab") as log:
            self._process = subprocess.Popen(
                ["/usr/bin/setpriv", "--pdeathsig=KILL", *self._command()],
                cwd=self._folder,
                env=self._variables(),
                stdout=log,
                stderr=log,
            )
        eventually(self._is_up, 300, what=f"{type(self).__name__} to answer")
        return self

    def stop(self):
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None

    def _is_up(self):
        assert self._process.poll() is None, (self._folder / "log").read_text()
        return self._answers()
