"""Checks a job's claims for devices."""

from tao_airflow.scheduling.capacity.demand import Demand
from tao_airflow.scheduling.capacity.resources import footprint
from tao_airflow.scheduling.capacity.view import DeviceNeeds
from tao_airflow.state.checks import Check


def check_resource_claims(demand: Demand, needs: DeviceNeeds) -> list[Check]:
    if needs.missing:
        fix = "Create it there, or correct `resourceClaims` in `pod_overlay`."
        return [
            Check("devices", "failed", f"Namespace {demand.namespace} has no {each}.", fix) for each in needs.missing
        ]
    gpus = needs.gpus + footprint(demand.spec).get(demand.gpu_resource, 0)
    # The launcher, teams' limits and GPU-hours all go by gpu_count. With doubts, the pod may get more than was counted.
    if needs.gpus and (gpus > demand.claimed_gpus or (gpus < demand.claimed_gpus and not needs.doubts)):
        message = (
            f"Each pod would get {gpus} GPUs, {needs.gpus} of them by claim, but gpu_count is {demand.claimed_gpus}."
        )
        fix = f"Set `gpu_count: {needs.gpus}` and take the plain request away, as docs/devices.md shows."
        return [Check("devices", "failed", message, fix)]
    if needs.doubts:
        return [Check("devices", "unchecked", f"The job's devices cannot be counted: {'; '.join(needs.doubts)}.")]
    return [Check("devices", "passed", "The job's resource claims can be counted.")] if demand.resource_claims else []
