import pytest

from tests.support.pod_shell import SHELLS, PodShell
from tests.support.sandbox import skip_unless_privileged


@pytest.fixture(params=SHELLS)
def pod(request, tmp_path):
    skip_unless_privileged()
    shell = PodShell(tmp_path, request.param)
    yield shell
    shell.close()
