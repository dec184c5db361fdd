"""One test's own corner of the sandbox."""

import json
import uuid

import pytest

from tao_airflow.sandbox import host


def skip_unless_privileged():
    if reason := host.why_not_privileged():
        pytest.skip(f"CLUSTER TESTS DID NOT RUN. {reason}")


class Space:
    """A fresh namespace with a bound claim `data`, which is the host folder `volume`."""

    claim = "data"

    def __init__(self, sandbox):
        self.sandbox = sandbox
        self.name = f"test-{uuid.uuid4().hex[:8]}"
        sandbox.create_namespace(self.name)
        self.volume = sandbox.create_claim(self.name, self.claim)

    def kubectl(self, *args, **options):
        return self.sandbox.kubectl("--namespace", self.name, *args, **options)

    def get(self, kind, name=None):
        """The named object, or None where it does not exist; without a name, the list of all."""
        if name is None:
            return json.loads(self.kubectl("get", kind, "-o", "json"))["items"]
        return json.loads(self.kubectl("get", kind, name, "-o", "json", "--ignore-not-found") or "null")

    def apply(self, manifest):
        return json.loads(
            self.kubectl("apply", "--validate=false", "-o", "json", "-f", "-", input=json.dumps(manifest))
        )

    def release(self):
        """Free the GPUs now; the namespace goes in its own time."""
        self.kubectl("delete", "jobs,pods", "--all", "--force", "--grace-period=0", "--wait=false")
        self.sandbox.kubectl("delete", "namespace", self.name, "--wait=false", "--ignore-not-found")
