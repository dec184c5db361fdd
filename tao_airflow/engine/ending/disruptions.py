"""Why a pod was removed while nobody watched. Its Job only says that it was, and its events outlive it for an hour."""

import asyncio
from contextlib import suppress

from msgspec.structs import replace

from tao_airflow.context import Context
from tao_airflow.engine.diagnosis.failure import with_named
from tao_airflow.engine.diagnosis.pod_rules import UNSEEN_DISRUPTION
from tao_airflow.errors import TaoError
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.pod_facts import PodFacts

_PATIENCE_SECONDS = 5.0
_DISRUPTIONS = {"Preempted": "PreemptionByScheduler", "Evict": "PreemptionByScheduler"}  # The second is Volcano's.


async def with_unseen_disruption(ctx: Context, attempt: Attempt, ranks: list[PodFacts]) -> list[PodFacts]:
    named = with_named(ranks, attempt.seen.condition)
    if not named or (pod := named[0]).disruption != UNSEEN_DISRUPTION:
        return ranks
    with suppress(TaoError, TimeoutError):
        async with asyncio.timeout(_PATIENCE_SECONDS):
            selector = f"involvedObject.name={pod.name}"
            for event in await ctx.clusters[attempt.cluster].items("Event", attempt.namespace, fieldSelector=selector):
                if disruption := _DISRUPTIONS.get(event.get("reason", "")):
                    return [replace(pod, disruption=disruption, message=event.get("message", "")), *named[1:]]
    return ranks
