"""Lets a job wait at the gates of all its clusters, and binds it to the first that admits it.

Each gate only reserves GPUs. One write of the attempt decides, and an attempt never changes its cluster after that.
"""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from msgspec.structs import replace

from tao_airflow.context import Context
from tao_airflow.engine.clusters.checking import why_refused
from tao_airflow.engine.contact import cluster_fingerprint, require_same_cluster
from tao_airflow.engine.diagnosis.assessment import queue_timeout
from tao_airflow.engine.job_secret import create_secret_at
from tao_airflow.engine.pulse import Pulse, pulse_of
from tao_airflow.engine.queueing import admitting, queue_entries
from tao_airflow.engine.queueing.admitting import Passage
from tao_airflow.engine.queueing.bad_nodes import with_blamed_nodes
from tao_airflow.engine.queueing.reclaiming import Reclaimer
from tao_airflow.engine.records import record_transition
from tao_airflow.errors import NeedsCredentials, NewerFormat, Refused, RetryableError, StoreUnavailable
from tao_airflow.job.credential_lint import scrub
from tao_airflow.kube.client import ApiError
from tao_airflow.retrying import monotonic
from tao_airflow.scheduling.admission.gate import standings
from tao_airflow.scheduling.capacity.feed import capacity_feed
from tao_airflow.scheduling.capacity.fit import CapacityVerdict
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.attempt_parts import Avoidance
from tao_airflow.state.line import Claim
from tao_airflow.state.reasons import Reason
from tao_airflow.state.sites import describe_sites
from tao_airflow.state.updates import LogFn, StatusUpdate

_FIRST_ANSWER_SECONDS = 30.0  # For so long a cluster that is slow to answer holds up those after it.
_TIE_SECONDS = 1.5  # Gates that admit within so long of each other do so at once.
_LOOK_SECONDS, _NOTES_SECONDS, _PAUSE_SECONDS = 10.0, 30.0, 3.0
_State = Literal["asked", "down", "refused", "never", "full", "admitted"]


@dataclass
class _Answer:
    state: _State = "asked"
    note: str = "It has not answered yet."
    avoidance: Avoidance = field(default_factory=Avoidance)
    is_given: asyncio.Event = field(default_factory=asyncio.Event)


async def passages(ctx: Context, attempt: Attempt, log: LogFn) -> AsyncGenerator[Passage]:
    """Through any job's back-off, then the choice of its cluster if it has several, and then `admitting.passages`."""
    if admitting.backs_off(attempt, ctx.now()):
        async with aclosing(admitting.backing_off(ctx, attempt, log)) as waits:
            async for passage in waits:
                yield passage
        attempt = await ctx.store.attempt(attempt.id)
    if attempt.is_unplaced:
        async with aclosing(_Choice(ctx, attempt, log).passages()) as waits:
            async for passage in waits:
                yield passage
        attempt = await ctx.store.attempt(attempt.id)
    if attempt.sites and not attempt.job_uid:  # Also after a process that died as it had just decided.
        await queue_entries.keep_only_own_place(ctx, attempt)
    async with aclosing(admitting.passages(ctx, attempt, log)) as rest:
        async for passage in rest:
            yield passage


def _bind(attempt: Attempt, name: str, avoidance: Avoidance, notes: dict[str, str]) -> None:
    """The first choice stands, so no attempt can have a Job on two clusters."""
    if attempt.is_unplaced and not attempt.outcome:
        _note_sites(attempt, {site.name: "" for site in attempt.sites if not site.is_refused} | notes)
        attempt.go_to(attempt.site(name))
        attempt.avoidance, attempt.wait = avoidance, None


def _note_sites(attempt: Attempt, notes: dict[str, str]) -> None:
    if attempt.is_unplaced:
        attempt.sites = [replace(site, note=notes.get(site.name, site.note)) for site in attempt.sites]
        if attempt.wait and attempt.is_at_gate:
            attempt.wait = replace(attempt.wait, message=describe_sites(attempt.sites))


