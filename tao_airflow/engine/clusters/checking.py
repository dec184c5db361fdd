"""Preflight on each of a job's clusters. It passes if one of them does."""

import asyncio
import dataclasses

from msgspec.structs import replace

from tao_airflow.context import Context
from tao_airflow.engine.helper_jobs.path_probe import ProbeKeys
from tao_airflow.engine.planning import Plan
from tao_airflow.engine.preflight.checks import preflight
from tao_airflow.engine.pulse import why_down
from tao_airflow.errors import StoreUnavailable, Unavailable
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.checks import Check, TransientCheck
from tao_airflow.state.sites import Site, describe_sites
from tao_airflow.state.stored_job import job_of

# These depend on the process that asks, and the one that opened the job has answered them.
_NOT_OF_THE_CLUSTER = ("secrets", "store", "teams", "notices", "failure rules")


async def check_plan(ctx: Context, plan: Plan, keys: ProbeKeys | None = None) -> tuple[Plan, list[Check]]:
    """The plan that it returns knows which of its clusters to pass over."""
    if not plan.sites:
        return plan, await preflight(ctx, plan.cluster, plan.namespace, plan, keys)
    found = await asyncio.gather(*(_check(ctx, plan, site, keys) for site in plan.sites))
    sites = tuple(site for site, _ in found)
    if not any(checks for _, checks in found):
        raise Unavailable(f"None of the job's clusters answers. {describe_sites(sites)}")
    failed = [check for _, checks in found for check in checks if check.status == "failed"]
    may_come_back = any(not checks and not site.is_refused for site, checks in found)
    is_own_fault = any(check.name in _NOT_OF_THE_CLUSTER for check in failed)
    is_open = any(site.is_checked for site in sites) or (may_come_back and not is_own_fault)
    report: dict[str, Check] = {}
    for site, checks in found:
        if site.note and (is_open or not checks):
            report[site.name] = Check("cluster", "warning", f"{site.name} is passed over. {site.note}")
        else:
            for check in {str(check): check for check in checks}.values():
                alike = report.get(str(check))
                name = f"{alike.name}, {site.name}" if alike else f"{check.name} on {site.name}"
                report[str(check)] = dataclasses.replace(check, name=name)
    return dataclasses.replace(plan, sites=sites), list(report.values())


async def _check(ctx: Context, plan: Plan, site: Site, keys: ProbeKeys | None) -> tuple[Site, list[Check]]:
    if site.is_refused:
        return site, []
    if site.note and (why := await why_down(ctx, site.cluster)):
        return replace(site, note=f"It is down. {why}"), []
    if keys and keys.own:
        keys = keys._replace(own=f"{keys.own}/{site.name}")
    try:
        checks = await preflight(ctx, site.cluster, site.namespace, plan.at(site), keys)
    except StoreUnavailable:
        raise
    except Unavailable as error:
        return replace(site, note=f"It is down. {error}"), []
    failed = [check for check in checks if check.status == "failed"]
    is_refused = any(not isinstance(check, TransientCheck) for check in failed)
    return replace(site, note=_in_words(failed), is_checked=not failed, is_refused=is_refused), checks


async def why_refused(ctx: Context, there: Attempt) -> str:
    """For a cluster that preflight did not reach before the job was opened."""
    plan = Plan(job_of(there), there.cluster, there.namespace, there.code, user=there.user, team=there.team)
    checks = await preflight(ctx, there.cluster, there.namespace, plan)
    return _in_words([each for each in checks if each.status == "failed" and each.name not in _NOT_OF_THE_CLUSTER])


def _in_words(failed: list[Check]) -> str:
    lines = [str(check).removeprefix("failed: ") for check in failed]
    return " ".join(["Preflight failed there.", *lines]) if lines else ""
