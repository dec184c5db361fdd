"""Kubeflow's manifests in real pods, where the kubelet fills in their variables."""

import json

import pytest
import yaml

from tao_airflow import TaoClient
from tao_airflow_sandbox import images
from tests.support.conda_jobs import on_two_nodes_with
from tests.support.kubeflow import manifest, replica, runtime, train_job, variables
from tests.support.kueue import install_definitions


@pytest.fixture(autouse=True)
def _site(tao):
    tao.configure(job_defaults=json.dumps({key: tao.job()[key] for key in ("volumes", "results_root")}))


def test_a_pytorch_job_gets_its_operators_variables_and_its_own(tao):
    env = [
        {"name": "SPACE", "valueFrom": {"fieldRef": {"fieldPath": "metadata.namespace"}}},
        *variables(OUT="$(SPACE)/$(LATER)/$$(SPACE)", LATER="late"),
    ]
    script = 'echo "is $0 $WORLD_SIZE $PET_NODE_RANK $PET_NNODES ${MASTER_ADDR%%.*}:$MASTER_PORT $PWD $OUT"'
    one = replica(image=images.BUSYBOX, command=["sh", "-c"], args=[script, "$(RANK)"], env=env, workingDir="/data")
    given = manifest("PyTorchJob", {"Master": one, "Worker": one}, nprocPerNode="4")
    (path := tao.folder / "bert.yaml").write_text(yaml.safe_dump(given))

    job_id = tao.cli("submit", str(path)).stdout.strip()
    assert tao.watch(job_id).result().outcome.state == "COMPLETE"
    for rank in (0, 1):
        assert f"is {rank} 8 {rank} 2 {job_id}-0:23456 /data {tao.space.name}/$(LATER)/$(SPACE)" in tao.logs(job_id)


@pytest.mark.extended
def test_a_train_job_takes_its_runtime_from_the_cluster(tao):
    given = train_job(command=["sh", "-c", "echo is $FROM $(PET_NNODES) $PET_NODE_RANK $PET_MASTER_PORT"])
    given["spec"]["runtimeRef"]["kind"] = "TrainingRuntime"
    (path := tao.folder / "bert.yaml").write_text(yaml.safe_dump(given))
    assert "not in the cluster either" in tao.cli("submit", str(path), code=2).stderr

    version = "trainer.kubeflow.org/v1alpha1"
    install_definitions(tao.space.sandbox, {"TrainingRuntime": (version, "Namespaced")})
    stored = runtime(node={"image": images.BUSYBOX, "env": variables(FROM="runtime")}) | {"kind": "TrainingRuntime"}
    tao.space.sandbox.call("POST", f"/apis/{version}/namespaces/{tao.space.name}/trainingruntimes", stored)

    assert tao.json("convert", str(path))["image"] == images.BUSYBOX
    assert TaoClient().capacity(given).verdict != "never"
    job_id = tao.cli("submit", str(path)).stdout.strip()
    assert tao.watch(job_id).result().outcome.state == "COMPLETE"
    assert "is runtime 1 0 29500" in tao.logs(job_id)


@pytest.mark.extended
def test_an_mpi_job_has_its_slots_in_every_worker(tao):
    keys = on_two_nodes_with("openmpi")
    program = "from mpi4py import MPI; import os; print('is', MPI.COMM_WORLD.gather(os.uname()[1][-2:]))"
    for_ssh = ["--hostfile", "/etc/mpi/hostfile", "--mca", "plm_rsh_args", "-p 2222 -o ConnectionAttempts=10"]
    launcher = replica(image=keys["image"], command=["mpirun"], args=[*for_ssh, "python3", "-c", program])
    worker = replica(2, image=keys["image"], command=["/usr/sbin/sshd", "-De"])
    given = manifest("MPIJob", {"Launcher": launcher, "Worker": worker}, slotsPerWorker=2)
    (path := tao.folder / "bert.yaml").write_text(yaml.safe_dump(given | keys))

    job_id = tao.cli("submit", str(path)).stdout.strip()
    assert tao.watch(job_id).result(240).outcome.state == "COMPLETE"
    assert "is ['-0', '-0', '-1', '-1']" in tao.logs(job_id)
