"""The real TensorFlow and JAX, on two sandbox nodes."""

import json
import re

import pytest

from tao_airflow_sandbox import images
from tests.support import kubeflow, trainers

pytestmark = [pytest.mark.extended, pytest.mark.usefixtures("real_tao")]


@pytest.mark.parametrize(
    ("library", "kind", "roles"), [("jax", "JAXJob", {"Worker": 2}), ("tensorflow", "TFJob", {"Chief": 1, "Worker": 1})]
)
def test_two_nodes_train_as_one_and_resume_after_a_lost_pod(tao, library, kind, roles):
    own = {"labelSelector": {"matchLabels": {"tao-airflow/role": "job"}}, "topologyKey": "kubernetes.io/hostname"}
    apart = {"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [own]}}}
    env = kubeflow.variables(PYTHONPATH=f"{images.CACHE_MOUNT}/{trainers.installed(library).name}")
    container = {"image": images.TAO, "command": ["python", f"with_{library}.py"], "env": env}
    manifest = kubeflow.manifest(kind, {role: kubeflow.replica(n, pod=apart, **container) for role, n in roles.items()})
    keys = {key: tao.job()[key] for key in ("volumes", "results_root")} | {"code": str(trainers.SCRIPTS)}
    (path := tao.folder / "manifest.json").write_text(json.dumps(manifest | keys))

    watcher = tao.watch(first := tao.cli("submit", str(path)).stdout.strip())
    for rank in (0, 1):
        watcher.wait_for(f"rank {rank} waits", 400)
    pods = sorted(tao.pods(first), key=lambda pod: pod["metadata"]["name"])
    assert len({pod["spec"]["nodeName"] for pod in pods}) == 2
    tao.space.kubectl("delete", "pod", pods[1]["metadata"]["name"], "--wait=false")
    watcher.wait_for("Starting attempt 2", 240)
    last = watcher.result(400)

    assert (tao.status(first, "--exact")["reason"], last.number, last.outcome.state) == ("PodDeleted", 2, "COMPLETE")
    log = tao.logs(last.id, "--exact")
    for rank in (0, 1):
        assert f"rank {rank} of 2 starts at step 10" in log
        # Alone, a rank would approach its own 2 or 4.
        assert f"rank {rank} ends with {3 * (1 - 0.9**20):.3f}" in log
    tao.assert_clean()


@pytest.mark.parametrize("library", ["jax", "tensorflow"])
def test_sigterm_ends_a_program_unless_it_saves_through_its_library(tao, library):
    env = {"PYTHONPATH": f"{images.CACHE_MOUNT}/{trainers.installed(library).name}"}
    job = {"image": images.TAO, "code": str(trainers.SCRIPTS), "env_vars": env, "gpu_count": 0, "launcher": library}
    run = f"python stopped.py {library}"
    # One node gets no TF_CONFIG, without which TensorFlow catches nothing.
    alone = json.dumps({"cluster": {"worker": ["127.0.0.1:2222"]}, "task": {"type": "worker", "index": 0}})
    job["env_vars"] |= {"TF_CONFIG": alone, "JAX_COORDINATOR_ADDRESS": "127.0.0.1:2222"}
    command = f'(unset TAO_RUN_HOOKS; {run}); {run}; echo "deaf: $?"; {run} listens; echo "listening: $?"'
    job_id = tao.launch(command, **job)
    assert tao.watch(job_id).result(600).outcome.state == "COMPLETE"
    said = re.findall(r"^(?:swallowed|saved|\w+: \d+)$", tao.logs(job_id), re.MULTILINE)
    assert said == ["swallowed", "deaf: 143", "saved", "listening: 0"]
