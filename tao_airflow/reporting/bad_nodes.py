"""The nodes that were blamed, with the evidence."""

from collections import defaultdict
from typing import Any

from tao_airflow.errors import InvalidInput
from tao_airflow.state.record import timestamp
from tao_airflow.store.async_store import AsyncStore


async def list_blamed(store: AsyncStore, now: float) -> list[dict[str, Any]]:
    """`avoided` is false for a node beyond the share of a cluster that may be avoided."""
    blames, by_node = await store.blames(now), defaultdict(list)
    for blame in blames.blames:
        first = next((each for each in blames.blames if each.is_on(blame.cluster)), blame)
        by_node[tuple(first.cluster or [""]), blame.node].append(blame)
    return [
        {
            "node": node,
            "cluster": cluster[0],
            "avoided": node in blames.avoided(own[-1].cluster),
            "until": timestamp(max(each.until for each in own)),
            "evidence": [
                {"job_id": each.job_id, "reason": each.reason, "message": each.message, "at": timestamp(each.at)}
                for each in own
            ],
        }
        for (cluster, node), own in sorted(by_node.items())
    ]


async def forgive(store: AsyncStore, node: str, now: float) -> None:
    if node not in (blamed := sorted({each.node for each in (await store.blames(now)).blames})):
        raise InvalidInput(f"Node {node[:253]!r} is not blamed. The blamed ones are: {', '.join(blamed) or 'none'}.")
    await store.update_blames(lambda blames: blames.forgive(node), now)
