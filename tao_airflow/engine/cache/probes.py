"""What only a pod can tell: the image behind a tag, the versions that pip chooses, and whether results are whole."""

from msgspec.structs import replace

from tao_airflow.context import Context
from tao_airflow.engine.helper_jobs.jobs import without_gpus
from tao_airflow.engine.helper_jobs.placement import beside_results, on_gpu_nodes
from tao_airflow.engine.helper_jobs.runner import describe_state, output_of, run_prerequisite
from tao_airflow.errors import Refused
from tao_airflow.job.requirements import asks_for_packages, is_in_code
from tao_airflow.pod.facts import digest_in
from tao_airflow.pod.requirements import requirements_variables
from tao_airflow.state.attempt import Attempt, Role
from tao_airflow.state.stored_job import job_of
from tao_airflow.state.updates import LogFn
from tao_airflow.transfers.instructions import CONFIG

_QUEUE_SECONDS = 600.0
_WHOLE, _LOST = "tao: Whole", "tao: Lost: "


async def with_digests(ctx: Context, attempt: Attempt, log: LogFn) -> Attempt:
    """A copy with the image and the versions that it would get now. Raises Refused if they cannot be found."""
    job = job_of(attempt)
    has_packages = asks_for_packages(job.requirements)
    if digest_in(job.image) and not has_packages:
        return attempt
    fields: dict[str, object] = {"queue_timeout": _QUEUE_SECONDS}
    if has_packages:
        python = {name: value for name, value in requirements_variables(job, attempt).items() if "PYTHON" in name}
        fields |= {"requirements": job.requirements, "secrets": job.secrets, "memory": job.memory and "2Gi"}
        fields["env_vars"] = job.env_vars | python | {"TAO_RUN_ONLY_CHOOSE": "1", "NVIDIA_VISIBLE_DEVICES": "void"}
    if not (probe := await on_gpu_nodes(ctx, attempt, without_gpus(job, ["true"], **fields))):
        raise Refused("No GPU node that suits it is up, and other nodes are spared its image.")
    code = attempt.code if any(map(is_in_code, job.requirements)) else None
    helper = await run_prerequisite(ctx, attempt, Role.IMAGE_PROBE, "", lambda _: probe, log, code=code)
    _require_complete(helper)
    found = helper.preparation
    if not found.image_digest and not digest_in(job.image):
        raise Refused("The node did not report the image's digest. Name the image with its digest.")
    known = replace(attempt.preparation, image_digest=found.image_digest, pins_digest=found.pins_digest)
    return replace(attempt, preparation=known)


async def what_is_lost(ctx: Context, attempt: Attempt, original: Attempt, log: LogFn) -> str:
    """A clause, unless the original's results are as it left them. They are read with the new job's own rights."""
    command = ["sh", f"{CONFIG}/contents.sh", "check", original.results_dir, original.id]
    checker = await beside_results(ctx, attempt, command, queue_timeout=_QUEUE_SECONDS)
    helper = await run_prerequisite(ctx, attempt, Role.RESULTS_CHECKER, original.id, lambda _: checker, log)
    _require_complete(helper)
    lines = await output_of(ctx, helper)
    lost = (line.removeprefix(_LOST) for line in lines if line.startswith(_LOST))
    return "" if _WHOLE in lines else next(lost, "the answer of the pod that checked them was lost")


def _require_complete(helper: Attempt) -> None:
    if not helper.outcome or helper.outcome.state != "COMPLETE":
        raise Refused(f"The pod of {helper.id} did not succeed. {describe_state(helper)}")
