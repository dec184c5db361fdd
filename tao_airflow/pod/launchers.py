"""What a pod needs so that torchrun knows the job's shape, or so that mpirun reaches the other pods."""

import re

from tao_airflow.job.command import as_line, find_tao_call
from tao_airflow.job.model import TaoJob
from tao_airflow.transfers.instructions import WORK

MPI_TOKEN = "TAO_RUN_MPI_TOKEN"
_MPI = f"{WORK}/mpi"
# Once they are used up the attempt fails, and its cause decides on another. A crash in the code is repeated as often.
_MAX_RESTARTS = 3
# Others may wait for hours while a pod pulls its image. torchrun's last call of 30 s would be added to each restart.
RENDEZVOUS_CONF = "join_timeout=14400,read_timeout=600,last_call_timeout=3"
_ALONE = re.compile(r"\s--(?:standalone|nnodes[= ]+1(?::1)?)(?!\S)")


def has_mpi_peers(job: TaoJob) -> bool:
    return job.launcher == "mpi" and job.num_nodes > 1


def on_first_pod(command: str) -> str:
    """The other pods serve mpirun meanwhile, with what `pre_commands` have installed and exported there."""
    return f'[ "$NODE_RANK" = 0 ] || exec {_MPI}/run serve\n{_MPI}/run await && : >{_MPI}/began || exit\n{command}'


def mpi_port(job: TaoJob) -> int:
    """The program may use `master_port` itself."""
    return job.master_port + (1 if job.master_port < 65535 else -1)


def torchrun_variables(job: TaoJob, job_id: str) -> dict[str, str]:
    """torchrun takes each of its options from PET_*, so a command needs none of them."""
    if find_tao_call(job.command) or job.launcher:
        return {}
    nodes = f"{job.min_nodes}:{job.num_nodes}" if job.is_elastic else str(job.num_nodes)
    shape = {
        "PET_NPROC_PER_NODE": str(max(job.gpu_count, 1)),
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(job.grace_period),
    }
    if job.num_nodes == 1 or _ALONE.search(as_line(job.command)):
        return shape
    shape |= {"NNODES": nodes, "PET_NNODES": nodes}
    if not job.min_nodes:
        return shape | {"PET_MASTER_ADDR": f"{job_id}-0.{job_id}", "PET_MASTER_PORT": str(job.master_port)}
    return shape | {
        "PET_RDZV_BACKEND": "c10d",
        "PET_RDZV_ID": job_id,
        "PET_RDZV_ENDPOINT": f"{job_id}-0.{job_id}:{job.master_port}",
        "PET_MAX_RESTARTS": str(_MAX_RESTARTS),
        # With the shared store, the workers of a second round hang on keys of the first.
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    }
