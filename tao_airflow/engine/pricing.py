"""Finds out which GPUs an attempt has, and their price. Nothing here fails: what cannot be found out is left open."""

import asyncio
from contextlib import suppress

from tao_airflow.context import Context
from tao_airflow.errors import TaoError
from tao_airflow.loading.connection_defaults import with_connection_prices
from tao_airflow.loading.prices import load_prices
from tao_airflow.scheduling.capacity.demand import Demand
from tao_airflow.scheduling.capacity.feed import capacity_feed
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.sites import ClusterRef
from tao_airflow.state.updates import LogFn, no_log
from tao_airflow.state.usage import Rate
from tao_airflow.training.usage import nodes_of, rates_of, tells_products_apart

_NODES_SECONDS = 5.0


async def current_prices(ctx: Context, log: LogFn = no_log) -> dict[str, float]:
    return await asyncio.to_thread(load_prices, ctx.settings.teams, log) if ctx.settings.teams else {}


async def find_rates(ctx: Context, attempt: Attempt) -> dict[str, Rate]:
    prices = await _prices_on(ctx, attempt.cluster) if attempt.gpus_per_pod else {}
    named = {node for node, rate in attempt.rates.items() if rate.product}
    is_open = tells_products_apart(prices) and nodes_of(attempt) - named - {""}
    return rates_of(attempt, await _products(ctx, attempt) if is_open else {}, prices)


async def _prices_on(ctx: Context, cluster: ClusterRef) -> dict[str, float]:
    """None are better than those of another cluster."""
    with suppress(TaoError):
        given = (await ctx.clusters[cluster].client.credentials()).prices
        return with_connection_prices(await current_prices(ctx), cluster.conn_id, given)
    return {}


async def _products(ctx: Context, attempt: Attempt) -> dict[str, str]:
    """From the gate's view of the nodes, which the jobs of a process share."""
    label = f"{attempt.job_field('gpu_resource') or 'nvidia.com/gpu'}.product"
    with suppress(TaoError, TimeoutError), capacity_feed(ctx, attempt.cluster) as feed:
        async with asyncio.timeout(_NODES_SECONDS):
            view = await feed.view(Demand(attempt.namespace, 1, "", {}), with_pods=False)
        nodes = (node["metadata"] for node in view.nodes or ())
        return {node["name"]: node["labels"][label] for node in nodes if label in node["labels"]}
    return {}
