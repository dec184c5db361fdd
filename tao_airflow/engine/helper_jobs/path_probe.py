"""Proves from inside a pod that a job's inputs can be read and its results written. Airflow's own host cannot tell."""

import re
from functools import partial
from typing import NamedTuple

from tao_airflow.context import Context
from tao_airflow.engine.helper_jobs.jobs import without_gpus
from tao_airflow.engine.helper_jobs.once import once_for_all
from tao_airflow.engine.helper_jobs.placement import on_gpu_nodes
from tao_airflow.engine.helper_jobs.runner import describe_state, output_of, temporary_helper, watch_until
from tao_airflow.engine.planning import Plan
from tao_airflow.errors import Refused
from tao_airflow.job.clouds import in_bucket
from tao_airflow.job.model import TaoJob
from tao_airflow.state.attempt import Role
from tao_airflow.state.checks import Check
from tao_airflow.state.reasons import Reason
from tao_airflow.state.stored_job import resolved_fields
from tao_airflow.state.updates import StatusUpdate
from tao_airflow.training.tao.spec.prepare import InputPath, input_paths
from tao_airflow.transfers.instructions import CONFIG

_TIMEOUT_SECONDS = 120.0
_QUEUE_SECONDS = 20.0
# With any other wait the probe will not start soon, and the job itself will say why.
_BRIEF_WAITS = (
    Reason.QUEUED,
    Reason.STARTING,
    Reason.PULLING,
    Reason.INITIALIZING,
    Reason.FAILED_MOUNT,
    Reason.FAILED_ATTACH_VOLUME,
)


class ProbeKeys(NamedTuple):
    own: str = ""  # A task gives the same in each try, so that it removes the probe of a try that was killed.
    siblings: str = ""  # The same for all instances of a mapped task, which share a probe where theirs are alike.


async def probe_paths(ctx: Context, plan: Plan, checks: list[Check], keys: ProbeKeys) -> list[Check]:
    job = plan.job
    results = job.results_dir or job.results_root or ""
    paths = [InputPath("" if in_bucket(results) else results), *input_paths(job)]
    if not any(each.path for each in paths):
        return []
    if not ctx.settings.probe_paths:
        return [Check("paths", "unchecked", "Skipped by [tao] probe_paths.")]
    if any(check.status == "failed" and check.name not in ("secrets", "version") for check in checks):
        return [Check("paths", "unchecked", "No probe pod was started, because of the failures above.")]
    if any(check.name == "claim" and check.status == "warning" for check in checks):
        return [Check("paths", "unchecked", "A probe pod would bind the claim, perhaps in a zone without GPUs.")]
    inputs = [f"{each.need}:{each.path}" for each in paths[1:]]
    probe = without_gpus(job, ["sh", f"{CONFIG}/path_probe.sh", paths[0].path, *inputs], queue_timeout=_QUEUE_SECONDS)
    run = partial(_run_probe, ctx, plan, probe, keys.own)
    alike = [keys.siblings, repr(plan.cluster), plan.namespace, resolved_fields(probe)]
    lines = await (once_for_all(ctx, "path-probes", alike, keys.own, run) if keys.siblings else run())
    if isinstance(lines, str):
        return [Check("paths", "unchecked", f"The probe pod did not run. {lines}")]
    errors = [(int(found[1]), found[2]) for line in lines if (found := re.fullmatch(r"UNUSABLE (\d+) (.*)", line))]
    usable = Check("paths", "passed", f"A pod could use {', '.join(each.path for each in paths if each.path)}.")
    return [_unusable(paths[number], why, is_results=not number) for number, why in errors] or [usable]


def _unusable(path: InputPath, why: str, *, is_results: bool) -> Check:
    remedy = "Correct the path in the spec, or put the data on the volume."
    if is_results:
        remedy = "Make it writable for that user, or set securityContext.fsGroup in `pod_overlay`."
    elif path.need == "creatable":
        remedy = "TAO writes it where it is missing. Put it there, or name a writable folder in the spec."
    return Check("paths", "failed" if path.certain else "warning", f"{path.path} {why}.", remedy)


async def _run_probe(ctx: Context, plan: Plan, probe: TaoJob, key: str) -> list[str] | str:
    """Its output, or why it has none."""
    parent = plan.first_attempt("path-probe")
    if not (placed := await on_gpu_nodes(ctx, parent, probe)):
        return "No GPU node that suits the job is up, and other nodes are spared its image."
    try:
        async with temporary_helper(ctx, parent, Role.PATH_PROBE, placed, key) as helper:
            helper = await watch_until(ctx, helper.id, _TIMEOUT_SECONDS, _will_not_start_soon)
            is_complete = helper.outcome and helper.outcome.state == "COMPLETE"
            return await output_of(ctx, helper) if is_complete else describe_state(helper)
    except Refused as error:
        return str(error)


def _will_not_start_soon(update: StatusUpdate) -> bool:
    return update.kind == "waiting" and update.reason not in _BRIEF_WAITS