class _Choice:
    def __init__(self, ctx: Context, attempt: Attempt, log: LogFn) -> None:
        self._ctx, self._id, self._log = ctx, attempt.id, log
        self._answers = {site.name: _Answer() for site in attempt.sites}
        self._changed, self._reclaimer = asyncio.Event(), Reclaimer(ctx, log)
        self._told: tuple[float, list[_State], dict[str, str]] = 0.0, [], {}

    async def passages(self) -> AsyncGenerator[Passage]:
        """Ends when the attempt has a cluster or an outcome."""
        tasks = [asyncio.create_task(self._wait_at(name)) for name in self._answers]
        for task in tasks:
            task.add_done_callback(lambda _: self._changed.set())
        try:
            while True:
                self._changed.clear()
                for task in tasks:
                    if task.done():
                        task.result()
                attempt, seconds = await self._ctx.store.attempt(self._id), _LOOK_SECONDS
                if attempt.outcome or not attempt.is_unplaced:
                    return
                if winner := await self._winner(attempt):
                    await self._place(winner)
                    return
                if all(answer.is_given.is_set() for answer in self._answers.values()):
                    attempt = await self._tell(attempt)
                    why, limit = describe_sites(attempt.sites), attempt.job_field("queue_timeout")
                    if limit:
                        seconds = min(seconds, attempt.waited_from + limit - self._ctx.now())
                    timed_out = queue_timeout(limit, why) if seconds <= 0 else None
                    yield Passage(attempt, CapacityVerdict("later", why), timed_out)
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._changed.wait(), max(seconds, 0.1))
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _winner(self, attempt: Attempt) -> str | None:
        states = [answer.state for answer in self._answers.values()]
        if "admitted" in states and "full" in states[: states.index("admitted")] and self._told[1]:
            await asyncio.sleep(_TIE_SECONDS)
        if set(states) <= {"never", "refused"}:
            if attempt.number == 1:
                attempt = await self._ctx.store.update_attempt(self._id, _note_sites, self._notes())
                raise Refused(f"The job can never start on any of its clusters. {describe_sites(attempt.sites)}")
            return attempt.cluster.conn_id  # Its nodes may be on their way back, and get start_timeout.
        return next((name for name, answer in self._answers.items() if answer.state == "admitted"), None)

    async def _place(self, name: str) -> None:
        ctx, names = self._ctx, list(self._answers)
        notes = {each: note for each, note in self._notes().items() if each in names[: names.index(name)]}
        placed = await ctx.store.update_attempt(self._id, _bind, name, self._answers[name].avoidance, notes)
        if not placed.outcome:
            passed = describe_sites(site for site in placed.sites if site.note)
            message = f"It starts on {placed.cluster.conn_id}.{f' Passed over: {passed}' * bool(passed)}"
            self._log(message)
            await record_transition(ctx, placed, "PENDING", message)

    def _notes(self) -> dict[str, str]:
        return {name: scrub(answer.note) for name, answer in self._answers.items()}

    async def _tell(self, attempt: Attempt) -> Attempt:
        """Who holds the GPUs changes all the time, and is not worth a write each time."""
        at, states, notes = now = monotonic(), [answer.state for answer in self._answers.values()], self._notes()
        if states == self._told[1] and (notes == self._told[2] or at < self._told[0] + _NOTES_SECONDS):
            return attempt
        self._told, had_waited = now, attempt.is_at_gate
        attempt = await self._ctx.store.update_attempt(self._id, _note_sites, notes)
        why = describe_sites(attempt.sites)
        self._log(StatusUpdate("capacity", f"Capacity: {CapacityVerdict('later', why)}", Reason.CAPACITY_GATE))
        return attempt if had_waited else await admitting.note_wait(self._ctx, attempt, why)

    def _hear(self, name: str, state: _State, note: str) -> None:
        answer = self._answers[name]
        if (state, note) != (answer.state, answer.note):
            answer.state, answer.note = state, note
            self._changed.set()
        if state != "admitted":
            answer.is_given.set()

    async def _wait_at(self, name: str) -> None:
        """Those after a cluster are asked only once it has said no, so they reserve nothing in vain."""
        ctx, names = self._ctx, list(self._answers)
        for before in names[: names.index(name)]:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._answers[before].is_given.wait(), _FIRST_ANSWER_SECONDS)
            if self._answers[before].state == "asked":
                self._hear(before, "down", f"It has not answered in {_FIRST_ANSWER_SECONDS:g} s.")
        while not (site := (attempt := await ctx.store.attempt(self._id)).site(name)).is_refused:
            with pulse_of(ctx, site.cluster) as pulse, capacity_feed(ctx, site.cluster):
                if why := await pulse.why_down():
                    self._hear(name, "down", f"It is down. {why}")
                    await pulse.until_up()
                if why := await self._queue_while_up(pulse, name):
                    self._hear(name, "down", why)
                    await queue_entries.leave_place(ctx, attempt, attempt.key_at(name))
                    await asyncio.sleep(_PAUSE_SECONDS)
        self._hear(name, "refused", site.note)

    async def _queue_while_up(self, pulse: Pulse, name: str) -> str:
        """Why it cannot wait there for now. The gate itself would go on from the last that it has seen."""
        queueing, falling = asyncio.create_task(self._queue(name)), asyncio.create_task(pulse.until_down())
        try:
            await asyncio.wait((queueing, falling), return_when=asyncio.FIRST_COMPLETED)
            return queueing.result() if queueing.done() else f"It is down. {falling.result()}"
        except (StoreUnavailable, NewerFormat):
            raise
        except (RetryableError, ApiError) as error:
            return str(error)
        finally:
            queueing.cancel()
            falling.cancel()
            await asyncio.gather(queueing, falling, return_exceptions=True)

    async def _queue(self, name: str) -> str:
        ctx, answer = self._ctx, self._answers[name]
        attempt = await self._prepared(await ctx.store.attempt(self._id), name)
        while not (site := attempt.site(name)).is_refused:
            if attempt.outcome or not attempt.is_unplaced:
                self._changed.set()
                await asyncio.Event().wait()  # Until it is cancelled.
            there = await with_blamed_nodes(ctx, attempt.at(site), await ctx.store.blames(ctx.now()))
            answer.avoidance, key = there.avoidance, attempt.key_at(name)
            async with aclosing(standings(ctx, site.cluster, key, await queue_entries.join(ctx, there, key))) as news:
                async for standing in news:
                    if standing.avoided != there.avoidance.blamed_nodes:
                        break
                    if standing.entry.admitted_at and answer.state != "admitted":
                        await ctx.clusters[site.cluster].version(outage_timeout=0)  # It may have died just now.
                    if standing.entry.admitted_at:
                        self._hear(name, "admitted", "It admitted the job a moment too late.")
                    elif standing.verdict.verdict == "never":
                        self._hear(name, "never", f"It can never hold the job. {standing.verdict.reason}")
                    else:
                        self._hear(name, "full", standing.entry.why + there.avoidance.note)
                        if standing.claim == Claim.GUARANTEE:
                            await self._reclaimer.reclaim(there, standing.cluster, key)
            attempt = await ctx.store.attempt(self._id)
        return ""

    async def _prepared(self, attempt: Attempt, name: str) -> Attempt:
        """With that cluster's fingerprint, its preflight and its Secret."""
        ctx, site = self._ctx, attempt.site(name)
        save = partial(ctx.store.update_attempt, self._id, Attempt.change_site, name)
        if site.fingerprint:
            await require_same_cluster(ctx, attempt.at(site))
        else:
            attempt = await save(fingerprint=await cluster_fingerprint(ctx, site.cluster, site.namespace))
        if not site.is_checked:
            why = scrub(await why_refused(ctx, attempt.at(attempt.site(name))))
            attempt = await save(is_checked=not why, is_refused=bool(why), note=why)
        try:
            return await create_secret_at(ctx, attempt, name)
        except NeedsCredentials:
            if not ctx.host.serves_tasks:  # Else the task has them, and makes it once the job is there.
                raise
        return attempt
