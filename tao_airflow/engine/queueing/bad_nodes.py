"""Tells all jobs of a node that one of them has blamed."""

from contextlib import suppress

from msgspec.structs import replace

from tao_airflow.context import Context
from tao_airflow.engine.submission import demand_of_attempt
from tao_airflow.errors import TaoError
from tao_airflow.job.credential_lint import scrub
from tao_airflow.scheduling.capacity import verdicts
from tao_airflow.scheduling.capacity.demand import Demand
from tao_airflow.scheduling.capacity.feed import capacity_feed
from tao_airflow.state.attempt import Attempt, Role
from tao_airflow.state.blame import Blame, Blames, blamed_node, follows_job, has_trained
from tao_airflow.state.record import timestamp
from tao_airflow.state.updates import LogFn
from tao_airflow.store.async_store import AsyncStore

_STORE_SECONDS = 5.0
_ATTEMPTS_REMEMBERED = 20


async def record_blame(ctx: Context, attempt: Attempt, log: LogFn) -> None:
    """For an attempt whose cause is known. A fault in this changes nothing for the job."""
    if attempt.role != Role.JOB or not attempt.outcome or attempt.outcome.state != "ERROR":
        return
    store = ctx.store.within(_STORE_SECONDS)
    with suppress(TaoError):
        if earlier := await _same_fault_elsewhere(store, attempt):
            if node := blamed_node(earlier):
                log(f"The same fault came again on another node, so neither that nor {node} is blamed for it.")
                await store.update_blames(lambda blames: blames.withdraw(earlier.id), ctx.now())
        elif node := blamed_node(attempt):
            nodes, resource = await _offers(ctx, attempt), attempt.job_field("gpu_resource")
            blame = Blame(
                cluster=attempt.cluster_fingerprint,
                node=node,
                job_id=attempt.id,
                reason=str(attempt.outcome.reason),
                message=scrub(attempt.outcome.message),
                at=ctx.now(),
                until=ctx.now() + ctx.settings.avoid_node_for,
                cluster_size=sum(bool(offers.get(resource)) for offers in nodes.values()) or len(nodes) or None,
            )
            blames = await store.update_blames(lambda blames: blames.add(blame, nodes), ctx.now())
            if node in blames.avoided(blame.cluster):
                log(f"Jobs avoid node {node} until {timestamp(blame.until)}. `tao-airflow nodes` can forgive it.")


async def _same_fault_elsewhere(store: AsyncStore, attempt: Attempt) -> Attempt | None:
    """A job that has run out of nodes comes back to one, so more than its last attempt counts."""
    earlier = attempt
    for _ in range(_ATTEMPTS_REMEMBERED):
        if not earlier.retry_of or has_trained(earlier):
            break
        if follows_job(earlier := await store.attempt(earlier.retry_of), attempt):
            return earlier
    return None


async def _offers(ctx: Context, attempt: Attempt) -> dict[str, dict[str, int]]:
    """What each node has. It is empty where nodes may not be listed."""
    with capacity_feed(ctx, attempt.cluster) as feed:
        view = await feed.view(Demand(attempt.namespace, 1, "", {}), with_pods=False)
    return {node["metadata"]["name"]: node["expected"] for node in view.nodes or ()}


async def with_blamed_nodes(ctx: Context, attempt: Attempt, blames: Blames) -> Attempt:
    """A copy that must avoid those nodes, or only prefers others unless it is seen to fit there."""
    nodes = blames.avoided(attempt.cluster_fingerprint)
    draft = replace(attempt, avoidance=replace(attempt.avoidance, blamed_nodes=nodes, must_avoid_blamed=True))
    if nodes:
        with capacity_feed(ctx, draft.cluster):
            demand = await demand_of_attempt(ctx, draft)
            capacity = await verdicts.current_verdict(ctx, draft.cluster, demand, with_pods=False)
            if capacity.verdict == "never" or not await _offers(ctx, draft):
                draft.avoidance = replace(draft.avoidance, must_avoid_blamed=False)
    return draft


async def avoid_blamed_nodes(ctx: Context, attempt: Attempt, *, recheck: bool = False) -> Attempt:
    """Brings an attempt that has no Job yet up to date. `recheck` also asks again whether it fits elsewhere."""
    if attempt.role != Role.JOB or attempt.job_uid or attempt.outcome:
        return attempt
    blames = await ctx.store.blames(ctx.now())
    if not recheck and blames.avoided(attempt.cluster_fingerprint) == attempt.avoidance.blamed_nodes:
        return attempt
    draft = await with_blamed_nodes(ctx, attempt, blames)
    return await ctx.store.update_attempt(attempt.id, Attempt.avoid, draft.avoidance)
